"""One end of one stream: the parts of the protocol, joined.

The caller owns the links and the clock. It gives any of these inputs:

    from the application   write, write_eof, flush, close, abort, give_up, read
    from the network       dialled, accepted, received, broke, doubt
    from the clock         expire

and then collects the outputs, in this order:

    1. `transmit()` until it gives nothing, sending the frames on `links.current`
    2. close each of `links.dropped`, and once `state` is CLOSED, `links.current` too
    3. dial while `wants_link`
    4. call `expire()` at `deadline`

While `state` is OPENING, the application may only abort or give up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Generic

from mobistream.protocol import frames as f
from mobistream.protocol.addresses import AddressUpdate
from mobistream.protocol.buffers import ReceiveBuffer, SendBuffer
from mobistream.protocol.checkpoints import Checkpoints
from mobistream.protocol.codec import MAX_DATA, ProtocolError, printable
from mobistream.protocol.counters import largest_window, unwrap
from mobistream.protocol.lifecycle import OVER, Event, State, after
from mobistream.protocol.liveness import Liveness, RoundTrip
from mobistream.protocol.parameters import Parameters, milliseconds
from mobistream.protocol.reasons import TRY_AGAIN, Loss, Reason
from mobistream.protocol.resume import Link, Links, Phase
from mobistream.protocol.windows import Budget, Window


@dataclass(slots=True)
class Session(Generic[Link]):
    terms: Parameters
    outbox: SendBuffer
    inbox: ReceiveBuffer
    checkpoints: Checkpoints
    links: Links[Link]
    liveness: Liveness
    open_by: float  # infinite once the opening is answered
    state: State = State.OPENING
    loss: Loss | None = None
    handshakes: int = 0
    _absent_since: float = inf
    _told_stop: bool = False  # on this link
    _told_last_word: bool = False  # on this link

    @classmethod
    def create(
        cls, terms: Parameters, *, window: int, max_window: int, budget: Budget, open_by: float
    ) -> "Session[Link]":
        ceiling = min(max_window, largest_window(terms.wrap))
        outbox = SendBuffer(Window(min(window, ceiling), ceiling, budget))
        inbox = ReceiveBuffer(Window(min(window, ceiling), ceiling, budget))
        checkpoints = Checkpoints(outbox, inbox, terms.initiator, terms.wrap)
        liveness = Liveness(terms.idle_time(), RoundTrip())
        return cls(terms, outbox, inbox, checkpoints, Links(terms.initiator), liveness, open_by)

    # Inputs from the application

    def write(self, data: bytes) -> None:
        self.outbox.write(data)

    def write_eof(self) -> None:
        self.outbox.ended = True
        self.checkpoints.hurry(self.outbox.written + 1)
        self._happened(Event.OUTPUT_ENDED)

    def flush(self) -> None:
        """Have a checkpoint cover all that was written, without waiting for the timer."""
        self.checkpoints.hurry(self.outbox.written)

    def close(self) -> None:
        self.write_eof()
        self.inbox.stop()
        self._happened(Event.INPUT_ENDED)

    def abort(self, reason: Reason, detail: str = "") -> None:
        never_introduced = self.state is State.OPENING and not self.links.numbered
        event = Event.GONE if never_introduced else Event.ABORTED
        self._lose(Loss(reason, by_peer=False, detail=detail), event)

    def give_up(self, reason: Reason, detail: str = "") -> None:
        """Abort without waiting to be heard: we are leaving, or the peer can't be talked to."""
        self._lose(Loss(reason, by_peer=False, detail=detail), Event.GONE)

    def read(self, now: float) -> bytes:
        data = self.inbox.read()
        self.inbox.window.slide(self.inbox.consumed, now, self.liveness.round_trip.lowest)
        return data

    # Inputs from the network

    def dialled(self, link: Link, now: float, round_trip: float) -> list[f.Frame]:
        """Rule 4: we made a link to the peer's key. Send these frames on it."""
        self.links.dial(link, now, RoundTrip.first(round_trip).timeout)
        self._mind_absence(now)
        terms, standing = self.terms, self._standing()
        greeting: f.Frame = (
            f.Open(terms.stream, terms.service, terms.wrap, standing)
            if self.state is State.OPENING
            else f.Resume(
                terms.stream, terms.service, terms.initiator, terms.peer_instance, standing
            )
        )
        # With credit in hand, the peer can send data right behind its answer.
        self.inbox.granted = None
        return [greeting, *self._credit()]

    def accepted(
        self, link: Link, greeting: f.Open | f.Resume, now: float, round_trip: float
    ) -> None:
        """The peer made a link, and named this stream in its first frame."""
        try:
            self._shake_hands(link, greeting.standing, now, round_trip)
        except ProtocolError as error:
            self.abort(Reason.PROTOCOL_ERROR, str(error))
        self._mind_absence(now)

    def received(self, link: Link, frames: Sequence[f.Frame], now: float) -> None:
        """Bytes came in. They are a sign of life even if they complete no frame."""
        for frame in frames:
            try:
                if link == self.links.current:
                    self._on_frame(frame, now)
                elif link == self.links.dialled:
                    self._on_answer(link, frame, now)
            except ProtocolError as error:
                self.abort(Reason.PROTOCOL_ERROR, str(error))
        if link == self.links.current:
            if not frames:
                self.liveness.receiving(now)
            self.liveness.heard(now, awaiting_reply=self.checkpoints.pend is not None)
        self._mind_absence(now)

    def broke(self, link: Link, now: float) -> None:
        if link in (self.links.current, self.links.dialled):
            self.links.drop(link)
            self._mind_absence(now)

    def probe(self) -> None:
        """There is a hint that the link may be dead: the peer has moved, or we have slept."""
        self.liveness.probe()

    # Input from the clock

    def expire(self, now: float) -> None:
        if now >= self.give_up_at:
            self.give_up(Reason.PATIENCE)
        self.links.expire(now)
        self.checkpoints.expire(now)
        self.liveness.expire(now)
        self._mind_absence(now)

    # Outputs

    @property
    def over(self) -> bool:
        """Is the outcome fixed? Unless there is a `loss`, the stream ended in good order."""
        return self.state in OVER

    @property
    def phase(self) -> Phase:
        return self.links.phase(self.liveness.probing)

    @property
    def connected(self) -> bool:
        return self.links.current is not None and not self.liveness.silent

    @property
    def wants_link(self) -> bool:
        links = self.links
        lacking = links.current is None or self.liveness.probing
        return lacking and links.dialled is None and self.state is not State.CLOSED

    @property
    def give_up_at(self) -> float:
        if self.state is State.OPENING:
            return self.open_by
        return min(self.open_by, self._absent_since + self.terms.patience)

    @property
    def deadline(self) -> float:
        if self.state is State.CLOSED:
            return inf
        if self.links.current is None:
            return min(self.give_up_at, self.links.answer_by)
        return min(
            self.give_up_at,
            self.links.answer_by,
            self.checkpoints.request_at,
            self.liveness.deadline,
        )

    def transmit(self, now: float, room: int) -> list[f.Frame]:
        """The next frames for the current link, with at most `room` bytes of data.

        With no room, only what is bounded by our own clock goes out. Answers wait, so a peer that
        asks and never reads can't make the link's queue grow.
        """
        if self.links.current is None:
            return []
        frames: list[f.Frame] = []
        if self.links.owes_resume_ok:
            self.links.owes_resume_ok = False
            frames.append(f.ResumeOk(self._standing()))
        if self.inbox.stopped_at is not None and not self._told_stop:
            # It goes before any checkpoint, which could count discarded bytes as received.
            self._told_stop = True
            frames.append(f.Stop(self.inbox.stopped_at % self.terms.wrap))
        if self.checkpoints.owes_reply and (room or self.over):
            frames.append(self.checkpoints.reply())
        frames += self._last_word() if self.over else self._flow(now, room)
        if self.liveness.owes_ping:
            self.liveness.pinged(now)
            frames.append(f.Ping())
        if self.liveness.owes_pong and room and not frames:
            frames.append(f.Pong())
        if frames:
            self.liveness.spoke()
        return frames

    # Sending

    def _flow(self, now: float, room: int) -> list[f.Frame]:
        frames = self._credit() if room else []
        if data := self.outbox.take(min(room, MAX_DATA)):
            frames.append(data)
        if self.outbox.take_eof():
            frames.append(f.Eof())
        if request := self.checkpoints.request(now):
            self.liveness.asked(now)
            frames.append(request)
        return frames

    def _credit(self) -> list[f.Frame]:
        limit = self.inbox.grant()
        return [] if limit is None else [f.Credit(limit % self.terms.wrap)]

    def _last_word(self) -> list[f.Frame]:
        if self._told_last_word:
            return []
        self._told_last_word = True
        self.liveness.owes_ping = self.state is State.TIME_WAIT  # to notice if it goes unheard
        loss, received = self.loss, self.inbox.received % self.terms.wrap
        return [f.Abort(loss.reason, loss.detail, received) if loss else f.Closed()]

    def _standing(self) -> f.ResumeState:
        terms, stopped_at = self.terms, self.inbox.stopped_at
        return f.ResumeState(
            terms.instance,
            self.links.next_number(),
            self.checkpoints.on_wire(self.checkpoints.acked),
            self.inbox.received % terms.wrap,
            None if stopped_at is None else stopped_at % terms.wrap,
            milliseconds(terms.patience),
            None if terms.heartbeat is None else milliseconds(terms.heartbeat),
        )

    # Receiving

    def _on_answer(self, link: Link, frame: f.Frame, now: float) -> None:
        if isinstance(frame, f.ResumeOk):
            answered_at = min(now, self.links.answer_by)  # any later, and we were not running
            self._shake_hands(link, frame.standing, now, answered_at - self.links.dialled_at)
            return
        self.links.drop(link)
        if not isinstance(frame, f.Refuse):
            self.give_up(Reason.PROTOCOL_ERROR, f"{type(frame).__name__} instead of an answer")
        elif self.links.current is None and (
            frame.reason not in TRY_AGAIN or (self.over and self.terms.peer_instance is None)
        ):
            self._lose(Loss(frame.reason, by_peer=True, detail=printable(frame.detail)), Event.GONE)

    def _shake_hands(self, link: Link, peer: f.ResumeState, now: float, round_trip: float) -> None:
        stranger = self.terms.peer_instance not in (None, peer.instance)
        if stranger or not self.links.is_fresh(peer.number) or self.state is State.CLOSED:
            self.links.drop(link)
            return
        self.links.take(link, peer.number)
        self.handshakes += 1
        self.open_by = inf
        self.terms.settle(peer)
        self.liveness = Liveness(self.terms.idle_time(), RoundTrip.first(round_trip))
        self.liveness.heard(now)
        self.inbox.granted = None
        self._told_stop = self._told_last_word = False
        self._happened(Event.ANSWERED)
        if self.over:
            self.checkpoints.forget_link()
            return
        if peer.stopped_at is not None:
            self._on_stop(peer.stopped_at)
        self.checkpoints.roll_back(peer)
        self._on_commit(now)

    def _on_frame(self, frame: f.Frame, now: float) -> None:
        match frame:
            case bytes() if not self.over:
                self.liveness.receiving(now)
                self.inbox.receive(frame)
            case f.Ping():
                self.liveness.owes_pong = True
            case f.Abort(reason, detail, received):
                if not self.outbox.abandoned and reason is not Reason.PROTOCOL_ERROR:
                    self.outbox.abandon(self.checkpoints.sent_position(received))
                self._lose(Loss(reason, by_peer=True, detail=printable(detail)), Event.GONE)
            case f.Closed():
                self._on_closed()
            case _ if self.over:
                pass
            case f.Credit(limit):
                self._on_credit(limit)
            case f.Request(checkpoint):
                self.checkpoints.on_request(checkpoint)
                self._on_commit(now)
            case f.Reply(checkpoint_id):
                self.checkpoints.on_reply(checkpoint_id)
                self.liveness.round_trip.add(now - self.checkpoints.requested_at)
                self._on_commit(now)
            case f.Eof():
                self.inbox.receive_eof()
                self._happened(Event.INPUT_ENDED)
            case f.Stop(received):
                self._on_stop(received)
            case f.Pong() | AddressUpdate():
                pass
            case _:
                raise ProtocolError(f"{type(frame).__name__} in the middle of a link")

    def _on_credit(self, limit: int) -> None:
        """Rule 9. Credit never lies behind the cursor, unless that has passed end of file."""
        cursor, wrap = self.outbox.cursor, self.terms.wrap
        if cursor <= self.outbox.written and not self.outbox.abandoned:
            self.outbox.limit = unwrap(limit, wrap, cursor, cursor + largest_window(wrap))

    def _on_commit(self, now: float) -> None:
        self.outbox.window.slide(self.outbox.freed, now, self.liveness.round_trip.lowest)
        if self.outbox.eof_acked:
            self._happened(Event.OUTPUT_SETTLED)

    def _on_stop(self, received: int) -> None:
        if not self.outbox.abandoned:
            self.outbox.abandon(self.checkpoints.sent_position(received))
            self._happened(Event.OUTPUT_ENDED)
            self._happened(Event.OUTPUT_SETTLED)

    def _on_closed(self) -> None:
        """The peer has all of our output, so this stands for any reply that was lost."""
        if self.outbox.eof_sent:
            self.outbox.abandon(self.outbox.written)
            self._happened(Event.OUTPUT_SETTLED)
        self.give_up(Reason.PROTOCOL_ERROR, "closed before end of file")  # no loss if we are done

    # The life cycle

    def _lose(self, loss: Loss, event: Event) -> None:
        """End the stream now. That is a loss unless the outcome was fixed already."""
        if not self.over:
            self.loss = loss
        self._happened(event)

    def _happened(self, event: Event) -> None:
        self.state = after(self.state, event)
        if self.over:
            self.outbox.abandon(self.outbox.delivered)
            self.inbox.window.repay()
        if self.state is State.CLOSED:
            self.links.drop(self.links.dialled)

    def _mind_absence(self, now: float) -> None:
        self._absent_since = inf if self.connected else min(self._absent_since, now)
