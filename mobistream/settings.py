"""What an endpoint's owner may tune. Times are in seconds, and sizes in bytes."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from mobistream.protocol.frames import MAX_WRAP, MIN_WRAP

KIB, MIB, DAY = 1 << 10, 1 << 20, 86400.0
OPEN_TIMEOUT = 30.0


def allows_lan(environment: Mapping[str, str]) -> bool:
    text = environment.get("MOBISTREAM_LAN", "").strip().lower()
    if text not in ("", "0", "1", "no", "yes", "off", "on", "false", "true"):
        raise ValueError(f"MOBISTREAM_LAN: {text[:40]!r} is neither 0 nor 1")
    return text not in ("0", "no", "off", "false")


@dataclass(frozen=True, kw_only=True)
class Settings:
    open_timeout: float | None = OPEN_TIMEOUT
    """How long opening waits for a peer that is offline or not yet serving. None: for ever."""

    patience: float = 7 * DAY
    """How long an outage may last. The shorter of the two ends' wins."""

    linger: float = 30.0
    """How long leaving the endpoint waits without progress on undelivered bytes."""

    heartbeat: float | None = None
    """How long an idle link goes unchecked. The longer of the ends' wins; 15 if neither says."""

    standby: bool = False
    """Keep an idle second link to each peer on another uplink, to switch to at once."""

    lan: bool = True
    """Ask the LAN for a peer that can't be found, and answer those who ask it for us."""

    max_age: float = 0.5
    """How much later than usual a datagram may arrive. The shorter of the two ends' wins."""

    window: int = 128 * KIB
    """What a stream buffers in each direction at first."""

    max_window: int = 32 * MIB
    """What that may grow to, on a path that needs it."""

    window_budget: int = 256 * MIB
    """How much all of the endpoint's windows together may grow."""

    max_streams: int = 20_000
    """How many streams others may hold open with this endpoint."""

    max_streams_per_peer: int = 12_000
    """How many of those one identity may hold."""

    wrap: int = MAX_WRAP
    """The modulus of positions in sessions that we start. Only tests need a smaller one."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, field.type | int):
                raise TypeError(f"Settings.{field.name} can't be {value!r}")
            may_be_zero = field.name in ("linger", "standby", "lan", "window_budget")
            if value is not None and not (value >= 0 if may_be_zero else value > 0):
                raise ValueError(f"Settings.{field.name} must be positive, not {value!r}")
        if not MIN_WRAP <= self.wrap <= MAX_WRAP:
            raise ValueError(f"Settings.wrap must be from {MIN_WRAP} to {MAX_WRAP}")
