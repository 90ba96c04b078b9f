"""Telling a quiet link from a dead one.

Any received byte is a sign of life. Silence means something only after we asked a question (a
checkpoint request or a ping), and is judged against the measured round trip. Questions can queue
behind our own data, so an end that is receiving says so unasked.
"""

from dataclasses import dataclass
from math import inf

DEFAULT_HEARTBEAT = 15.0
PONG_AFTER = 0.2
# Did the peer's data stop, or the path? A pure receiver has no other reason to ask.
PING_AFTER_FLOW = 0.5
# Covers PONG_AFTER and a TCP retransmission.
SILENCE_MARGIN = 0.7
# Below this, event loops and not the path set the pace.
SHORTEST_ROUND_TRIP = 0.001
# Notices pile up for a peer that is frozen, and would be a flood when it wakes.
PING_AFTER_NOTICES = 100


@dataclass(slots=True)
class RoundTrip:
    """The estimator of RFC 6298, and its latest and lowest samples."""

    smoothed: float = 0.0
    variation: float = 0.0
    latest: float = SHORTEST_ROUND_TRIP
    lowest: float = 0.0

    @classmethod
    def first(cls, sample: float) -> "RoundTrip":
        return cls(sample, sample / 2, max(sample, SHORTEST_ROUND_TRIP), sample)

    @property
    def timeout(self) -> float:
        return SILENCE_MARGIN + self.smoothed + 4 * self.variation

    def add(self, sample: float) -> None:
        self.variation += (abs(sample - self.smoothed) - self.variation) / 4
        self.smoothed += (sample - self.smoothed) / 8
        self.latest, self.lowest = max(sample, SHORTEST_ROUND_TRIP), min(sample, self.lowest)


@dataclass(slots=True)
class Liveness:
    """The timers of one link."""

    heartbeat: float
    round_trip: RoundTrip
    probing: bool = False  # The link is worth dialling beside.
    silent: bool = False  # A question went unanswered.
    owes_ping: bool = False
    owes_pong: bool = False
    _flowing: bool = False
    _notices: int = 0  # We have sent this many since we last heard.
    _ping_at: float = inf
    _silent_at: float = inf
    _pong_at: float = inf

    @property
    def deadline(self) -> float:
        return min(self._ping_at, self._silent_at, self._pong_at)

    def receiving(self, now: float) -> None:
        """Data is coming in, or some frame is still on its way."""
        self._flowing = True
        if self._pong_at == inf:
            self._pong_at = now + PONG_AFTER

    def heard(self, now: float, *, awaiting_reply: bool = False) -> None:
        self.probing = self.silent = False
        self._notices = 0
        self._ping_at = now + (PING_AFTER_FLOW if self._flowing else self.heartbeat)
        self._silent_at = now + self.round_trip.timeout if awaiting_reply else inf

    def replied(self, round_trip: float, *, idle: bool) -> None:
        # A sample beyond the timeout measured an outage, and not the path.
        self.round_trip.add(min(round_trip, self.round_trip.timeout))
        if idle:
            self._flowing, self._pong_at = False, inf

    def spoke(self) -> None:
        self.owes_pong, self._pong_at = False, inf

    def notified(self) -> None:
        self._notices += 1
        self.owes_ping |= self._notices == PING_AFTER_NOTICES

    def asked(self, now: float) -> None:
        self._silent_at = min(self._silent_at, now + self.round_trip.timeout)

    def pinged(self, now: float) -> None:
        self.owes_ping = self._flowing = False
        self.asked(now)

    def probe(self) -> None:
        """Race a ping against a dial. On a live link the ping wins, and nothing is disturbed."""
        if not self.probing:
            self.probing = self.owes_ping = True

    def expire(self, now: float) -> None:
        if now >= self._ping_at:
            self._ping_at, self.owes_ping = inf, True
        if now >= self._pong_at:
            self._pong_at, self.owes_pong = inf, True
        if now >= self._silent_at:
            self._silent_at, self.probing, self.silent = inf, True, True
