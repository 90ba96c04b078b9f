"""Which edits follow which, and which of them count (rules 2 to 5 of the fleet protocol).

Each appointment starts a *term*. An *ousting*, which is a removal or a dismissal, ends it. Only a
senior or the administrator itself can oust, so the terms can be judged one by one, the most senior
first, and nothing that is judged later changes them.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from mobistream.fleet import entries as e
from mobistream.fleet.entries import Entry


class _Node(NamedTuple):
    """An edit's place. `clock` counts the edits of each chain that it is or follows."""

    chain: int
    clock: tuple[int, ...]
    depth: int


class History:
    """The graph of edits. It is split into a few chains, so that a vector clock can answer."""

    def __init__(self) -> None:
        self._nodes: dict[bytes, _Node] = {}
        self._chain_sizes: list[int] = []

    def __contains__(self, hash: bytes) -> bool:
        return hash in self._nodes

    def add(self, edit: Entry) -> None:
        parents = [self._nodes[parent] for parent in edit.change.parents]
        clocks = [0] * len(self._chain_sizes), *(parent.clock for parent in parents)
        clock = [max(column) for column in itertools.zip_longest(*clocks, fillvalue=0)]
        followed = (chain for chain, size in enumerate(self._chain_sizes) if clock[chain] == size)
        if (chain := next(followed, len(clock))) == len(clock):
            self._chain_sizes.append(0)
            clock.append(0)
        clock[chain] = self._chain_sizes[chain] = self._chain_sizes[chain] + 1
        while not clock[-1]:
            clock.pop()
        depth = 1 + max((parent.depth for parent in parents), default=0)
        self._nodes[edit.hash] = _Node(chain, tuple(clock), depth)

    def follows(self, entry: Entry, edit: Entry) -> bool:
        """Did the signer of `entry` know of `edit`?"""
        chain, clock, _ = self._nodes[edit.hash]
        for parent in entry.change.parents:
            known = self._nodes[parent].clock
            if chain < len(known) and known[chain] >= clock[chain]:
                return True
        return False

    def follows_all(self, entry: Entry, edits: Iterable[Entry]) -> bool:
        return all(self.follows(entry, edit) for edit in edits)

    def order(self, edit: Entry) -> tuple[int, bytes]:
        """A key that sorts edits the same way everywhere, each after all that it follows."""
        return self._nodes[edit.hash].depth, edit.hash

    def latest(self, edits: Iterable[Entry]) -> list[Entry]:
        """The `edits` that none of the others follows. They must be in order."""
        latest: list[Entry] = []
        for edit in edits:
            latest = [each for each in latest if not self.follows(edit, each)]
            latest.append(edit)
        return latest


@dataclass
class SpecialCases:
    """Rule 5: what is different among the edits that were made without a recovery key."""

    senior_oustings: list[Entry] = field(default_factory=list)
    void_resignations: list[Entry] = field(default_factory=list)
    undated_arrivals: dict[bytes, int] = field(default_factory=dict)


def judge(
    fleet: str, edits: Sequence[Entry], history: History, recovery: Entry | None
) -> "Authority":
    """`edits` are in the order of their arrival, and `recovery` names the recovery key."""
    before = [edit for edit in edits if not recovery or _is_before(edit, recovery, history)]
    arrivals = {edit.hash: at for at, edit in enumerate(before) if not edit.date}
    special = SpecialCases(undated_arrivals=arrivals)

    def order(edit: Entry) -> tuple[float, int, bytes]:
        return arrivals.get(edit.hash, inf), *history.order(edit)

    while True:
        authority = Authority(fleet, before, history, special)
        if authority.overreaching:
            special.senior_oustings.append(min(authority.overreaching, key=order))
        elif authority.resignations and not authority.admins:
            special.void_resignations.append(max(authority.resignations, key=order))
        else:
            return Authority(fleet, edits, history, special, recovery) if recovery else authority


def may_name_recovery_key(
    fleet: str, edits: Sequence[Entry], history: History, appointment: Entry
) -> bool:
    """Rule 5: its signer must be the most senior, and only a junior may have ousted it since."""
    signer = appointment.change.signer
    return judge(fleet, edits, history, appointment).admins[:1] == [signer] and (
        signer in judge(fleet, edits, history, None).admins
        or signer in Authority(fleet, edits, history, SpecialCases()).admins
    )


class Authority:
    """One pass over the terms, which finds the edits that count and the administrators.

    For rule 5, it also gives the oustings of a senior that are not yet special cases, as
    `overreaching`, and the `resignations` that alone end a term.
    """

    def __init__(
        self,
        fleet: str,
        edits: Sequence[Entry],
        history: History,
        special: SpecialCases,
        recovery: Entry | None = None,
    ) -> None:
        self.overreaching: list[Entry] = []
        self.resignations: list[Entry] = []
        self._history, self._special = history, special
        self._counted: dict[bytes, Entry] = {}
        self._oustings: dict[str, list[Entry]] = defaultdict(list)
        self._signed: dict[str, list[Entry]] = defaultdict(list)
        self._judged: set[str] = set()
        self._in_office: dict[str, None] = {}
        self._after_term: list[tuple[Entry, Entry | None]] = []
        for edit in edits:
            if edit not in special.void_resignations:
                self._signed[edit.change.signer].append(edit)
        for ousting in special.senior_oustings:
            self._count(ousting)
        recovery_key = None
        if recovery and isinstance(recovery.change, e.Appoint):
            self._count(recovery)
            self._judge_term(recovery_key := recovery.change.id, recovery)
        self._judge_term(fleet, None)
        appointments = [(edit, id) for edit in edits if (id := _appointed_by(edit))]
        for appointment, id in sorted(appointments, key=lambda each: history.order(each[0])):
            if appointment.hash in self._counted:
                self._judge_term(id, appointment)
        for edit in [edit for edit, term in self._after_term if self._counts_late(edit, term)]:
            self._count(edit)
        self.admins = [id for id in self._in_office if id != recovery_key]
        changes = (edit.change for edit in edits)
        appointed = {fleet, *(each.id for each in changes if isinstance(each, e.Appoint))}
        self.former_admins = appointed - self._in_office.keys()

    @property
    def edits(self) -> list[Entry]:
        """The edits that count, in order. The others are void."""
        return sorted(self._counted.values(), key=self._history.order)

    def _judge_term(self, id: str, appointment: Entry | None) -> None:
        signed, ends = self._signed[id], self._oustings_of(id, appointment)
        if appointment:
            signed = [edit for edit in signed if self._history.follows(edit, appointment)]
        # If two have appointed it at once, resigning from the junior term alone is void.
        own = () if id in self._in_office else signed
        resignations = [edit for edit in own if _ousted_by(edit) == id]
        if not ends:
            # The first to arrive stands, or its key could resign again further back.
            resignations = resignations[:1]
            self.resignations += resignations
        ends += [each for each in resignations if all(self._precedes(each, end) for end in ends)]
        for edit in signed:
            if not all(self._precedes(edit, end) for end in ends):
                self._after_term.append((edit, appointment))
                continue
            ousted = _ousted_by(edit)
            is_of_senior = ousted != id and ousted in self._judged
            if is_of_senior and edit not in self._special.senior_oustings:
                self.overreaching.append(edit)
            if ousted not in self._in_office:
                self._count(edit)
        self._judged.add(id)
        if not ends:
            self._in_office[id] = None

    def _oustings_of(self, id: str, appointment: Entry | None) -> list[Entry]:
        """The oustings that count so far, and are about that term."""
        follows, oustings = self._history.follows, self._oustings[id]
        return [each for each in oustings if not (appointment and follows(appointment, each))]

    def _precedes(self, edit: Entry, ousting: Entry) -> bool:
        """Rule 4: release 0.2.0 went by arrival, and what it stored must mean the same."""
        arrivals = self._special.undated_arrivals
        if edit.hash in arrivals and ousting.hash in arrivals:
            return arrivals[edit.hash] <= arrivals[ousting.hash]
        return edit is ousting or self._history.follows(ousting, edit)

    def _counts_late(self, edit: Entry, appointment: Entry | None) -> bool:
        """Rule 4: it must take from ordinary members, and even a junior's removal ends that."""
        change, follows = edit.change, self._history.follows
        removes_member = isinstance(change, e.Remove) and change.id not in self._judged
        return (removes_member or isinstance(change, e.Revoke | e.Cancel)) and all(
            self._precedes(edit, each) or (_is_dated_dismissal(each) and not follows(edit, each))
            for each in self._oustings_of(change.signer, appointment)
        )

    def _count(self, edit: Entry) -> None:
        if edit.hash not in self._counted and (ousted := _ousted_by(edit)):
            self._oustings[ousted].append(edit)
        self._counted[edit.hash] = edit


def _is_before(edit: Entry, recovery: Entry, history: History) -> bool:
    """No edit follows a void resignation, and it must stay void once its signer names the key."""
    if _ousted_by(edit) == edit.change.signer == recovery.change.signer:
        return not history.follows(edit, recovery)
    return history.follows(recovery, edit)


def _appointed_by(edit: Entry) -> str | None:
    change = edit.change
    return change.id if isinstance(change, e.Appoint) and not change.recovery else None


def _ousted_by(edit: Entry) -> str | None:
    return edit.change.id if isinstance(edit.change, e.Remove | e.Dismiss) else None


def _is_dated_dismissal(edit: Entry) -> bool:
    return isinstance(edit.change, e.Dismiss) and edit.date > 0
