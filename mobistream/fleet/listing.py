"""The roster as people and programs see it: a list of its members, and its entries in words."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from mobistream.discovery.messages import Presence, RosterReceipt, Sighting
from mobistream.fleet import entries as e
from mobistream.fleet.entries import LATEST_TIME, Entry, is_signed_by
from mobistream.fleet.members import Member
from mobistream.fleet.roster import Roster
from mobistream.ids import ID_LENGTH, Contact, short
from mobistream.protocol.codec import printable
from mobistream.version import VERSION

FIRST_WITH_RULES = 0, 3  # This release is the first that knows every kind of entry.


@dataclass(frozen=True)
class MemberInfo:
    """A member, with what the nameservers know of it. What none has told us is None.

    `contested` says why it may reach nobody. `heard` is whether it has the latest edit, and
    `saved` is whether what it has heard is on its disk.
    """

    name: str
    group: str
    id: str
    admin: bool
    contested: str | None
    online: bool | None
    last_seen: datetime | None
    services: tuple[str, ...]
    version: str | None
    heard: bool | None
    saved: bool | None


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
    """The members that run release 0.2.0, or may. Its joins have no date."""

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


def sightings_of(presences: Iterable[Presence]) -> list[Sighting]:
    """The latest comes first."""
    return sorted(filter(None, (each.sighting for each in presences)), key=lambda each: -each.at)


def _info(roster: Roster, member: Member, presences: Sequence[Presence], is_us: bool) -> MemberInfo:
    latest = next(iter(sightings := sightings_of(presences)), None)
    online = any(each.online for each in presences) if presences else None
    last_seen = datetime.fromtimestamp(min(latest.at, LATEST_TIME), UTC) if latest else None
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


def _heard(
    roster: Roster, id: str, receipts: list[RosterReceipt]
) -> tuple[bool | None, bool | None]:
    for receipt in sorted(receipts, key=lambda each: each.digest != roster.edit_digest):
        if is_signed_by(receipt, id, roster.fleet):
            return receipt.digest == roster.edit_digest, receipt.saved
    return None, None


# Entries in words, for `fleet log` and a nameserver's log


def timestamp(at: float | None) -> str | None:
    if at is None:
        return None
    return datetime.fromtimestamp(min(at, LATEST_TIME), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def label(id: str, roster: Roster) -> str:
    return short(id) if (name := roster.describe(id)) == id else name


def side_of(party: str, roster: Roster) -> str:
    """One side of a grant, as `fleet grant` takes it."""
    if len(party) < ID_LENGTH:
        return f"group:{party}" if roster.id_of(party) else party
    return f"{name}.fleet" if (name := roster.name_of(party)) else label(party, roster)


def author_of(entry: Entry, roster: Roster) -> str:
    change = entry.change
    return label(change.id if isinstance(change, e.Join) else change.signer, roster)


def effect_of(entry: Entry, roster: Roster) -> str:
    change = entry.change
    member = label(getattr(change, "id", change.signer), roster)
    match change:
        case e.Create(name=name, group=group):
            return f"created the fleet, as {name} in {group}"
        case e.Invite(id=id, group=group, uses=uses, name=name, expires=expires):
            until = f", until {timestamp(expires)}" if expires else ""
            return f"invited {name or uses} to {group}{until}, with {short(id)}"
        case e.Cancel(id=id, expired=expired):
            return f"{'closed the expired' if expired else 'cancelled the'} invitation {short(id)}"
        case e.Join(signer=invitation, name=name):
            return f"joined as {name}, with {short(invitation)}"
        case e.Appeal():
            return "asked to be accepted, as a nameserver lost its join"
        case e.AcceptJoins(joins=joins):
            return f"accepted {len(joins)} join{'s' * (len(joins) != 1)}"
        case e.Remove(id=id, name=name):
            return f"removed {name or roster.former_name_of(id) or member} ({short(id)})"
        case e.Rename(id=id, name=name, former=former):
            return f"renamed {former or short(id)} to {name}"
        case e.Move(group=group):
            return f"moved {member} to {group}"
        case e.Appoint(id=id, recovery=True):
            return f"named the recovery key {short(id)}"
        case e.Appoint():
            return f"made {member} an administrator"
        case e.Dismiss():
            return f"dismissed {member} as an administrator"
        case e.AboutAccess(source=source, target=target, service=service):
            verb = "granted" if isinstance(change, e.Grant) else "revoked"
            end = timestamp(getattr(change, "until", None))
            sides = f"from {side_of(source, roster)} to {side_of(target, roster)}"
            return f"{verb} {service or 'every service'} {sides}{f', until {end}' if end else ''}"
        case e.AboutNameserver(contact=contact):
            verb = "added" if isinstance(change, e.AddNameserver) else "removed"
            return f"{verb} the nameserver {Contact.parse_nameserver(contact)}"
    return "made a change that needs a newer mobistream"
