"""One end of one session: a pipe of bytes between two instances, over one link after another.

The caller owns the links and the clock. It gives any of these inputs:

    from above         write, flush, cancel, notify, note_flows, close, give_up
    from the network   dialled, accepted, received, broke, probe
    from the clock     expire

and then collects the outputs, in this order:

    1. take `events`, oldest first
    2. send `transmit()` on `link`, and once the phase is CLOSED, close `link`
    3. dial while `wants_link`
    4. call `expire()` at `deadline`
"""

import enum
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Generic

from mobistream.protocol import frames as f
from mobistream.protocol.addresses import AddressUpdate
from mobistream.protocol.checkpoints import Checkpoints
from mobistream.protocol.codec import MAX_ARRAY, MAX_DATA, Chunk, ProtocolError
from mobistream.protocol.handshake import Links, LinkT, Parameters
from mobistream.protocol.liveness import Liveness, RoundTrip
from mobistream.protocol.pacer import FOR_FLOWS, FOR_STREAMS, Pacer, shows_hidden_queue
from mobistream.protocol.rates import Notices
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.saved import SavedCancel, SavedSession
from mobistream.protocol.windows import Window, idle_time

# Rule 9: how much may follow a `resume` before its answer says what the peer really lacks.
EARLY_DATA = 1 << 15


class Lifecycle(enum.IntEnum):
    """A session only moves down this list. A link may break in any state, and changes none."""

    OPEN = enum.auto()
    DRAINING = enum.auto()  # It sends what it was given, and then `close`.
    CLOSING = enum.auto()  # It only says `close`, on each link until it hears one.
    CLOSED = enum.auto()


class Phase(enum.Enum):
    """How things stand with the link. Each change is an event."""

    CONNECTED = enum.auto()
    PROBING = enum.auto()  # There is a hint that the link is dead, so we ping it and dial too.
    SILENT = enum.auto()  # A question went unanswered, so we dial beside it.
    DISCONNECTED = enum.auto()
    RESUMING = enum.auto()  # Our `start` or `resume` awaits its answer.
    CLOSED = enum.auto()


LINKED = Phase.CONNECTED, Phase.PROBING
PRESENT = *LINKED, Phase.RESUMING
ABSENT = Phase.SILENT, Phase.DISCONNECTED


@dataclass(frozen=True, slots=True)
class Resumed:
    """A handshake made this link the current one."""

    link: Any


@dataclass(frozen=True, slots=True)
class Dropped:
    """This link is of no more use, and is to be closed."""

    link: Any


@dataclass(frozen=True, slots=True)
class Cancelled:
    """Rule 19: the data that follows has bytes of these streams, which the peer has given up."""

    streams: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Interrupted:
    """The link was working, and now another is wanted. The new phase follows."""


LinkEvent = Resumed | Dropped | Interrupted | Phase
# Bytes are the peer's data.
SessionEvent = bytes | Cancelled | f.Datagram | f.Notice | LinkEvent


class Session(Generic[LinkT]):
    """Owns the unfreed bytes, the checkpoints, and the choice of the link that carries them."""

    def __init__(self, parameters: Parameters, window: Window) -> None:
        self.state = Lifecycle.OPEN
        self.phase = Phase.DISCONNECTED
        self.loss: Loss | None = None  # This says why it is no longer OPEN.
        self.handshakes = 0
        self._parameters = parameters
        self._window = window  # It limits the bytes that are sent and not yet freed.
        self._checkpoints = Checkpoints(parameters.initiator, parameters.wrap)
        self.buffer = self._checkpoints.buffer
        self.links = Links[LinkT](parameters.initiator)
        self.round_trip = RoundTrip()
        self._liveness = Liveness(parameters.idle_time, self.round_trip)
        self.pacer: Pacer | None = None  # A link has one if it is split, or carries flows.
        self._dialled_split = self._is_split = self._was_queued = self._has_flows = False
        self._heard_ms: int | None = None  # The peer's latest request came then.
        self._notices = Notices()
        self._cancelled: dict[int, int] = {}  # Each stream's frames end at that position.
        self.events: deque[SessionEvent] = deque()
        self._early_limit = 0  # We may send up to this position on an unanswered link.
        # We have sent this far on it, once its `seek` has left.
        self._sent_early: int | None = None
        self._owes_seek = self._said_close = False  # Both are about the present link.
        self._absent_since = self._close_by = self._trim_at = inf
        self._freed_at_trim = 0

    # Inputs from above

    def write(self, chunks: list[Chunk], *, lazily: bool = False) -> None:
        """Bytes written `lazily` start no checkpoint, and are covered by the next that comes."""
        self.buffer.write(chunks)
        if not lazily:
            self._checkpoints.needed = self.buffer.written

    def flush(self) -> None:
        """Have a checkpoint cover what was written, without waiting for the timer."""
        self._checkpoints.wanted = self._checkpoints.needed

    def cancel(self, streams: Mapping[int, int], now: float) -> None:
        """Rule 19. Each stream's frames end within that many bytes after what is written."""
        for number, beyond in streams.items():
            if (end := self.buffer.written + beyond) > self.buffer.freed:
                self._cancelled[number] = end
                self._owes_seek |= end > self.buffer.cursor
        if self.phase is Phase.SILENT:
            self._update(now)

    def notify(self, notice: f.Notice) -> None:
        """Send it on the present link."""
        self._notices.waiting[type(notice)] = notice

    def note_flows(self, has_flows: bool, now: float) -> None:
        """Datagrams go stale in any queue, even TCP's own, so a link that has them is paced."""
        self._has_flows = has_flows
        if self._is_split and self.pacer and self.pacer.capacity < inf:
            self.pacer.bursts = FOR_FLOWS if has_flows else FOR_STREAMS
        else:
            self._pace(self.round_trip.lowest if has_flows or self._is_split else None, now)

    def close(self, loss: Loss, *, drain: bool = False, by: float = inf) -> None:
        """End the session, and try to tell the peer until `by` or the end of our patience."""
        self._close_by = min(self._close_by, by)
        self._end(loss, Lifecycle.DRAINING if drain else Lifecycle.CLOSING)

    def give_up(self, loss: Loss) -> None:
        """End it without waiting to be heard."""
        self._end(loss, Lifecycle.CLOSED)

    # Inputs from the network

    def dialled(
        self, link: LinkT, now: float, round_trip: float, *, split: bool = False
    ) -> f.Start | f.Resume:
        """Rule 4: we made a link to the peer's instance. Send this frame on it first."""
        self.links.dial(link, now, RoundTrip.first(round_trip).timeout)
        self._dialled_split = split
        self._notices.waiting.clear()
        self._checkpoints.forget_link()
        if self.state < Lifecycle.CLOSING:
            self._checkpoints.roll_back()
            limit = self.buffer.cursor + EARLY_DATA
            # If what the peer may have would fill that, nothing new could arrive sooner.
            self._early_limit = limit if self.buffer.furthest < limit else 0
        self._owes_seek, self._sent_early = True, None
        self._update(now)
        parameters, state = self._parameters, self._resume_state(split=split)
        if self.handshakes or not parameters.initiator:
            return f.Resume(parameters.id, parameters.initiator, state)
        return f.Start(parameters.id, parameters.wrap, state)

    def accepted(
        self, link: LinkT, greeting: f.Start | f.Resume, now: float, round_trip: float
    ) -> None:
        """The peer made a link, and named this session in its first frame."""
        try:
            self._shake_hands(link, greeting.state, now, round_trip)
        except ProtocolError as error:
            self.close(Loss.of_error(error))
        self._update(now)

    def received(self, link: LinkT, frames: Sequence[f.Frame], now: float) -> None:
        """Bytes came in. They are a sign of life even if they complete no frame."""
        links = self.links
        for frame in frames:
            try:
                if link == links.current:
                    self._on_frame(frame, now)
                elif link == links.dialled:
                    self._on_answer(link, frame, now)
            except ProtocolError as error:
                self.close(Loss.of_error(error))
        if link == links.current:
            if not frames:
                self._liveness.receiving(now)
            self._liveness.heard(now, awaiting_reply=self._checkpoints.pend is not None)
        if self.phase is not Phase.CONNECTED or links.dropped:
            self._update(now)

    def broke(self, link: LinkT, now: float) -> None:
        if link in (self.links.current, self.links.dialled):
            self.links.drop(link)
            self._update(now)

    def probe(self, now: float) -> None:
        """There is a hint that the link may be dead: the peer has moved, or we have slept."""
        self._liveness.probe()
        self._update(now)

    # Input from the clock

    def expire(self, now: float) -> None:
        if now >= min(self._close_by, self._absent_since + self._parameters.patience):
            self.give_up(Loss(Reason.PATIENCE, by_peer=False))
        if now >= self._trim_at:
            self._trim(now)
        self.links.expire(now)
        self._notices.expire(now)
        self._checkpoints.expire(now)
        self._liveness.expire(now)
        if self.pacer:
            self.pacer.pace(now)
        self._update(now)

    # Outputs

    @property
    def link(self) -> LinkT | None:
        """The link to send on."""
        return self.links.sending

    @property
    def current_link(self) -> LinkT | None:
        """The link that has had its handshake."""
        return None if self.phase is Phase.CLOSED else self.links.current

    @property
    def is_dialling(self) -> bool:
        """Does a `start` or `resume` of ours await its answer?"""
        return self.links.dialled is not None

    @property
    def wants_link(self) -> bool:
        return self.phase not in (Phase.CONNECTED, Phase.CLOSED) and not self.is_dialling

    @property
    def is_settled(self) -> bool:
        """Is the peer known to have all that was written, other than lazily?"""
        return self._checkpoints.needed <= self.buffer.freed

    @property
    def has_cancelled(self) -> bool:
        """Rule 19: are any frames of a cancelled stream unfreed?"""
        return bool(self._cancelled)

    @property
    def was_heard(self) -> bool:
        """Is the peer known to have had anything from us, or to have ended the session itself?"""
        return self.buffer.freed > 0 or bool(self.loss and self.loss.by_peer)

    @property
    def checkpoint_is_due(self) -> bool:
        """May `transmit` give a request or a reply?"""
        checkpoints = self._checkpoints
        return checkpoints.owes_reply or checkpoints.is_due(self.buffer.written, self._window.step)

    @property
    def carried(self) -> int:
        """The bytes that have been written or received."""
        return self.buffer.written + self._checkpoints.received

    @property
    def checkpoint_id(self) -> int:
        return self._checkpoints.acked.id

    @property
    def room(self) -> int:
        """How many more bytes could leave now. Whatever is written beyond that has to wait."""
        return max(self._send_limit - self.buffer.written, 0) if self.state is Lifecycle.OPEN else 0

    @property
    def deadline(self) -> float:
        if self.state is Lifecycle.CLOSED:
            return inf
        deadline = min(
            self._close_by, self.links.answer_by, self._trim_at, self._notices.paused_until
        )
        if self.phase not in LINKED:
            deadline = min(deadline, self._absent_since + self._parameters.patience)
        if self.links.current is None:
            return deadline
        if self.pacer:
            deadline = min(deadline, self.pacer.deadline)
        return min(deadline, self._checkpoints.request_at, self._liveness.deadline)

    def transmit(self, now: float, room: int) -> list[f.Frame]:
        """The next frames for `link`, with at most `room` bytes of data.

        With no room, only what is bounded by our own clock goes out. Answers wait, so a peer that
        asks and never reads can't make the link's queue grow.
        """
        links, liveness, notices = self.links, self._liveness, self._notices
        if links.sending is None:
            return []
        frames: list[f.Frame] = []
        if links.owes_resume_ok:
            links.owes_resume_ok = False
            frames.append(f.ResumeOk(self._resume_state()))
        may_notify = notices.paused_until == inf
        if notices.waiting and may_notify and self.phase is not Phase.SILENT:
            self._send_notices(frames, now)  # First, as they may bear on an open or its answer.
        if sends_data := self.state < Lifecycle.CLOSING and (may_notify or not self._owes_seek):
            self._send_data(frames, now, room)
        if links.current is None:
            return frames
        if sends_data:
            self._send_checkpoint(frames, now, room)
        if self.loss:
            self._send_close(frames, self.loss)
        if liveness.owes_ping and may_notify:
            liveness.pinged(now)
            notices.send(frames, f.Ping(), now)
        if liveness.owes_pong and may_notify and room and not frames:
            notices.send(frames, f.Pong(), now)
        if frames:
            liveness.spoke()
        return frames

    # Reloading

    def save(self, now: float) -> SavedSession:
        """Nothing may be sent on a link after this, or the peer could hear of what it lacks."""
        parameters, checkpoints, buffer = self._parameters, self._checkpoints, self.buffer
        return SavedSession(
            id=parameters.id,
            initiator=parameters.initiator,
            wrap=parameters.wrap,
            patience=float(parameters.patience),
            heartbeat=parameters.heartbeat and float(parameters.heartbeat),
            state=int(self.state),
            loss=self.loss,
            handshakes=self.handshakes,
            numbered=self.links.numbered,
            highest_taken=self.links.highest_taken,
            acked=checkpoints.acked,
            received=checkpoints.received,
            reported=checkpoints.reported,
            needed=checkpoints.needed,
            furthest=buffer.furthest,
            unfreed=buffer.unfreed(),
            absent_for=max(now - self._absent_since, 0.0),
            close_within=self._close_by - now,
            cancelled=tuple(SavedCancel(*each) for each in self._cancelled.items()),
        )

    def restore(self, saved: SavedSession, now: float) -> None:
        """Continue a saved session that had the same id, role and wrap. It then wants a link."""
        self._parameters.patience, self._parameters.heartbeat = saved.patience, saved.heartbeat
        self.loss, self.handshakes = saved.loss, saved.handshakes
        self.links.numbered, self.links.highest_taken = saved.numbered, saved.highest_taken
        checkpoints = self._checkpoints
        checkpoints.acked, checkpoints.received = saved.acked, saved.received
        checkpoints.reported, checkpoints.needed = saved.reported, saved.needed
        self.buffer.restore(saved.acked.sent, saved.furthest, saved.unfreed)
        self._absent_since, self._close_by = now - saved.absent_for, now + saved.close_within
        self._cancelled = {each.number: each.end for each in saved.cancelled}
        self.events += Interrupted(), self.phase
        self.state = Lifecycle(saved.state)
        if self.state < Lifecycle.CLOSING:  # Kept bytes stay charged.
            self._window.restore(saved.furthest - saved.acked.sent, saved.acked.sent)

    # Sending

    @property
    def _send_limit(self) -> int:
        limit = self.buffer.freed + self._window.size
        if self.links.current is None:
            return min(limit, self._early_limit)
        return min(limit, self.pacer.limit) if self.pacer else limit

    def _cancelled_ahead(self) -> tuple[int, ...]:
        return tuple(number for number, end in self._cancelled.items() if end > self.buffer.cursor)

    def _send_seek(self, frames: list[f.Frame], now: float) -> None:
        self._owes_seek = False
        position, streams = self.buffer.cursor % self._parameters.wrap, self._cancelled_ahead()
        for at in range(0, len(streams) or 1, MAX_ARRAY):
            self._notices.send(frames, f.Seek(position, streams[at : at + MAX_ARRAY]), now)

    def _send_notices(self, frames: list[f.Frame], now: float) -> None:
        for notice in self._notices.waiting.values():
            self._notices.send(frames, notice, now)
            self._liveness.notified()
        self._notices.waiting.clear()

    def _send_data(self, frames: list[f.Frame], now: float, room: int) -> None:
        buffer = self.buffer
        if self._owes_seek:
            self._send_seek(frames, now)
        reach = min(buffer.written, self._send_limit, buffer.cursor + min(room, MAX_DATA))
        if reach > buffer.cursor:
            frames += buffer.advance(reach)
            if self.pacer:
                self.pacer.pace(now)
        if self.links.current is None:
            self._sent_early = buffer.cursor

    def _send_checkpoint(self, frames: list[f.Frame], now: float, room: int) -> None:
        checkpoints = self._checkpoints
        if checkpoints.owes_reply and room:
            checkpoints.owes_reply = False
            frames.append(f.Reply(checkpoints.acked.id, self.is_settled, self._heard_ms))
        if checkpoints.is_due(self.buffer.cursor, self._window.step):
            self._liveness.asked(now)
            frames.append(checkpoints.request(now))
        elif checkpoints.request_at == inf and checkpoints.needed > self.buffer.freed:
            checkpoints.start_timer(now)

    def _send_close(self, frames: list[f.Frame], loss: Loss) -> None:
        drained = self.state > Lifecycle.DRAINING or self.buffer.cursor == self.buffer.written
        if drained and not self._said_close:
            self._said_close = True
            # We notice if it goes unheard.
            self._liveness.owes_ping = self.state < Lifecycle.CLOSED
            frames.append(f.Close(loss.reason, loss.detail))

    def _resume_state(self, *, split: bool = False) -> f.ResumeState:
        checkpoints = self._checkpoints
        acked = checkpoints.on_wire(checkpoints.acked)
        received = checkpoints.received % checkpoints.wrap
        offer = self._parameters.offer()
        return f.ResumeState(self.links.next_number(), acked, received, *offer, split)

    # Receiving

    def _on_answer(self, link: LinkT, frame: f.Frame, now: float) -> None:
        links = self.links
        if isinstance(frame, f.ResumeOk):
            answered_at = min(now, links.answer_by)  # If it seems later, we were not running.
            self._shake_hands(link, frame.state, now, answered_at - links.dialled_at)
            return
        if isinstance(frame, f.Ping | f.Pong):  # It is left over from the link's time on standby.
            return
        links.drop(link)
        if not isinstance(frame, f.Close):
            self.give_up(Loss.of_error(f"{type(frame).__name__} instead of an answer"))
        elif links.current is None:
            self.give_up(Loss.told(frame.reason, frame.detail))

    def _shake_hands(self, link: LinkT, peer: f.ResumeState, now: float, round_trip: float) -> None:
        if not self.links.is_fresh(peer.number) or self.state is Lifecycle.CLOSED:
            self.links.drop(link)
            return
        # The peer may count what we sent early, even if another link has carried us meanwhile.
        sent_early = self._sent_early if link == self.links.dialled else None
        self._is_split = self._dialled_split if link == self.links.dialled else peer.split
        self.links.take(link, peer.number)
        self.handshakes += 1
        self.events.append(Resumed(link))
        self._parameters.settle(peer)
        self.round_trip = RoundTrip.first(round_trip)
        self._liveness = Liveness(self._parameters.idle_time, self.round_trip)
        self._liveness.heard(now)
        self._said_close = False
        self._checkpoints.forget_link()
        if self.state < Lifecycle.CLOSING:
            self._checkpoints.take_state(peer, at_least=sent_early or 0)
            self._pace(round_trip if self._is_split or self._has_flows else None, now)
            self._owes_seek = self.buffer.cursor != sent_early or bool(self._cancelled_ahead())
            self._on_commit(now)
        elif sent_early is None:
            self.buffer.roll_back()  # This link will carry no data.

    def _on_frame(self, frame: f.Frame, now: float) -> None:
        checkpoints = self._checkpoints
        match frame:
            case bytes() if frame and self.state < Lifecycle.CLOSING:
                self._liveness.receiving(now)
                if (data := checkpoints.on_data(frame)) and self.state is Lifecycle.OPEN:
                    self.events.append(data)
            case f.Datagram() if f.DATAGRAMS in self._parameters.agreed:
                self._liveness.receiving(now)
                if self.state is Lifecycle.OPEN:
                    self.events.append(frame)
            case f.Close(reason, detail):
                self.give_up(Loss.told(reason, detail))
            case _ if self.state >= Lifecycle.CLOSING:
                self._liveness.owes_pong |= isinstance(frame, f.Ping)
            case f.Request(checkpoint):
                checkpoints.on_request(checkpoint)
                self._heard_ms = round(1000 * now) if f.PACING in self._parameters.agreed else None
                if self.pacer:
                    # Its next request frees our bytes too, and ours could cost it a round.
                    checkpoints.postpone(now + self.round_trip.timeout)
                self._on_commit(now)
            case f.Reply(checkpoint_id, idle, heard_ms):
                freed, round_trip = self.buffer.freed, now - checkpoints.requested_at
                checkpoints.on_reply(checkpoint_id)
                self._on_reply(self.buffer.freed - freed, round_trip, heard_ms, now)
                self._liveness.replied(round_trip, idle=idle)
                self._on_commit(now)
            case _:
                self._on_notice(frame, now)

    def _on_notice(self, frame: f.Frame, now: float) -> None:
        self._notices.on_received(now)
        match frame:
            case f.Seek(position, cancelled):
                self._checkpoints.on_seek(position)
                if cancelled:
                    self.events.append(Cancelled(cancelled))
            case f.Ping():
                self._liveness.owes_pong = True
            case f.Pong():
                pass
            case AddressUpdate() | f.Query() | f.Dead():
                self.events.append(frame)
            case f.Summary() | f.Entries() | f.Next() if f.ROSTER in self._parameters.extensions:
                self.events.append(frame)
            case f.Punch() if f.PUNCH in self._parameters.extensions:
                self.events.append(frame)
            case f.TimeRequest() | f.TimeReply() if f.DATAGRAMS in self._parameters.agreed:
                self.events.append(frame)
            case _:
                name = type(frame).__name__ if frame else "empty data"
                raise ProtocolError(f"{name} in the middle of a link")

    def _on_reply(self, covered: int, round_trip: float, heard_ms: int | None, now: float) -> None:
        is_queued = shows_hidden_queue(covered, round_trip, self.round_trip.lowest)
        if self.pacer:
            self.pacer.on_reply(covered, round_trip, heard_ms, now)
        elif is_queued and self._was_queued:
            self._is_split = True
            self._pace(self.round_trip.lowest, now)
        self._was_queued = is_queued

    def _pace(self, round_trip: float | None, now: float) -> None:
        """An older peer's replies don't tell its own queue from ours, and would starve us."""
        self.pacer, self._checkpoints.largest_step, self._was_queued = None, inf, False
        if round_trip is not None and f.PACING in self._parameters.agreed:
            bursts = FOR_FLOWS if self._has_flows else FOR_STREAMS
            self.pacer = Pacer(self._checkpoints, bursts, round_trip, now)

    def _on_commit(self, now: float) -> None:
        window, round_trip = self._window, self.round_trip.latest
        if self._cancelled:
            freed = self.buffer.freed
            self._cancelled = {each: end for each, end in self._cancelled.items() if end > freed}
        # A byte waits for the checkpoint under way, and then for its own.
        window.slide(self.buffer.freed, now, 2 * round_trip)
        if self.pacer:
            self.pacer.pace(now)
        if self._trim_at == inf and window.size > window.floor:
            self._trim_at, self._freed_at_trim = now + idle_time(round_trip), self.buffer.freed

    def _trim(self, now: float) -> None:
        """Give the budget back what an idle window holds. Kept bytes stay charged."""
        buffer, window = self.buffer, self._window
        if idle := buffer.freed - self._freed_at_trim < window.floor:
            window.shrink(min(buffer.furthest - buffer.freed, window.size))
        self._trim_at = inf
        if self.links.current is not None or not idle:
            self._on_commit(now)

    # The life cycle

    @property
    def _link_holds_given_up_bytes(self) -> bool:
        given_up = self.has_cancelled or (self.state >= Lifecycle.CLOSING and not self.is_settled)
        return given_up and self.buffer.cursor > self.buffer.freed

    def _end(self, loss: Loss, state: Lifecycle) -> None:
        if state <= self.state:
            return
        self.state, self.loss = state, self.loss or loss
        if state >= Lifecycle.CLOSING:
            self.buffer.discard()
            self._checkpoints.forget_link()
            self._window.close()
        if state is Lifecycle.CLOSED:
            self.links.drop(self.links.dialled)
            self._enter(Phase.CLOSED)

    def _update(self, now: float) -> None:
        links, liveness = self.links, self._liveness
        if liveness.silent and self._link_holds_given_up_bytes:
            links.drop(links.current)  # Rule 19: TCP would deliver them when the path is back.
        if self.state is Lifecycle.CLOSED:
            phase = Phase.CLOSED
        elif links.current is None:
            phase = Phase.DISCONNECTED if links.dialled is None else Phase.RESUMING
        elif liveness.probing:
            phase = Phase.SILENT if liveness.silent else Phase.PROBING
        else:
            phase = Phase.CONNECTED
        self._absent_since = inf if phase in LINKED else min(self._absent_since, now)
        self._enter(phase)

    def _enter(self, phase: Phase) -> None:
        self.events += map(Dropped, self.links.dropped)
        self.links.dropped.clear()
        if phase is not self.phase:
            if self.phase is Phase.CONNECTED and phase in (Phase.PROBING, *ABSENT):
                self.events.append(Interrupted())
            self.phase = phase
            self.events.append(phase)
