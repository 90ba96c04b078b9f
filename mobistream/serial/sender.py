"""The sending half of the window: numbering packets, and repeating those that were lost."""

from dataclasses import dataclass
from math import inf

from mobistream.serial.estimator import MIN_DATA, Estimator
from mobistream.serial.packets import NUMBERS, OVERHEAD, PART, WINDOW, Kind, Packet


@dataclass(slots=True)
class _Unacked:
    packet: Packet
    left_at: float = 0.0  # when its last byte was last on the line
    repeats: int = 0
    timed_out: bool = False  # so an ack could be for either copy


class Sender:
    def __init__(self, estimator: Estimator) -> None:
        self.stuck_since = inf  # with packets out, and no ack for any
        self._estimator = estimator
        self._acked = 0  # the other end has every packet up to this one
        self._unacked: dict[int, _Unacked] = {}
        self._bytes = 0
        self._to_repeat: dict[int, int] = {}  # each with how much of it has gone already

    @property
    def is_idle(self) -> bool:
        return not self._unacked

    @property
    def has_room(self) -> bool:
        return len(self._unacked) < WINDOW and self._bytes < self._estimator.capacity

    @property
    def owes_repeat(self) -> bool:
        return bool(self._to_repeat)

    @property
    def deadline(self) -> float:
        oldest = self._acked + 1
        if self.is_idle or oldest in self._to_repeat:
            return inf
        return self._unacked[oldest].left_at + self._estimator.timeout

    def send(self, kind: Kind, channel: int, data: bytes, now: float) -> Packet:
        number = self._acked + len(self._unacked) + 1
        self._unacked[number] = unacked = _Unacked(Packet(kind, channel, number % NUMBERS, 0, data))
        self._bytes += len(data) + OVERHEAD
        self.stuck_since = min(self.stuck_since, now)
        return self._leaving(unacked, unacked.packet, now)

    def repeat(self, now: float) -> Packet:
        """A packet that was cut for a cleaner line may never pass whole, so it goes in parts."""
        number = min(self._to_repeat)
        unacked, start = self._unacked[number], self._to_repeat.pop(number)
        packet, whole = unacked.packet, len(unacked.packet.data)
        size = max(min(whole >> (unacked.repeats - 1), 2 * self._estimator.size), MIN_DATA)
        if start or 2 * size <= whole:
            part = PART.pack(start, whole) + packet.data[start : start + size]
            packet = Packet(Kind.PART, packet.channel, packet.seq, 0, part)
            if start + size < whole:
                self._to_repeat[number] = start + size
        return self._leaving(unacked, packet, now)

    def on_ack(self, ack: int, now: float) -> None:
        newest = self._number(ack)
        if newest not in self._unacked:
            return
        done = []
        while self._acked < newest:
            self._acked += 1
            done.append(self._unacked.pop(self._acked))
            self._to_repeat.pop(self._acked, None)
        self._bytes -= sum(len(each.packet.data) + OVERHEAD for each in done)
        self.stuck_since = inf if self.is_idle else now
        last = max(done, key=lambda each: each.left_at)
        if not last.timed_out and not self._crossed_repeat(last, now):
            self._estimator.answered(max(now - last.left_at, 0))

    def on_nak(self, seq: int, now: float) -> None:
        number = self._number(seq)
        if (unacked := self._unacked.get(number)) is None or number in self._to_repeat:
            return
        if not self._crossed_repeat(unacked, now):
            self._estimator.lost()
            self._queue(number, timed_out=False)

    def time_out(self) -> None:
        self._estimator.timed_out()
        self._queue(self._acked + 1, timed_out=True)

    def _crossed_repeat(self, unacked: _Unacked, now: float) -> bool:
        """Must what comes now be about an earlier copy?"""
        return unacked.repeats > 0 and self._estimator.is_too_soon(now - unacked.left_at)

    def _number(self, seq: int) -> int:
        return self._acked + (seq - self._acked) % NUMBERS

    def _queue(self, number: int, *, timed_out: bool) -> None:
        self._to_repeat[number] = 0
        self._unacked[number].repeats += 1
        self._unacked[number].timed_out = timed_out

    def _leaving(self, unacked: _Unacked, packet: Packet, now: float) -> Packet:
        unacked.left_at = now + self._estimator.airtime(len(packet.data))
        self._estimator.sent(len(packet.data))
        return packet
