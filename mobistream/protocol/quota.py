"""Keeping the queue short where a relay or a proxy ends TCP in the middle of a link.

Our kernel sees only the first hop there. The rest of the queue sits in the middle's sockets, where
no keystroke can overtake it, and only the round trips of checkpoints show it. So an end sends a
limited *batch* behind each request, and the next request covers that batch. As in BBR, a batch is
the highest recent rate of delivery, times a little more than the lowest recent round trip.
"""

from collections import deque

from mobistream.protocol.liveness import SHORTEST_ROUND_TRIP

FIRST_BATCH, SMALLEST_BATCH = 12 << 10, 3 << 10
DRAINING_BATCH = 512  # So little makes no queue, and its round trip is the path's own.
STRETCH, MARGIN = 1.35, 0.03  # A batch should take so many round trips, and so many seconds more.
GAINS = 1.3, 1.0, 1.0  # One batch in three looks for a higher rate.
RATES_KEPT = 8
GROWTH, GROWING_GAIN = 1.25, 2.5
LATE, LATE_ROUNDS = 1.5, 2
CONFIRMING, UNCONFIRMED_ROUNDS = 1.1, 24
# A link that seems direct has a hidden middle if two batches in a row wait this many seconds.
HIDDEN_QUEUE = 1.0


class Quota:
    """Owns the sizes of one link's batches.

    A queue of our own must not pass for a longer path. So the estimate of the round trip rises only
    when we have let the queue drain, which we do once the estimate is in doubt.
    """

    def __init__(self, round_trip: float, freed: int, now: float) -> None:
        self.before_request = FIRST_BATCH  # The next request may cover this much.
        self.behind_request = FIRST_BATCH  # This much may follow it.
        self._round_trip = round_trip
        self._rates = deque([0.0], RATES_KEPT)
        self._freed, self._replied_at = freed, now
        self._rounds = self._late_rounds = self._unconfirmed_rounds = 0

    def on_reply(self, covered: int, round_trip: float, freed: int, now: float) -> None:
        """Our request, which `covered` so many bytes, has had its reply."""
        round_trip = max(round_trip, SHORTEST_ROUND_TRIP)
        rate = (freed - self._freed) / max(now - self._replied_at, round_trip)
        self._freed, self._replied_at = freed, now
        is_full, self.before_request = 2 * covered >= self.before_request, self.behind_request
        if covered <= 2 * DRAINING_BATCH:
            self._on_empty_path(round_trip)
        elif not self._is_draining:
            self._on_batch(covered, round_trip, rate, is_full=is_full)
        if self._is_draining and self.before_request != DRAINING_BATCH:
            self.behind_request = DRAINING_BATCH
        elif self._rounds:
            batch = self._gain * max(self._rates) * (STRETCH * self._round_trip + MARGIN)
            self.behind_request = max(int(batch), SMALLEST_BATCH)

    def _on_batch(self, covered: int, round_trip: float, rate: float, *, is_full: bool) -> None:
        fastest = max(*self._rates, rate)
        is_late = round_trip > LATE * max(self._round_trip, covered / fastest) + MARGIN
        self._late_rounds = self._late_rounds + 1 if is_late else 0
        if round_trip < CONFIRMING * self._round_trip:
            self._round_trip, self._unconfirmed_rounds = min(self._round_trip, round_trip), 0
        # A batch that the application left small says nothing of the rate.
        if is_full or is_late or rate == fastest:
            self._rates.append(rate)
            self._rounds += 1
            self._unconfirmed_rounds += 1

    def _on_empty_path(self, round_trip: float) -> None:
        if self._late_rounds == LATE_ROUNDS and round_trip < LATE * self._round_trip:
            # The path has not become that much longer, so it has become slower.
            self._rates = deque([self._rates[-1]], RATES_KEPT)
        self._round_trip, self._late_rounds, self._unconfirmed_rounds = round_trip, 0, 0

    @property
    def _is_draining(self) -> bool:
        return self._late_rounds == LATE_ROUNDS or self._unconfirmed_rounds == UNCONFIRMED_ROUNDS

    @property
    def _gain(self) -> float:
        """A batch shows its rate only once the next has left, so growth is judged over two."""
        *earlier, _, rate = 0.0, 0.0, *self._rates
        return GROWING_GAIN if rate > GROWTH * max(earlier) else GAINS[self._rounds % len(GAINS)]
