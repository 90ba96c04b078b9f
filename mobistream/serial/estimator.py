"""What sending has shown of a line: how much to put in a packet, and how long to wait for it."""

from math import exp, inf, sqrt

from mobistream.serial.packets import MAX_DATA, OVERHEAD

MIN_DATA = 24
LONGEST_PACKET = 0.25  # in seconds, as a keystroke may have to wait behind one
MEMORY = 8192  # the bytes over which losses are averaged
ACK_DELAY = 0.04
FIRST_ROUND_TRIP = 1.0
LONGEST_BACKOFF = 4.0
# What may be under way beyond the line's own delay. Repairs need it, and it bounds the queue in a
# radio that is slower than its port.
SLACK = 1.0


class Estimator:
    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.largest = min(int(rate * LONGEST_PACKET), MAX_DATA)
        # A guess at a noisy line, with so little weight that a few packets overrule it.
        self._bytes, self._losses = 256.0, 0.25
        self._round_trip, self._variation = FIRST_ROUND_TRIP, FIRST_ROUND_TRIP / 2
        self._lowest = inf
        self._backoff = 0.0

    @property
    def size(self) -> int:
        """Headers waste OVERHEAD / size, and losses size * loss. This makes their sum least."""
        loss = max(self._losses / self._bytes, 1e-9)
        return max(min(int(sqrt(OVERHEAD / loss)) - OVERHEAD // 2, self.largest), MIN_DATA)

    @property
    def answer_time(self) -> float:
        return self._round_trip + 4 * self._variation + ACK_DELAY

    @property
    def timeout(self) -> float:
        """An ack may also have to wait behind one of the other end's packets."""
        return max(self.answer_time + self.airtime(self.largest), self._backoff)

    @property
    def capacity(self) -> float:
        """How many bytes may await their ack."""
        return self.rate * (SLACK + 2 * min(self._lowest, self._round_trip))

    def is_too_soon(self, wait: float) -> bool:
        """To be the answer to something that left `wait` ago."""
        return wait < self._lowest / 2 < inf

    def airtime(self, size: int) -> float:
        return (size + OVERHEAD) / self.rate

    def sent(self, size: int) -> None:
        kept = exp(-(size + OVERHEAD) / MEMORY)
        self._bytes = self._bytes * kept + size + OVERHEAD
        self._losses *= kept

    def lost(self) -> None:
        self._losses += 1
        self._backoff = 0.0  # the other end is there, and the trouble is noise

    def answered(self, after: float) -> None:
        """The estimator of RFC 6298."""
        if self._lowest == inf:
            self._round_trip, self._variation = after, after / 2
        self._variation += (abs(after - self._round_trip) - self._variation) / 4
        self._round_trip += (after - self._round_trip) / 8
        self._lowest = min(self._lowest, after)
        self._backoff = 0.0

    def timed_out(self) -> None:
        self._backoff = min(2 * self.timeout, LONGEST_BACKOFF)
