"""An endpoint's peers and sessions, and what becomes of an incoming link."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from mobistream.links.acceptor import Acceptor
from mobistream.links.link import Link
from mobistream.peers.driver import Driver
from mobistream.peers.endings import Endings, Key
from mobistream.peers.finder import Finder, Network
from mobistream.peers.peer import Environment, Peer, RosterExchange
from mobistream.peers.resumer import Resumer
from mobistream.peers.standby import hold_standby
from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.frames import Close, Dead, Query, Resume, Standby, Start
from mobistream.protocol.mux_frames import Open
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.session import Phase
from mobistream.protocol.windows import Budget
from mobistream.settings import Settings
from mobistream.tasks import Waiters

MAX_WITHOUT_STREAMS = 4096  # sessions


class Table:
    def __init__(
        self,
        network: Network,
        settings: Settings,
        name_of: Callable[[str], str],
        on_open: Callable[[Peer, Driver, int, Open], None],
        why_refused: Callable[[str, str], str],
        exchange: RosterExchange | None,
    ) -> None:
        self.drivers: dict[Key, Driver] = {}
        self.endings = Endings()
        self._links = links = network.links
        budget = Budget(settings.window_budget)
        self._environment = Environment(
            network, settings, budget, on_open, self._review, why_refused, name_of, exchange
        )
        self._peers: dict[str, Peer] = {}
        self._without_streams: dict[Driver, None] = {}
        self._acceptor = Acceptor(links.tasks, self._on_greeting)
        self._waiters = Waiters()
        links.accept_with(self._acceptor.admit)
        links.monitor.on_moved.append(lambda: self._for_each(Driver.tell_address))
        links.monitor.on_wake.append(lambda: self._for_each(Driver.probe))
        links.monitor.on_event.append(self._hurry)
        network.lines.on_answer = self._reconsider

    def peer(self, id: str) -> Peer:
        """Give it a session or an opener at once, or else call `forget_if_unused`."""
        if id not in self._peers:
            self._peers[id] = Peer(id, self._environment)
        return self._peers[id]

    def forget_if_unused(self, peer: Peer) -> None:
        if not (peer.resumers or peer.openers):
            self._peers.pop(peer.id, None)

    def check_access(self) -> None:
        self._for_each(Driver.check_access)
        self._for_each(Driver.pump)

    async def close(self, loss: Loss) -> None:
        """Return once every peer has heard."""
        self._for_each(lambda driver: driver.close(loss))
        await self._waiters.until(lambda: not self.drivers)

    def give_up(self, loss: Loss) -> None:
        self._for_each(lambda driver: driver.give_up(loss))

    def abandon(self, loss: Loss) -> None:
        """Restoring has failed, perhaps before some sessions got their place in `drivers`."""
        for peer in list(self._peers.values()):
            for driver in list(peer.resumers):
                driver.abandon(loss)
            self.forget_if_unused(peer)

    # Incoming links

    def _on_greeting(self, link: Link, greeting: Any) -> None:
        match greeting:
            case Start() | Resume():
                self._on_handshake(link, greeting)
            case Standby():
                self._on_standby(link, greeting)
            case Query((instance,)):
                _answer(link, Dead((instance,) if self._links.is_dead(instance) else ()))
            case _:
                _answer(link, Close(Reason.PROTOCOL_ERROR, "expected start or resume"))

    def _on_handshake(self, link: Link, greeting: Start | Resume) -> None:
        we_initiated = isinstance(greeting, Resume) and not greeting.from_initiator
        key = link.peer_id, link.peer_instance, greeting.session, we_initiated
        if driver := self.drivers.get(key):
            driver.accepted(link, greeting)
        elif reason := self.endings.reason_for(key):
            _answer(link, Close(reason))
        elif isinstance(greeting, Resume) or self.endings.may_have_taken(greeting):
            _answer(link, Close(Reason.UNKNOWN_STREAM))
        elif link.spoke_at < self.endings.forgotten_until:
            link.drop()  # Rule 20: its retry may have come and gone while this was on its way.
        else:
            peer = self.peer(link.peer_id)
            driver = peer.add_session(
                link.peer_instance, greeting.session, greeting.wrap, initiator=False
            )
            driver.accepted(link, greeting)

    def _on_standby(self, link: Link, greeting: Standby) -> None:
        key = link.peer_id, link.peer_instance, greeting.session, not greeting.from_initiator
        driver = self.drivers.get(key)
        if driver and (resumer := self._peers[driver.peer_id].resumers.get(driver)):
            self._acceptor.release(link)
            resumer.hold(link)
            self._links.tasks.start(self._hold(link, driver, resumer))
        else:
            _answer(link, Close(Reason.UNKNOWN_STREAM))

    async def _hold(self, link: Link, driver: Driver, resumer: Resumer) -> None:
        with contextlib.suppress(OSError, ProtocolError), link.dropped_on_error():
            greeting = await hold_standby(link, driver)
            if not isinstance(greeting, Resume):
                raise ProtocolError("expected resume")
            resumer.unhold(link)
            self._on_handshake(link, greeting)

    # Keeping track

    def _review(self, peer: Peer, driver: Driver | None) -> None:
        if driver and driver.session.phase is Phase.CLOSED:
            self._remove(driver)
        elif driver:
            self._keep(driver)
        self.forget_if_unused(peer)

    def _keep(self, driver: Driver) -> None:
        self.drivers[_key_of(driver)] = driver
        if driver.trusted and driver.link:
            self._acceptor.release(driver.link)
        if driver.streams:
            self._without_streams.pop(driver, None)
        else:
            self._without_streams[driver] = None
            if len(self._without_streams) > MAX_WITHOUT_STREAMS:
                next(iter(self._without_streams)).give_up(Loss(Reason.UNKNOWN_STREAM, False))

    def _remove(self, driver: Driver) -> None:
        key, loss = _key_of(driver), driver.session.loss
        self._without_streams.pop(driver, None)
        self.drivers.pop(key, None)
        reason = loss.reason if loss and not loss.by_peer else Reason.UNKNOWN_STREAM
        self.endings.add(
            key, reason, stranger=not driver.trusted, unconfirmed=driver.is_unconfirmed
        )
        self._waiters.check()

    def _finders(self) -> Iterator[Finder]:
        for peer in self._peers.values():
            yield from filter(None, [*peer.resumers.values(), *peer.openers.values()])

    def _hurry(self) -> None:
        for finder in self._finders():
            finder.hurry()

    def _reconsider(self) -> None:
        for finder in self._finders():
            finder.dialler.update()

    def _for_each(self, action: Callable[[Driver], None]) -> None:
        for driver in list(self.drivers.values()):
            action(driver)


def _answer(link: Link, frame: Close | Dead) -> None:
    link.send([frame])
    link.finish()


def _key_of(driver: Driver) -> Key:
    return driver.peer_id, driver.instance, driver.id, driver.initiator
