"""Telling how late a datagram is, without a clock that both ends share.

Our clock, less the time in a frame of the peer's, is that frame's *transit*: its delay, plus the
difference of the two clocks. A datagram is late by as much as its transit exceeds the usual one.
Datagrams can't show what is usual, as an outage delays many in a row. So we ask for the peer's
time, once after another, and an outage delays only one answer. All clocks here count sleep, and go
on through a reload.
"""

from collections import deque
from math import inf
from typing import NamedTuple

from mobistream.protocol.frames import TimeReply, TimeRequest

DRIFT = 2e-4  # Quartz clocks differ by less than this.
ROUNDING = 0.001
REFRESH_AFTER = 120.0
# While all datagrams are late by this share of their `max_age`, we ask this often.
DOUBTFUL_SHARE, DOUBTING_GAP = 0.8, 1.0
# A new link's delay counts as usual once so many answers agree, and a rise on one link after more.
FIRST_SAMPLES, LASTING_SAMPLES = 3, 16


def stamp(clock: float) -> int:
    return max(round(1000 * clock), 0)


class Sample(NamedTuple):
    transit: float
    taken_at: float

    def least_at(self, clock: float) -> float:
        return self.transit - DRIFT * (clock - self.taken_at)

    def most_at(self, clock: float) -> float:
        return self.transit + DRIFT * (clock - self.taken_at)


class PeerClock:
    """Owns the usual transit of one session's frames from the peer."""

    def __init__(self) -> None:
        self.ask_at = -inf
        self._usual: Sample | None = None
        self._samples = deque[Sample](maxlen=LASTING_SAMPLES)  # These are of the present link.
        self._asked_at: float | None = None  # Our unanswered request left then.
        self._late_since = inf

    @property
    def is_known(self) -> bool:
        return self._usual is not None

    def on_new_link(self) -> None:
        self._samples.clear()
        self._asked_at, self.ask_at = None, -inf

    def ask(self, clock: float) -> TimeRequest:
        self._asked_at, self.ask_at = clock, inf
        return TimeRequest(stamp(clock))

    def on_reply(self, frame: TimeReply, clock: float) -> None:
        if (asked_at := self._asked_at) is None or frame.request_ms != stamp(asked_at):
            return
        # The peer read its clock after we had asked. A lower transit is from before it stood still.
        floor = Sample(asked_at - frame.clock_ms / 1000, clock)
        if self._usual is None or self._usual.most_at(clock) < floor.transit - ROUNDING:
            self._usual = floor
            self._samples.clear()
        self._samples.append(Sample(clock - frame.clock_ms / 1000, clock))
        is_settled = len(self._samples) >= FIRST_SAMPLES
        samples = self._samples if is_settled else [*self._samples, self._usual]
        self._usual = min(samples, key=lambda each: each.most_at(clock))
        self._asked_at, self.ask_at = None, clock + REFRESH_AFTER * is_settled

    def on_datagram(self, sent_ms: int, clock: float) -> None:
        """A quicker one shows that the replies met a queue, or that our clock has stood still."""
        sample = Sample(clock - sent_ms / 1000, clock)
        if self._samples and sample.transit < self._samples[-1].least_at(clock):
            self._samples[-1] = sample
        if self._usual and sample.transit < self._usual.least_at(clock):
            self._usual = sample

    def lateness(self, sent_ms: int, clock: float) -> float:
        assert self._usual
        return clock - sent_ms / 1000 - self._usual.least_at(clock)

    def note_lateness(self, share: float, clock: float) -> None:
        """If all seem late for a while, the path may have changed, or the peer's clock stood still.

        A queue of the peer's own making empties now and then, and must not come to count as usual.
        """
        if share <= DOUBTFUL_SHARE:
            self._late_since = inf
            return
        self._late_since = min(self._late_since, clock)
        if self._asked_at is None and self._samples and clock >= self._late_since + DOUBTING_GAP:
            self.ask_at = min(self.ask_at, self._samples[-1].taken_at + DOUBTING_GAP)
