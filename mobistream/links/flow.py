"""How fast a link moves bytes: how much it sends at once, and when it stops reading."""

import asyncio
import contextlib
import functools
import os
import socket
from collections.abc import Callable

from mobistream.system import tcp

# Nothing of a TLS record can be read before all of it has come. Starting small lets a slow link
# make progress even if it is short-lived.
SMALLEST_CHUNK = 1 << 11
LARGEST_CHUNK = 1 << 18  # Beyond this, the copies no longer fit a processor's cache.
CHUNK_TIME = 0.004  # A keystroke waits behind one or two chunks.
# A write that finds less than a segment unsent counts as limited by the application, which keeps
# BBR in its start-up, and losing packets. Linux sends two at once, so a few are worth more time.
SEGMENT, FEW_SEGMENTS, FEW_SEGMENTS_TIME = 1500, 7000, 0.02
LARGE_BUFFER = 1 << 20
LARGE_BLOCK = 12 << 20

FREE_OVERHEAD = 2048  # One read of an ordinary link brings fewer bytes than this besides its data.
OVERHEAD_RATE = 500_000  # All of a peer's links share these bytes a second.

Wake = Callable[[], None]


@functools.cache
def keep_freed_pages() -> None:
    """Have glibc keep the megabytes that one turn of the loop reads, or each would fault them in.

    It does so by itself once a block of that size has been freed. This one is never touched.
    """
    bytes(LARGE_BLOCK)


class ChunkSize:
    """How much to send at once on a pipe that says by itself when it is full."""

    def __init__(self, largest: int) -> None:
        self.size = min(SMALLEST_CHUNK, largest)
        self._largest = largest

    def sent(self, count: int) -> bool:
        """Is there room for more? If not, the link is woken when there is."""
        if self.size < self._largest:
            self.size = min(self.size + count // 4, self._largest)
        return True

    def close(self) -> None:
        pass


class InnerChunkSize(ChunkSize):
    """A link inside another follows that one, which meets the network."""

    def __init__(self, outer: ChunkSize) -> None:
        super().__init__(LARGEST_CHUNK)
        self._outer = outer

    def sent(self, count: int) -> bool:
        self.size = self._outer.size
        return True


class TcpChunkSize(ChunkSize):
    """Keeps Linux's queue of unsent bytes short but never empty, as nothing overtakes them there.

    TCP_NOTSENT_LOWAT alone won't do: Linux lets its last buffer grow to 64 KiB before it says no.
    """

    def __init__(self, sock: socket.socket, on_room: Wake) -> None:
        super().__init__(LARGEST_CHUNK)
        self._loop = asyncio.get_running_loop()
        self._sock, self._descriptor, self._on_room = sock, sock.fileno(), on_room
        self._unchecked = 0
        self._watched: int | None = None
        self._lifted = False
        self._resize(1)

    def sent(self, count: int) -> bool:
        self._unchecked += count
        if self._unchecked < self.size or self._watched is not None:
            return True
        self._unchecked = 0
        with contextlib.suppress(OSError):  # We may be out of descriptors, or the link is ending.
            if not (unsent := tcp.unsent(self._descriptor)) and self.size < LARGEST_CHUNK:
                self._resize(1.25)
            elif unsent >= self.size and not self._lift_limit(unsent):
                self._watched = os.dup(self._descriptor)  # The loop won't watch a transport's own.
                self._loop.add_writer(self._watched, self._on_writable, self._loop.time())
                return False
        return True

    def close(self) -> None:
        if self._watched is not None:
            self._loop.remove_writer(self._watched)
            os.close(self._watched)
            self._watched = None

    def _on_writable(self, since: float) -> None:
        self.close()
        with contextlib.suppress(OSError):
            longest = CHUNK_TIME if self.size > FEW_SEGMENTS else FEW_SEGMENTS_TIME
            is_slow = self._loop.time() - since > longest
            if tcp.unsent(self._descriptor) < (1 if is_slow else SEGMENT):
                self._resize(1.5)  # The path has had to wait for us, or nearly.
            elif is_slow:
                self._resize(0.7)
        self._on_room()

    def _lift_limit(self, unsent: int) -> bool:
        """Linux wakes nobody while its send buffer is two thirds full, as on a long, fast path.

        The queue would run empty then, which keeps BBR in its start-up, and losing packets.
        """
        capacity = self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        lift = capacity > LARGE_BUFFER and 2 * (tcp.queued(self._descriptor) - unsent) > capacity
        if lift != self._lifted:
            self._lifted = lift
            self._resize(1)
        return lift

    def _resize(self, factor: float) -> None:
        self.size = min(max(int(self.size * factor), SMALLEST_CHUNK), LARGEST_CHUNK)
        # The socket is writable once less than half of the limit is left.
        tcp.limit_unsent(self._sock, 0 if self._lifted else 2 * self.size)


class RateLimiter:
    """Keeps a peer that floods us with tiny frames from taking the whole event loop.

    Data costs little for its size, and credit holds it back. Headers and control frames cost a
    hundred times more. A peer's links rest one after another, so others get turns between.
    """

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
    """A link reads only while its owner wants more, and it isn't resting after a flood."""

    __slots__ = ("_limiter", "_resting", "_transport", "is_flooded", "is_paused")

    def __init__(self, transport: asyncio.Transport, limiter: RateLimiter) -> None:
        self.is_flooded = False  # The last read was a flood, so the next is small.
        self.is_paused = False  # Its owner wants nothing for now.
        self._transport = transport
        self._limiter = limiter
        self._resting = False

    def pause(self) -> None:
        self.is_paused = True
        if not self._transport.is_closing():
            self._transport.pause_reading()

    def resume(self) -> None:
        self.is_paused = False
        if not self._resting and not self._transport.is_closing():
            self._transport.resume_reading()

    def charge(self, peer_id: str, overhead: int) -> None:
        """Rest if one read has brought too much other than data."""
        self.is_flooded = overhead > FREE_OVERHEAD or self._resting
        if self.is_flooded and not self._resting and not self._transport.is_closing():
            self._resting = True
            self._limiter.rest(peer_id, overhead, self._end_rest)
            self._transport.pause_reading()

    def forget(self, peer_id: str) -> None:
        """The pipe has closed, so the peer's other links need not wait for this one's rest."""
        self._limiter.forget(peer_id, self._end_rest)

    def _end_rest(self) -> None:
        self._resting = False
        if not self.is_paused:
            self.resume()
