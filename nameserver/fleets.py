"""The fleets that a daemon keeps: which entries it takes, and whom it tells of them.

Members check every entry themselves. What only a nameserver can do is to put joins in order,
and to judge expiry, since devices' clocks can't be trusted.
"""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.errors import describe
from mobistream.fleet import entries as e
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.roster import Refused, Roster
from mobistream.ids import parse_id
from mobistream.links.tasks import Tasks
from nameserver.limits import Refusal
from nameserver.rosters import RosterCopy
from nameserver.sightings import Sightings
from nameserver.store import Store

MAX_ENTRIES = 100_000  # after which only those that take access away are taken
ENTRIES_A_FRAME = 200
JOIN_PUSH_RATE = 2500  # frames a second that tell of joins. In a rush, each tells of several
PUSHES_A_TURN = 50
POLL_INTERVAL = 0.25  # of a shared store
SAVE_INTERVAL = 2.0  # of sightings
RENEW_INTERVAL = 600.0  # of the sightings of those that are online, in case we crash
_NARROWING = e.Remove, e.Revoke, e.Cancel, e.Dismiss


class Fleet:
    def __init__(self, id: str, store: Store, tasks: Tasks, on_removal: Callable[[], None]) -> None:
        self.copy = RosterCopy(id, store, tasks, self._on_gain, self._on_restore)
        self.sightings = Sightings(id, store)
        self.followers: dict[Callable[[], None], None] = {}
        self._tasks, self._on_removal = tasks, on_removal
        self._has_joins = self._is_pushing_joins = False

    @property
    def roster(self) -> Roster:
        return self.copy.roster

    def owes(self, id: str, cursor: m.Cursor) -> bool:
        """Is there news for the holder of `cursor`?"""
        return self.roster.shared_with(cursor) < self._visible_to(id)

    def news(self, id: str, cursor: m.Cursor) -> m.Entries:
        """What follows `cursor`."""
        roster, end = self.roster, self._visible_to(id)
        start = roster.shared_with(cursor)
        stop = max(min(start + ENTRIES_A_FRAME, end), start)
        raws = tuple([entry.raw for entry in roster.entries[start:stop]])
        return m.Entries(raws, roster.cursor_at(stop), more=stop < end)

    def outline(self) -> m.Outline:
        return m.Outline(self.roster.cursor, self.roster.parents)

    async def append(self, raw: bytes, sender: str, restored: set[str]) -> m.Appended:
        """`restored` gathers the invitations that the sender's link has given back to us."""
        try:
            entry = Entry.parse(raw)
            if entry not in self.roster:
                await self._append(entry.verify(self.roster.fleet), sender, restored)
        except Rejected as error:
            code = error.code if isinstance(error, Refused) else ""
            return m.Appended(self.roster.cursor, str(error), code)
        except OSError as error:
            raise Refusal(f"its store is failing: {describe(error)}") from None
        return m.Appended(self.roster.cursor, "")

    async def refresh(self) -> None:
        """Take what other replicas have appended. Nobody waits for a store known to be failing."""
        if not self.copy.problem:
            await self.copy.refresh()

    def _visible_to(self, id: str) -> int:
        """How many entries. One that was removed hears up to that, and a stranger nothing."""
        if id in self.roster.members:
            return len(self.roster.entries)
        return removal.count if (removal := self.roster.removed.get(id)) else 0

    async def _append(self, entry: Entry, sender: str, restored: set[str]) -> None:
        if await self.copy.append(entry, lambda at: self._check(entry, at, sender, restored)):
            if isinstance(entry.change, e.Invite):
                restored.add(entry.change.id)
            log.info("roster changed", fleet=self.roster.fleet, **_describe(entry.change))

    def _check(self, entry: Entry, at: int, sender: str, restored: Collection[str]) -> None:
        """A member vouches for what it passes on: we may have taken that once, and lost it."""
        roster, change = self.roster, entry.change
        is_vouched_for = sender in roster.members and sender != change.signer
        if isinstance(change, e.Join):
            invitation = roster.invitations.get(change.signer)
            is_new = not (is_vouched_for or change.signer in restored)
            if is_new and invitation and invitation.problem(time.time()) == "expired":
                raise Rejected("the invitation is expired")
        elif change.signer not in roster.admins and not is_vouched_for:
            raise Rejected("it is not signed by an administrator")
        roster.check(entry)
        narrows = isinstance(change, _NARROWING) and change.signer in roster.admins
        if at >= MAX_ENTRIES and not narrows:
            raise Rejected(f"the roster has {MAX_ENTRIES} entries, which is the limit")

    def _on_gain(self, gained: Sequence[Entry]) -> None:
        changes = [entry.change for entry in gained]
        if not all(isinstance(change, e.Join) for change in changes):
            self._push(self.followers)
        elif changes:
            self._has_joins = True
            if not self._is_pushing_joins:
                self._is_pushing_joins = True
                self._tasks.start(self._push_joins())
        if removed := [change.id for change in changes if isinstance(change, e.Remove)]:
            self._drop(removed)

    def _on_restore(self) -> None:
        self._push(self.followers)
        self.sightings.save_again()
        self._drop(self.roster.removed)

    def _push(self, followers: Iterable[Callable[[], None]]) -> None:
        for follower in followers:
            if follower in self.followers:
                follower()

    async def _push_joins(self) -> None:
        """To a few followers at a time, or it would stall the handshakes of the next to join."""
        while self._has_joins:
            self._has_joins, followers = False, list(self.followers)
            for at in range(0, len(followers), PUSHES_A_TURN):
                self._push(some := followers[at : at + PUSHES_A_TURN])
                await asyncio.sleep(len(some) / JOIN_PUSH_RATE)
        self._is_pushing_joins = False

    def _drop(self, ids: Iterable[str]) -> None:
        for id in filter(self.roster.was_removed, ids):
            self.sightings.forget(id)
        self._on_removal()


class Fleets:
    def __init__(
        self, founders: Iterable[str], store: Store, tasks: Tasks, on_removal: Callable[[], None]
    ) -> None:
        self._store = store
        self._on_removal = on_removal
        self._fleets = {id: Fleet(id, store, tasks, on_removal) for id in map(parse_id, founders)}

    @property
    def problem(self) -> str | None:
        return next((fleet.copy.problem for fleet in self if fleet.copy.problem), None)

    def __iter__(self) -> Iterator[Fleet]:
        return iter(self._fleets.values())

    def find(self, id: str) -> Fleet | None:
        return self._fleets.get(id)

    def get(self, id: str) -> Fleet:
        if id not in self._fleets:
            raise Refusal(f"it does not keep this fleet: start it with --admin {id}")
        if not (fleet := self._fleets[id]).copy.is_loaded:  # an empty roster would be a lie
            raise Refusal(f"its store is failing: {fleet.copy.problem}")
        return fleet

    def admits(self, id: str) -> bool:
        return any(id in fleet.roster.members for fleet in self)

    async def refresh(self) -> bool:
        """Return whether every roster is now known to be current."""
        for fleet in self:
            await fleet.refresh()
        return not self.problem

    async def follow_store(self) -> None:
        while self._store.is_shared:
            had_problem = self.problem
            await asyncio.sleep(POLL_INTERVAL)
            for fleet in self:
                await fleet.copy.refresh()
            if had_problem and not self.problem:
                self._on_removal()  # no record was dropped while the rosters were in doubt

    async def keep_sightings(self) -> None:
        while True:
            for _ in range(int(RENEW_INTERVAL / SAVE_INTERVAL)):
                await asyncio.sleep(SAVE_INTERVAL)
                for fleet in self:
                    await fleet.sightings.save()
            await self.renew_sightings()

    async def renew_sightings(self) -> None:
        for fleet in self:
            await fleet.sightings.note_online(fleet.roster.members)
            await fleet.sightings.save()


def _describe(change: e.Change) -> dict[str, object]:
    fields = {each.name: getattr(change, each.name) for each in dataclasses.fields(change)}
    del fields["parents"]
    return {"change": type(change).__name__.lower(), **fields}
