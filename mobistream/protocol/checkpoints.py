"""Checkpoints: agreeing on what need not be kept any longer (rules 1 to 3, and 8).

Either end may ask for the next checkpoint. The replier commits it first and the requester second,
so their `acked` ids never differ by more than one. Three ids are then enough to tell which end is
ahead after a break.
"""

from dataclasses import dataclass
from math import inf

from mobistream.protocol.buffers import ReceiveBuffer, SendBuffer
from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.counters import IDS, next_id, unwrap
from mobistream.protocol.frames import Checkpoint, Reply, Request, ResumeState

REQUEST_DELAY = 0.1
START = Checkpoint(0, 0, 0)


@dataclass(slots=True)
class Checkpoints:
    outbox: SendBuffer
    inbox: ReceiveBuffer
    initiator: bool
    wrap: int
    acked: Checkpoint = START
    pend: Checkpoint | None = None
    owes_reply: bool = False
    wanted: int = 0  # a position to cover without delay
    request_at: float = inf
    requested_at: float = 0.0

    def request(self, now: float) -> Request | None:
        """Rule 1: ask once a trigger's worth has gone, or a short timer has fired."""
        cursor, freed = self.outbox.cursor, self.acked.sent
        if cursor == freed or self.pend or self.owes_reply:
            return None
        if cursor - freed < self.outbox.window.step and self.wanted <= freed:
            if self.request_at == inf:
                self.request_at = now + REQUEST_DELAY
            return None
        self.pend = Checkpoint(next_id(self.acked.id), cursor, self.inbox.received)
        self.request_at, self.requested_at = inf, now
        return Request(self.on_wire(self.pend))

    def hurry(self, position: int) -> None:
        self.wanted = max(self.wanted, position)

    def expire(self, now: float) -> None:
        if now >= self.request_at:
            self.request_at = inf
            self.hurry(self.outbox.cursor)

    def on_request(self, theirs: Checkpoint) -> None:
        """Rule 2: the replier commits first."""
        if theirs.id != next_id(self.acked.id) or self.owes_reply:
            raise ProtocolError(f"a request for checkpoint {theirs.id} out of turn")
        if self.pend and self.initiator:
            return  # Rule 3: when requests cross, the initiator's stands.
        received = self.inbox.received
        self._commit(
            Checkpoint(
                theirs.id,
                unwrap(theirs.received, self.wrap, self.acked.sent, self.outbox.cursor),
                unwrap(theirs.sent, self.wrap, received, received),
            )
        )
        self.owes_reply = True

    def reply(self) -> Reply:
        self.owes_reply = False
        return Reply(self.acked.id)

    def on_reply(self, checkpoint_id: int) -> None:
        """Rule 2: the requester commits on the reply."""
        if self.pend is None or checkpoint_id != self.pend.id:
            raise ProtocolError(f"a reply for checkpoint {checkpoint_id}, which was not requested")
        self._commit(self.pend)

    def roll_back(self, peer: ResumeState) -> None:
        """Rule 8: start again from the last acked checkpoint, and skip what the peer has."""
        self.forget_link()
        self.outbox.roll_back()
        self.outbox.skip_to(self.sent_position(peer.received))
        if peer.acked.id == next_id(self.acked.id):
            self._adopt(peer.acked)
        elif peer.acked.id >= IDS:
            raise ProtocolError(f"impossible checkpoint id {peer.acked.id}")
        elif peer.acked.id == self.acked.id and _mirror(peer.acked) != self.on_wire(self.acked):
            raise ProtocolError(f"the two ends disagree about checkpoint {self.acked.id}")

    def forget_link(self) -> None:
        self.pend, self.owes_reply, self.request_at = None, False, inf

    def sent_position(self, position: int) -> int:
        """Make sense of how much the peer says that it has received, on any link so far."""
        return unwrap(position, self.wrap, self.acked.sent, self.outbox.furthest)

    def on_wire(self, checkpoint: Checkpoint) -> Checkpoint:
        wrap = self.wrap
        return Checkpoint(checkpoint.id, checkpoint.sent % wrap, checkpoint.received % wrap)

    def _adopt(self, theirs: Checkpoint) -> None:
        """The peer committed our request, and its reply was lost."""
        sent = unwrap(theirs.received, self.wrap, self.acked.sent, self.outbox.cursor)
        received = unwrap(theirs.sent, self.wrap, self.acked.received, self.inbox.received)
        self._commit(Checkpoint(theirs.id, sent, received))

    def _commit(self, checkpoint: Checkpoint) -> None:
        self.acked, self.pend = checkpoint, None
        self.outbox.free(checkpoint.sent)


def _mirror(checkpoint: Checkpoint) -> Checkpoint:
    return Checkpoint(checkpoint.id, sent=checkpoint.received, received=checkpoint.sent)
