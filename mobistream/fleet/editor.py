"""Signing an administrator's edits, with those that the rules ask for beside them."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from mobistream.fleet import entries as e
from mobistream.fleet.entries import MAX_PARENTS, Entry
from mobistream.fleet.nameservers import Nameservers
from mobistream.fleet.roster import Roster
from mobistream.identity import Identity

JOINS_AN_EDIT = 55  # which fit beside one parent

Draft = Callable[..., e.Change]  # It takes a signer, parents and `at`.


def draft(kind: type[e.Change], *fields: object, **named: object) -> Draft:
    return lambda signer, parents, **more: kind(signer, parents, *fields, **named, **more)


class Editor:
    def __init__(self, identity: Identity, roster: Roster, nameservers: Nameservers) -> None:
        self._identity, self._roster, self._nameservers = identity, roster, nameservers

    async def edit(self, *changes: Draft) -> None:
        """Rule 8: first accept the joins that we have seen, and close what has ended since."""
        members, upkeep = self._roster.state.members, []
        joins = tuple(members.pending)
        for at in range(0, len(joins), JOINS_AN_EDIT):
            upkeep.append(draft(e.Accept, joins[at : at + JOINS_AN_EDIT]))
        # Without a nameserver, we may not have seen all the joins that came in time.
        for id, invitation in members.invitations.items() if self._nameservers.reached else ():
            problem = invitation.problem(time.time() - max(self._nameservers.skew, 0))
            if problem in ("cancelled", "expired") and not invitation.is_closed:
                upkeep.append(draft(e.Cancel, id, problem == "expired"))
        for id, name in members.former_names.items():  # Release 0.2.0 reserved none.
            if members.was_removed(id) and not (members.is_reserved(name) or members.id_of(name)):
                upkeep.append(draft(e.Remove, id, None, name))
        if upkeep and len(self._roster.state.heads) > 1:
            upkeep.insert(0, draft(e.Accept, ()))  # so that the next has room for its joins
        await self.send([*upkeep, *changes])

    async def send(self, changes: Sequence[Draft], heads: list[bytes] | None = None) -> None:
        """Sign them one after another, following `heads`, or else all that we know."""
        if not changes:
            return
        roster, entries, heads = self._roster, [], heads or list(self._roster.state.heads)
        # An entry has only so many parents, so it takes several to follow more edits than that.
        joining = [draft(e.Accept, ())] * (max(len(heads) - 2, 0) // (MAX_PARENTS - 1))
        for change in *joining, *changes:
            signed = change(self._identity.id, tuple(heads[-MAX_PARENTS:]), at=e.date_now())
            entries.append(Entry.sign(roster.fleet, signed, self._identity))
            heads[-MAX_PARENTS:] = [entries[-1].hash]
        await self._nameservers.append(entries)
        if entries[-1] not in reversed(roster.state.edits):
            raise ValueError(
                "the change is void, because of another administrator's: see `mobistream fleet log`"
            )

    def undoing(self, void: Iterable[Entry]) -> Iterator[Draft]:
        """Release 0.2.0 keeps an edit that has become void, so undo it in kinds that it knows."""
        for change in (edit.change for edit in void):
            if isinstance(change, e.Invite):
                yield draft(e.Cancel, change.id)
            elif isinstance(change, e.Appoint) and change.id not in self._roster.admins:
                yield draft(e.Dismiss, change.id)
            elif type(change) is e.Grant:
                yield draft(e.Revoke, change.source, change.target, change.service)
                for each in self._roster.grants():  # which that must not take away
                    if (each.source, each.target) == (change.source, change.target):
                        yield (
                            lambda signer, parents, at, held=each.entry.change: dataclasses.replace(
                                held, signer=signer, parents=parents, at=at
                            )
                        )
