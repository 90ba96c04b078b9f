"""How fast a link moves bytes: the size of its chunks, and when it stops reading."""

import asyncio
from collections.abc import Callable
from typing import Any

# Nothing of a TLS record can be read before all of it has come. Starting small lets a slow link
# make progress even if it is short-lived.
FIRST_STRIDE = 1 << 10
USUAL_STRIDE = 1 << 14  # one full TLS record
WIDEST_STRIDE = 1 << 17  # beyond this, the copies no longer fit a processor's cache
FRAMING = 512  # room for the headers around a stride of data


class ChunkSize:
    """A read takes up to `width` bytes. A send takes up to `sending`, which grows to `width`."""

    __slots__ = ("_widest", "sending", "width")

    def __init__(self, widest: int) -> None:
        self._widest = min(widest, WIDEST_STRIDE)
        self.width = min(USUAL_STRIDE, widest)
        self.sending = min(FIRST_STRIDE, widest)

    def widen(self, width: int) -> None:
        self.width = min(width, self._widest)

    def ramp_up(self, sent: int) -> None:
        self.sending += sent // 4
        if self.sending > self.width:
            self.sending = self.width


FREE_OVERHEAD = 2048  # bytes other than data in one read, which is more than ordinary links bring
OVERHEAD_RATE = 500_000  # in bytes a second, over all of a peer's links

Wake = Callable[[], None]


class RateLimiter:
    """A peer's links rest one after another, so however slow we are, others get turns between."""

    def __init__(self) -> None:
        self.rate: float = OVERHEAD_RATE
        self._resting: dict[str, dict[Wake, float]] = {}

    def rest(self, peer_id: str, overhead: int, wake: Wake) -> None:
        """Call `wake` once `overhead` is paid for."""
        if peer_id in self._resting:
            self._resting[peer_id][wake] = overhead / self.rate
        else:
            self._resting[peer_id] = {}
            self._wait(peer_id, wake, overhead / self.rate)

    def forget(self, peer_id: str, wake: Wake) -> None:
        self._resting.get(peer_id, {}).pop(wake, None)

    def _wait(self, peer_id: str, wake: Wake, seconds: float) -> None:
        asyncio.get_running_loop().call_later(seconds, self._next, peer_id, wake)

    def _next(self, peer_id: str, rested: Wake) -> None:
        if queue := self._resting[peer_id]:
            wake = next(iter(queue))
            self._wait(peer_id, wake, queue.pop(wake))
        else:
            del self._resting[peer_id]
        rested()


class ReadThrottle:
    __slots__ = ("_pace", "_resting", "_transport", "_wanted", "has_flooded")

    def __init__(self, transport: asyncio.Transport, pace: RateLimiter) -> None:
        self.has_flooded = False
        self._transport = transport
        self._pace = pace
        self._wanted = True
        self._resting = False

    def pause(self) -> None:
        self._wanted = False
        if not self._transport.is_closing():
            self._transport.pause_reading()

    def resume(self) -> None:
        self._wanted = True
        if not self._resting and not self._transport.is_closing():
            self._transport.resume_reading()

    def charge(self, peer_id: str, size: int, frames: list[Any]) -> None:
        """A read of `size` bytes brought `frames`. Rest if too much of it was other than data."""
        if self._resting:
            return
        overhead = size - sum(len(each) for each in frames if type(each) is bytes)
        if overhead > FREE_OVERHEAD and not self._transport.is_closing():
            self._resting = self.has_flooded = True
            self._pace.rest(peer_id, overhead, self._end_rest)
            self._transport.pause_reading()

    def forget(self, peer_id: str) -> None:
        """The pipe has closed, so the peer's other links need not wait for this one's rest."""
        self._pace.forget(peer_id, self._end_rest)

    def _end_rest(self) -> None:
        self._resting = False
        if self._wanted:
            self.resume()


MAX_BACKLOG = 16


class Backlog:
    __slots__ = ("_waiter", "frames")

    def __init__(self) -> None:
        self.frames: list[Any] = []
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_full(self) -> bool:
        return len(self.frames) > MAX_BACKLOG

    def add(self, frames: list[Any]) -> None:
        self.frames += frames
        self.wake()

    def take_all(self) -> list[Any]:
        frames, self.frames = self.frames, []
        return frames

    async def wait(self) -> None:
        """Until bytes have come, though they may complete no frame, or the link has ended."""
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
