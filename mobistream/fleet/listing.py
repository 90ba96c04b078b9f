"""The members as people and programs see them: the roster, with what the nameservers know."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from mobistream.discovery.messages import Presence, Receipt
from mobistream.fleet import entries as e
from mobistream.fleet.members import Member
from mobistream.fleet.receipts import is_signed_by
from mobistream.fleet.roster import Roster
from mobistream.protocol.codec import printable
from mobistream.version import VERSION

FIRST_WITH_RULES = 0, 3  # the first release that knows every kind of entry


@dataclass(frozen=True)
class MemberInfo:
    name: str
    group: str
    id: str
    admin: bool
    contested: str | None  # why it may reach nobody
    online: bool | None  # None if no nameserver has answered
    last_seen: datetime | None
    services: tuple[str, ...]
    version: str | None
    heard: bool | None  # whether it has the latest edit, or None if that is not known
    saved: bool | None  # whether what it has heard is on its disk


def natural_order(name: str) -> list[tuple[str, int]]:
    """A key that puts rover-2 before rover-10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", name)]


def list_members(
    roster: Roster, presences: Mapping[str, Sequence[Presence]], own_id: str
) -> list[MemberInfo]:
    members = roster.members.values()
    ordered = sorted(members, key=lambda each: [*map(natural_order, (each.group, each.name))])
    return [_info(roster, each, presences.get(each.id, ()), each.id == own_id) for each in ordered]


def outdated(roster: Roster, members: Iterable[MemberInfo]) -> list[MemberInfo]:
    """Those that run release 0.2.0, or may. Its joins have no date."""

    def is_outdated(member: MemberInfo) -> bool:
        if member.version:
            return _is_old(member.version)
        return member.saved is None and not roster.state.members.claims[member.id].entry.date

    return list(filter(is_outdated, members))


def unknown_to_outdated(roster: Roster) -> list[str]:
    """What release 0.2.0 makes of the parts of the roster that it doesn't know."""
    state = roster.state
    kinds = {type(edit.change) for edit in state.edits}
    features = {
        "grants by the groups that members had before their moves": e.Move in kinds,
        "knows members by their old names": e.Rename in kinds,
        "neither gives nor shows grants for a member or a time": any(
            type(each.entry.change) is e.NarrowGrant for each in roster.grants()
        ),
        "hears of edits only from the nameservers in its config": bool(state.nameservers),
        "may let contested members in": any(each.contested for each in roster.members.values()),
        "may obey edits that are void": bool(state.void),
    }
    return [feature for feature, is_present in features.items() if is_present]


def _info(roster: Roster, member: Member, presences: Sequence[Presence], is_us: bool) -> MemberInfo:
    sightings = sorted(filter(None, (each.sighting for each in presences)), key=lambda s: -s.at)
    latest = sightings[0] if sightings else None
    online = any(each.online for each in presences) if presences else None
    last_seen = datetime.fromtimestamp(min(latest.at, e.LATEST_TIME), UTC) if latest else None
    version = printable(latest.version, 40) if latest else ""
    receipts = [each.receipt for each in sightings if each.receipt]
    # A new command on a device that still serves with the old release says nothing of that.
    heard, saved = _heard(roster, member.id, [] if _is_old(version) else receipts)
    if is_us:  # A command publishes nothing, so a nameserver may not count it.
        online, last_seen, heard, saved = True, datetime.now(UTC), True, saved is not False
        version = version or VERSION
    return MemberInfo(
        member.name,
        member.group,
        member.id,
        member.id in roster.admins,
        member.contested or None,
        online,
        last_seen,
        latest.services if latest else (),
        version or None,
        heard,
        saved,
    )


def _is_old(version: str) -> bool:
    return () < tuple(map(int, re.findall("[0-9]+", version)[:2])) < FIRST_WITH_RULES


def _heard(roster: Roster, id: str, receipts: list[Receipt]) -> tuple[bool | None, bool | None]:
    for receipt in sorted(receipts, key=lambda each: each.digest != roster.edit_digest):
        if is_signed_by(receipt, id, roster.fleet):
            return receipt.digest == roster.edit_digest, receipt.saved
    return None, None
