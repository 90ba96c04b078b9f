"""Checkpoints: agreeing on what need not be kept any longer (rules 1 to 3, and 8 to 10).

Either end may ask for the next checkpoint. The replier commits it first and the requester second,
so their `acked` ids never differ by more than one. Three ids are then enough to tell which end is
ahead after a break.

On the wire, positions are modulo `wrap`. Inside an end, they are true counts from the start of the
session. No buffer spans `wrap` positions, so within a known range a position has only one meaning.
"""

from dataclasses import dataclass, field
from math import inf

from mobistream.protocol.buffers import SendBuffer
from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.frames import Checkpoint, Request, ResumeState

IDS = 3
REQUEST_DELAY = 0.1
START = Checkpoint(0, 0, 0)


def next_id(checkpoint_id: int) -> int:
    return (checkpoint_id + 1) % IDS


def largest_window(wrap: int) -> int:
    """Rule 10: with no more than this unfreed, no range of positions holds `wrap` of them."""
    return wrap - 1


def unwrap(position: int, wrap: int, lowest: int, highest: int) -> int:
    """The true count from `lowest` to `highest` that `position` stands for."""
    count = lowest + (position - lowest) % wrap
    if position >= wrap or count > highest:
        raise ProtocolError(
            f"impossible position {position}: expected {lowest} to {highest}, modulo {wrap}"
        )
    return count


@dataclass(slots=True)
class Checkpoints:
    """Owns the positions of both directions, and the bytes that are not yet freed."""

    initiator: bool
    wrap: int
    buffer: SendBuffer = field(default_factory=SendBuffer)
    received: int = 0  # It never rolls back.
    incoming: int | None = None  # The next byte on this link has this position, once we are told.
    reported: int = 0  # The peer said in its last handshake that it had received this much.
    acked: Checkpoint = START
    pend: Checkpoint | None = None
    owes_reply: bool = False
    needed: int = 0  # A checkpoint must cover this position soon.
    wanted: int = 0  # A checkpoint must cover this position without delay.
    largest_step: float = inf
    request_at: float = inf
    requested_at: float = 0.0
    _postponed_until: float = 0.0

    # Receiving

    def on_seek(self, position: int) -> None:
        """Rule 9: the peer's data goes on from here, which may be a part that we have."""
        lowest = max(self.received - largest_window(self.wrap), 0)
        self.incoming = unwrap(position, self.wrap, lowest, self.received)

    def on_data(self, data: bytes) -> bytes:
        """Rule 9: give the part that is new."""
        if self.incoming is None:
            raise ProtocolError("data before seek")
        repeated = self.received - self.incoming
        self.incoming += len(data)
        if self.incoming > self.received:
            self.received = self.incoming
        return data[repeated:]

    # Checkpoints

    def is_due(self, cursor: int, step: int) -> bool:
        """Rule 1: ask once a step's worth has gone, or a short timer has fired."""
        unfreed = cursor - self.acked.sent
        if not unfreed or self.pend or self.owes_reply:
            return False
        return unfreed >= min(step, self.largest_step) or self.wanted > self.acked.sent

    def request(self, now: float) -> Request:
        received = max(self.incoming or 0, self.acked.received)
        self.pend = Checkpoint(next_id(self.acked.id), self.buffer.cursor, received)
        self.request_at, self.requested_at = inf, now
        return Request(self.on_wire(self.pend))

    def start_timer(self, now: float) -> None:
        if self.needed > self.wanted and not self.pend:
            self.request_at = max(now + REQUEST_DELAY, self._postponed_until)

    def postpone(self, until: float) -> None:
        """The timer asks for no checkpoint before then."""
        self.request_at, self._postponed_until = inf, until

    def expire(self, now: float) -> None:
        if now >= self.request_at:
            self.request_at, self.wanted = inf, self.needed

    def on_request(self, theirs: Checkpoint) -> None:
        """Rule 2: the replier commits first."""
        if theirs.id != next_id(self.acked.id) or self.owes_reply or self.incoming is None:
            raise ProtocolError(f"a request for checkpoint {theirs.id} out of turn")
        if self.pend and self.initiator:
            return  # Rule 3: when requests cross, the initiator's stands.
        self._commit_theirs(theirs, max(self.incoming, self.acked.received), self.incoming)
        self.owes_reply = True

    def on_reply(self, checkpoint_id: int) -> None:
        """Rule 2: the requester commits on the reply."""
        if self.pend is None or checkpoint_id != self.pend.id:
            raise ProtocolError(f"a reply for checkpoint {checkpoint_id}, which was not requested")
        self._commit(self.pend)

    # Changing links

    def forget_link(self) -> None:
        self.pend, self.owes_reply, self.request_at, self.incoming = None, False, inf, None

    def roll_back(self) -> None:
        """Rule 8: start again from the last acked checkpoint, and skip what the peer has."""
        self.buffer.roll_back()
        self.buffer.advance(max(self.reported, self.acked.sent))

    def take_state(self, peer: ResumeState, *, at_least: int) -> None:
        """Rule 8. `at_least` is how far we have sent on this very link already."""
        self.reported = unwrap(peer.received, self.wrap, self.acked.sent, self.buffer.furthest)
        self.roll_back()
        self.buffer.advance(max(self.buffer.cursor, at_least))
        if peer.acked.id == next_id(self.acked.id):  # Its reply to our request was lost.
            self._commit_theirs(peer.acked, self.acked.received, self.received)
        elif peer.acked.id >= IDS:
            raise ProtocolError(f"impossible checkpoint id {peer.acked.id}")
        elif peer.acked.id == self.acked.id and _mirror(peer.acked) != self.on_wire(self.acked):
            raise ProtocolError(f"the two ends disagree about checkpoint {self.acked.id}")

    def on_wire(self, checkpoint: Checkpoint) -> Checkpoint:
        wrap = self.wrap
        return Checkpoint(checkpoint.id, checkpoint.sent % wrap, checkpoint.received % wrap)

    def _commit_theirs(self, theirs: Checkpoint, least_received: int, most_received: int) -> None:
        sent = unwrap(theirs.received, self.wrap, self.acked.sent, self.buffer.cursor)
        received = unwrap(theirs.sent, self.wrap, least_received, most_received)
        self._commit(Checkpoint(theirs.id, sent, received))

    def _commit(self, checkpoint: Checkpoint) -> None:
        self.acked, self.pend = checkpoint, None
        self.buffer.free(checkpoint.sent)


def _mirror(checkpoint: Checkpoint) -> Checkpoint:
    return Checkpoint(checkpoint.id, sent=checkpoint.received, received=checkpoint.sent)
