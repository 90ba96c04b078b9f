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

    @property
    def idle_time(self) -> float:
        """How long a link may be quiet before we ping."""
        heartbeat = min(self.heartbeat or DEFAULT_HEARTBEAT, self.patience / 2)
        return max(heartbeat, SHORTEST_HEARTBEAT) * (1 if self.initiator else NONINITIATOR_LAG)

    def offer(self) -> tuple[int, int | None]:
        """Patience and heartbeat, as a handshake gives them."""
        return milliseconds(self.patience), milliseconds(self.heartbeat) if self.heartbeat else None

    def settle(self, peer: ResumeState) -> None:
        """The shorter patience wins, and the longer heartbeat: either link may be metered."""
        self.patience = min(self.patience, peer.patience_ms / 1000)
        if peer.heartbeat_ms is not None:
            self.heartbeat = max(self.heartbeat or 0, peer.heartbeat_ms / 1000)


def milliseconds(seconds: float) -> int:
    return ceil(min(seconds * 1000, 1 << 53))
