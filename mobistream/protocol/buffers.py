"""Buffers as queues of chunks, which spares copying."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from mobistream.protocol.codec import Chunk, Chunks

FEW = 16
TINY = 1024


def append(chunks: deque[Any], data: Chunk) -> None:
    """Tiny chunks are joined as they pile up, or their overhead would dwarf their bytes."""
    if len(chunks) >= FEW and len(chunks[-1]) + len(data) <= TINY:
        data = b"".join((chunks.pop(), data))
    chunks.append(data)


def pop(chunks: deque[Any], count: int) -> list[Chunk]:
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
class SendBuffer:
    """Everything that a session was given, and that no checkpoint covers yet.

    0           freed            cursor           written
    |-- gone ----|-- sent, kept ---|-- to be sent ---|
    """

    freed: int = 0
    cursor: int = 0
    furthest: int = 0  # The cursor has been this far on some link, so the peer can have no more.
    written: int = 0
    _kept: deque[Chunk] = field(default_factory=deque)
    unsent: deque[Chunk] = field(default_factory=deque)

    def write(self, chunks: list[Chunk]) -> None:
        self.unsent += chunks
        self.written += sum(map(len, chunks))

    def advance(self, position: int) -> list[Chunk]:
        """Move the cursor forward to `position`, and give what it passes."""
        chunks = pop(self.unsent, position - self.cursor)
        for chunk in chunks:
            append(self._kept, chunk)
        self.cursor = position
        if position > self.furthest:
            self.furthest = position
        return chunks

    def free(self, position: int) -> None:
        """Rule 2: only a committed checkpoint frees bytes."""
        pop(self._kept, position - self.freed)
        self.freed = position

    def roll_back(self) -> None:
        """Rule 8: return to the last acked checkpoint."""
        self.unsent.extendleft(reversed(self._kept))
        self._kept.clear()
        self.cursor = self.freed

    def unfreed(self) -> Chunks:
        return Chunks((*self._kept, *self.unsent))

    def restore(self, freed: int, furthest: int, unfreed: Chunks) -> None:
        self.freed = self.cursor = self.written = freed
        self.furthest = furthest
        self.write(list(unfreed.chunks))

    def discard(self) -> None:
        self._kept.clear()
        self.unsent.clear()
