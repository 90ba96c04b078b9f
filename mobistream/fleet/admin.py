"""What an administrator can ask for: each edit is checked against the roster, signed and sent."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from math import ceil, inf
from typing import Any

from mobistream.config import Home, without_suffix
from mobistream.fleet import entries as e
from mobistream.fleet.entries import MAX_PARENTS, SHORT_HASH, Entry, parse_name
from mobistream.fleet.members import Invitation, Member
from mobistream.fleet.requests import Nameservers
from mobistream.fleet.roster import Permission
from mobistream.fleet.screening import check_ousting
from mobistream.fleet.storage import StoredRoster
from mobistream.fleet.token import MAX_NAMESERVERS, SECRET_SIZE, Token, looks_like_token
from mobistream.identity import Identity
from mobistream.ids import ID_LENGTH, Contact, parse_id, short
from mobistream.links.manager import LinkManager

SHORTEST_PREFIX = 4  # An invitation or an edit is named by at least this much of its id.
LARGEST_SKEW = 300  # A time limit needs our clock within this many seconds of a nameserver's.
JOINS_AN_EDIT = 55  # This many fit in an entry beside one parent.
_ALL: Sequence[str | None] = [None]  # A service of None means all of them.


def own_roster(home: Home) -> StoredRoster:
    if not (roster := StoredRoster.load(home.roster_file)):
        raise ValueError("this machine is in no fleet: see `mobistream join` and `fleet create`")
    return roster


@contextlib.asynccontextmanager
async def synced(
    home: Home, links: LinkManager, roster: StoredRoster
) -> AsyncIterator[Nameservers]:
    """Bring `roster` up to date if a nameserver answers, and save whatever it gains."""
    if not (contacts := home.config().use_fleet(roster).nameservers):
        raise ValueError("no nameserver is set: run `mobistream nameserver add ID@HOST`")
    try:
        async with Nameservers.open(links, contacts, roster, home.identity()) as nameservers:
            yield nameservers
    finally:
        roster.save()


class Admin:
    """An administrator's key, with the roster that it edits and the nameservers that it tells.

    With no nameserver, an edit goes only into the roster here, from where peers get it.
    """

    def __init__(
        self,
        identity: Identity,
        roster: StoredRoster,
        nameservers: Nameservers,
        contacts: Sequence[Contact],
        secret: Callable[[], bytes],
    ) -> None:
        """`contacts` are the nameservers before the roster changes them."""
        self.id, self.roster, self.nameservers = identity.id, roster, nameservers
        self._identity, self._contacts, self._secret = identity, contacts, secret

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, home: Home, links: LinkManager) -> AsyncIterator["Admin"]:
        async with synced(home, links, roster := own_roster(home)) as nameservers:
            identity = home.identity()
            if roster.was_removed(identity.id):
                raise ValueError("this machine was removed from the fleet")
            if not roster.entries:
                nameservers.require_one()
            if identity.id not in roster.admins:
                admins = ", ".join(sorted(filter(None, map(roster.name_of, roster.admins))))
                raise ValueError(f"only an administrator can do that: {admins}")
            yield cls(identity, roster, nameservers, home.config().nameservers, links.host.token)

    # Invitations

    async def invite(
        self, group: str, uses: int, lifetime: float, name: str | None = None
    ) -> Token:
        self.nameservers.require_one()
        if name and uses > 1:
            raise ValueError("an invitation for one name is for one use")
        token = self._token(name=name)
        expires = None if lifetime == inf else self._time_after(lifetime)
        await self._edit(_draft(e.Invite, token.identity.id, group, uses, expires, name))
        return token

    async def cancel(self, text: str) -> Invitation:
        """`text` is the start of an invitation's id, or its token."""
        start = Token.parse(text).identity.id if looks_like_token(text) else text.strip().lower()
        found = [each for id, each in self.roster.invitations.items() if id.startswith(start)]
        if len(found) != 1 or len(start) < SHORTEST_PREFIX:
            raise ValueError("that is not one invitation's id: see `mobistream fleet invitations`")
        if not found[0].is_closed:
            await self._edit(_draft(e.Cancel, found[0].terms.id))
        return found[0]

    # Members

    def member(self, name: str) -> Member:
        name = without_suffix(name)
        if not (member := self.roster.members.get(self.roster.id_of(name) or name)):
            raise ValueError(f"{name[:80]!r} is no member: see `mobistream fleet list`")
        if name not in (member.name, member.id):  # An edit by a former name is likely a slip.
            raise ValueError(f"{name} has been renamed to {member.name}")
        return member

    async def remove(
        self, name: str, keep_invitation: bool = False, keep_until: str | None = None
    ) -> tuple[Member, list[Invitation]]:
        """Return the member, and the invitations that its removal has ended."""
        member = self.removable(name, may_be_gone=keep_until is not None)
        self._check_ousting(member)
        claim = self.roster.state.members.claims.get(member.id)
        held = member.name if claim and claim.name == member.name else None
        removal = _draft(e.Remove, member.id, member.invitation, held)
        ending = self._good_invitations(member.id, with_used=not keep_invitation)
        cancels = [_draft(e.Cancel, each.terms.id) for each in ending]
        if member.id == self.id:
            await self._edit(*cancels, removal)
        else:  # The removal goes first, so that it doesn't wait for a long list of joins.
            counted = list(self.roster.state.edits)
            await self._send([removal], self._parents_until(keep_until))
            kept = set(self.roster.state.edits)
            await self._edit(*cancels, *self._undoing(each for each in counted if each not in kept))
        return member, ending

    async def accept(self, name: str, new_name: str | None = None) -> Member:
        """If the name that it wants is not to be had, it keeps the one with its id in it."""
        member, members = self.member(name), self.roster.state.members
        if not member.contested:
            raise ValueError(f"{member.name} is not contested")
        claim = members.claims[member.id]
        rivals = [each for each in members.claims.values() if each.name == claim.name]
        is_free = len(rivals) == 1 and not members.is_reserved(claim.name)
        changes = [_draft(e.AcceptJoins, (claim.entry.hash[:SHORT_HASH],))]
        if new_name or not is_free:
            self._check_unused(new_name := new_name or member.name, member)
            changes.insert(0, _draft(e.Rename, member.id, new_name, None))
        await self._edit(*changes)
        return self.member(member.id)

    async def rename(self, name: str, new_name: str) -> Member:
        self._check_unused(new_name, member := self._settled(name))
        if new_name != member.name:
            await self._edit(_draft(e.Rename, member.id, new_name, member.name))
        return member

    async def move(self, name: str, group: str) -> Member:
        if (member := self.member(name)).group != group:
            await self._edit(_draft(e.Move, member.id, group))
        return member

    # Grants

    def party(self, word: str) -> str:
        """The group, or the id of the member, that one side of a grant names."""
        word, roster = word.strip().lower(), self.roster
        if word.startswith("group:"):
            return parse_name(word.removeprefix("group:"))
        if len(word) == ID_LENGTH or word != without_suffix(word):
            return self.member(word).id
        id, is_group = roster.id_of(name := parse_name(word)), name in self.groups
        if id and is_group:
            raise ValueError(f"{name} is a member and a group: write {name}.fleet or group:{name}")
        if not (id or is_group) and name in roster.state.members.former_names.values():
            raise ValueError(f"{name} was removed: for a group of that name, write group:{name}")
        return self.member(name).id if id else name

    @property
    def groups(self) -> set[str]:
        """The groups that have a member, an invitation or a grant."""
        sides = {side for each in self.roster.grants() for side in (each.source, each.target)}
        return self.groups_in_use | {side for side in sides if len(side) < ID_LENGTH}

    @property
    def groups_in_use(self) -> set[str]:
        """The groups that have a member or an invitation."""
        invited = {each.terms.group for each in self.roster.invitations.values()}
        return invited | {each.group for each in self.roster.members.values()}

    async def grant(
        self, source: str, target: str, services: Sequence[str], lifetime: float = inf
    ) -> int | None:
        """The sides are what `party` gives. Return when the grant ends."""
        until = None if lifetime == inf else self._time_after(lifetime)
        kind: Callable[..., e.Change] = e.Grant
        if until or _names_member(source, target):
            kind = functools.partial(e.NarrowGrant, until=until)
        wanted = [(service, service and service.lower()) for service in services or _ALL]
        held = self._held(source, target)
        for service, key in wanted if until else ():
            if any(held.get(each, 0) > (until or 0) for each in (key, None)):
                what = service or "every service"
                raise ValueError(f"there is a longer grant for {what} already: revoke that first")
        await self._edit(*(_draft(kind, source, target, service) for service, _ in wanted))
        # A revocation that we have only just heard of may have undone some.
        held = self._held(source, target)
        if undone := [service for service, key in wanted if key not in held]:
            await self._edit(*(_draft(kind, source, target, each) for each in undone))
        return until

    async def revoke(self, source: str, target: str, services: Sequence[str]) -> None:
        one, other = (self.roster.name_of(side) or side for side in (source, target))
        if not (held := self._held(source, target)):
            raise ValueError(f"{one} has no grant on {other}: see `mobistream fleet grants`")
        for service in services:
            if None in held:
                raise ValueError(
                    f"{one} may use every service of {other}: "
                    "revoke that by naming no service, and then grant those to keep"
                )
            if service.lower() not in held:
                raise ValueError(f"{one} has no grant for {service} on {other}")
        kind = e.NarrowRevoke if _names_member(source, target) else e.Revoke
        await self._edit(*(_draft(kind, source, target, each) for each in services or _ALL))

    def overlapping(self, source: str, target: str, services: Sequence[str]) -> list[Permission]:
        """The grants that still give some of `source` some of these services of `target`."""
        members, wanted = self.roster.members, {service.lower() for service in services}

        def overlaps(one: str, other: str) -> bool:
            groups = (members[id].group for id in (one, other) if id in members)
            return one == other or any(group in (one, other) for group in groups)

        return [
            each
            for each in self.roster.grants()
            if overlaps(each.source, source) and overlaps(each.target, target)
            if not wanted or each.service in {None, *wanted}
        ]

    # Administrators

    async def appoint(self, name: str) -> Member:
        if (member := self._settled(name)).id not in self.roster.admins:
            await self._edit(_draft(e.Appoint, member.id))
        return member

    async def dismiss(self, name: str) -> tuple[Member, list[Invitation]]:
        if (member := self.member(name)).id not in self.roster.admins:
            raise ValueError(f"{member.name} is no administrator")
        self._check_ousting(member)
        ending = self._good_invitations(member.id, with_used=False)
        cancels = (_draft(e.Cancel, each.terms.id) for each in ending)
        await self._edit(*cancels, _draft(e.Dismiss, member.id))
        return member, ending

    async def make_recovery_key(self) -> Token:
        self.nameservers.require_one()
        if self.roster.recovery_key:
            raise ValueError("the fleet has a recovery key already, and can have only one")
        if (senior := self.roster.admins[0]) != self.id:
            name = self.roster.name_of(senior)
            raise ValueError(f"only the most senior administrator can do that: {name}")
        key = self._token(is_recovery_key=True)
        await self._edit(_draft(e.Appoint, key.identity.id, True))
        if self.roster.recovery_key != key.identity.id:
            raise ValueError("another edit came first: see `mobistream fleet log`")
        return dataclasses.replace(key, recovery_hash=self.roster.recovery_hash)

    # Nameservers

    async def add_nameserver(self, contact: Contact) -> list[Contact]:
        """Add one that answers. Return those that it replaces, which had its address."""
        await self.nameservers.reach([contact])
        current = self.roster.nameservers(self._contacts)
        replaced = [each for each in current if each.address == contact.address and each != contact]
        removals = (_draft(e.RemoveNameserver, str(each)) for each in replaced)
        await self._edit(_draft(e.AddNameserver, str(contact)), *removals)
        for each in replaced:
            self.nameservers.failures.pop(each.id, None)
        return replaced

    async def remove_nameserver(self, text: str) -> list[Contact]:
        """`text` is `ID@HOST[:PORT]`, or an id for all of its addresses."""
        current = self.roster.nameservers(self._contacts)
        if "@" in text:  # Members may have one in their configs that we don't.
            leaving = [Contact.parse_nameserver(text)]
        elif not (leaving := [each for each in current if each.id == parse_id(text)]):
            raise ValueError("the fleet has no nameserver with that id")
        if not (staying := [each for each in current if each not in leaving]):
            raise ValueError("that is the only nameserver: first add another")
        # Some members may know only the one that leaves.
        added = self.roster.state.nameservers
        additions = (_draft(e.AddNameserver, str(each)) for each in staying if each not in added)
        await self._edit(*additions, *(_draft(e.RemoveNameserver, str(each)) for each in leaving))
        return leaving

    # Signing

    async def _edit(self, *changes: e.Change) -> None:
        """Rule 8: first accept the joins that we have seen, and close what has ended since."""
        members, upkeep = self.roster.state.members, []
        joins = tuple(members.pending)
        for at in range(0, len(joins), JOINS_AN_EDIT):
            upkeep.append(_draft(e.AcceptJoins, joins[at : at + JOINS_AN_EDIT]))
        # Without a nameserver, we may not have seen all the joins that came in time.
        for id, invitation in members.invitations.items() if self.nameservers.reached else ():
            problem = invitation.problem(time.time() - max(self.nameservers.skew, 0))
            if problem in ("cancelled", "expired") and not invitation.is_closed:
                upkeep.append(_draft(e.Cancel, id, problem == "expired"))
        for id, name in members.former_names.items():  # Release 0.2.0 reserved none.
            if members.was_removed(id) and not (members.is_reserved(name) or members.id_of(name)):
                upkeep.append(_draft(e.Remove, id, None, name))
        if upkeep and len(self.roster.state.heads) > 1:
            upkeep.insert(0, _draft(e.AcceptJoins, ()))  # The next then has room for its joins.
        await self._send([*upkeep, *changes])

    async def _send(self, changes: Sequence[e.Change], heads: list[bytes] | None = None) -> None:
        """Sign them one after another, following `heads`, or else all that we know."""
        if not changes:
            return
        roster, entries, heads = self.roster, [], heads or list(self.roster.state.heads)
        # An entry has only so many parents, so it takes several to follow more edits than that.
        joining = [_draft(e.AcceptJoins, ())] * (max(len(heads) - 2, 0) // (MAX_PARENTS - 1))
        for change in *joining, *changes:
            stamp: dict[str, Any] = {"parents": tuple(heads[-MAX_PARENTS:]), "at": e.date_now()}
            signed = dataclasses.replace(change, signer=self.id, **stamp)
            entries.append(Entry.sign(roster.fleet, signed, self._identity))
            heads[-MAX_PARENTS:] = [entries[-1].hash]
        await self.nameservers.append(entries)
        if entries[-1] not in reversed(roster.state.edits):
            raise ValueError(
                "the change is void, because of another administrator's: see `mobistream fleet log`"
            )

    def _undoing(self, void: Iterable[Entry]) -> Iterator[e.Change]:
        """Release 0.2.0 keeps an edit that has become void, so undo it in kinds that it knows."""
        for change in (edit.change for edit in void):
            if isinstance(change, e.Invite):
                yield _draft(e.Cancel, change.id)
            elif isinstance(change, e.Appoint) and change.id not in self.roster.admins:
                yield _draft(e.Dismiss, change.id)
            elif type(change) is e.Grant:
                yield _draft(e.Revoke, change.source, change.target, change.service)
                # That revocation must not take away the grants that stand.
                for standing in self._between(change.source, change.target):
                    yield standing.entry.change

    # Checks

    def removable(self, name: str, *, may_be_gone: bool) -> Member:
        """An id need not be a member here, as a nameserver may have withheld its join."""
        name, members = without_suffix(name), self.roster.state.members
        if len(name) == ID_LENGTH and name not in members.by_id:
            return Member(parse_id(name), short(name), "", None)
        gone = [id for id, former in members.former_names.items() if former == name]
        if may_be_gone and len(gone) == 1 and members.id_of(name) in (None, self.id):
            return Member(gone[0], name, "", None)
        return self.member(name)

    def _settled(self, name: str) -> Member:
        if (member := self.member(name)).contested:
            cure = f"first run `mobistream fleet accept {member.name}`"
            raise ValueError(f"{member.name} is contested, as {member.contested}: {cure}")
        return member

    def _check_ousting(self, member: Member) -> None:
        if member.id == self.id:  # Afterwards, nobody would take the edit from us.
            self.nameservers.require_one()
        check_ousting(self.roster, self.id, member.id)

    def _check_unused(self, name: str, member: Member) -> None:
        holder = self.roster.id_of(name)
        if holder and holder != member.id and self.roster.name_of(holder) == name:
            raise ValueError(f"the name {name} is in use")

    def _good_invitations(self, id: str, *, with_used: bool) -> list[Invitation]:
        return [
            each
            for each in self.roster.invitations.values()
            if each.terms.signer == id or (with_used and id in each.used_by)
            if not each.problem(self.roster.clock.now())
        ]

    def _between(self, *sides: str) -> list[Permission]:
        return [each for each in self.roster.grants() if (each.source, each.target) == sides]

    def _held(self, source: str, target: str) -> dict[str | None, float]:
        """The time until which each service is granted."""
        return {each.service: each.until or inf for each in self._between(source, target)}

    def _time_after(self, seconds: float) -> int:
        if abs(skew := self.nameservers.skew) > LARGEST_SKEW:
            raise ValueError(
                f"this machine's clock and the nameserver's differ by {abs(skew):.0f} s, "
                "so a time limit would be wrong: set the one that is off"
            )
        return min(ceil(time.time() + seconds), e.LATEST_TIME)

    def _parents_until(self, start: str | None) -> list[bytes] | None:
        """The parents for a removal that follows only the edit whose id has this `start`."""
        if start is None:
            return None
        edits, start = self.roster.state.edits, start.strip().lower()
        found = [edit.hash for edit in edits if edit.hash.hex().startswith(start)]
        if len(found) != 1 or len(start) < SHORTEST_PREFIX:
            raise ValueError(
                "that is not the id of one edit that counts: see `mobistream fleet log`"
            )
        appointments = (each for each in edits if isinstance(each.change, e.Appoint))
        own = [each.hash for each in appointments if getattr(each.change, "id", "") == self.id]
        return list({*found, *own[-1:]})

    def _token(self, *, name: str | None = None, is_recovery_key: bool = False) -> Token:
        roster, secret = self.roster, self._secret()[:SECRET_SIZE]
        nameservers = tuple(roster.nameservers(self._contacts))[:MAX_NAMESERVERS]
        return Token(roster.fleet, nameservers, secret, roster.recovery_hash, name, is_recovery_key)


def _draft(kind: Callable[..., e.Change], *fields: object) -> e.Change:
    """A change that gets its signer, its parents and its date when it is signed."""
    return kind("", (), *fields)


def _names_member(*sides: str) -> bool:
    return any(len(side) == ID_LENGTH for side in sides)
