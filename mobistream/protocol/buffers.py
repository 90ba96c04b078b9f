"""The send and receive buffers, as queues of chunks, which spares copying."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from mobistream.protocol.codec import LARGE, Chunk, ProtocolError
from mobistream.protocol.windows import Window

FEW = 16
TINY = 1024


def append(chunks: deque[Any], data: Chunk) -> None:
    """Tiny chunks are joined as they pile up, or their overhead would dwarf their bytes."""
    if len(chunks) >= FEW and len(chunks[-1]) + len(data) <= TINY:
        data = b"".join((chunks.pop(), data))
    chunks.append(data)


@dataclass(slots=True)
class SendBuffer:
    window: Window
    freed: int = 0
    cursor: int = 0
    furthest: int = 0  # the highest cursor on any link, so the most that the peer can have
    written: int = 0
    limit: int = 0  # the peer's credit on this link (rule 9)
    ended: bool = False
    abandoned: bool = False
    delivered: int = 0  # bytes that the peer is known to hold
    _kept: deque[Chunk] = field(default_factory=deque)
    _unsent: deque[Chunk] = field(default_factory=deque)
    # Freed, and let go one by one: given all at once, malloc returns the pages and faults them in.
    _spent: list[Chunk] = field(default_factory=list, compare=False)

    @property
    def unsent(self) -> int:
        return 0 if self.abandoned else max(self.written - self.cursor, 0)

    @property
    def eof_sent(self) -> bool:
        return self.furthest > self.written

    @property
    def eof_acked(self) -> bool:
        return self.freed > self.written

    def write(self, data: bytes) -> None:
        if self.ended:
            raise RuntimeError("cannot write after end of file")
        self.written += len(data)
        if data and not self.abandoned:
            append(self._unsent, data)

    def take(self, room: int) -> Chunk:
        """Advance the cursor over as much data as `room`, credit and the window allow."""
        reach = min(self.written, self.limit, self.freed + self.window.size, self.cursor + room)
        if reach <= self.cursor or self.abandoned:
            return b""
        if self._spent:
            self._spent.pop()
        chunks = _pop(self._unsent, reach - self.cursor)
        data = chunks[0] if len(chunks[0]) == reach - self.cursor >= LARGE else b"".join(chunks)
        append(self._kept, data)
        self._advance(reach)
        return data

    def take_eof(self) -> bool:
        """Advance the cursor over end of file if that is next. It needs no credit."""
        if not self.ended or self.cursor != self.written or self.abandoned:
            return False
        self._advance(self.cursor + 1)
        return True

    def free(self, position: int) -> None:
        """Rule 2: only a committed checkpoint frees bytes."""
        if not self.abandoned:
            self.delivered = min(position, self.written)
            spent = _pop(self._kept, position - self.freed)
            self._spent = spent if position < self.written else []
        self.freed = position

    def roll_back(self) -> None:
        """Rule 8: return to the last acked checkpoint, with no credit."""
        self._unsent.extendleft(reversed(self._kept))
        self._kept.clear()
        self.cursor = self.freed
        self.limit = 0

    def skip_to(self, position: int) -> None:
        """Rule 8: pass over what the peer has already, so that each link keeps its progress."""
        self._kept += _pop(self._unsent, position - self.cursor)
        self.cursor = position

    def abandon(self, delivered: int) -> None:
        """Send nothing more, knowing that the peer holds everything before `delivered`."""
        if not self.abandoned:
            self.abandoned = True
            self.delivered = min(delivered, self.written)
            self._kept.clear()
            self._unsent.clear()
            self._spent.clear()
            self.window.repay()

    def _advance(self, position: int) -> None:
        self.cursor = position
        if position > self.furthest:
            self.furthest = position


def _pop(chunks: deque[Chunk], count: int) -> list[Chunk]:
    """Take up to `count` bytes off the front, without copying any."""
    taken = []
    while count and chunks:
        chunk = chunks.popleft()
        if len(chunk) > count:
            view = memoryview(chunk)
            chunk = view[:count]
            chunks.appendleft(view[count:])
        taken.append(chunk)
        count -= len(chunk)
    return taken


@dataclass(slots=True)
class ReceiveBuffer:
    window: Window
    received: int = 0  # positions, so end of file counts as one
    consumed: int = 0
    ended: bool = False
    stopped_at: int | None = None
    granted: int | None = None  # the last credit on this link
    _unread: deque[bytes] = field(default_factory=deque)

    @property
    def limit(self) -> int:
        return self.consumed + self.window.size

    @property
    def at_eof(self) -> bool:
        return self.ended and not self._unread

    @property
    def has_input(self) -> bool:
        return self.ended or bool(self._unread)

    def receive(self, data: bytes) -> None:
        if self.ended:
            raise ProtocolError("data after end of file")
        if self.received + len(data) > self.limit:
            raise ProtocolError("data beyond the credit given")
        self.received += len(data)
        if self.stopped_at is None:
            append(self._unread, data)

    def receive_eof(self) -> None:
        if self.ended:
            raise ProtocolError("a second end of file")
        self.received += 1
        self.ended = True

    def read(self) -> bytes:
        """The next piece, or nothing if none is waiting."""
        if not self._unread:
            return b""
        data = self._unread.popleft()
        self.consumed += len(data)
        return data

    def grant(self) -> int | None:
        """The credit to send, after a handshake or a useful growth of the limit."""
        limit = self.limit
        if self.granted is not None and limit - self.granted < self.window.step:
            return None
        if self.ended or self.stopped_at is not None:
            return None
        self.granted = limit
        return limit

    def discard(self) -> None:
        self._unread.clear()

    def stop(self) -> None:
        """Throw away what is unread, and whatever is still to come."""
        self.discard()
        if self.stopped_at is None and not self.ended:
            self.stopped_at = self.received
