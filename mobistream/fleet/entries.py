"""The roster's entries, and their signatures. docs/fleet-protocol.md has the format."""

import hashlib
import re

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mobistream.discovery.messages import check_id
from mobistream.identity import Identity
from mobistream.ids import key_of
from mobistream.protocol.codec import ProtocolError, decode, pack
from mobistream.protocol.message import message
from mobistream.protocol.mux_frames import check_service

MAX_ENTRY = 1200
MAX_PARENTS = 16
MAX_NAME = 32
LATEST_TIME = 1 << 37  # in Unix time, which `datetime` can still show
MAX_USES = 100_000
SIGNATURE_SIZE = 64
# Each is followed by the fleet's id and the entry's kind, so no signature fits anything else.
_LABELS = b"mobistream roster entry 1\0", b"mobistream roster member 1\0"
# Without dots or other scripts, so that no member passes for a host, or for another member.
_NAME = re.compile(rf"[a-z0-9][a-z0-9_-]{{0,{MAX_NAME - 1}}}")


class Rejected(ValueError):
    """An entry has no place in the roster."""


def parse_name(text: str) -> str:
    """A member's or a group's name, as people type it."""
    return _check_name(text.strip().lower())


def _check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name[:40]!r} is no name: use up to {MAX_NAME} ASCII letters, digits, '_' and '-', "
            "starting with a letter or digit"
        )
    return name


@message
class Change:
    """What every entry has. One of an unknown kind, from a later release, is only this."""

    signer: str
    parents: tuple[bytes, ...]  # the hashes of the administrators' latest entries that it follows


@message
class Create(Change):
    """The founder becomes a member."""

    name: str
    group: str

    def __post_init__(self) -> None:
        _check_name(self.name)
        _check_name(self.group)


@message
class Invite(Change):
    id: str  # of the key that the token holds
    group: str
    uses: int
    expires: int | None  # in Unix time

    def __post_init__(self) -> None:
        _check_name(self.group)


@message
class Join(Change):
    """Signed by an invitation's key, and by the new member's."""

    id: str
    name: str
    stamp: bytes = b""  # by which a nameserver knows later that it came in time

    def __post_init__(self) -> None:
        _check_name(self.name)


@message
class AboutId(Change):
    id: str


class Cancel(AboutId):
    """An invitation."""


@message
class Remove(AboutId):
    """A member."""

    invitation: str | None = None  # that it used, for those from whom its join was withheld


class Appoint(AboutId):
    """A member becomes an administrator."""


class Dismiss(AboutId):
    """An administrator becomes a mere member."""


@message
class AboutAccess(Change):
    source: str
    target: str
    service: str | None  # None means every service

    def __post_init__(self) -> None:
        _check_name(self.source)
        _check_name(self.target)
        if self.service is not None:
            check_service(self.service)


class Grant(AboutAccess):
    """The members of `source` may use that service of the members of `target`."""


class Revoke(AboutAccess):
    """With no service, it undoes every grant from `source` to `target`."""


KINDS: dict[int, type[Change]] = {
    1: Create,
    2: Invite,
    3: Cancel,
    4: Join,
    5: Remove,
    6: Grant,
    7: Revoke,
    8: Appoint,
    9: Dismiss,
}
_CODES = {kind: code for code, kind in KINDS.items()}


@message
class Entry:
    change: Change
    hash: bytes  # of all but the signatures
    raw: bytes

    @classmethod
    def sign(cls, fleet: str, change: Change, *signers: Identity) -> "Entry":
        body = bytes([_CODES[type(change)]]) + pack(change)
        signatures = (
            signer.private_key.sign(label + fleet.encode() + body)
            for signer, label in zip(signers, _LABELS, strict=False)
        )
        return cls.parse(b"".join([body, *signatures]))

    @classmethod
    def parse(cls, raw: bytes) -> "Entry":
        """This checks no signature."""
        if not 0 < len(raw) <= MAX_ENTRY:
            raise Rejected(f"an entry of {len(raw)} bytes")
        kind = KINDS.get(raw[0], Change)
        body = raw[: -SIGNATURE_SIZE * (2 if kind is Join else 1)]
        try:
            change = decode(kind, body[1:])
        except ProtocolError as error:
            raise Rejected(str(error)) from None
        return cls(change, hashlib.sha256(body).digest(), raw)

    def verify(self, fleet: str) -> "Entry":
        """Check that it is signed by whom it names. Whether they may is the roster's affair."""
        change = self.change
        signers = [change.signer, change.id] if isinstance(change, Join) else [change.signer]
        at = len(self.raw) - SIGNATURE_SIZE * len(signers)
        body = self.raw[:at]
        try:
            check_id(getattr(change, "id", change.signer))
            for signer, label in zip(signers, _LABELS, strict=False):
                check_id(signer)
                signature, at = self.raw[at : at + SIGNATURE_SIZE], at + SIGNATURE_SIZE
                key = Ed25519PublicKey.from_public_bytes(key_of(signer))
                key.verify(signature, label + fleet.encode() + body)
        except (InvalidSignature, ValueError):
            raise Rejected("an entry with a bad signature or id") from None
        return self
