"""Telling how late a datagram is, without a clock that both ends share.

We send a `Probe`, and the peer answers with its `Time`. It read its clock after we had read ours,
so the difference is a lower bound on how far our clock is ahead. No delay makes that bound wrong.
A datagram's age by that bound includes a whole round trip. What exceeds the path's usual round trip
is its lateness. All clocks here count sleep, and go on through a reload.
"""

from collections import deque
from math import inf

from mobistream.protocol.frames import Probe, Time

DRIFT = 2e-4  # Quartz clocks differ by less than this.
REFRESH_AFTER = 120.0
PROBE_GAP = 1.0  # While datagrams seem late, we probe this often.
# One probe follows another, so an outage delays only one. A new link's round trip counts as usual
# once so many agree, and a rise on the same link takes so many more.
FIRST_PROBES, LASTING_PROBES = 3, 16


def stamp(clock: float) -> int:
    return max(round(1000 * clock), 0)


class PeerClock:
    """Owns what one end of a session knows of the other's clock, and of their usual round trip."""

    def __init__(self) -> None:
        self._ahead = -inf  # Our clock was ahead by at least this at `_probed_at`.
        self._probed_at = 0.0
        self._usual = 0.0
        self._round_trips = deque[float](maxlen=LASTING_PROBES)
        self._asked_at: float | None = None  # Our unanswered probe left then.
        self.probe_at = -inf

    @property
    def is_known(self) -> bool:
        return self._ahead > -inf

    def on_new_link(self) -> None:
        self._round_trips.clear()
        self._asked_at, self.probe_at = None, -inf

    def probe(self, clock: float) -> Probe:
        self._asked_at, self.probe_at = clock, inf
        return Probe(stamp(clock))

    def on_time(self, frame: Time, clock: float) -> None:
        if (asked_at := self._asked_at) is None or frame.probe_ms != stamp(asked_at):
            return
        self._ahead = max(self._ahead_at(clock), asked_at - frame.clock_ms / 1000)
        self._asked_at, self._probed_at = None, clock
        self._round_trips.append(clock - asked_at)
        is_settled = len(self._round_trips) >= FIRST_PROBES
        self._usual = min(min(self._round_trips), inf if is_settled else self._usual)
        self.probe_at = clock + REFRESH_AFTER * is_settled

    def on_datagram(self, sent_ms: int, clock: float) -> None:
        """None can be early. If one seems so, our clock has stood still, as in a paused VM."""
        self._ahead += min(self.lateness(sent_ms, clock), 0)

    def lateness(self, sent_ms: int, clock: float) -> float:
        return clock - sent_ms / 1000 - self._ahead_at(clock) - self._usual

    def doubt(self) -> None:
        """A datagram seems late. The path may have changed, or the peer's clock stood still."""
        if self._asked_at is None:
            self.probe_at = min(self.probe_at, self._probed_at + PROBE_GAP)

    def _ahead_at(self, clock: float) -> float:
        return self._ahead - DRIFT * (clock - self._probed_at)
