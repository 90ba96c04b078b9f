"""The state that a fleet's entries add up to. docs/fleet-protocol.md has the rules.

An entry names its parents, so nobody can reorder the administrators' entries, or drop one and
pass on what follows. Two that were made at once have the same parents, and both count. An entry's
*depth* is one more than its deepest parent's, and decides between those that disagree.
"""

from dataclasses import dataclass, field

from mobistream.discovery.messages import DIGEST_SIZE, Cursor
from mobistream.fleet import entries as e
from mobistream.fleet.entries import Entry, Rejected

# The refusals that a joining device acts on.
NAME_IN_USE, ALREADY_MEMBER = "that name is in use", "that id is a member already"
_DIGESTS = 1 << 8 * DIGEST_SIZE


@dataclass(frozen=True, slots=True)
class Member:
    id: str
    name: str
    group: str
    invitation: str | None  # None for the founder


@dataclass(frozen=True, slots=True)
class Removal:
    member: Member | None  # None if we never heard of its joining
    depth: int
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
    """From one group to another: the depth of the last grant and revocation of each service."""

    granted: dict[str | None, int] = field(default_factory=dict)
    revoked: dict[str | None, int] = field(default_factory=dict)

    def holds(self, service: str | None) -> bool:
        revoked = max(self.revoked.get(service, 0), self.revoked.get(None, 0))
        return self.granted.get(service, 0) > revoked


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
        self._depths: dict[bytes, int] = {}  # of the administrators' entries
        self._heads: set[bytes] = set()  # those that are nobody's parent
        self._ids: dict[str, str] = {}  # by name
        self._freed: dict[str, int] = {}  # the depth at which each name last was
        self._dismissed: dict[str, int] = {}  # likewise, for administrators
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
        return access is not None and (access.holds(None) or access.holds(service.lower()))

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
            if access.holds(service)
        ]

    # The entries

    def __contains__(self, entry: Entry) -> bool:
        return entry.hash in self._hashes

    @property
    def parents(self) -> tuple[bytes, ...]:
        """For a new entry."""
        deepest = sorted(self._heads, key=lambda head: (-self._depths[head], head))
        return tuple(deepest[: e.MAX_PARENTS])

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

    def check(self, entry: Entry) -> int:
        """Give the depth of a verified entry, or raise `Rejected`."""
        change = entry.change
        if not all(parent in self._depths for parent in change.parents):
            raise Rejected("it follows an entry that is missing")
        depth = 1 + max(map(self._depths.__getitem__, change.parents), default=0)
        if isinstance(change, e.Join):
            self._check_join(change, depth)
        elif change.signer not in self.admins and change.signer not in self._dismissed:
            raise Rejected("it is not signed by an administrator")
        return depth

    def add(self, entry: Entry) -> bool:
        """Take a verified entry, or raise `Rejected`. Return whether it is new."""
        if entry in self:
            return False
        change, depth = entry.change, self.check(entry)
        self.entries.append(entry)
        self._hashes.add(entry.hash)
        self._digests.append((self._digests[-1] + int.from_bytes(entry.hash)) % _DIGESTS)
        if isinstance(change, e.Join):
            invitation = self.invitations[change.signer]
            invitation.used_by.add(change.id)
            self._admit(Member(change.id, change.name, invitation.terms.group, change.signer))
            return True
        self._depths[entry.hash] = depth
        self._heads = self._heads - set(change.parents) | {entry.hash}
        # A former administrator's entry does nothing. It is kept, as a later one may follow it.
        if change.signer in self.admins:
            self._apply(change, depth)
        return True

    def _check_join(self, join: e.Join, depth: int) -> None:
        if not (invitation := self.invitations.get(join.signer)):
            raise Rejected("the invitation is unknown")
        if join.id in self.members:
            raise Rejected(ALREADY_MEMBER)
        if join.id in invitation.used_by:
            raise Rejected("that id was removed from the fleet, and needs a new invitation")
        if problem := invitation.problem(None):
            raise Rejected(f"the invitation is {problem}")
        if join.name in self._ids:
            raise Rejected(NAME_IN_USE)
        # Or a join that was turned down once could be played again after a removal.
        removal = self.removed.get(join.id)
        if depth <= max(self._freed.get(join.name, 0), removal.depth if removal else 0):
            raise Rejected("it is older than a removal of that name or id")

    def _apply(self, change: e.Change, depth: int) -> None:
        match change:
            case e.Create(name=name, group=group) if not self.members:
                self._admit(Member(change.signer, name, group, None))
            case e.Invite(id=id):
                self.invitations.setdefault(id, Invitation(change))
            case e.Cancel(id=id) if id in self.invitations:
                self.invitations[id].cancelled = True
            case e.Appoint(id=id) if id in self.members and depth > self._dismissed.get(id, 0):
                self.admins.add(id)
            case e.Dismiss(id=id) if self.admins != {id}:
                self._dismiss(id, depth)
            case e.Remove(id=id) if self.admins != {id}:
                self._dismiss(id, depth)
                self._remove(id, depth)
            case e.AboutAccess(source=source, target=target, service=service):
                access = self._access.setdefault((source, target), _Access())
                depths = access.granted if isinstance(change, e.Grant) else access.revoked
                service = service and service.lower()
                depths[service] = max(depth, depths.get(service, 0))

    def _admit(self, member: Member) -> None:
        self.members[member.id], self._ids[member.name] = member, member.id

    def _dismiss(self, id: str, depth: int) -> None:
        if id in self.admins:
            self.admins.remove(id)
            self._dismissed[id] = depth

    def _remove(self, id: str, depth: int) -> None:
        if member := self.members.pop(id, None):
            del self._ids[member.name]
            self._freed[member.name] = depth
        if member or id not in self.removed:
            self.removed[id] = Removal(member, depth, len(self.entries))
