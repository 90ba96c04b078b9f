"""How often something may happen: a token bucket, and the backoff between dials."""

from dataclasses import dataclass
from math import inf

FIRST_DELAY = 0.05
QUICK_DELAY = 1.0
QUICK_PERIOD = 60.0
URGENT_DELAY = 10.0  # the longest while writes wait
SLOW_DELAY = 300.0


@dataclass(slots=True)
class TokenBucket:
    """It lends, so that those who share it are served in turn."""

    rate: float  # tokens a second
    burst: float  # tokens
    _full_at: float = -inf

    def take(self, amount: float, now: float) -> float:
        """Give the seconds until `amount` is paid for, which is 0 within the rate."""
        self._full_at = max(self._full_at, now) + amount / self.rate
        return max(self._full_at - self.burst / self.rate - now, 0.0)


@dataclass(slots=True)
class Backoff:
    """Quick for the first minute, and then slow."""

    due: float = -inf
    _quick_since: float | None = None
    _delay: float = FIRST_DELAY

    def schedule(self, now: float, *, urgent: bool, jitter: float) -> None:
        """A round starts now: set when the next is due. `jitter` is random, from 0 to 1."""
        if self._quick_since is None:
            self._quick_since = now
        waited = now - self._quick_since
        if waited < QUICK_PERIOD:
            longest = QUICK_DELAY
        elif urgent:
            longest = min(QUICK_DELAY * waited / QUICK_PERIOD, URGENT_DELAY)
        else:
            longest = SLOW_DELAY
        delay = min(self._delay, longest)
        self.due, self._delay = now + delay * (1 - jitter / 2), 2 * delay

    def reset(self, now: float) -> None:
        """Be quick again, without adding a round."""
        self._quick_since = now
        self.due = min(self.due, now + QUICK_DELAY)
