"""Sending a session's datagrams ahead of its streams, without starving them."""

from math import inf
from typing import Any

from mobistream.protocol import frames as f
from mobistream.protocol.clock import PeerClock, stamp
from mobistream.protocol.datagrams import Flow
from mobistream.protocol.mux import SHORT, Mux
from mobistream.protocol.pacer import DRAINED, Pacer
from mobistream.protocol.session import LINKED, Session
from mobistream.protocol.stream import StreamState

FRAME_OVERHEAD = 24
BORROWED = 2000  # Flows with little to send may be this far ahead of their share.
# A datagram that seems too large for the path is still tried, in case the path has become faster.
# So much of the time is spent on that.
TRIAL_SHARE = 0.05

FlowFrame = f.Datagram | f.TimeRequest | f.TimeReply


class Flows:
    """Owns the order in which a session's flows send, and its knowledge of the peer's clock.

    The caller sets `clock` before it gives frames or takes any.
    """

    def __init__(self, session: Session[Any], mux: Mux) -> None:
        self.clock = 0.0
        self.peer = PeerClock()
        self.deadline = inf  # By then, `transmit` has a `TimeRequest` to give.
        self._session, self._mux = session, mux
        self._all: dict[StreamState, Flow] = {}
        self._sending: dict[StreamState, None] = {}
        self._untallied: dict[StreamState, None] = {}
        self._unanswered: f.TimeRequest | None = None
        # Beside busy streams, datagrams may send as much as those have sent.
        self._credit, self._cursor = 0.0, session.buffer.cursor
        self._trial_at = -inf

    # Inputs

    def add(self, stream: StreamState, flow: Flow, now: float) -> None:
        if not self._all:
            self._session.note_flows(True, now)
        self._all[stream] = flow
        if flow.counts.transmitted:  # A reload may have come before their tally.
            self._untallied[stream] = None

    def remove(self, stream: StreamState, now: float) -> None:
        for group in self._all, self._sending, self._untallied:
            group.pop(stream, None)
        if not self._all:
            self._session.note_flows(False, now)

    def wrote(self, stream: StreamState) -> None:
        if stream.accepted and (flow := self._all.get(stream)) and flow.outgoing.items:
            self._sending[stream] = None

    def on_frame(self, frame: FlowFrame) -> None:
        match frame:
            case f.Datagram(number) if (stream := self._mux.stream(number)) and stream.flow:
                self.peer.on_datagram(frame.sent_ms, self.clock)
                stream.flow.on_datagram(frame, stream.window.floor)
                self._mux.news[stream] = None
            case f.TimeRequest():
                self._unanswered = frame
            case f.TimeReply():
                self.peer.on_reply(frame, self.clock)
                waiting = (stream for stream, flow in self._all.items() if flow.incoming.items)
                self._mux.news |= dict.fromkeys(waiting)

    # Outputs

    @property
    def has_output(self) -> bool:
        return bool(self._sending)

    @property
    def needs_checkpoint(self) -> bool:
        """Only a checkpoint tells the pacer that datagrams have arrived."""
        pacer = self._session.pacer
        return pacer is not None and pacer.unfreed_beside > DRAINED

    def transmit(self, now: float, link_room: int) -> list[f.Frame]:
        """Give the datagrams that go ahead of the session's next frames, and queue all else."""
        session, links, self.deadline = self._session, self._session.links, inf
        if session.phase not in LINKED or session.loss or links.sending != links.current:
            return []
        if link_room and (request := self._unanswered):
            self._unanswered = None
            session.notify(f.TimeReply(request.clock_ms, stamp(self.clock)))
        if not (self._all and session.pacer):
            return []
        if self.clock >= self.peer.ask_at:
            session.notify(self.peer.ask(self.clock))
        self.deadline = now + self.peer.ask_at - self.clock
        datagrams = [] if links.owes_resume_ok else self._take_turns(session.pacer, now, link_room)
        if self._untallied and (session.is_settled or session.checkpoint_is_due):
            for stream in self._untallied:
                self._mux.tally(stream, self._all[stream].counts.transmitted)
            self._untallied.clear()
        return datagrams

    def _take_turns(self, pacer: Pacer, now: float, link_room: int) -> list[f.Frame]:
        """Busy streams leave the pacer nothing, so datagrams then borrow from its next burst."""
        buffer, frames = self._session.buffer, list[f.Frame]()
        earned, self._cursor = max(buffer.cursor - self._cursor, 0), buffer.cursor
        self._credit = min(self._credit + earned, pacer.burst / 2)
        is_shared = self._mux.has_data or buffer.written - buffer.cursor > DRAINED
        size, room = 0, self._credit if is_shared else pacer.room_beside
        while size < link_room and (stream := self._next_turn(room - size)):
            del self._sending[stream]
            flow = self._all[stream]
            # A larger one would be late, or would make other flows' datagrams late.
            largest = max(pacer.capacity * flow.counts.max_age / min(len(self._all), 2), SHORT)
            if item := flow.next_to_leave(self.clock, largest if now < self._trial_at else inf):
                frames.append(f.Datagram(stream.number, item.sent_ms, item.data))
                size += len(item.data) + FRAME_OVERHEAD
                if len(item.data) > largest:
                    self._trial_at = now + len(item.data) / pacer.capacity / TRIAL_SHARE
                self._untallied[stream] = None
                self.wrote(stream)
            if stream.watched:
                self._mux.news[stream] = None
        if size:
            self._credit -= size * is_shared
            pacer.charge(size, now)
        return frames

    def _next_turn(self, room: float) -> StreamState | None:
        """As in rule 16, a flow with little to send need not wait for the others."""
        waiting = self._sending if room > -BORROWED else {}
        short = (stream for stream in waiting if self._all[stream].outgoing.size <= SHORT)
        return next(short, None) or next(iter(waiting if room > 0 else ()), None)
