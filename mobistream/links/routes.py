"""The ways that a link can take."""

import enum
from dataclasses import dataclass

from mobistream.protocol.addresses import Address, LineAddress


class Path(enum.StrEnum):
    """The best first."""

    DIRECT = "direct"
    RELAY = "relay"
    SERIAL = "serial"

    def beats(self, other: "Path") -> bool:
        return _RANKS[self] < _RANKS[other]

    @property
    def is_narrow(self) -> bool:
        """All its links share one slow pipe, which mends itself.

        So a handshake is dear, and a second link gets through no sooner than the first.
        """
        return self is Path.SERIAL


_RANKS = {path: rank for rank, path in enumerate(Path)}


@dataclass(frozen=True, slots=True)
class Route:
    place: Address | LineAddress
    relay: str | None = None  # the id of the nameserver at `place`, to be spliced by
    instance: bytes | None = None  # whom to be spliced to

    @property
    def address(self) -> Address:
        """Of a route over TCP."""
        assert isinstance(self.place, Address)
        return self.place

    @property
    def path(self) -> Path:
        if isinstance(self.place, LineAddress):
            return Path.SERIAL
        return Path.RELAY if self.relay else Path.DIRECT

    @property
    def name(self) -> str | None:
        """The DNS name to look up first, if any."""
        return self.place.host if isinstance(self.place, Address) and not self.place.ip else None

    def __str__(self) -> str:
        return f"the relay at {self.place}" if self.relay else str(self.place)
