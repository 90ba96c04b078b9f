"""Staying attached to one nameserver: publishing, watching, and coming back after a move."""

import asyncio
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.errors import describe
from mobistream.ids import short
from mobistream.links.budget import LINK
from mobistream.links.dialler import Dialler, Goal, head_start
from mobistream.links.link import ANY_KEY, Link, wrong_key
from mobistream.links.manager import LinkManager
from mobistream.links.routes import Route
from mobistream.links.tls import WrongKey
from mobistream.protocol.addresses import Address, candidates
from mobistream.protocol.codec import ProtocolError, printable
from mobistream.protocol.frames import Ping
from mobistream.protocol.liveness import Liveness, RoundTrip
from mobistream.tasks import Timer

FIRST_SPREAD, WIDEST_SPREAD = 2.0, 30.0


class JitteredBackoff:
    """Keeps us away from a nameserver for a while, so that a whole fleet doesn't arrive at once.

    A nameserver with too many handshakes drops some. If those came straight back, it would spend
    its time on handshakes that never end.
    """

    def __init__(self, jitter: Callable[[], float], on_over: Callable[[], None]) -> None:
        self._jitter = jitter
        self._on_over = on_over
        self._spread = FIRST_SPREAD
        self._timer: asyncio.TimerHandle | None = None

    @property
    def active(self) -> bool:
        return self._timer is not None

    @property
    def crowded(self) -> bool:
        """We have been turned away, and have not got in since."""
        return self._spread > FIRST_SPREAD

    def start(self) -> None:
        self.cancel()
        wait = self._spread * self._jitter()
        self._timer = asyncio.get_running_loop().call_later(wait, self.end)

    def widen(self) -> None:
        """We were turned away. Attempts that fail together count once."""
        if not self.active:
            self._spread = min(2 * self._spread, WIDEST_SPREAD)
            self.start()

    def reset(self) -> None:
        self._spread = FIRST_SPREAD
        self.cancel()

    def end(self) -> None:
        if self.active:
            self.cancel()
            self._on_over()

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


class Subscriber(Protocol):
    """What a client works for."""

    @property
    def watched(self) -> Collection[str]: ...

    def publication(self, client: "Client") -> m.Publish: ...

    def on_records(self, id: str) -> None: ...

    def on_incoming(self, client: "Client", incoming: m.Incoming) -> None: ...


class Follower(Protocol):
    """Whoever follows a fleet's roster."""

    def follow(self, client: "Client") -> m.Follow: ...

    def on_entries(self, client: "Client", frame: m.Entries) -> None: ...

    def on_denied(self, client: "Client", denied: m.Denied) -> None: ...

    def on_unreachable(self, client: "Client") -> None: ...

    async def on_other_key(self, link: Link) -> None:
        """The server that has answered at a nameserver's address may be its successor."""


class Client(Goal):
    """Owns the link to one nameserver, and the records that came on it."""

    def __init__(
        self,
        links: LinkManager,
        id: str,
        addresses: Sequence[Address],
        heartbeat: float,
        subscriber: Subscriber,
        follower: Follower | None,
    ) -> None:
        self.follower = follower
        self.id = id
        self.addresses = addresses
        self.address = ",".join(map(str, addresses))
        self.route: Route | None = None  # The last link took this route.
        self.records: dict[str, tuple[m.Record, ...]] = {}  # They are kept through outages.
        self.attached = False
        self.refused = False  # Its last word to us was a refusal.
        self._loop = asyncio.get_running_loop()
        self._links = links
        self._subscriber = subscriber
        self._routes = dict.fromkeys(map(Route, addresses), 0.0)
        self._reset_at: set[Route] = set()  # These have reset us since we last held off.
        self._wrong_keys: set[Address] = set()  # Each is logged once in an outage.
        self.link: Link | None = None
        self._answered: Link | None = None  # This is the last link that had an answer.
        self._attached_at = 0.0
        self._round_trip = 0.0
        self._liveness = Liveness(heartbeat, RoundTrip())
        self._timer = Timer(self._expire)
        self._dialler = Dialler(links, self)
        self._backoff = JitteredBackoff(links.host.jitter, self._dialler.update)
        self._checking = self._closed = False
        self._complaint = ""
        self._dialler.update()

    @property
    def problem(self) -> str:
        """Why we are not attached."""
        otherwise = "it hung up, and may be too busy" if self._backoff.crowded else "no answer"
        return self._complaint or "; ".join(self._dialler.report()) or otherwise

    @property
    def proven_link(self) -> Link | None:
        """The link, unless there is a doubt about it that it has yet to answer."""
        return None if self._checking else self.working_link

    @property
    def has_connected(self) -> bool:
        return self._dialler.has_connected

    def send(self, frame: object) -> None:
        """Without a link this does nothing, as the next link starts by saying everything."""
        if self.link:
            self.link.send([frame])

    def ask(self, *frames: object) -> None:
        """Send frames that the nameserver answers."""
        if self.link:
            self.link.send(frames)
            self._liveness.asked(self._loop.time())
            self._timer.set(self._liveness.deadline)

    def hurry(self) -> None:
        self._backoff.end()
        self._dialler.hurry()

    def retry_now(self) -> None:
        if not self.working_link and self._dialler.retry_now():
            self._backoff.end()  # What has hung up for so long may have been a captive portal.

    def check(self) -> None:
        """A stream is waiting, and finding its peer may take this link."""
        if not self._backoff.crowded:
            self._backoff.end()
        if not self._checking:
            self._checking = True
            self.ask(Ping())

    def probe(self) -> None:
        """Whatever silenced another link may have killed this one."""
        if not self._liveness.probing:
            self._liveness.probe()
            self._backoff.end()
            (self._dialler.restart if self.attached else self._dialler.hurry)()
            self._expire()

    def close(self) -> None:
        self._closed = True
        self._backoff.cancel()
        self._timer.cancel()
        self._dialler.update()
        if self.link:
            self.link.send([m.Withdraw()])
            self.link.finish()
            self.link = None

    # The dialler's goal

    def routes(self) -> Mapping[Route, float] | None:
        """A link counts only once it is answered, or each refusal would start a new round."""
        link = self.link
        unsettled = link and (link.on_backup or not self.attached)
        return self._routes if self._wants_link or unsettled else None

    @property
    def working_link(self) -> Link | None:
        return self.link if self.attached and not self._liveness.probing else None

    def backup_delay(self) -> float | None:
        return head_start(self._round_trip)

    def on_failure(self) -> None:
        if self.follower and not self.link:
            self.follower.on_unreachable(self)

    def wants(self, route: Route) -> bool:
        return self._wants_link or self.working_link is not None

    @property
    def _wants_link(self) -> bool:
        if self._closed or self._backoff.active:
            return False
        return self.link is None or self._liveness.probing

    async def connect(self, route: Route) -> Link:
        follower = self.follower
        try:
            link = await self._links.dial(route, ANY_KEY if follower else self.id, m.AS_ENDPOINT)
            if follower and link.peer_id != self.id:
                await follower.on_other_key(link)
                raise wrong_key(link.peer_id)
            return link
        except ConnectionResetError:
            # Holding off ends every dial, so one bad address must not cause it.
            self._reset_at.add(route)
            if len(self._reset_at) >= len(self._routes):
                self._reset_at.clear()
                self._turned_away()
            raise
        except WrongKey as error:
            if route.named not in self._wrong_keys:
                self._wrong_keys.add(route.named)
                cause = f"{error}, and {short(self.id)} was expected"
                log.warning("nameserver unusable", nameserver=str(route.named), cause=cause)
            raise

    def use(self, link: Link, route: Route) -> None:
        if self.link:
            self.link.drop()
        self.link, self.route, self._round_trip = link, route, link.round_trip
        self._liveness = Liveness(self._liveness.heartbeat, RoundTrip.first(link.round_trip))
        self.ask(self._subscriber.publication(self), *map(m.Watch, self._subscriber.watched))
        link.attach(self)

    # The link's owner

    def on_frames(self, link: Link, frames: list[Any]) -> None:
        self._checking = False
        self._backoff.reset()
        self._liveness.heard(self._loop.time())
        self._timer.set(self._liveness.deadline)
        self._dialler.update()
        for frame in frames:
            match frame:
                case m.Published() if link is not self._answered:
                    self._on_attached(link)
                case m.Records(id, records) if id in self._subscriber.watched:
                    self.records[id] = tuple(
                        dataclasses.replace(r, addresses=candidates(r.addresses, link.remote))
                        for r in records[: m.MAX_INSTANCES]
                    )
                    self._subscriber.on_records(id)
                case m.Incoming() if link.room:
                    self._subscriber.on_incoming(self, frame)
                case m.Entries() if self.follower:
                    self.follower.on_entries(self, frame)
                case m.Denied(detail):
                    if self.follower:
                        self.follower.on_denied(self, frame)
                    self.attached = False  # It is then reported, and the retries slow down.
                    link.fail(ConnectionRefusedError(f"it refused us: {printable(detail)}"))
                    if not self.refused:
                        self.refused = True
                        for id in list(self._subscriber.watched):
                            self._subscriber.on_records(id)
                    return

    def on_room(self, link: Link) -> None:
        pass

    def on_broken(self, link: Link, error: Exception) -> None:
        self.link, complaint = None, describe(error)
        was_dialling = self._liveness.silent
        self._liveness = Liveness(self._liveness.heartbeat, RoundTrip())
        if self.attached:
            log.info("nameserver lost", nameserver=self.address, cause=complaint)
            if was_dialling:
                self._dialler.retry_now()
            elif self._checking or self._loop.time() - self._attached_at >= LINK.pause:
                self._dialler.restart()
            else:
                self._dialler.carry_on()
            if not self._checking:  # Otherwise a stream may be waiting for it.
                self._backoff.start()
        elif isinstance(error, ConnectionResetError):
            self._turned_away()
        elif complaint != self._complaint:
            # Any other error is only the network's.
            if isinstance(error, ConnectionRefusedError | ProtocolError):
                log.warning("nameserver unusable", nameserver=self.address, cause=complaint)
            self._complaint = complaint
        self.attached = False
        self._dialler.update()

    def _on_attached(self, link: Link) -> None:
        if not self.attached:
            log.info("nameserver reached", nameserver=self.address)
        self.attached, self.refused, self._complaint = True, False, ""
        self._answered, self._attached_at = link, self._loop.time()
        self._wrong_keys.clear()
        self._dialler.succeeded(link)

    def _turned_away(self) -> None:
        if not self._closed:
            self._backoff.widen()
            self._dialler.update()
            # Dials to its relay would add to the crowd. The next link brings the records afresh.
            for id, records in self.records.items():
                self.records[id] = tuple(dataclasses.replace(r, attached=False) for r in records)

    def _expire(self) -> None:
        if not self.link:
            return
        now, liveness = self._loop.time(), self._liveness
        was_probing, was_silent = liveness.probing, liveness.silent
        liveness.expire(now)
        if liveness.silent and not was_silent:
            self._links.segments.note_stall(self.link)
        if liveness.owes_ping:
            liveness.pinged(now)
            self.link.send([Ping()])
        if liveness.probing and not was_probing:
            (self._dialler.restart if self.attached else self._dialler.update)()
        self._timer.set(liveness.deadline)
