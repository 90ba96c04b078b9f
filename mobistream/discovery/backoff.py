"""Staying away from a nameserver for a while, so that a whole fleet doesn't arrive at once.

A nameserver with too many handshakes drops some. If those came straight back, it would spend its
time on handshakes that never end.
"""

import asyncio
from collections.abc import Callable

FIRST_SPREAD, WIDEST_SPREAD = 2.0, 30.0


class JitteredBackoff:
    def __init__(self, jitter: Callable[[], float], on_over: Callable[[], None]) -> None:
        self._jitter = jitter
        self._on_over = on_over
        self._spread = FIRST_SPREAD
        self._timer: asyncio.TimerHandle | None = None

    @property
    def active(self) -> bool:
        return self._timer is not None

    @property
    def crowded(self) -> bool:
        """We have been turned away, and have not got in since."""
        return self._spread > FIRST_SPREAD

    def start(self) -> None:
        self.cancel()
        wait = self._spread * self._jitter()
        self._timer = asyncio.get_running_loop().call_later(wait, self.end)

    def widen(self) -> None:
        """We were turned away. Attempts that fail together count once."""
        if not self.active:
            self._spread = min(2 * self._spread, WIDEST_SPREAD)
            self.start()

    def reset(self) -> None:
        self._spread = FIRST_SPREAD
        self.cancel()

    def end(self) -> None:
        if self.active:
            self.cancel()
            self._on_over()

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
