"""The limits on what ids may use, and the counts of what they do use. Times are in seconds."""

import asyncio
import dataclasses
from dataclasses import dataclass
from typing import Any, Protocol

from mobistream.discovery.messages import MAX_WATCHES, Denied
from mobistream.links.link import Link
from mobistream.protocol.rates import TokenBucket

# A burst is in seconds at the full rate. A new link may repeat all its watches at once.
FRAME_BURST, RELAY_BURST = 2.0, 0.1


def loop_time() -> float:
    return asyncio.get_running_loop().time()


class Refusal(Exception):
    """A request that ends its link. The client gets the text, which says what to do if it can."""

    def __init__(self, detail: str, code: str = "", *, wants_roster: bool = False) -> None:
        super().__init__(detail)
        self.frame = Denied(detail, wants_roster, code)

    def send(self, link: Link) -> None:
        link.send([self.frame])
        link.finish()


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
    """How many relayed connections all ids together may have asked for."""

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


class Revocable(Protocol):
    """A control link or a relayed connection."""

    def revoke(self, refusal: Refusal) -> None:
        """End now, because the id is no longer admitted."""


class Account:
    """What one id is using, over all its connections."""

    def __init__(self, limits: Limits) -> None:
        self.connections: dict[Revocable, None] = {}
        self.links = self.watches = self.relays = 0
        self.frames = TokenBucket(limits.frame_rate, limits.frame_rate * FRAME_BURST)
        self.relayed_bytes = TokenBucket(limits.relay_rate, limits.relay_rate * RELAY_BURST)
        self.cloned_services_logged: set[str] = set()


def _metric(description: str) -> Any:
    return dataclasses.field(default=0, metadata={"description": description})


@dataclass(slots=True)
class Gauges:
    """The present load."""

    store_up: int = _metric("1 while the store works, and otherwise 0")
    connections: int = _metric("TCP connections, with those of handshakes and relays")
    ids: int = _metric("Ids that have a link or a relayed connection")
    links: int = _metric("Links of admitted ids, apart from relays")
    watches: int = _metric("Watches that those links hold")
    relays: int = _metric("Relayed connections, answered or not")


@dataclass(slots=True)
class Totals:
    """Counters since the daemon started."""

    accepts: int = _metric("TCP connections accepted")
    handshakes: int = _metric("Connections that showed a key and sent a first frame")
    denials: int = _metric("Links refused, for their id, a limit or a bad frame")
    publishes: int = _metric("Publishes received")
    lookups: int = _metric("Look-ups and new watches answered")
    notifications: int = _metric("Changes sent to watchers")
    relayed_bytes: int = _metric("Bytes passed on by the relay")
