"""Keeping fleets' rosters, and deciding which entries to take.

Members check every entry themselves. What only a nameserver can do is to put joins in order,
and to judge expiry, since devices' clocks can't be trusted.
"""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection, Iterable, Iterator

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.errors import describe
from mobistream.fleet import entries as e
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.roster import Roster
from mobistream.ids import parse_id
from nameserver.limits import Refusal
from nameserver.sightings import Sightings
from nameserver.store import Store

MAX_ENTRIES = 100_000  # after which only those that take access away are taken
ENTRIES_A_FRAME = 200
POLL_INTERVAL = 0.25  # of a shared store
SAVE_INTERVAL = 2.0  # of sightings
RENEW_INTERVAL = 600.0  # of the sightings of those that are online, in case we crash
_NARROWING = e.Remove, e.Revoke, e.Cancel, e.Dismiss


class Fleet:
    def __init__(self, id: str, store: Store, on_removal: Callable[[], None]) -> None:
        self.roster = Roster(id)
        self.sightings = Sightings(id, store)
        self.followers: dict[Callable[[], None], None] = {}
        self._store, self._on_removal = store, on_removal
        self._stored: list[bytes] = []  # what we know the store to hold
        self._lock = asyncio.Lock()

    def news(self, id: str, cursor: m.Cursor) -> m.Entries:
        """What follows `cursor`. One that was removed hears up to that, and a stranger nothing."""
        roster, removal = self.roster, self.roster.removed.get(id)
        end = len(roster.entries) if id in roster.members else removal.count if removal else 0
        start = roster.shared_with(cursor)
        stop = max(min(start + ENTRIES_A_FRAME, end), start)
        raws = tuple(entry.raw for entry in roster.entries[start:stop])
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
            return m.Appended(self.roster.cursor, str(error))
        except OSError as error:
            raise Refusal(f"its store is failing: {describe(error)}") from None
        return m.Appended(self.roster.cursor, "")

    async def refresh(self) -> None:
        """Take what other replicas have appended."""
        async with self._lock:
            await self._read()

    async def _append(self, entry: Entry, sender: str, restored: set[str]) -> None:
        async with self._lock:
            while True:
                if self._store.is_shared:
                    await self._read()
                if entry in self.roster:
                    return
                self._check(entry, sender, restored)
                if await self._store.append_roster(self.roster.fleet, len(self._stored), entry.raw):
                    break
                await self._read()
            self._stored.append(entry.raw)
            self.roster.add(entry)
        if isinstance(entry.change, e.Invite):
            restored.add(entry.change.id)
        log.info("roster changed", fleet=self.roster.fleet, **_describe(entry.change))
        self._on_change([entry])

    def _check(self, entry: Entry, sender: str, restored: Collection[str]) -> None:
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
        if len(roster.entries) >= MAX_ENTRIES and not narrows:
            raise Rejected(f"the roster has {MAX_ENTRIES} entries, which is the limit")

    async def _read(self) -> None:
        last = self._stored[-1:]
        found = await self._store.read_roster(self.roster.fleet, len(self._stored) - len(last))
        if found[: len(last)] != last:
            await self._restore()
        elif new := found[len(last) :]:
            self._stored += new
            self._on_change(_add_all(self.roster, new))

    async def _restore(self) -> None:
        """The store has lost entries, as Redis may in a failover. Put ours back."""
        stored = await self._store.read_roster(self.roster.fleet, 0)
        _add_all(roster := Roster(self.roster.fleet), stored, verified=self.roster)
        for entry in self.roster.entries:
            with contextlib.suppress(Rejected):
                if roster.add(entry):
                    if not await self._store.append_roster(roster.fleet, len(stored), entry.raw):
                        raise OSError("another replica is restoring the roster")
                    stored.append(entry.raw)
        log.warning("roster restored to the store", fleet=roster.fleet, entries=len(stored))
        self.roster, self._stored = roster, stored
        self._on_change(roster.entries)

    def _on_change(self, gained: Iterable[Entry]) -> None:
        for follower in self.followers:
            follower()
        removed = [each.change.id for each in gained if isinstance(each.change, e.Remove)]
        for id in filter(self.roster.was_removed, removed):
            self.sightings.forget(id)
        if removed:
            self._on_removal()


class Fleets:
    def __init__(
        self, founders: Iterable[str], store: Store, on_removal: Callable[[], None]
    ) -> None:
        self._store = store
        self._problem = ""
        self._fleets = {id: Fleet(id, store, on_removal) for id in map(parse_id, founders)}

    def __iter__(self) -> Iterator[Fleet]:
        return iter(self._fleets.values())

    def find(self, id: str) -> Fleet | None:
        return self._fleets.get(id)

    def get(self, id: str) -> Fleet:
        if id not in self._fleets:
            raise Refusal(f"it does not keep this fleet: start it with --admin {id}")
        return self._fleets[id]

    def admits(self, id: str) -> bool:
        return any(id in fleet.roster.members for fleet in self)

    async def refresh(self) -> bool:
        """Return whether every roster is now known to be current."""
        try:
            for fleet in self:
                await fleet.refresh()
        except OSError as error:
            if self._problem != describe(error):
                log.warning("cannot read the rosters", cause=describe(error))
            self._problem = describe(error)
        else:
            self._problem = ""
        return not self._problem

    async def follow_store(self) -> None:
        while not await self.refresh() or self._store.is_shared:
            await asyncio.sleep(POLL_INTERVAL)

    async def keep_sightings(self) -> None:
        while True:
            for _ in range(int(RENEW_INTERVAL / SAVE_INTERVAL)):
                await asyncio.sleep(SAVE_INTERVAL)
                await self.save_sightings()
            for fleet in self:
                for id in list(fleet.roster.members):
                    if await fleet.sightings.is_online(id):
                        await fleet.sightings.note(id)

    async def save_sightings(self) -> None:
        for fleet in self:
            await fleet.sightings.save()


def _add_all(
    roster: Roster, raws: Iterable[bytes], verified: Roster | tuple[()] = ()
) -> list[Entry]:
    gained = []
    for raw in raws:
        with contextlib.suppress(Rejected):  # members will give back the entry that it was
            entry = Entry.parse(raw)
            if roster.add(entry if entry in verified else entry.verify(roster.fleet)):
                gained.append(entry)
    return gained


def _describe(change: e.Change) -> dict[str, object]:
    fields = {each.name: getattr(change, each.name) for each in dataclasses.fields(change)}
    del fields["parents"]
    return {"change": type(change).__name__.lower(), **fields}
