"""What handshakes settle: which link carries the session (rules 4 to 7), and its parameters.

A link here is any value that names one. At most two matter at a time: the current one, and the
one that we dialled and await an answer on.
"""

from dataclasses import dataclass, field
from math import ceil, inf
from typing import Generic, TypeVar

from mobistream.protocol.frames import ResumeState
from mobistream.protocol.liveness import DEFAULT_HEARTBEAT

LinkT = TypeVar("LinkT")

MAX_BACKOFF = 32
SHORTEST_HEARTBEAT = 0.1
# The noninitiator waits a little longer, so that one end's heartbeats serve both.
NONINITIATOR_LAG = 1.25


@dataclass(slots=True)
class Links(Generic[LinkT]):
    """Owns the roles of a session's links, and the numbers of its handshakes."""

    initiator: bool
    current: LinkT | None = None
    dialled: LinkT | None = None
    sending: LinkT | None = None  # The send buffer's cursor belongs to this one of the two.
    dropped: list[LinkT] = field(default_factory=list)  # These are to be closed.
    owes_resume_ok: bool = False
    numbered: int = 0
    highest_taken: int = 0
    dialled_at: float = 0.0
    answer_by: float = inf
    _backoff: int = 1

    def next_number(self) -> int:
        """Rule 6: one counter, which never wraps, numbers every handshake frame that we send."""
        self.numbered += 1
        return self.numbered

    def is_fresh(self, number: int) -> bool:
        """Rule 6: anything else was overtaken on its way here."""
        return number > self.highest_taken

    def dial(self, link: LinkT, now: float, timeout: float) -> None:
        """Rule 5: stop reading the old link, since our `resume` will report a checkpoint."""
        self.drop(self.current)
        self.drop(self.dialled)
        self.dialled = self.sending = link
        self.dialled_at, self.answer_by = now, now + timeout * self._backoff

    def take(self, link: LinkT, number: int) -> None:
        """Rules 4 and 7: the link of a fresh handshake frame becomes the current one."""
        self.highest_taken, self._backoff = number, 1
        self.drop(self.current)
        self.current = self.sending = link
        if link == self.dialled:
            self.dialled, self.answer_by = None, inf
            return
        self.owes_resume_ok = True
        if not self.initiator:
            # The initiator keeps its own dial, as the peer may have taken that one meanwhile.
            self.drop(self.dialled)

    def drop(self, link: LinkT | None) -> None:
        if link is None:
            return
        if link == self.current:
            self.current, self.owes_resume_ok = None, False
        elif link == self.dialled:
            self.dialled, self.answer_by = None, inf
        if link == self.sending:
            self.sending = None
        self.dropped.append(link)

    def expire(self, now: float) -> None:
        if now >= self.answer_by:
            # Wait longer next time, in case the peer is only slow.
            self._backoff = min(2 * self._backoff, MAX_BACKOFF)
            self.drop(self.dialled)


@dataclass(slots=True)
class Parameters:
    """What a session is, and what its two ends have settled between them."""

    id: bytes
    initiator: bool
    wrap: int
    patience: float
    heartbeat: float | None = None  # None means no preference.
    extensions: tuple[str, ...] = ()  # We understand these.
    agreed: tuple[str, ...] = ()  # Both ends understand these.

    @property
    def idle_time(self) -> float:
        """How long a link may be quiet before we ping."""
        heartbeat = min(self.heartbeat or DEFAULT_HEARTBEAT, self.patience / 2)
        return max(heartbeat, SHORTEST_HEARTBEAT) * (1 if self.initiator else NONINITIATOR_LAG)

    def offer(self) -> tuple[int, int | None, tuple[str, ...]]:
        """Patience, heartbeat and extensions, as a handshake gives them."""
        heartbeat = milliseconds(self.heartbeat) if self.heartbeat else None
        return milliseconds(self.patience), heartbeat, self.extensions

    def settle(self, peer: ResumeState) -> None:
        """The shorter patience wins, and the longer heartbeat: either link may be metered."""
        self.agreed = tuple(each for each in self.extensions if each in peer.extensions)
        self.patience = min(self.patience, peer.patience_ms / 1000)
        if peer.heartbeat_ms is not None:
            self.heartbeat = max(self.heartbeat or 0, peer.heartbeat_ms / 1000)


def milliseconds(seconds: float) -> int:
    return ceil(min(seconds * 1000, 1 << 53))
