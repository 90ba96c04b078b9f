"""What one client may take of a nameserver. Times are in seconds."""

import dataclasses
from dataclasses import dataclass

from mobistream.discovery.messages import MAX_WATCHES


@dataclass(frozen=True, kw_only=True)
class Limits:
    links: int = 512
    """How many links one id may hold, apart from those of relays."""

    records: int = 256
    """How many instances one id may publish. Detached records make way for new ones."""

    watches: int = MAX_WATCHES
    """How many watches one id's links may hold together."""

    frame_rate: float = 10_000
    """How many frames a second are served for one id. The rest wait."""

    relays: int = 256
    """How many relayed connections one id may have asked for, answered or not."""

    total_relays: int = 4096
    """How many all ids together may."""

    relay_rate: float = 12_500_000
    """How many bytes a second one id may send through the relay."""

    answer_timeout: float = 10.0
    """How long a relay's target has to accept."""

    silence: float = 60.0
    """How long a link may be silent, unless a published ttl says otherwise."""

    longest_ttl: float = 86400.0
    """The cap on a record's ttl."""

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not value > 0:
                raise ValueError(f"Limits.{name} must be positive, not {value!r}")
