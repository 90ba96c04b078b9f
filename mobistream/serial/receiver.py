"""The receiving half of the window: putting packets in order, and asking for those missing."""

from dataclasses import dataclass
from math import inf

from mobistream.serial.estimator import ACK_DELAY, Estimator
from mobistream.serial.packets import MAX_DATA, NUMBERS, PART, WINDOW, Kind, Packet

UNHEARD_NAKS = 3  # rounds of asking a silent line, before that is left to the sender's timeout


@dataclass(slots=True)
class _Jigsaw:
    """The parts of one packet, which may come from several repeats, and overlap."""

    data: bytearray
    missing: int  # a bit for each byte


class Receiver:
    def __init__(self, estimator: Estimator) -> None:
        self.ack_at = inf
        self.heard_at = -inf
        self._estimator = estimator
        self._received = 0  # every packet up to this one has been passed on
        self._acked = self._newest = 0
        self._early: dict[int, Packet] = {}
        self._jigsaws: dict[int, _Jigsaw] = {}
        self._naked: dict[int, float] = {}  # each with when it was last asked for
        self._naked_again: set[int] = set()
        self._to_nak: set[int] = set()

    @property
    def owes_nak(self) -> bool:
        return bool(self._to_nak)

    @property
    def deadline(self) -> float:
        wait, oldest = self._estimator.answer_time, min(self._holes().values(), default=inf)
        return oldest + wait if oldest < self.heard_at + UNHEARD_NAKS * wait else inf

    def on_packet(self, packet: Packet, now: float) -> list[Packet]:
        """Give the packets that are now in order."""
        if (number := self._awaited(packet.seq)) is None:
            return []
        self._newest = max(self._newest, number)
        if packet.kind is Kind.PART:
            self._on_part(number, packet, now)
        else:
            self._time_repeat(number, now)
            self._keep(number, packet)
        for missing in range(self._received + 1, number):
            if missing not in self._early and missing not in self._naked:
                self._nak(missing, now)
        ready = []
        while self._received + 1 in self._early:
            self._received += 1
            ready.append(self._early.pop(self._received))
        if ready:
            pressing = len(ready) > 1 or self._received - self._acked >= WINDOW // 4
            self.ack_at = min(self.ack_at, now if pressing else now + ACK_DELAY)
        return ready

    def on_damaged(self, seq: int, now: float) -> None:
        if (number := self._awaited(seq)) is not None:
            self._nak(number, now)

    def on_nak(self, now: float) -> None:
        """The other end may have timed out because our last ack was lost.

        All that it repeats is then behind our window, and ignored. Without this ack it would go on
        for ever: the livelock of the original protocol.
        """
        self.ack_at = now

    def expire(self, now: float) -> None:
        """Ask again for what should have come by now."""
        if now >= self.deadline:
            wait = self._estimator.answer_time
            for number, naked_at in self._holes().items():
                if naked_at + wait <= now:
                    self._nak(number, now)

    def prod(self) -> None:
        """Our own packets go unacked, and a nak draws an ack."""
        self._to_nak.add(self._received + 1)

    def take_nak(self) -> int:
        self._to_nak.remove(number := min(self._to_nak))
        return number % NUMBERS

    def take_ack(self) -> int:
        """Every packet carries one."""
        self._acked, self.ack_at = self._received, inf
        return self._received % NUMBERS

    def _awaited(self, seq: int) -> int | None:
        ahead = (seq - self._received) % NUMBERS
        number = self._received + ahead
        return number if 0 < ahead <= WINDOW and number not in self._early else None

    def _holes(self) -> dict[int, float]:
        """Those of `_naked` that surely exist. Noise can look like the header of any other."""
        return {number: at for number, at in self._naked.items() if number <= self._newest}

    def _time_repeat(self, number: int, now: float) -> None:
        """One that is overdue may have waited out a fade, which says nothing of the round trip."""
        wait = now - self._naked.get(number, -inf)
        if wait <= self._estimator.answer_time and number not in self._naked_again:
            self._estimator.answered(wait)

    def _keep(self, number: int, packet: Packet) -> None:
        self._early[number] = packet
        self._jigsaws.pop(number, None)
        self._naked.pop(number, None)
        self._naked_again.discard(number)
        self._to_nak.discard(number)

    def _nak(self, number: int, now: float) -> None:
        if number in self._naked:
            self._naked_again.add(number)
        self._naked[number] = now
        self._to_nak.add(number)

    def _on_part(self, number: int, part: Packet, now: float) -> None:
        if len(part.data) <= PART.size:
            return
        (start, size), data = PART.unpack_from(part.data), part.data[PART.size :]
        end = start + len(data)
        if not end <= size <= MAX_DATA:
            return
        jigsaw = self._jigsaws.setdefault(number, _Jigsaw(bytearray(size), (1 << size) - 1))
        if size != len(jigsaw.data):
            return
        jigsaw.data[start:end] = data
        jigsaw.missing &= ~((1 << end) - (1 << start))
        if not jigsaw.missing:
            self._keep(number, Packet(Kind.DATA, part.channel, part.seq, 0, bytes(jigsaw.data)))
        elif end == size:
            self._nak(number, now)
