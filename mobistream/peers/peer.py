"""One identity: our sessions with its instances, and the streams that are being opened to it."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

from mobistream import log
from mobistream.driver import Driver, DriverEvent, LinkDown, LinkUp
from mobistream.ids import short
from mobistream.links.dialler import Routes
from mobistream.links.link import Link
from mobistream.links.routes import Route
from mobistream.peers.finder import Finder, Target, Ways
from mobistream.peers.inquiry import Inquiry
from mobistream.peers.resumer import Resumer
from mobistream.protocol.connection import Use
from mobistream.protocol.frames import Dead, Query
from mobistream.protocol.rates import Backoff
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.session import Phase, Resumed
from mobistream.protocol.windows import Budget, Share, Window
from mobistream.settings import OPEN_TIMEOUT, Settings
from mobistream.stream import LiveStream
from mobistream.tasks import Timer

# A session that fits an open, and only lacks its link, gets to go first for this many seconds.
RESUME_HEAD_START = 1.0
# After so long, an open that has found nobody fails if no nameserver is set, or else warns.
SEARCH_TIMEOUT = 3.0
HOW_TO_FIND = "give its address as ID@HOST, or add a nameserver"


class PeerOwner(Protocol):
    ways: Ways
    settings: Settings
    budget: Budget
    waits_for_peers: bool
    name_of: Callable[[str], str]

    def add_session(
        self, peer: "Peer", instance: bytes, id: bytes, wrap: int, *, initiator: bool
    ) -> Driver: ...


class Peer:
    """Owns the sessions with one identity, and chooses the session for each stream of ours.

    A stream goes straight onto a session that fits it. Only if there is none does it wait in an
    `Opener`, which dials.
    """

    def __init__(self, id: str, owner: PeerOwner) -> None:
        self.id = id
        self._name = self._short_id = short(id)
        self.share = Share(owner.budget)
        # A stranger's session has no resumer.
        self.drivers: dict[Driver, Resumer | None] = {}
        self.openers: dict[Target, Opener] = {}
        self.inquiry = Inquiry(self.drivers)
        self._owner, self._links = owner, owner.ways.links

    @property
    def name(self) -> str:
        """It follows a rename, and outlasts a removal."""
        if (name := self._owner.name_of(self.id)) != self._short_id:
            self._name = name
        return self._name

    def window(self, size: int, ceiling: int | None = None) -> Window:
        max_window, now = self._owner.settings.max_window, asyncio.get_running_loop().time()
        return Window.create(size, min(ceiling or max_window, max_window), self.share, now)

    def resumer(self, driver: Driver) -> Resumer:
        if not (resumer := self.drivers[driver]):
            ways, standby = self._owner.ways, self._owner.settings.standby
            resumer = self.drivers[driver] = Resumer(driver, self.name, ways, standby=standby)
        return resumer

    # Sessions

    def on_event(self, driver: Driver, event: DriverEvent) -> None:
        match event:
            case Use.BUSY:
                self.resumer(driver)
            case LinkUp(outage):
                self.inquiry.on_link_up(driver)
                if outage.handshakes and driver.link:
                    after = round(driver.period.since - outage.since, 3)
                    self._log("link up", driver, path=str(driver.link.path), after=after)
            case LinkDown():
                self.inquiry.on_link_down(driver)
                self._log("link down", driver, cause=driver.problem)
            case Query(instances):
                driver.notify(Dead(tuple(filter(self._links.is_dead, instances))))
            case Dead(instances):
                self.inquiry.on_dead(driver, set(instances))
            case Phase.CLOSED:
                self.inquiry.on_closed(driver)
                if resumer := self.drivers.pop(driver):
                    resumer.close()
        if resumer := self.drivers.get(driver):
            resumer.on_event(event)
        if isinstance(event, Phase | Resumed | Use):
            for opener in list(self.openers.values()):
                opener.place()

    def _log(self, name: str, driver: Driver, **fields: object) -> None:
        streams = driver.connection.streams
        if streams and not driver.session.loss and log.logger.isEnabledFor(logging.INFO):
            services = ",".join(sorted({stream.service for stream in streams}))
            log.info(name, peer=self.name, service=services, **fields)

    # Opening streams

    def open(self, target: Target, stream: LiveStream) -> None:
        if target not in self.openers:
            for driver in self.fitting(target):
                if driver.connection.takes(stream.core):
                    self.send(stream, driver)
                    return
        self._opener(target).add(stream)

    def expect(self, target: Target, streams: int) -> None:
        """So many more or fewer streams are likely to be opened soon."""
        if not self._opener(target).expect(streams):
            self.openers.pop(target).close()

    def reopen(self, target: Target, stream: LiveStream, loss: Loss) -> None:
        driver, stream.driver = stream.driver, None
        assert driver
        if loss.reason is Reason.NO_SERVICE and (resumer := self.drivers.get(driver)):
            resumer.candidates.note_service(stream.service, served=False)
        self._opener(target).take_back(stream, driver, loss)

    def on_answered(self, target: Target, stream: LiveStream) -> None:
        """The stream has been accepted, or is over."""
        if stream.core.accepted:
            self._owner.ways.budgets_by_target.forget(target)
        if self.openers and (opener := self.openers.get(target)) and not opener.remove(stream):
            self.openers.pop(target).close()

    def report(self, target: Target, stream: LiveStream) -> str:
        """What an unanswered opening has tried, and what happened."""
        if not (driver := stream.driver):
            return self.openers[target].report()
        if driver.connection.takes_streams:
            return "no answer"
        resumer = self.drivers.get(driver)
        return (resumer and resumer.report()) or driver.problem

    def fitting(self, target: Target) -> list[Driver]:
        """Rule 11: the sessions whose instance is known to serve `target`, the best first."""
        fitting = [
            driver
            for driver, resumer in self.drivers.items()
            if resumer and not driver.session.loss and resumer.candidates.serves(target)
        ]
        if len(fitting) > 1:
            # If both ends started a session at once, both prefer the lower instance's.
            own = self._links.instance
            fitting.sort(key=lambda driver: driver.initiator != (own <= driver.instance))
        return fitting

    def send(self, stream: LiveStream, driver: Driver) -> None:
        self.resumer(driver).candidates.note_service(stream.service, served=True)
        stream.driver = driver
        driver.connection.open(stream.core, driver.loop.time())
        driver.wake()

    def session_on(self, link: Link, route: Route, target: Target) -> Driver:
        """Find or start a session with the instance that an opener has reached."""
        known = (
            driver
            for driver, resumer in self.drivers.items()
            if resumer and driver.instance == link.peer_instance and not driver.session.loss
            if driver.connection.takes_streams or driver.session.wants_link
        )
        if not (driver := next(known, None)):
            id, wrap = self._links.host.token(), self._owner.settings.wrap
            driver = self._owner.add_session(self, link.peer_instance, id, wrap, initiator=True)
            self.inquiry.on_link_down(driver)
        resumer = self.resumer(driver)
        resumer.candidates.add_given(target)
        if driver.connection.takes_streams:
            link.drop()
        else:
            resumer.use(link, route)
        return driver

    def _opener(self, target: Target) -> "Opener":
        if target not in self.openers:
            self.openers[target] = Opener(self, target, self._owner)
        return self.openers[target]


class Opener(Finder):
    """Owns the streams to one target that found no session, until each has its answer."""

    def __init__(self, peer: Peer, target: Target, owner: PeerOwner) -> None:
        self._loop, ways = asyncio.get_running_loop(), owner.ways
        budget = ways.budgets_by_target.get(target, ways.links.dial_slots, self._loop.time())
        super().__init__(target, peer.name, ways, budget=budget)
        self._peer = peer
        self._unanswered: dict[LiveStream, float] = {}  # Each has the time when it came to us.
        self._waiting: dict[LiveStream, None] = {}  # These of them are on no session.
        self._expected = 0
        self._awaits_handshake = False  # Only flows wait, for a session that has its link.
        self._found: dict[Route, Driver] = {}
        self._refusers: set[Driver] = set()
        # It rests after an open has come back, so that retries don't spin.
        self._resting = False
        self._backoff = Backoff()
        self._retry = Timer(self._try_again)
        self._explain_soon()
        self._search_timer = Timer(self._end_search)
        self._has_warned = False
        self._waits = owner.waits_for_peers
        self._gives_up_alone = owner.settings.open_timeout == OPEN_TIMEOUT or not self._waits

    def expect(self, streams: int) -> bool:
        """Return whether it is still needed."""
        self._expected += streams
        self.place()
        return self.is_waiting

    def add(self, stream: LiveStream) -> None:
        now = self._keep(stream)
        self.dialler.retry_now()
        self._directory.retry_now()
        if self._refusers or self._resting:
            self._backoff.reset(now)
            self._retry.set(self._backoff.due)
        self.place()

    def take_back(self, stream: LiveStream, driver: Driver, loss: Loss) -> None:
        now = self._keep(stream)
        if loss.reason is Reason.NO_SERVICE:
            self.refusal = str(loss)
            self._refusers.add(driver)
            self._explain_soon()
        else:
            self._resting = True
        if now >= self._backoff.due:
            self._backoff.schedule(now, urgent=False, jitter=self._links.host.jitter())
        self._retry.set(self._backoff.due)
        self.place()

    def remove(self, stream: LiveStream) -> bool:
        """Return whether any other is left."""
        self._unanswered.pop(stream, None)
        self._waiting.pop(stream, None)
        if stream.core.accepted:
            self.refusal = ""
        if stream.driver in self._refusers:
            # This one was asking for all that wait.
            self._refusers.remove(stream.driver)
            self.place()
        return self.is_waiting

    def place(self) -> None:
        """Send what is waiting, if there is a session for it."""
        if not (self._waiting or self._expected):
            return
        found = self._found.items()
        self._found = {route: each for route, each in found if each.connection.takes_streams}
        self._awaits_handshake = False
        for driver in [*self._peer.fitting(self.target), *self._found.values()]:
            if driver.connection.takes_streams and not (self._resting or driver in self._refusers):
                for stream in list(self._waiting):
                    if driver.connection.takes(stream.core):
                        self._send(stream, driver)
                self._awaits_handshake = bool(self._waiting)
                break
        if self._wants_link:
            self._ask_lan()
        self.dialler.update()

    def close(self) -> None:
        self._retry.cancel()
        self._search_timer.cancel()
        super().close()

    @property
    def is_waiting(self) -> bool:
        return bool(self._unanswered or self._expected)

    def report(self) -> str:
        return "; ".join(filter(None, ["no nameserver is set" * self._is_alone, super().report()]))

    def routes(self) -> Routes | None:
        if not self._wants_link:
            return None
        lag = RESUME_HEAD_START if self._peer.fitting(self.target) else 0.0
        return {route: delay + lag for route, delay in self.candidates.routes().items()}

    def wants(self, route: Route) -> bool:
        return self._wants_link and not self._resting and route not in self._found

    def use(self, link: Link, route: Route) -> None:
        driver = self._found[route] = self._peer.session_on(link, route, self.target)
        self._refusers.discard(driver)
        self.candidates.end_early_relays()
        self.place()

    def _keep(self, stream: LiveStream) -> float:
        self._waiting[stream], now = None, self._loop.time()
        self._search_timer.set(self._unanswered.setdefault(stream, now) + SEARCH_TIMEOUT)
        return now

    @property
    def _wants_link(self) -> bool:
        is_waiting = self._waiting and not self._awaits_handshake
        return bool(is_waiting or (self._expected and not self._found))

    @property
    def _is_alone(self) -> bool:
        return not (self._directory.clients or self.target.address or self.target.line)

    @property
    def _is_in_sight(self) -> bool:
        """A peer that has shown itself is worth the whole `open_timeout`."""
        lan, fits = self.candidates.lan, self._peer.fitting(self.target)
        if not self._waits:  # A session outlasts its peer's death by far.
            lately = self._loop.time() - SEARCH_TIMEOUT * 2
            fits = [each for each in fits if each.period.connected or each.period.since > lately]
        return bool((lan and lan.found) or self.dialler.has_connected or fits)

    @property
    def _is_hopeless(self) -> bool:
        if self._is_alone and self._gives_up_alone and not self._is_in_sight:
            return True
        if self._waits or any(record.attached for record in self.candidates.others):
            return False
        return bool(self.refusal) or (self._directory.is_heard and not self._is_in_sight)

    def _end_search(self) -> None:
        directory = self._directory
        is_unheard = self.candidates.lan and directory.clients and not directory.is_heard
        if is_unheard and not (self._is_in_sight or self._has_warned):
            self._has_warned = True
            log.warning("waiting for peer", peer=self._name, cause=self.report())
        for stream in list(self._waiting) if self._is_hopeless else ():
            if self._loop.time() < (due := self._unanswered[stream] + SEARCH_TIMEOUT):
                self._search_timer.set(due)
            else:
                cure = f": {HOW_TO_FIND}" * (self._is_alone and not self.refusal)
                stream.time_out(SEARCH_TIMEOUT, self.report() + cure)

    def _send(self, stream: LiveStream, driver: Driver) -> None:
        del self._waiting[stream]
        self._peer.send(stream, driver)

    def _try_again(self) -> None:
        """One stream asks those that refused, for all that wait."""
        self._resting = False
        self.place()
        self._refusers = {driver for driver in self._refusers if driver.connection.takes_streams}
        refusers = (each for each in self._found.values() if each in self._refusers)
        for stream, driver in zip(list(self._waiting), dict.fromkeys(refusers), strict=False):
            self._send(stream, driver)

    def _on_records(self) -> None:
        super()._on_records()
        self._directory.note_clones(self.target.id, self._name)
        self._refusers.clear()
        self.place()
        if self.candidates.others:
            self.dialler.take_news()
