"""A fleet's entries, and what they add up to. docs/spec/fleet-protocol.md has the rules.

The outcome depends on which entries there are, and not on the order in which they came. So
restores, several nameservers and entries from other members need no rules of their own.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import inf

from mobistream.discovery.messages import Code
from mobistream.fleet import entries as e
from mobistream.fleet.authority import History, judge, may_name_recovery_key
from mobistream.fleet.entries import MAX_PARENTS, SHORT_HASH, Entry, Rejected
from mobistream.fleet.members import Invitation, Member, MemberTable
from mobistream.ids import Contact
from mobistream.protocol.codec import MAX_ARRAY, message
from mobistream.protocol.frames import DIGEST_SIZE, Cursor, Entries

CLOCK_TOLERANCE = 3600  # A clock this far behind an edit's date is still believed.
_FRAMING = 3  # msgpack puts this many bytes before an entry.
_DIGESTS = 1 << 8 * DIGEST_SIZE


@message
class Permission:
    """A grant that stands. A side is a group or an id, and the service is in lower case."""

    source: str
    target: str
    service: str | None
    until: int | None
    entry: Entry


class Clock:
    """The latest time that a device knows. It notes ended grants, so a reset revives none."""

    def __init__(self) -> None:
        self.ended: set[bytes] = set()
        self._told: Callable[[], float] = lambda: 0.0

    def tell(self, now: int) -> None:
        """Take a nameserver's time, and let it run on by the monotonic clock."""
        elapsed = asyncio.get_running_loop().time
        offset = now - elapsed()
        self._told = lambda: elapsed() + offset

    def now(self, not_before: int = 0) -> float:
        """A clock that is behind a date that has passed is no guide, so then it is infinity."""
        now = max(time.time(), self._told())
        return now if now >= not_before - CLOCK_TOLERANCE else inf

    def allows(self, permission: Permission) -> bool:
        if permission.until is None:
            return True
        entry = permission.entry
        return entry.hash not in self.ended and self.now(entry.date) < permission.until


class Grants:
    """Who may use what, and until when (rules 10 and 11)."""

    def __init__(
        self, edits: Sequence[Entry], removals: Mapping[str, list[Entry]], history: History
    ) -> None:
        """`edits` are those that count, in order."""
        self._between: dict[tuple[str, str], list[Permission]] = defaultdict(list)
        revocations: dict[tuple[str, str, str | None], list[Entry]] = defaultdict(list)
        for edit in edits:
            if isinstance(edit.change, e.Revoke):
                key = _key(edit.change)
                revocations[key] = history.latest([*revocations[key], edit])
        newest_first = sorted(edits, key=lambda edit: -edit.date)
        for edit in edits:
            if not isinstance(change := edit.change, e.Grant):
                continue
            source, target, _ = key = _key(change)
            undoing = [*revocations.get(key, ()), *revocations.get((source, target, None), ())]
            undoing += [*removals.get(source, ()), *removals.get(target, ())]
            until = change.until if isinstance(change, e.NarrowGrant) else None
            is_over = until is not None and _is_outlived(edit, until, newest_first, history)
            if history.follows_all(edit, undoing) and not is_over:
                self._between[source, target].append(Permission(*key, until, edit))
        self.timed = [each for each in self if each.until is not None]

    def __iter__(self) -> Iterator[Permission]:
        return (each for permissions in self._between.values() for each in permissions)

    def allow(self, source: Member, target: Member, service: str, clock: Clock) -> bool:
        return not source.contested and any(
            each.service in (None, service.lower()) and clock.allows(each)
            for one in (source.group, source.id)
            for other in (target.group, target.id)
            for each in self._between.get((one, other), ())
        )


def _key(change: e.AboutAccess) -> tuple[str, str, str | None]:
    return change.source, change.target, change.service and change.service.lower()


def _is_outlived(grant: Entry, until: int, newest_first: list[Entry], history: History) -> bool:
    """Only later edits count, or one wrong date would end all the grants that are yet to come."""
    for edit in newest_first:
        if edit.date < until:
            break
        if history.follows(edit, grant):
            return True
    return False


class Outcome:
    """What one set of entries adds up to. `nameservers` says of each whether it is added."""

    def __init__(
        self,
        fleet: str,
        edits: Sequence[Entry],
        joins: Sequence[Entry],
        history: History,
        recovery: Entry | None,
    ) -> None:
        authority = judge(fleet, edits, history, recovery)
        self.admins, self.edits = authority.admins, authority.edits
        self.former_admins = authority.former_admins
        self.void = len(edits) - len(self.edits)
        self.heads = [edit.hash for edit in history.latest(self.edits)]
        self.members = MemberTable(fleet, self.edits, edits, joins, history)
        self.grants = Grants(self.edits, self.members.removals, history)
        self.nameservers: dict[Contact, bool] = {}
        removals: dict[Contact, list[Entry]] = {}
        for edit in self.edits:
            if isinstance(edit.change, e.AboutNameserver):
                contact = Contact.parse_nameserver(edit.change.contact)
                if isinstance(edit.change, e.RemoveNameserver):
                    removals.setdefault(contact, []).append(edit)
                    self.nameservers[contact] = False
                elif history.follows_all(edit, removals.get(contact, ())):
                    self.nameservers[contact] = True

    def add(self, entry: Entry) -> bool:
        """Take one of the entries that come by the thousand, if that is simple, or return False."""
        if not entry.is_edit:
            return self.members.add(entry)
        is_next = entry.change.signer in self.admins and [*entry.change.parents] == self.heads
        may_end_grant = any(entry.date >= (each.until or 0) for each in self.grants.timed)
        if not is_next or may_end_grant or not self.members.add_edit(entry):
            return False
        self.edits.append(entry)
        self.heads = [entry.hash]
        return True


class Roster:
    """It owns the entries, in their order of arrival, and works out their outcome on demand."""

    def __init__(self, fleet: str, recovery_hash: bytes = b"") -> None:
        """`fleet` is the founder's id. A token gives the hash of the recovery key's appointment."""
        self.fleet, self.recovery_hash = fleet, recovery_hash
        self.entries: list[Entry] = []
        self.edits: list[Entry] = []
        self.history = History()
        self.clock = Clock()
        self.edit_digest = bytes(DIGEST_SIZE)
        self.newest_date = 0
        # These two are for limits, so they include void invitations and appeals.
        self.uses_of: dict[str, int] = {}
        self.joins_by_invitation: Counter[str] = Counter()
        self._joins: list[Entry] = []
        self._recovery: Entry | None = None
        self._positions: dict[bytes, int] = {}
        self._prefix_digests = [bytes(DIGEST_SIZE)]
        self._signers = {fleet}  # Even a void appointment adds to these.
        self._cancelled_undated: set[str] = set()
        self._state: Outcome | None = None

    # What the entries add up to

    @property
    def state(self) -> Outcome:
        if not self._state:
            self._state = Outcome(self.fleet, self.edits, self._joins, self.history, self._recovery)
        return self._state

    @property
    def members(self) -> dict[str, Member]:
        return self.state.members.by_id

    @property
    def invitations(self) -> dict[str, Invitation]:
        return self.state.members.invitations

    @property
    def admins(self) -> list[str]:
        """The administrators' ids, with the most senior first."""
        return self.state.admins

    @property
    def recovery_key(self) -> str | None:
        return getattr(self._recovery.change, "id", None) if self._recovery else None

    @property
    def parents(self) -> tuple[bytes, ...]:
        """The parents for a new entry."""
        return tuple(self.state.heads[-MAX_PARENTS:])

    def id_of(self, name: str) -> str | None:
        return self.state.members.id_of(name)

    def name_of(self, id: str) -> str | None:
        return member.name if (member := self.members.get(id)) else None

    def former_name_of(self, id: str) -> str | None:
        """The name that a removed member had."""
        return None if id in self.members else self.state.members.former_names.get(id)

    def describe(self, id: str) -> str:
        """What to call an id in a log. A stranger's stays whole, so that it can be allowed."""
        if id == self.recovery_key:
            return "(recovery key)"
        former = self.former_name_of(id)
        return self.name_of(id) or (f"{former} (removed)" if former else id)

    def was_removed(self, id: str) -> bool:
        return self.state.members.was_removed(id)

    def admits(self, id: str) -> bool:
        """May that id read the roster?"""
        return id in self.members or id == self.recovery_key

    def allows(self, source: str, target: str, service: str) -> bool:
        """May the id `source` use that service of the id `target`?"""
        one, other = self.members.get(source), self.members.get(target)
        return bool(one and other and self.state.grants.allow(one, other, service, self.clock))

    def why_refused(self, source: str, target: str, service: str) -> str:
        """What to tell `source`. A stranger learns nothing."""
        if not self.entries:
            return "the peer has lost its roster, and waits for a nameserver"
        if self.was_removed(source):
            return "that id was removed from the fleet"
        if not (member := self.members.get(source)):
            return ""
        if member.contested:
            cure = member.how_to_accept
            return f"its place in the fleet is contested, as {member.contested}: {cure}"
        if not (peer := self.members.get(target)):
            return "the peer is no longer in the fleet"
        return f"the group {member.group} has no grant for {service} on {peer.group}"

    def grants(self) -> list[Permission]:
        """The grants that hold now. Of several that are alike, only the longest is given."""
        by_end = sorted(self.state.grants, key=lambda each: each.until or e.LATEST_TIME + 1)
        held = filter(self.clock.allows, by_end)
        return list({(each.source, each.target, each.service): each for each in held}.values())

    def end_grants(self) -> bool:
        """Note the grants whose time is over, and say whether that is news."""
        clock, before = self.clock, len(self.clock.ended)
        timed = self.state.grants.timed
        clock.ended.update(each.entry.hash for each in timed if clock.now() >= (each.until or 0))
        return len(clock.ended) > before

    @property
    def nameserver_changes(self) -> dict[Contact, bool]:
        return self.state.nameservers

    def nameservers(self, configured: Iterable[Contact]) -> list[Contact]:
        """The `configured` ones as the roster changes them. It can't leave a device with none."""
        changed = dict.fromkeys(configured, True) | self.nameserver_changes
        return [contact for contact, is_added in changed.items() if is_added] or list(changed)

    # Comparing with another's entries

    def __contains__(self, entry: Entry) -> bool:
        return entry.hash in self._positions

    @property
    def cursor(self) -> Cursor:
        return self.cursor_at(len(self.entries))

    @property
    def earlier_cursors(self) -> tuple[Cursor, ...]:
        """Cursors from ever further back, by which another finds where its entries differ."""
        counts = (len(self.entries) - 4**power for power in range(9))
        return tuple(self.cursor_at(count) for count in counts if count > 0)

    def cursor_at(self, count: int) -> Cursor:
        return Cursor(count, self._prefix_digests[count])

    def shared_with(self, *cursors: Cursor) -> int:
        """How many of our first entries the holder of `cursors` is known to have."""
        within = (each for each in cursors if each.count <= len(self.entries))
        return max((each.count for each in within if self.cursor_at(each.count) == each), default=0)

    def difference(self, cursor: Cursor) -> int:
        """Zero if the holder of `cursor` has the same entries. It stays as both get new ones."""
        return (int.from_bytes(self._prefix_digests[-1]) - int.from_bytes(cursor.digest)) % _DIGESTS

    def visible_to(self, id: str) -> int:
        """How many entries `id` may see. A removed member sees those up to its removal.

        A stranger sees none, nor does one that has only appealed, as any old token can do that.
        """
        if self.admits(id):
            claim = self.state.members.claims.get(id)
            return 0 if claim and claim.problem and claim.entry not in self else len(self.entries)
        removals = self.state.members.removals.get(id, ())
        return max((self._positions[removal.hash] for removal in removals), default=0)

    def entries_for(self, id: str, cursors: Iterable[Cursor], room: int) -> Entries:
        """The next `room` bytes of what `id` may see, and lacks by its `cursors`."""
        start, end = self.shared_with(*cursors), self.visible_to(id)
        raws = []
        for at in range(start, min(end, start + MAX_ARRAY)):
            if (room := room - len(raw := self.entries[at].raw) - _FRAMING) < 0:
                break
            raws.append(raw)
        stop = start + len(raws)
        return Entries(tuple(raws), self.cursor_at(stop), more=stop < end)

    # Taking entries

    def check(self, entry: Entry) -> None:
        """Rule 1: raise `Rejected` if a verified entry can't be judged here."""
        change = entry.join.change
        if not all(parent in self.history for parent in change.parents):
            raise Rejected("it follows an entry that is missing")
        if not entry.is_edit:
            if change.signer not in self.uses_of:
                raise Rejected("the invitation is unknown", Code.UNKNOWN_INVITATION)
            if isinstance(entry.change, e.Join) and self._is_past_undated_cancel(change.signer):
                raise Rejected("the invitation is cancelled")
        elif change.signer not in self._signers:
            raise Rejected("it is not signed by an administrator")
        elif not (change.parents or (isinstance(change, e.Create) and change.signer == self.fleet)):
            raise Rejected("it does not follow the fleet's creation")

    def add(self, entry: Entry) -> bool:
        """Take a verified entry, or raise `Rejected`. Return whether it is new."""
        if entry in self:
            return False
        self.check(entry)
        self.entries.append(entry)
        self._positions[entry.hash] = len(self.entries)
        self._prefix_digests.append(_digest_with(self._prefix_digests[-1], entry))
        if entry.is_edit:
            self._add_edit(entry)
        else:
            self._joins.append(entry)
            self.joins_by_invitation[entry.join.change.signer] += 1
        if self._state and not self._state.add(entry):
            self._state = None
        return True

    def _add_edit(self, edit: Entry) -> None:
        self.edits.append(edit)
        self.history.add(edit)
        self.newest_date = max(self.newest_date, edit.date)
        self.edit_digest = _digest_with(self.edit_digest, edit)
        match edit.change:
            case e.Invite(id=id, uses=uses):
                self.uses_of.setdefault(id, uses)
            case e.Cancel(id=id) if not edit.date:
                self._cancelled_undated.add(id)
            case e.Appoint(id=id, recovery=recovery):
                self._signers.add(id)
                if recovery and not self._recovery and self._names_recovery_key(edit):
                    self._recovery, self.recovery_hash = edit, edit.hash[:SHORT_HASH]

    def _names_recovery_key(self, appointment: Entry) -> bool:
        """Rule 5: the first stands, or a thief with the founder's key could name another."""
        if self.recovery_hash:
            return appointment.hash[:SHORT_HASH] == self.recovery_hash
        return may_name_recovery_key(self.fleet, self.edits, self.history, appointment)

    def _is_past_undated_cancel(self, id: str) -> bool:
        """Release 0.2.0 accepted no joins, so only their arrival tells which came in time."""
        if id not in self._cancelled_undated:
            return False
        return bool(self.invitations[id].cancels) and not self.invitations[id].is_closed


def _digest_with(digest: bytes, entry: Entry) -> bytes:
    """A digest is a sum of hashes, so it does not depend on the order of arrival."""
    return ((int.from_bytes(digest) + int.from_bytes(entry.hash)) % _DIGESTS).to_bytes(DIGEST_SIZE)
