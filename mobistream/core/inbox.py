"""The receive buffer, and the credit that keeps it from overflowing (rule 9).

It never rolls back: the application cannot unread.
"""

from collections import deque
from dataclasses import dataclass, field

from mobistream.core.chunks import append
from mobistream.core.window import Window
from mobistream.core.wire import ProtocolError


@dataclass(slots=True)
class Inbox:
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
