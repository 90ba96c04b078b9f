"""Entries in words, for `fleet log` and a nameserver's log."""

from datetime import UTC, datetime

from mobistream.fleet import entries as e
from mobistream.fleet.entries import LATEST_TIME, Entry
from mobistream.fleet.roster import Roster
from mobistream.ids import ID_LENGTH, Contact, short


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
        case e.Accept(joins=joins):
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
