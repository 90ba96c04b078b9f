"""The state that a fleet's entries add up to. docs/fleet-protocol.md has the rules.

An entry names its parents, so nobody can reorder the administrators' entries, or drop one and
pass on what follows. Two that were made at once both count. Where they disagree, the one that
takes away wins: what gives must follow whatever took the same thing away.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mobistream.discovery.messages import DIGEST_SIZE, Code, Cursor
from mobistream.fleet import entries as e
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.history import History
from mobistream.protocol.message import message

MAX_VOID = 1000  # entries of former administrators
_DIGESTS = 1 << 8 * DIGEST_SIZE


class Refused(Rejected):
    """A rejection with a `Code`, for a joining device to act on."""

    def __init__(self, detail: str, code: str) -> None:
        super().__init__(detail)
        self.code = code


@message
class Member:
    id: str
    name: str
    group: str
    invitation: str | None  # None for the founder


@message
class Removal:
    member: Member | None  # None if we never heard of its joining
    count: int  # of the entries up to and including it


@dataclass(slots=True)
class Invitation:
    terms: e.Invite
    used_by: set[str] = field(default_factory=set)
    cancelled: bool = False

    def problem(self, now: float | None) -> str | None:
        """Why nobody can join with it. Without `now`, expiry is not judged."""
        if self.cancelled:
            return "cancelled"
        if len(self.used_by) >= self.terms.uses:
            return "used up"
        expires = self.terms.expires
        return "expired" if now is not None and expires is not None and now >= expires else None


@dataclass(slots=True)
class _Access:
    """From one group to another, by service. None means every service."""

    granted: dict[str | None, None] = field(default_factory=dict)
    revocations: dict[str | None, list[bytes]] = field(default_factory=dict)


class Roster:
    def __init__(self, fleet: str) -> None:
        """`fleet` is the founder's id."""
        self.fleet = fleet
        self.entries: list[Entry] = []
        self.members: dict[str, Member] = {}  # by id
        self.removed: dict[str, Removal] = {}  # the last of each id, which may have joined again
        self.admins = {fleet}
        self.invitations: dict[str, Invitation] = {}
        self._hashes: set[bytes] = set()
        self._digests = [0]  # of each prefix of `entries`
        self._history = History()
        self._ids: dict[str, str] = {}  # by name
        self._signers = {fleet}  # all that were ever appointed, even to no effect
        self._void = 0
        self._removals: dict[str, list[bytes]] = {}  # by id
        self._dismissals: dict[str, list[bytes]] = {}  # by id, with its removals
        self._freed: dict[str, list[bytes]] = {}  # by name: the removals of its last holder
        self._access: dict[tuple[str, str], _Access] = {}

    # Names and access

    def id_of(self, name: str) -> str | None:
        return self._ids.get(name)

    def name_of(self, id: str) -> str | None:
        return member.name if (member := self.members.get(id)) else None

    def was_removed(self, id: str) -> bool:
        return id in self.removed and id not in self.members

    def allows(self, source: str, target: str, service: str) -> bool:
        """May the id `source` use that service of the id `target`?"""
        if source not in self.members or target not in self.members:
            return False
        access = self._access.get((self.members[source].group, self.members[target].group))
        return bool(access and access.granted.keys() & {None, service.lower()})

    def why_refused(self, source: str, target: str, service: str) -> str:
        """What to tell `source`. A stranger learns nothing."""
        if self.was_removed(source):
            return "that id was removed from the fleet"
        if source not in self.members:
            return ""
        if target not in self.members:
            return "the peer is no longer in the fleet"
        groups = self.members[source].group, self.members[target].group
        return f"the group {groups[0]} has no grant for {service} on {groups[1]}"

    def grants(self) -> list[tuple[str, str, str | None]]:
        """Each as the two groups and a service, or None for every service."""
        return [
            (*groups, service)
            for groups, access in self._access.items()
            for service in access.granted
        ]

    # The entries

    def __contains__(self, entry: Entry) -> bool:
        return entry.hash in self._hashes

    @property
    def parents(self) -> tuple[bytes, ...]:
        """For a new entry."""
        return self._history.heads

    @property
    def cursor(self) -> Cursor:
        return self.cursor_at(len(self.entries))

    def cursor_at(self, count: int) -> Cursor:
        return Cursor(count, self._digests[count].to_bytes(DIGEST_SIZE))

    def shared_with(self, cursor: Cursor) -> int:
        """How many of our first entries the holder of `cursor` is known to have."""
        is_prefix = cursor.count <= len(self.entries) and self.cursor_at(cursor.count) == cursor
        return cursor.count if is_prefix else 0

    def difference(self, cursor: Cursor) -> int:
        """Zero if the holder of `cursor` has the same entries. It stays as both get new ones."""
        return (self._digests[-1] - int.from_bytes(cursor.digest)) % _DIGESTS

    def check(self, entry: Entry) -> None:
        """Raise `Rejected` if a verified entry has no place here."""
        change = entry.change
        if not all(parent in self._history for parent in change.parents):
            raise Rejected("it follows an entry that is missing")
        if isinstance(change, e.Join):
            self._check_join(change)
        elif change.signer not in (self.admins if self._void >= MAX_VOID else self._signers):
            raise Rejected("it is not signed by an administrator")
        elif not (change.parents or (isinstance(change, e.Create) and change.signer == self.fleet)):
            raise Rejected("it does not follow the fleet's creation")

    def add(self, entry: Entry) -> bool:
        """Take a verified entry, or raise `Rejected`. Return whether it is new."""
        if entry in self:
            return False
        self.check(entry)
        change = entry.change
        self.entries.append(entry)
        self._hashes.add(entry.hash)
        self._digests.append((self._digests[-1] + int.from_bytes(entry.hash)) % _DIGESTS)
        if isinstance(change, e.Join):
            invitation = self.invitations[change.signer]
            invitation.used_by.add(change.id)
            self._admit(Member(change.id, change.name, invitation.terms.group, change.signer))
            return True
        # A former administrator's entry does nothing. It is kept, as a later one may follow it.
        self._history.add(entry.hash, change.parents, counts=change.signer in self.admins)
        if isinstance(change, e.Appoint):
            self._signers.add(change.id)
        if change.signer in self.admins:
            self._apply(change, entry.hash)
        else:
            self._void += 1
        return True

    def _check_join(self, join: e.Join) -> None:
        if not (invitation := self.invitations.get(join.signer)):
            raise Refused("the invitation is unknown", Code.UNKNOWN_INVITATION)
        if join.id in self.members:
            raise Refused("that id is a member already", Code.ALREADY_MEMBER)
        if join.id in invitation.used_by:
            raise Rejected("that id was removed from the fleet, and needs a new invitation")
        if problem := invitation.problem(None):
            raise Rejected(f"the invitation is {problem}")
        if join.name in self._ids:
            raise Refused("that name is in use", Code.NAME_IN_USE)
        # Or a join that was turned down once could be played again after a removal.
        freed = [self._follows(join, [each]) for each in self._freed.get(join.name, ())]
        if (freed and not any(freed)) or not self._follows(join, self._removals.get(join.id, ())):
            raise Rejected("it is older than a removal of that name or id")

    def _follows(self, change: e.Change, hashes: Iterable[bytes]) -> bool:
        return all(self._history.follows(change.parents, each) for each in hashes)

    def _apply(self, change: e.Change, hash: bytes) -> None:
        """No rule here may need a join to have come, since a nameserver can put one off."""
        match change:
            case e.Create(name=name, group=group) if len(self.entries) == 1:
                self._admit(Member(change.signer, name, group, None))
            case e.Invite(id=id):
                self.invitations.setdefault(id, Invitation(change))
            case e.Cancel(id=id) if id in self.invitations:
                self.invitations[id].cancelled = True
            case e.Appoint(id=id) if self._follows(change, self._dismissals.get(id, ())):
                self.admins.add(id)
            case e.Dismiss(id=id) | e.Remove(id=id) if self.admins != {id}:
                self.admins.discard(id)
                self._dismissals.setdefault(id, []).append(hash)
                if isinstance(change, e.Remove):
                    self._remove(change, hash)
            case e.AboutAccess():
                self._change_access(change, hash)

    def _change_access(self, change: e.AboutAccess, hash: bytes) -> None:
        access = self._access.setdefault((change.source, change.target), _Access())
        service, revocations = change.service and change.service.lower(), access.revocations
        if isinstance(change, e.Revoke):
            revocations.setdefault(service, []).append(hash)
            for each in [service] if service else list(access.granted):
                access.granted.pop(each, None)
        elif all(self._follows(change, revocations.get(each, ())) for each in {service, None}):
            access.granted[service] = None

    def _admit(self, member: Member) -> None:
        self.members[member.id], self._ids[member.name] = member, member.id

    def _remove(self, change: e.Remove, hash: bytes) -> None:
        id = change.id
        self._removals.setdefault(id, []).append(hash)
        if invitation := self.invitations.get(change.invitation or ""):
            invitation.used_by.add(id)
        if member := self.members.pop(id, None):
            del self._ids[member.name]
            self._freed[member.name] = []
        if member or id not in self.removed:
            self.removed[id] = Removal(member, len(self.entries))
        if former := self.removed[id].member:
            self._freed[former.name].append(hash)
