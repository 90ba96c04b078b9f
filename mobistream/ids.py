"""Ids, which are public keys as text, and the contacts that name a key and maybe where it is."""

import base64
import functools
import hashlib
import re
from dataclasses import dataclass

from mobistream.protocol.addresses import Address, LineAddress, names_line

KEY_SIZE, CHECKSUM_SIZE = 32, 3
ID_LENGTH = 56
PEER_PORT, NAMESERVER_PORT = 7401, 7400
_AS_DIGITS = str.maketrans("abcdefghijklmnopqrstuvwxyz234567", "0123456789abcdefghijklmnopqrstuv")


def id_of(public_key: bytes) -> str:
    checksum = hashlib.sha256(b"mobistream id" + public_key).digest()[:CHECKSUM_SIZE]
    return base64.b32encode(public_key + checksum).decode().lower()


def key_of(id: str) -> bytes:
    """`base64` takes four times as long, which shows in a large fleet's roster."""
    return int(id.translate(_AS_DIGITS), 32).to_bytes(KEY_SIZE + CHECKSUM_SIZE)[:KEY_SIZE]


def parse_id(text: str) -> str:
    """The id in `text`, which may be in upper case or have spaces around it."""
    return _checked(text.strip().lower())


@functools.lru_cache(maxsize=4096)
def _checked(id: str) -> str:
    if len(id) != ID_LENGTH:
        raise ValueError(f"{id[:80]!r} is no id: it has {len(id)} characters, not {ID_LENGTH}")
    if not re.fullmatch("[a-z2-7]+", id) or id_of(key_of(id)) != id:
        raise ValueError(f"the id {id!r} fails its checksum: it is probably mistyped")
    return id


def short(id: str) -> str:
    """Enough of an id for a person to recognise it."""
    return id[:8]


@dataclass(frozen=True, slots=True)
class Contact:
    id: str
    address: Address | None = None
    line: LineAddress | None = None

    @classmethod
    @functools.lru_cache(maxsize=256)
    def parse(cls, text: str, default_port: int = PEER_PORT) -> "Contact":
        """Read `ID`, or `ID@` and `host[:port]`, `serial://...` or both with a comma between."""
        id, at, where = text.partition("@")
        places = where.split(",") if at else []
        if len(places) > 1 and not all(map(str.strip, places)):
            raise ValueError(f"{where!r} has a comma too many")
        lines = [LineAddress.parse(place) for place in places if names_line(place)]
        hosts = [Address.parse(place, default_port) for place in places if not names_line(place)]
        if len(lines) > 1 or len(hosts) > 1:
            raise ValueError(f"{where!r} is too many addresses: give one host and one serial line")
        address = hosts[0] if hosts else None
        if address and not (address.host and address.port):
            raise ValueError(f"{where!r} can't be dialled: expected HOST or HOST:PORT after the @")
        return cls(parse_id(id), address, lines[0] if lines else None)

    @classmethod
    def parse_nameserver(cls, text: str) -> "Contact":
        if "@" not in text:
            raise ValueError(f"{text.strip()!r} is no nameserver: expected ID@HOST[:PORT]")
        if (contact := cls.parse(text, NAMESERVER_PORT)).line:
            raise ValueError("a nameserver can't be on a serial line: expected ID@HOST[:PORT]")
        return contact

    def __str__(self) -> str:
        where = ",".join(str(place) for place in (self.address, self.line) if place)
        return f"{self.id}@{where}" if where else self.id
