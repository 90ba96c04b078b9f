"""How often something may happen: a token bucket, the backoff between dials, and notices."""

from dataclasses import dataclass, field
from math import inf

from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.frames import Frame, Notice

FIRST_DELAY = 0.05
QUICK_DELAY = 1.0
QUICK_PERIOD = 60.0
URGENT_DELAY = 10.0  # No delay is longer while writes wait.
SLOW_DELAY = 300.0
NOTICE_RATE, NOTICE_BURST = 100, 1000  # So many may come each second, and at once.


@dataclass(slots=True)
class TokenBucket:
    """It lends, so that those who share it are served in turn."""

    rate: float  # It gains this many tokens a second.
    burst: float  # It holds this many.
    _full_at: float = -inf

    def take(self, amount: float, now: float) -> float:
        """Give the seconds until `amount` is paid for, which is 0 within the rate."""
        self._full_at = max(self._full_at, now) + amount / self.rate
        return max(self._full_at - self.burst / self.rate - now, 0.0)

    def try_take(self, now: float) -> bool:
        """Take one, unless that would add to a debt."""
        if self.take(0, now):
            return False
        self.take(1, now)
        return True


@dataclass(slots=True)
class Backoff:
    """Quick for the first minute, and then slow."""

    due: float = -inf
    _delay: float = FIRST_DELAY
    _quick_since: float | None = None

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


@dataclass(slots=True)
class Notices:
    """Limits the frames of a session other than data, checkpoints and `close`.

    Nothing else holds them back, so an end limits how many it takes, and sends half as many.
    """

    waiting: dict[type, Notice] = field(default_factory=dict)  # Only the latest of a kind matters.
    paused_until: float = inf  # It is finite while we have sent enough.
    _received: TokenBucket = field(default_factory=lambda: TokenBucket(NOTICE_RATE, NOTICE_BURST))
    _sent: TokenBucket = field(
        default_factory=lambda: TokenBucket(NOTICE_RATE / 2, NOTICE_BURST / 2)
    )

    def on_received(self, now: float) -> None:
        if self._received.take(1, now):
            raise ProtocolError(f"more than {NOTICE_RATE} pings and notices a second")

    def send(self, frames: list[Frame], notice: Frame, now: float) -> None:
        frames.append(notice)
        if wait := self._sent.take(1, now):
            self.paused_until = now + wait

    def expire(self, now: float) -> None:
        if now >= self.paused_until:
            self.paused_until = inf
