"""The rate of notices, which are all of a session's frames but data, checkpoints and `close`.

Nothing else holds them back, so an end limits how many it takes, and sends half as many.
"""

from dataclasses import dataclass, field
from math import inf

from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.frames import Frame, Notice
from mobistream.protocol.rates import TokenBucket

NOTICE_RATE, NOTICE_BURST = 100, 1000  # a second, and at once


@dataclass(slots=True)
class Notices:
    waiting: dict[type, Notice] = field(default_factory=dict)  # only the latest of a kind matters
    paused_until: float = inf  # finite while we have sent enough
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
