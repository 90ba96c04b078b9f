"""Who is a member, and under which name (rules 6 to 9 of docs/spec/fleet-protocol.md)."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from mobistream.discovery.messages import Code
from mobistream.fleet import entries as e
from mobistream.fleet.authority import History
from mobistream.fleet.entries import MAX_NAME, SHORT_HASH, Entry, Rejected
from mobistream.ids import short
from mobistream.protocol.codec import message

NAME_IN_USE = "that name is in use"  # A device of release 0.2.0 acts on these very words.


@message
class Member:
    """The founder has no `invitation`. `contested` says why a member may reach nobody yet."""

    id: str
    name: str
    group: str
    invitation: str | None
    contested: str = ""

    @property
    def how_to_accept(self) -> str:
        return f"an administrator runs `mobistream fleet accept {self.name}`"


@dataclass(slots=True)
class Invitation:
    entry: Entry
    terms: e.Invite
    is_void: bool = False
    cancels: list[Entry] = field(default_factory=list)
    used_by: set[str] = field(default_factory=set)

    @property
    def ending(self) -> str | None:
        """How the roster has ended it."""
        if self.is_void:
            return "void"
        if not self.cancels:
            return None
        has_expired = all(getattr(each.change, "expired", False) for each in self.cancels)
        return "expired" if has_expired else "cancelled"

    @property
    def is_closed(self) -> bool:
        """A cancel without a date is from release 0.2.0, which accepted no joins before it."""
        return self.is_void or any(cancel.date for cancel in self.cancels)

    def problem(self, now: float) -> str | None:
        """Why nobody can join with it."""
        if ending := self.ending:
            return ending
        if len(self.used_by) >= self.terms.uses:
            return "used up"
        return "expired" if self.terms.expires is not None and now >= self.terms.expires else None


@dataclass(slots=True)
class Claim:
    """What a join, or the fleet's creation, asks for an id. It may not get that `name`."""

    entry: Entry
    id: str
    name: str
    group: str
    invitation: str | None
    is_accepted: bool
    problem: str = ""
    renaming: Entry | None = None


def name_with_id(name: str, id: str) -> str:
    return f"{name[: MAX_NAME - len(short(id)) - 1]}-{short(id)}"


class MemberTable:
    """The members, their names and the invitations, as the entries make them.

    `claims` has the one that stands for each member, and `pending` those that are neither accepted
    nor contested, by short hash. `former_names` has the names of the removed members.
    """

    def __init__(
        self,
        fleet: str,
        edits: Sequence[Entry],
        invites: Iterable[Entry],
        joins: Sequence[Entry],
        history: History,
    ) -> None:
        """`edits` are those that count, in order. `invites` also has the void ones."""
        self.by_id: dict[str, Member] = {}
        self.claims: dict[str, Claim] = {}
        self.invitations: dict[str, Invitation] = {}
        self.removals: dict[str, list[Entry]] = defaultdict(list)
        self.pending: dict[bytes, Claim] = {}
        self.former_names: dict[str, str] = {}
        self._history = history
        self._accepted: set[bytes] = set()
        self._renames_and_moves: dict[str, list[Entry]] = defaultdict(list)
        # A reserved name may still lead to the id that was renamed from it.
        self._reserved: dict[str, str | None] = {}
        self._undated_removals: dict[str, list[list[Entry]]] = defaultdict(list)
        self._ids: dict[str, str] = {}
        self._wanted: set[str] = set()
        self._read_invitations(edits, invites)
        for edit in edits:
            self._read(edit)
        creations = (edit for edit in edits if edit.change.signer == fleet)
        creation = next((edit for edit in creations if isinstance(edit.change, e.Create)), None)
        self._add_members(creation, joins)

    def id_of(self, name: str) -> str | None:
        """A member's former name leads to it too, until an administrator gives that away."""
        id = self._ids.get(name) or self._reserved.get(name)
        return id if id in self.by_id else None

    def is_reserved(self, name: str) -> bool:
        return name in self._reserved

    def was_removed(self, id: str) -> bool:
        return id in self.removals and id not in self.by_id

    def is_accepted(self, join: Entry) -> bool:
        return join.hash[:SHORT_HASH] in self._accepted

    def is_undone(self, entry: Entry) -> bool:
        """Rule 6: does a removal of its id outlast that join?"""
        join = entry.change
        assert isinstance(join, e.Join)
        return any(
            getattr(removal.change, "invitation", None) == join.signer
            or not self._knew_of(entry, removal)
            for removal in self.removals.get(join.id, ())
        )

    def check(self, entry: Entry, now: float) -> None:
        """Raise `Rejected` if a join comes too late, or would be contested."""
        join = entry.change
        assert isinstance(join, e.Join)
        if self.is_accepted(entry):
            return
        if join.id in self.by_id:
            raise Rejected("that id is a member already", Code.ALREADY_MEMBER)
        invitation = self.invitations[join.signer]
        if self.is_undone(entry):
            raise Rejected("that id was removed from the fleet, and needs a new invitation")
        if problem := invitation.problem(now):
            raise Rejected(f"the invitation is {problem}")
        if join.name in self._ids:
            raise Rejected(NAME_IN_USE, Code.NAME_IN_USE)
        if invitation.terms.name not in (None, join.name):
            raise Rejected(f"the invitation is for the name {invitation.terms.name}")
        if self._lacks_right_to_name(entry, join):
            raise Rejected(NAME_IN_USE, Code.NAME_RESERVED)

    def add(self, entry: Entry) -> bool:
        """Take a join that competes with no other, or else return False and change nothing."""
        join = entry.change
        if not isinstance(join, e.Join) or join.id in self.by_id or join.id in self.removals:
            return False
        invitation, claim = self.invitations[join.signer], self._claim(entry, join)
        if len(invitation.used_by) >= invitation.terms.uses or claim.problem:
            return False
        if claim.name in self._wanted or claim.name in self._ids:
            return False
        invitation.used_by.add(join.id)
        self.claims[join.id] = claim
        self._wanted.add(claim.name)
        self._add_member(claim, claim.name)
        return True

    def add_edit(self, edit: Entry) -> bool:
        """Take an edit that counts and follows all others, if it changes no member."""
        match change := edit.change:
            case e.Invite(id=id, name=None) if id not in self.invitations:
                self.invitations[id] = Invitation(edit, change)
            case e.AcceptJoins(joins=joins) if self.pending.keys() >= set(joins):
                self._accepted.update(joins)
                for join in set(joins):
                    self.pending.pop(join).is_accepted = True
            case _:
                return False
        return True

    # Edits

    def _read_invitations(self, edits: Sequence[Entry], invites: Iterable[Entry]) -> None:
        for entries, is_void in (edits, False), (sorted(invites, key=self._history.order), True):
            for entry in entries:
                if isinstance(terms := entry.change, e.Invite):
                    self.invitations.setdefault(terms.id, Invitation(entry, terms, is_void))
        for edit in edits:
            if isinstance(edit.change, e.Cancel) and self._concerns(edit, edit.change.id):
                self.invitations[edit.change.id].cancels.append(edit)

    def _concerns(self, edit: Entry, id: str) -> bool:
        """No edit changes an invitation that was made after it."""
        invitation = self.invitations.get(id)
        return bool(invitation and not self._history.follows(invitation.entry, edit))

    def _read(self, edit: Entry) -> None:
        match edit.change:
            case e.AcceptJoins(joins=joins):
                self._accepted.update(joins)
            case e.Invite(id=id, name=str(name)) if not self.invitations[id].cancels:
                self._reserved[name] = None
            case e.Move(id=id):
                self._renames_and_moves[id].append(edit)
            case e.Rename(id=id, name=name, former=former):
                self._renames_and_moves[id].append(edit)
                # Both are reserved, as a concurrent removal reserves only the former name.
                for each in filter(None, (former, name)):
                    self._reserved[each] = None if id in self.removals else id
            case e.Remove(id=id, invitation=invitation, name=name):
                self.removals[id].append(edit)
                if invitation and self._concerns(edit, invitation):
                    self.invitations[invitation].used_by.add(id)
                if id in self._renames_and_moves:
                    its_names = [each for each, to in self._reserved.items() if to == id]
                    self._reserved |= dict.fromkeys(its_names)
                if name:
                    self._reserved[name], self.former_names[id] = None, name

    # Joins

    def _add_members(self, creation: Entry | None, joins: Sequence[Entry]) -> None:
        claims = []
        if creation and isinstance(create := creation.change, e.Create):
            claim = Claim(creation, create.signer, create.name, create.group, None, True)
            if create.signer in self.removals:
                self._note_removed(claim.id, claim.name)
            else:
                claims.append(self._changed(claim))
        claims += self._judge(joins)
        for claim in claims:
            rival = self.claims.get(claim.id)
            if not rival or _rank(claim) < _rank(rival):
                self.claims[claim.id] = claim
        rivals: dict[str, list[Claim]] = defaultdict(list)
        for claim in self.claims.values():
            if not claim.problem:
                rivals[claim.name].append(claim)
        self._wanted = set(rivals)
        for name, claims in rivals.items():
            if holder := claims[0] if len(claims) == 1 else self._holder_among(claims):
                self._add_member(holder, name)
        for id in sorted(self.claims.keys() - self.by_id.keys()):
            claim = self.claims[id]
            if not (claim.problem or claim.is_accepted):
                claim.problem = "its name is taken"
            name = name_with_id(claim.name, id)
            self._add_member(claim, id if name in self._ids or name in self._reserved else name)

    def _judge(self, joins: Sequence[Entry]) -> list[Claim]:
        # A device may have a join, its appeal or both, and the last two must mean the same.
        entries = {(entry := each.join).hash: entry for each in joins}
        appealed = {each.join.hash for each in joins if isinstance(each.change, e.Appeal)}
        standing = []
        for entry in entries.values():
            join = entry.change
            assert isinstance(join, e.Join)
            if entry.hash not in appealed or self.is_accepted(entry):
                self.invitations[join.signer].used_by.add(join.id)
            if join.id in self.removals and self.is_undone(entry):
                self._note_removed(join.id, join.name)
            else:
                standing.append((entry, join))
        claims = [self._claim(entry, join) for entry, join in standing]
        for claim in claims:
            if claim.entry.hash in appealed and not (claim.is_accepted or claim.problem):
                claim.problem = "a nameserver lost its join"
        return claims

    def _claim(self, entry: Entry, join: e.Join) -> Claim:
        is_accepted = self.is_accepted(entry)
        group, problem = self.invitations[join.signer].terms.group, ""
        if not is_accepted:
            problem = self._problem(entry, join)
        claim = Claim(entry, join.id, join.name, group, join.signer, is_accepted, problem)
        return self._changed(claim) if join.id in self._renames_and_moves else claim

    def _problem(self, entry: Entry, join: e.Join) -> str:
        """Rule 8: why a join is contested, apart from a name that another member wants."""
        invitation, follows = self.invitations[join.signer], self._history.follows
        if (ending := invitation.ending) and (
            invitation.is_closed or any(follows(entry, cancel) for cancel in invitation.cancels)
        ):
            return f"its invitation is {ending}"
        if len(invitation.used_by) > invitation.terms.uses:
            return "its invitation is overused"
        return "its name is reserved" if self._lacks_right_to_name(entry, join) else ""

    def _lacks_right_to_name(self, entry: Entry, join: e.Join) -> bool:
        if (name := self.invitations[join.signer].terms.name) is not None:
            return name != join.name
        # A join that lost the name once must not be played again after the holder's removal.
        return join.name in self._reserved or not all(
            any(self._knew_of(entry, removal) for removal in removals)
            for removals in self._undated_removals.get(join.name, ())
        )

    def _knew_of(self, join: Entry, edit: Entry) -> bool:
        invite = self.invitations[join.change.signer].entry
        return self._history.follows(join, edit) or self._history.follows(invite, edit)

    def _note_removed(self, id: str, name: str) -> None:
        if not any(removal.date for removal in self.removals[id]):
            self._undated_removals[name].append(self.removals[id])
        self.former_names.setdefault(id, name)

    # Names and groups

    def _changed(self, claim: Claim) -> Claim:
        for edit in self._renames_and_moves.get(claim.id, ()):
            if not self._history.follows_all(edit, self.removals.get(claim.id, ())):
                continue
            if isinstance(edit.change, e.Rename):
                claim.name, claim.renaming = edit.change.name, edit
            elif isinstance(edit.change, e.Move):
                claim.group = edit.change.group
        return claim

    def _holder_among(self, rivals: list[Claim]) -> Claim | None:
        """Rule 9: a name goes to the last that was given it, or else to the only accepted one."""
        order = self._history.order
        if renamed := {order(each.renaming): each for each in rivals if each.renaming}:
            return renamed[max(renamed)]
        accepted = [each for each in rivals if each.is_accepted]
        return accepted[0] if len(accepted) == 1 else None

    def _add_member(self, claim: Claim, name: str) -> None:
        self._ids[name] = claim.id
        if not (claim.is_accepted or claim.problem):
            self.pending[claim.entry.hash[:SHORT_HASH]] = claim
        self.by_id[claim.id] = Member(claim.id, name, claim.group, claim.invitation, claim.problem)


def _rank(claim: Claim) -> tuple[bool, bool, bytes]:
    return not claim.is_accepted, bool(claim.problem), claim.entry.hash
