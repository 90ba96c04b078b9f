"""What a stream is, and what its two ends have settled between them."""

from dataclasses import dataclass
from math import ceil

from mobistream.protocol.frames import ResumeState
from mobistream.protocol.liveness import DEFAULT_HEARTBEAT

SHORTEST_HEARTBEAT = 0.1
MOST_HEARTBEATS = 200  # a second, with one peer
# The noninitiator waits a little longer, so that one end's heartbeats serve both.
NONINITIATOR_LAG = 1.25


@dataclass(slots=True)
class Parameters:
    stream: bytes
    service: str
    initiator: bool
    wrap: int
    instance: bytes
    patience: float
    heartbeat: float | None = None  # None: no preference
    peer_instance: bytes | None = None

    def idle_time(self, streams: int = 1) -> float:
        """How long a link may be quiet before we ping, given the streams that we share."""
        wanted = max(self.heartbeat or DEFAULT_HEARTBEAT, streams / MOST_HEARTBEATS)
        heartbeat = min(wanted, self.patience / 2)
        return max(heartbeat, SHORTEST_HEARTBEAT) * (1 if self.initiator else NONINITIATOR_LAG)

    def settle(self, peer: ResumeState) -> None:
        """The shorter patience wins, and the longer heartbeat: either link may be metered."""
        self.peer_instance = peer.instance
        self.patience = min(self.patience, peer.patience_ms / 1000)
        if peer.heartbeat_ms is not None:
            self.heartbeat = max(self.heartbeat or 0, peer.heartbeat_ms / 1000)


def milliseconds(seconds: float) -> int:
    return ceil(min(seconds * 1000, 1 << 53))
