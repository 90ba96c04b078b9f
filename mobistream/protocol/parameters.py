"""What a session is, and what its two ends have settled between them."""

from dataclasses import dataclass
from math import ceil

from mobistream.protocol.frames import ResumeState
from mobistream.protocol.liveness import DEFAULT_HEARTBEAT

SHORTEST_HEARTBEAT = 0.1
# The noninitiator waits a little longer, so that one end's heartbeats serve both.
NONINITIATOR_LAG = 1.25


@dataclass(slots=True)
class Parameters:
    id: bytes
    initiator: bool
    wrap: int
    patience: float
    heartbeat: float | None = None  # None: no preference
    extensions: tuple[str, ...] = ()  # that we understand
    agreed: tuple[str, ...] = ()  # those of them that the peer does too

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
