"""An invitation as text: the fleet, its nameservers, and the secret key that signs a join."""

import base64
import hashlib
import re
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from mobistream.fleet.entries import Entry, Join, date_now, parse_name
from mobistream.identity import Identity
from mobistream.ids import Contact, id_of, key_of
from mobistream.protocol.codec import ProtocolError, decode, message, pack

FORMAT = 1
SECRET_SIZE, CHECKSUM_SIZE = 16, 5
MAX_NAMESERVERS = 8
MAX_TEXT = 1 << 16  # A token is sought in a text of up to this size, such as a whole mail.
# What follows the prefix may run on into other words, or into the next token.
_CANDIDATE = re.compile(r"mobi([0-9]{1,3})_(?=([a-z2-7]{0,8192}))")


@message
class _Nameserver:
    key: bytes
    address: str


@message
class _Fields:
    fleet: bytes
    secret: bytes
    nameservers: tuple[_Nameserver, ...]
    recovery_hash: bytes = b""
    name: str | None = None
    is_recovery_key: bool = False

    def __post_init__(self) -> None:
        if len(self.secret) != SECRET_SIZE or not 0 < len(self.nameservers) <= MAX_NAMESERVERS:
            raise ValueError("a field of the wrong size")


@dataclass(frozen=True)
class Token:
    """The secret of an invitation, which may be for one `name`, or of the recovery key.

    `recovery_hash` identifies the recovery key's appointment, if the fleet has one.
    """

    fleet: str
    nameservers: tuple[Contact, ...]
    secret: bytes = field(repr=False)
    recovery_hash: bytes = b""
    name: str | None = None
    is_recovery_key: bool = False

    @property
    def identity(self) -> Identity:
        """The invitation's key, or the recovery key."""
        seed = hashlib.sha256(b"mobistream invitation" + self.secret).digest()
        return Identity(Ed25519PrivateKey.from_private_bytes(seed))

    def sign_join(self, joiner: Identity, name: str, parents: tuple[bytes, ...]) -> Entry:
        join = Join(self.identity.id, parents, joiner.id, name, at=date_now())
        return Entry.sign(self.fleet, join, self.identity, joiner)

    def text(self) -> str:
        nameservers = (_Nameserver(key_of(each.id), str(each.address)) for each in self.nameservers)
        fields: list[object] = [key_of(self.fleet), self.secret, tuple(nameservers)]
        fields += self.recovery_hash, self.name, self.is_recovery_key
        while not fields[-1]:  # People copy it, so it is as short as it can be.
            fields.pop()
        return encode(pack(fields))

    @classmethod
    def parse(cls, text: str) -> "Token":
        """Find the one token in any text. No error repeats any of `text`."""
        body = body_of(text)
        try:
            fields = decode(_Fields, body)
            nameservers = (f"{id_of(each.key)}@{each.address}" for each in fields.nameservers)
            fleet = Contact.parse(id_of(fields.fleet)).id
            contacts = tuple(map(Contact.parse_nameserver, nameservers))
            name = fields.name and parse_name(fields.name)
            return cls(
                fleet, contacts, fields.secret, fields.recovery_hash, name, fields.is_recovery_key
            )
        except (ValueError, ProtocolError):
            raise ValueError("the token is malformed, though its checksum holds") from None


def encode(body: bytes) -> str:
    return f"mobi{FORMAT}_{_digits(body)}"


def body_of(text: str) -> bytes:
    if len(text) > MAX_TEXT:
        raise ValueError(f"that is too long to search for a token: the limit is {MAX_TEXT} bytes")
    if not (candidates := _candidates(text)):
        raise ValueError(f"that has no token, or it is mistyped: one starts with mobi{FORMAT}_")
    if not (known := {digits for format, digits in candidates if int(format) == FORMAT}):
        raise ValueError("the token is mistyped, or needs a newer mobistream")
    if not (bodies := {body for digits in known if (body := _leading_body(digits))}):
        raise ValueError("the token is mistyped or cut short: its checksum fails")
    if len(bodies) > 1:
        raise ValueError(f"that has {len(bodies)} different tokens: give only one")
    return bodies.pop()


def looks_like_token(text: str) -> bool:
    return bool(_candidates(text))


def _candidates(text: str) -> list[tuple[str, str]]:
    """Quotes, line breaks, a mail's `>` and the NULs of UTF-16 may stand anywhere in a token."""
    return _CANDIDATE.findall(re.sub(r"[^a-z0-9_]", "", text.lower()))


def _leading_body(digits: str) -> bytes | None:
    """Only the checksum tells where a token ends."""
    data = base64.b32decode(digits + "a" * (-len(digits) % 8), casefold=True)
    for size in range(len(data)):
        body = data[:size]
        if data.startswith(_checksum(body), size) and digits.startswith(_digits(body)):
            return body
    return None


def _digits(body: bytes) -> str:
    return base64.b32encode(body + _checksum(body)).decode().rstrip("=").lower()


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(b"mobistream token" + body).digest()[:CHECKSUM_SIZE]
