"""The roster's entries, and their signatures. docs/spec/fleet-protocol.md has the format."""

import hashlib
import re
import time

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mobistream.discovery.messages import check_id
from mobistream.identity import Identity
from mobistream.ids import ID_LENGTH, Contact, key_of
from mobistream.protocol.codec import ProtocolError, decode, pack
from mobistream.protocol.message import message
from mobistream.protocol.mux_frames import check_service

MAX_ENTRY = 1200
MAX_PARENTS = 16
MAX_NAME = 32
LATEST_TIME = 1 << 37  # in Unix time, which `datetime` can still show
MAX_USES = 100_000
SIGNATURE_SIZE = 64
SHORT_HASH = 16
# Each is followed by the fleet's id and the entry's kind, so no signature fits anything else.
_LABELS = b"mobistream roster entry 1\0", b"mobistream roster member 1\0"
# Without dots or other scripts, so that no member passes for a host, or for another member.
_NAME = re.compile(rf"[a-z0-9][a-z0-9_-]{{0,{MAX_NAME - 1}}}")


class Rejected(ValueError):
    """An entry has no place in the roster. A `Code` lets a joining device act on that."""

    def __init__(self, detail: str, code: str = "") -> None:
        super().__init__(detail)
        self.code = code


def date_now() -> int:
    """For a new entry. It is never 0, which marks those of release 0.2.0."""
    return max(int(time.time()), 1)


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


def _check_names(*names: str | None) -> None:
    for name in names:
        if name is not None:
            _check_name(name)


def _check_party(party: str) -> None:
    (check_id if len(party) == ID_LENGTH else _check_name)(party)


# `at` is the signer's Unix time. It comes last, and is 0 in the entries of release 0.2.0.


@message
class Change:
    """What every entry has. One of an unknown kind, from a later release, is only this."""

    signer: str
    parents: tuple[bytes, ...]  # the hashes of the latest edits that it follows


@message
class Create(Change):
    """The founder becomes a member."""

    name: str
    group: str
    at: int = 0

    def __post_init__(self) -> None:
        _check_name(self.name)
        _check_name(self.group)


@message
class Invite(Change):
    id: str  # of the key that the token holds
    group: str
    uses: int
    expires: int | None  # in Unix time
    name: str | None = None  # the only one that it gives
    at: int = 0

    def __post_init__(self) -> None:
        _check_names(self.group, self.name)


@message
class Cancel(Change):
    """An invitation."""

    id: str
    expired: bool = False
    at: int = 0


@message
class Join(Change):
    """Signed by an invitation's key, and by the new member's."""

    id: str
    name: str
    unused: bytes = b""
    at: int = 0

    def __post_init__(self) -> None:
        _check_name(self.name)


@message
class Appeal(Change):
    """A member's own join, which a nameserver has lost and would not take again."""

    join: bytes


@message
class Accept(Change):
    joins: tuple[bytes, ...]  # the first `SHORT_HASH` bytes of each one's hash
    at: int = 0


@message
class Remove(Change):
    """A member."""

    id: str
    invitation: str | None = None  # that it used, for those from whom its join was withheld
    name: str | None = None  # to be reserved
    at: int = 0

    def __post_init__(self) -> None:
        _check_names(self.name)


@message
class Rename(Change):
    id: str
    name: str
    former: str | None  # which goes on leading to it
    at: int = 0

    def __post_init__(self) -> None:
        _check_names(self.name, self.former)


@message
class Move(Change):
    id: str
    group: str
    at: int = 0

    def __post_init__(self) -> None:
        _check_name(self.group)


@message
class Appoint(Change):
    """A member becomes an administrator, or a key becomes the recovery key."""

    id: str
    recovery: bool = False
    at: int = 0


@message
class Dismiss(Change):
    """An administrator becomes a mere member."""

    id: str
    at: int = 0


@message
class AboutAccess(Change):
    """Each side is a group. In the narrow kinds, it may also be a member's id."""

    source: str
    target: str
    service: str | None  # None means every service
    at: int = 0

    def __post_init__(self) -> None:
        check = _check_party if isinstance(self, NarrowGrant | NarrowRevoke) else _check_name
        check(self.source)
        check(self.target)
        if self.service is not None:
            check_service(self.service)


class Grant(AboutAccess):
    """`source` may use that service of `target`."""


class Revoke(AboutAccess):
    """With no service, it undoes every grant from `source` to `target`."""


@message
class NarrowGrant(Grant):
    """For a member, or for a time. It is a kind of its own, so that release 0.2.0 ignores it."""

    until: int | None = None  # in Unix time


class NarrowRevoke(Revoke):
    pass


@message
class AboutNameserver(Change):
    contact: str
    at: int = 0

    def __post_init__(self) -> None:
        Contact.parse_nameserver(self.contact)


class AddNameserver(AboutNameserver):
    pass


class RemoveNameserver(AboutNameserver):
    pass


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
    10: NarrowGrant,
    11: NarrowRevoke,
    12: Accept,
    13: Rename,
    14: Move,
    15: AddNameserver,
    16: RemoveNameserver,
    17: Appeal,
}
_CODES = {kind: code for code, kind in KINDS.items()}


@message
class Entry:
    change: Change
    hash: bytes  # of all but the signatures
    raw: bytes

    @property
    def is_edit(self) -> bool:
        """Edits are what administrators sign, and only they can be parents."""
        return not isinstance(self.change, Join | Appeal)

    @property
    def signers(self) -> list[str]:
        change = self.change
        return [change.signer, change.id] if isinstance(change, Join) else [change.signer]

    @property
    def date(self) -> int:
        return min(getattr(self.change, "at", 0), LATEST_TIME)

    @property
    def join(self) -> "Entry":
        """Of a join, or of an appeal."""
        return Entry.parse(self.change.join) if isinstance(self.change, Appeal) else self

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
        change, signers = self.change, self.signers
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
        if isinstance(change, Appeal):
            if not isinstance(join := self.join.change, Join) or join.id != change.signer:
                raise Rejected("an appeal without its signer's join")
            self.join.verify(fleet)
        return self
