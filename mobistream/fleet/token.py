"""An invitation as text: the fleet, its nameservers, and the secret key that signs a join."""

import base64
import hashlib
import re
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from mobistream.identity import Identity
from mobistream.ids import Contact, id_of, key_of
from mobistream.protocol.codec import ProtocolError, decode, pack
from mobistream.protocol.message import message

FORMAT = 1
SECRET_SIZE, CHECKSUM_SIZE = 16, 5
MAX_NAMESERVERS = 8
MAX_TEXT = 8192
_PREFIX = re.compile(r"mobi([0-9]{1,3})_")


@message
class _Nameserver:
    key: bytes
    address: str


@message
class _Fields:
    fleet: bytes
    secret: bytes
    nameservers: tuple[_Nameserver, ...]

    def __post_init__(self) -> None:
        if len(self.secret) != SECRET_SIZE or not 0 < len(self.nameservers) <= MAX_NAMESERVERS:
            raise ValueError("a field of the wrong size")


@dataclass(frozen=True)
class Token:
    fleet: str
    nameservers: tuple[Contact, ...]
    secret: bytes = field(repr=False)

    @property
    def identity(self) -> Identity:
        """The invitation's key."""
        seed = hashlib.sha256(b"mobistream invitation" + self.secret).digest()
        return Identity(Ed25519PrivateKey.from_private_bytes(seed))

    def text(self) -> str:
        nameservers = (_Nameserver(key_of(each.id), str(each.address)) for each in self.nameservers)
        return encode(pack(_Fields(key_of(self.fleet), self.secret, tuple(nameservers))))

    @classmethod
    def parse(cls, text: str) -> "Token":
        """Spaces, line breaks and letter case don't matter. No error repeats any of `text`."""
        if len(text) > MAX_TEXT:
            raise ValueError("that is no token: it is far too long")
        text = _squeezed(text)
        if not (prefix := _PREFIX.match(text)):
            raise ValueError(f"that is no token, or it is mistyped: one starts with mobi{FORMAT}_")
        if int(prefix[1]) != FORMAT:
            raise ValueError("the token is mistyped, or needs a newer mobistream")
        try:
            fields = decode(_Fields, body_of(text))
            nameservers = (f"{id_of(each.key)}@{each.address}" for each in fields.nameservers)
            fleet = Contact.parse(id_of(fields.fleet)).id
            return cls(fleet, tuple(map(Contact.parse_nameserver, nameservers)), fields.secret)
        except (ValueError, ProtocolError):
            raise ValueError("the token is mistyped or cut short: its checksum fails") from None


def encode(body: bytes) -> str:
    checksum = hashlib.sha256(b"mobistream token" + body).digest()[:CHECKSUM_SIZE]
    return f"mobi{FORMAT}_" + base64.b32encode(body + checksum).decode().rstrip("=").lower()


def body_of(text: str) -> bytes:
    digits = text.partition("_")[2]
    body = base64.b32decode(digits + "=" * (-len(digits) % 8), casefold=True)[:-CHECKSUM_SIZE]
    if encode(body) != text:
        raise ValueError("a wrong checksum")
    return body


def looks_like_token(text: str) -> bool:
    return bool(_PREFIX.match(_squeezed(text)))


def _squeezed(text: str) -> str:
    return "".join(text.split()).lstrip("\ufeff").lower()
