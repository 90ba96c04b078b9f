"""An endpoint's streams from their first frame to their last, and the peers that they lead to."""

from collections.abc import Callable
from math import inf

from mobistream.discovery.directory import Directory
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.peers.candidates import Target
from mobistream.peers.driver import Driver
from mobistream.peers.peer import Peer
from mobistream.protocol.lifecycle import State
from mobistream.protocol.parameters import Parameters
from mobistream.protocol.reasons import Reason
from mobistream.protocol.session import Session
from mobistream.protocol.windows import Budget
from mobistream.serial.lines import Lines
from mobistream.settings import Settings
from mobistream.streams.stream import Stream

MAX_REMEMBERED = 4096

# The peer's id is part of the key, so no other identity can reach a stream. Our role is too, as
# an endpoint may open a stream to itself.
Key = tuple[str, bytes, bool]


class Table:
    """A stream is added, is started once it has a handshake, and leaves by itself."""

    def __init__(
        self,
        links: LinkManager,
        lines: Lines,
        directory: Directory,
        settings: Settings,
        name_of: Callable[[str], str],
    ) -> None:
        self.drivers: dict[Key, Driver] = {}  # until CLOSED
        self.streams: dict[Driver, Stream] = {}  # from `start` until the outcome is fixed
        self.finished: dict[Key, Reason] = {}  # after CLOSED: what a late link is told
        self.budget = Budget(settings.window_budget)
        self.name_of = name_of
        self.on_over: Callable[[Driver, Stream | None], None] = lambda driver, stream: None
        self._links = links
        self._directory = directory
        self._settings = settings
        self._peers: dict[Target, Peer] = {}
        self._time_wait: dict[Driver, None] = {}
        links.monitor.on_moved.append(lambda: self._for_each(Driver.pump))
        links.monitor.on_wake.append(lambda: self._for_each(Driver.probe))
        links.monitor.on_event.append(self._hurry)
        self.lines = lines
        lines.on_answer = self._reconsider

    def terms(self, stream: bytes, service: str, *, initiator: bool, wrap: int) -> Parameters:
        instance, settings = self._links.instance, self._settings
        return Parameters(
            stream, service, initiator, wrap, instance, settings.patience, settings.heartbeat
        )

    def add(
        self,
        target: Target,
        terms: Parameters,
        allows: Callable[[str], bool],
        *,
        window: int,
        open_by: float = inf,
    ) -> Driver:
        session = Session[Link].create(
            terms,
            window=window,
            max_window=self._settings.max_window,
            budget=self.budget,
            open_by=open_by,
        )
        driver = Driver(session, self._peer(target), allows, self._review)
        driver.peer.join(driver)
        self.drivers[_key_of(driver)] = driver
        return driver

    def start(self, stream: Stream) -> None:
        """Hand a stream to the application."""
        driver = stream.transport.driver
        self.streams[driver] = stream
        self._review(driver)  # the peer may have done a lot by now
        stream.transport.start()

    def shut(self) -> None:
        self._for_each(Driver.shut)

    # A stream's way through the table

    def _review(self, driver: Driver) -> None:
        session = driver.session
        if session.over:
            self._retire(driver)
        if session.state is State.CLOSED:
            self._remove(driver)
        elif session.terms.peer_instance and not driver.peer.target.instance:
            self._tie(driver, session.terms.peer_instance)

    def _tie(self, driver: Driver, instance: bytes) -> None:
        """The opening was answered, and from now on only that instance will do."""
        opener, driver.peer = driver.peer, self._peer(Target(driver.peer.id, instance))
        driver.peer.join(driver)
        driver.peer.leads.inherit(opener.leads)
        self._leave(opener, driver)
        if driver.route:
            opener.reached(driver.route)

    def _retire(self, driver: Driver) -> None:
        """Its outcome is fixed, and it has only its last word left to say."""
        if stream := self.streams.pop(driver, None):
            stream.transport.note_loss()
        self.on_over(driver, stream)
        self._time_wait[driver] = None
        if len(self._time_wait) > MAX_REMEMBERED:
            next(iter(self._time_wait)).shut()

    def _remove(self, driver: Driver) -> None:
        key, loss = _key_of(driver), driver.session.loss
        self._time_wait.pop(driver, None)
        if self.drivers.pop(key, None) is None:
            return
        self.finished[key] = loss.reason if loss and not loss.by_peer else Reason.UNKNOWN_STREAM
        if len(self.finished) > MAX_REMEMBERED:
            del self.finished[next(iter(self.finished))]
        if driver.session.handshakes == 0:  # for the opener's error, while the peer still knows
            driver.cause = "; ".join(driver.peer.report())
        self._leave(driver.peer, driver)

    # The peers

    def _peer(self, target: Target) -> Peer:
        if target not in self._peers:
            name = self.name_of(target.id)
            self._peers[target] = Peer(target, name, self._links, self.lines, self._directory)
        return self._peers[target]

    def _leave(self, peer: Peer, driver: Driver) -> None:
        peer.leave(driver)
        if not peer.drivers:
            del self._peers[peer.target]

    def _hurry(self) -> None:
        for peer in self._peers.values():
            peer.dialler.hurry()

    def _reconsider(self) -> None:
        for peer in self._peers.values():
            peer.dialler.update()

    def _for_each(self, action: Callable[[Driver], None]) -> None:
        for driver in list(self.drivers.values()):
            action(driver)


def _key_of(driver: Driver) -> Key:
    terms = driver.session.terms
    return driver.peer.id, terms.stream, terms.initiator
