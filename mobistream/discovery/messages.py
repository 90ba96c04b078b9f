"""What endpoints and nameservers say to each other. See docs/spec/nameserver-protocol.md."""

import enum
import itertools
from collections.abc import Iterable

from mobistream.ids import parse_id
from mobistream.protocol.addresses import Address, AddressUpdate
from mobistream.protocol.codec import Codec, Hello, Unwrap, message
from mobistream.protocol.frames import Cursor as Cursor
from mobistream.protocol.frames import Entries as Entries
from mobistream.protocol.frames import Ping, Pong, check_token
from mobistream.protocol.mux_frames import MAX_SERVICES, check_service
from mobistream.system.instances import Origin

VERSION = 1
MAX_INSTANCES = 64  # This limit and the next hold for each id.
MAX_WATCHES = 20_000
MAX_CENSUS = 64  # So many ids fit in one frame.
MAX_RECEIPT = 80
ONLY_SERVER = b""  # This stands for the one attached instance that serves anything.
CLONE_CURE = "a key was probably copied with a disk: delete `identity` in one's config folder"


class Code(enum.StrEnum):
    """The refusals that programs act on. A frame holds any str, since releases may add more."""

    DECLINED = "declined"
    NOT_RELAYING = "not-relaying"
    NAME_IN_USE = "name-in-use"
    NAME_RESERVED = "name-reserved"
    ALREADY_MEMBER = "already-member"
    UNKNOWN_INVITATION = "unknown-invitation"


def check_id(id: str) -> None:
    if parse_id(id) != id:
        raise ValueError("an id that is not in its plain form")


def _check_services(services: tuple[str, ...]) -> None:
    if len(services) > MAX_SERVICES:
        raise ValueError(f"more than {MAX_SERVICES} services")
    for service in services:
        check_service(service)


@message
class Record:
    """One instance of an id, as the nameserver knows it."""

    instance: bytes
    serial: int
    moves: int
    services: tuple[str, ...]
    addresses: tuple[Address, ...]
    attached: bool  # It has a link to a nameserver, so a relay can reach it.

    def __post_init__(self) -> None:
        check_token(self.instance)
        _check_services(self.services)


@message
class RosterReceipt:
    """A member says which edits it has. It signs that, so that no nameserver can say it instead."""

    digest: bytes
    saved: bool
    signature: bytes

    def __post_init__(self) -> None:
        if len(self.digest) + len(self.signature) > MAX_RECEIPT:
            raise ValueError("an oversized receipt")


@message
class Sighting:
    """What a nameserver last saw of a fleet's member."""

    at: int  # This is Unix time.
    services: tuple[str, ...]
    version: str
    receipt: RosterReceipt | None = None

    def __post_init__(self) -> None:
        _check_services(self.services)


def names_served_twice(records: Iterable[Record]) -> set[str]:
    """The services that two machines offer under one id, as after a disk was cloned."""
    attached = [(Origin.of(each.instance), each.services) for each in records if each.attached]
    return {
        service
        for (origin, services), (other_origin, others) in itertools.combinations(attached, 2)
        if services and others and not origin.shares_machine_with(other_origin)
        for service in set(services).intersection(others)
    }


# From an endpoint


@message
class _AboutFleet:
    fleet: str  # A fleet goes by its founder's id.

    def __post_init__(self) -> None:
        check_id(self.fleet)


@message
class Follow(_AboutFleet):
    """`Entries` come now, and after each change."""

    cursor: Cursor
    earlier: tuple[Cursor, ...] = ()

    @property
    def cursors(self) -> tuple[Cursor, ...]:
        return self.cursor, *self.earlier


@message
class Describe(_AboutFleet):
    """The answer is `Outline`. Anyone may ask."""


@message
class Append(_AboutFleet):
    """The answer is `Appended`. Anyone may ask, since the entry's signature is what counts."""

    entry: bytes


@message
class Census(_AboutFleet):
    """The answer is `Presences`."""

    ids: tuple[str, ...]


@message
class Publish:
    """Replace the record of one of the sender's instances. The answer is `Published`.

    The record lasts until `ttl_ms` after the last frame on this link.
    """

    instance: bytes
    serial: int  # It rises each time, so that a late publish never overwrites a newer one.
    services: tuple[str, ...]
    address_update: AddressUpdate
    ttl_ms: int
    follow: Follow | None = None  # As it is a field, a nameserver without fleets ignores it.
    version: str = ""  # Only members tell their release.

    def __post_init__(self) -> None:
        check_token(self.instance)
        _check_services(self.services)


@message
class Withdraw:
    """Remove the record that this link published."""


@message
class _AboutId:
    id: str

    def __post_init__(self) -> None:
        check_id(self.id)


@message
class Lookup(_AboutId):
    """The answer is `Records`."""


@message
class Watch(_AboutId):
    """`Records` comes now, and after each change."""


@message
class Unwatch(_AboutId):
    pass


@message
class Relay(_AboutId):
    """The first frame of a link that is to be spliced to that instance. The answer is `Spliced`."""

    instance: bytes  # It may be `ONLY_SERVER`.


@message
class AcceptRelay:
    """The first frame of a link that takes up an `Incoming`. The answer is `Spliced`."""

    ticket: bytes


@message
class Decline:
    """Turn an `Incoming` down, on the link that brought it."""

    ticket: bytes


@message
class MayUnwrap:
    """The sender understands `Unwrap` on this spliced link."""


# From a nameserver


@message
class Published:
    pass


@message
class Records(_AboutId):
    records: tuple[Record, ...]


@message
class Incoming(_AboutId):
    """That id asks to be spliced to this instance."""

    ticket: bytes

    def __post_init__(self) -> None:
        check_id(self.id)
        check_token(self.ticket)


@message
class Spliced:
    """From here on, data frames pass to and from the other end."""

    seen_as: Address | None = None  # The hearer's link comes from here.
    may_unwrap: bool = False  # The sender understands `MayUnwrap` and `Unwrap`.


@message
class Outline:
    cursor: Cursor
    parents: tuple[bytes, ...]  # A new entry must follow these.
    unused: bytes = b""
    earlier: tuple[Cursor, ...] = ()
    time: int = 0  # This is Unix time.
    to_stranger: bool = False  # The asker is not in the roster.


@message
class Appended:
    cursor: Cursor
    refusal: str  # It is empty if the roster has the entry now.
    code: str = ""


@message
class Presence:
    online: bool
    sighting: Sighting | None


@message
class Presences:
    """One for each id of the `Census`."""

    presences: tuple[Presence, ...]


@message
class Denied:
    """The last frame of a link that the nameserver will not serve."""

    detail: str
    wants_roster: bool = False  # It may have lost the entry that admits the hearer.
    code: str = ""


_HELLO = Hello("mobistream-nameserver", VERSION)
_MESSAGES: dict[int, type] = {
    2: Ping,
    3: Pong,
    4: Publish,
    5: Published,
    6: Withdraw,
    7: Lookup,
    8: Watch,
    9: Unwatch,
    10: Records,
    11: Denied,
    12: Relay,
    13: Incoming,
    14: AcceptRelay,
    15: Decline,
    16: Spliced,
    17: Follow,
    18: Entries,
    19: Describe,
    20: Outline,
    21: Append,
    22: Appended,
    23: Census,
    24: Presences,
    25: RosterReceipt,
    26: MayUnwrap,
    27: Unwrap,
}

AS_NAMESERVER = Codec(_HELLO, _MESSAGES)
AS_ENDPOINT = Codec(_HELLO, _MESSAGES, max_control=256 << 10)  # A full `Records` fits.
