"""Runs one session: gives it what links and the clock bring, and carries out what it wants."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mobistream.errors import StreamLost, describe
from mobistream.links.link import Link
from mobistream.links.routes import Path, Route
from mobistream.links.tasks import Timer
from mobistream.protocol.addresses import AddressUpdate
from mobistream.protocol.codec import ProtocolError, VersionMismatch, printable
from mobistream.protocol.frames import Open, Refuse, Resume
from mobistream.protocol.lifecycle import State
from mobistream.protocol.reasons import TRY_AGAIN, Loss, Reason
from mobistream.protocol.session import Session

if TYPE_CHECKING:
    from mobistream.peers.peer import Peer


def _nothing() -> None:
    pass


class Driver:
    def __init__(
        self,
        session: Session[Link],
        peer: "Peer",
        allows: Callable[[str], bool],
        tell_table: Callable[["Driver"], None],
    ) -> None:
        self.session = session
        self.peer = peer
        self.route: Route | None = None  # of the link that we last dialled
        self.cause = ""  # why the last link broke
        # Nobody listens until the stream has opened.
        self.on_input: Callable[[], None] = _nothing  # there may be something to read
        self.on_status: Callable[[], None] = _nothing  # the state or the links have changed
        self.on_progress: Callable[[], None] = _nothing  # anything may have changed
        self.loop = asyncio.get_running_loop()
        self._allows = allows
        self._tell_table = tell_table
        self._timer = Timer(self._expire)
        self._status: tuple[object, ...] = ()
        self._told: AddressUpdate | None = None  # on the current link
        self._dialled: Link | None = None
        self._handshakes = 0
        self._pump_pending = False
        self._error: StreamLost | None = None
        self._waiters: list[tuple[Callable[[], object], asyncio.Future[None]]] = []

    @property
    def path(self) -> Path | None:
        link = self.session.links.current
        return link.path if link else None

    @property
    def undelivered(self) -> int:
        return self.session.outbox.written - self.session.outbox.delivered

    @property
    def error(self) -> StreamLost | None:
        """Why writing has failed. If the peer's end of file is still to be read, reading hasn't."""
        outbox = self.session.outbox
        if outbox.abandoned and not self._error:
            closed = Loss(Reason.PEER_CLOSED, by_peer=True) if self.undelivered else None
            if loss := self.session.loss or closed:
                message = f"lost the stream with {self.peer.name}: {loss}"
                self._error = StreamLost(message, loss.reason, outbox.delivered)
        return self._error

    @property
    def aborted_on_purpose(self) -> bool:
        """By our application, which then needs no error. Any other abort of ours gives a detail."""
        return self.session.loss == Loss(Reason.ABORTED, by_peer=False)

    async def until(self, condition: Callable[[], object]) -> None:
        if not condition():
            waiter = condition, self.loop.create_future()
            self._waiters.append(waiter)
            try:
                await waiter[1]
            finally:
                self._waiters.remove(waiter)

    def abort(self, reason: Reason, detail: str = "") -> None:
        self.session.abort(reason, detail)
        self.pump()

    def probe(self) -> None:
        self.session.probe()
        self.pump()

    def check_access(self) -> None:
        if not self.session.over and not self._allows(self.peer.id):
            self.abort(Reason.NOT_ALLOWED)

    def dialled(self, link: Link, route: Route) -> None:
        self.check_access()
        self.route, self._dialled = route, link
        link.send(self.session.dialled(link, self.loop.time(), link.round_trip))
        self.pump()
        link.attach(self)

    def accepted(self, link: Link, greeting: Open | Resume) -> None:
        """The caller attaches the link, once the application is ready for what follows."""
        self.session.accepted(link, greeting, self.loop.time(), link.round_trip)
        self.pump()

    def shut(self) -> None:
        """Stop for good, whether or not the peer has had our last word."""
        self.session.give_up(Reason.SHUTDOWN)
        self.pump()

    # The links' owner

    def on_frames(self, link: Link, frames: list[Any]) -> None:
        session, control = self.session, [frame for frame in frames if type(frame) is not bytes]
        if control:
            session.liveness.heartbeat = session.terms.idle_time(len(self.peer.drivers))
        session.received(link, frames, self.loop.time())
        for frame in control:
            self._overhear(link, frame)
        self.on_input()
        if control or session.over:
            self.pump()
        else:
            self.pump_soon()

    def on_room(self, link: Link) -> None:
        self.pump()

    def on_broken(self, link: Link, error: Exception) -> None:
        self.cause = describe(error)
        if link is self.session.links.dialled and self.route:
            self.peer.dialler.failures[self.route] = self.cause
        if isinstance(error, ProtocolError):
            mismatch = isinstance(error, VersionMismatch)
            self.session.give_up(Reason.VERSION if mismatch else Reason.PROTOCOL_ERROR, str(error))
        else:
            self.session.broke(link, self.loop.time())
        self.pump()

    # The session's outputs

    def pump(self) -> None:
        """Carry out what the session wants. This follows every input."""
        session, links, self._pump_pending = self.session, self.session.links, False
        if link := links.current:
            link.widen(max(session.inbox.window.size, session.outbox.window.size) // 4)
            self._transmit(link)
        while links.dropped:
            links.dropped.pop().drop()
        self._timer.set(session.deadline)
        liveness = session.liveness
        status = session.state, link, links.dialled, liveness.probing, liveness.silent
        if status != self._status:
            self._status = status
            self._status_changed()
        self.on_progress()
        for condition, future in self._waiters:
            if not future.done() and condition():
                future.set_result(None)

    def pump_soon(self) -> None:
        """The application goes first. If it answers, that pumps too."""
        if not self._pump_pending:
            self._pump_pending = True
            self.loop.call_soon(self._pump_if_pending)

    def _pump_if_pending(self) -> None:
        if self._pump_pending:
            self.pump()

    def _transmit(self, link: Link) -> None:
        session, now = self.session, self.loop.time()
        frames = session.transmit(now, link.room)
        address_update = self.peer.links.monitor.address_update
        fresh_link = session.handshakes != self._handshakes
        if (fresh_link or address_update is not self._told) and not session.over:
            self._told = address_update
            frames.append(address_update)
        while frames:
            link.send(frames)
            frames = session.transmit(now, link.room) if session.outbox.unsent else []

    def _status_changed(self) -> None:
        session, link = self.session, self.session.links.current
        resumed, self._handshakes = session.handshakes != self._handshakes, session.handshakes
        if session.state is State.CLOSED:
            self._timer.cancel()
            if link:
                link.finish()
        self.on_status()
        self._tell_table(self)
        self.peer.review(self)
        if resumed and self.route and link is self._dialled:
            self.peer.reached(self.route)
        if session.links.dialled is None:
            self._dialled = None

    def _overhear(self, link: Link, frame: object) -> None:
        if isinstance(frame, AddressUpdate) and link is self.session.links.current:
            self.peer.told(frame, link.remote)
        elif isinstance(frame, Refuse) and frame.reason in TRY_AGAIN and self.route:
            detail = printable(frame.detail)
            self.peer.refused(self.route, Loss(frame.reason, by_peer=True, detail=detail))

    def _expire(self) -> None:
        if (deadline := self.session.deadline) > (now := self.loop.time()):
            self._timer.set(deadline)
        else:
            self.session.expire(now)
            self.pump()
