"""What is signed in a fleet: entries and receipts. See docs/spec/fleet-protocol.md."""

import hashlib
import re
import time

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mobistream.discovery.messages import RosterReceipt, check_id
from mobistream.identity import Identity
from mobistream.ids import ID_LENGTH, Contact, key_of
from mobistream.protocol.codec import ProtocolError, decode, message, pack
from mobistream.protocol.mux_frames import check_service

MAX_ENTRY = 1200
MAX_PARENTS = 16
MAX_NAME = 32
LATEST_TIME = 1 << 37  # `datetime` can still show this Unix time.
MAX_USES = 100_000
SIGNATURE_SIZE = 64
SHORT_HASH = 16
# A label is followed by the fleet's id and the entry's kind, so no signature fits anything else.
_LABELS = b"mobistream roster entry 1\0", b"mobistream roster member 1\0"
# Names have no dots or other scripts, so that no member passes for a host or another member.
_NAME = re.compile(rf"[a-z0-9][a-z0-9_-]{{0,{MAX_NAME - 1}}}")


class Rejected(ValueError):
    """An entry has no place in the roster. A `Code` lets a joining device act on that."""

    def __init__(self, detail: str, code: str = "") -> None:
        super().__init__(detail)
        self.code = code


def date_now() -> int:
    """The date for a new entry. It is never 0, which marks those of release 0.2.0."""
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


@message
class Change:
    """What an entry says. One of an unknown kind, from a later release, is only this.

    `parents` has the hashes of the latest edits that the signer knew of. Times are Unix times.
    `at` is the signer's time, and is 0 in the entries of release 0.2.0.
    """

    signer: str
    parents: tuple[bytes, ...]

    def __post_init__(self) -> None:
        for field in "group", "name", "former":
            if (name := getattr(self, field, None)) is not None:
                _check_name(name)


@message
class Create(Change):
    """The founder becomes a member."""

    name: str
    group: str
    at: int = 0


@message
class Invite(Change):
    """A token's key, `id`, may sign joins. If there is a `name`, it gives only that one."""

    id: str
    group: str
    uses: int
    expires: int | None
    name: str | None = None
    at: int = 0


@message
class Cancel(Change):
    """An invitation admits nobody more."""

    id: str
    expired: bool = False
    at: int = 0


@message
class Join(Change):
    """`id` becomes a member. Both the invitation's key and the new member sign it."""

    id: str
    name: str
    unused: bytes = b""
    at: int = 0


@message
class Appeal(Change):
    """A member's own join, which a nameserver has lost and would not take again."""

    join: bytes


@message
class AcceptJoins(Change):
    """These joins stand. Each is given by the first `SHORT_HASH` bytes of its hash."""

    joins: tuple[bytes, ...]
    at: int = 0


@message
class Remove(Change):
    """`id` is no member, and `name` is reserved.

    It names the invitation that `id` used, as a nameserver may have withheld the join from some.
    """

    id: str
    invitation: str | None = None
    name: str | None = None
    at: int = 0


@message
class Rename(Change):
    """A member has a new name. Its `former` one goes on leading to it."""

    id: str
    name: str
    former: str | None
    at: int = 0


@message
class Move(Change):
    id: str
    group: str
    at: int = 0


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
    service: str | None
    at: int = 0

    def __post_init__(self) -> None:
        for side in self.source, self.target:
            is_id = isinstance(self, NarrowGrant | NarrowRevoke) and len(side) == ID_LENGTH
            (check_id if is_id else _check_name)(side)
        if self.service is not None:
            check_service(self.service)


class Grant(AboutAccess):
    """`source` may use that service of `target`, or with no service, all of them."""


class Revoke(AboutAccess):
    """A grant is undone, or with no service, every grant from `source` to `target`."""


@message
class NarrowGrant(Grant):
    """A grant for a member or a time. It is a kind of its own, so that release 0.2.0 ignores it."""

    until: int | None = None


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
    12: AcceptJoins,
    13: Rename,
    14: Move,
    15: AddNameserver,
    16: RemoveNameserver,
    17: Appeal,
}
_CODES = {kind: code for code, kind in KINDS.items()}


@message
class Entry:
    """A change with its signatures, which the hash does not cover."""

    change: Change
    hash: bytes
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
        """The join inside an appeal, or else the entry itself."""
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
        """Read an entry without checking its signatures."""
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
        """Check that it is signed by whom it names. The roster decides whether they may sign."""
        change, signers = self.change, self.signers
        at = len(self.raw) - SIGNATURE_SIZE * len(signers)
        body = self.raw[:at]
        try:
            check_id(getattr(change, "id", change.signer))
            for signer, label in zip(signers, _LABELS, strict=False):
                check_id(signer)
                signature, at = self.raw[at : at + SIGNATURE_SIZE], at + SIGNATURE_SIZE
                _public_key(signer).verify(signature, label + fleet.encode() + body)
        except (InvalidSignature, ValueError):
            raise Rejected("an entry with a bad signature or id") from None
        if isinstance(change, Appeal):
            if not isinstance(join := self.join.change, Join) or join.id != change.signer:
                raise Rejected("an appeal without its signer's join")
            self.join.verify(fleet)
        return self


def sign_receipt(fleet: str, digest: bytes, saved: bool, identity: Identity) -> RosterReceipt:
    """A member's statement of which edits it has, and of whether they are on its disk."""
    signature = identity.private_key.sign(_receipt_text(fleet, digest, saved))
    return RosterReceipt(digest, saved, signature)


def is_signed_by(receipt: RosterReceipt, id: str, fleet: str) -> bool:
    text = _receipt_text(fleet, receipt.digest, receipt.saved)
    try:
        _public_key(id).verify(receipt.signature, text)
    except InvalidSignature:
        return False
    return True


def _receipt_text(fleet: str, digest: bytes, saved: bool) -> bytes:
    return b"mobistream roster receipt 1\0" + fleet.encode() + bytes([saved]) + digest


def _public_key(id: str) -> Ed25519PublicKey:
    return Ed25519PublicKey.from_public_bytes(key_of(id))
