"""The fleets that a daemon keeps: which entries it takes, and whom it tells of them.

Members judge every entry themselves. A nameserver only spares them what would be void or contested.
"""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.errors import describe
from mobistream.fleet import entries as e
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.listing import author_of, effect_of
from mobistream.fleet.roster import Roster
from mobistream.fleet.screening import screen
from mobistream.ids import parse_id
from mobistream.tasks import Tasks
from nameserver.limits import Refusal
from nameserver.rosters import RosterCopy
from nameserver.sightings import Sightings
from nameserver.store import Store

FRAME_ROOM = 64 << 10
JOIN_PUSH_RATE = 2500  # frames a second that tell of joins. In a rush, each tells of several
PUSHES_A_TURN = 50
POLL_INTERVAL = 0.25  # of a shared store
SAVE_INTERVAL = 2.0  # of sightings
RENEW_INTERVAL = 600.0  # of the sightings of those that are online, in case we crash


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

    def owes(self, id: str, cursors: Sequence[m.Cursor]) -> bool:
        """Is there news for the holder of `cursors`?"""
        return self.roster.shared_with(*cursors) < self.roster.visible_to(id)

    def news(self, id: str, cursors: Sequence[m.Cursor]) -> m.Entries:
        news = self.roster.entries_for(id, cursors, FRAME_ROOM)
        return m.Entries(news.entries, news.cursor, news.more, int(time.time()))

    def outline(self, id: str) -> m.Outline:
        roster, now = self.roster, int(time.time())
        earlier, is_stranger = roster.earlier_cursors, not roster.admits(id)
        return m.Outline(roster.cursor, roster.parents, b"", earlier, now, is_stranger)

    async def append(self, raw: bytes, sender: str, restored: set[str]) -> m.Appended:
        """`restored` gathers the invitations that the sender's link has given back to us."""
        try:
            entry = Entry.parse(raw)
            if entry not in self.roster:
                await self._append(entry.verify(self.roster.fleet), sender, restored)
        except Rejected as error:
            return m.Appended(self.roster.cursor, str(error), error.code)
        except OSError as error:
            raise Refusal(f"its store is failing: {describe(error)}") from None
        return m.Appended(self.roster.cursor, "")

    async def refresh(self) -> None:
        """Take what other replicas have appended. Nobody waits for a store known to be failing."""
        if not self.copy.problem:
            await self.copy.refresh()

    async def _append(self, entry: Entry, sender: str, restored: set[str]) -> None:
        def check(waiting: int) -> None:
            now = 0 if entry.change.signer in restored else time.time()
            screen(self.roster, entry, sender, now, waiting=waiting)

        if await self.copy.append(entry, check):
            if isinstance(entry.change, e.Invite):
                restored.add(entry.change.id)
            log.info("roster changed", fleet=self.roster.fleet, **_describe(entry, self.roster))

    def _on_gain(self, gained: Sequence[Entry]) -> None:
        # An acceptance is no more urgent than its joins, and comes in numbers too.
        if any(entry.is_edit and not isinstance(entry.change, e.Accept) for entry in gained):
            self._push(self.followers)
        elif gained:
            self._has_joins = True
            if not self._is_pushing_joins:
                self._is_pushing_joins = True
                self._tasks.start(self._push_joins())
        if removed := [each.change.id for each in gained if isinstance(each.change, e.Remove)]:
            self._drop(removed)

    def _on_restore(self) -> None:
        self._push(self.followers)
        self.sightings.save_again()
        self._drop(self.roster.state.members.removals)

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
        self.sightings.forget(filter(self.roster.was_removed, ids))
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
        return any(fleet.roster.admits(id) for fleet in self)

    def describe(self, id: str) -> str:
        names = (fleet.roster.describe(id) for fleet in self)
        return next((name for name in names if name != id), id)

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


def _describe(entry: Entry, roster: Roster) -> dict[str, object]:
    change = entry.change
    fields = {each.name: getattr(change, each.name) for each in dataclasses.fields(change)}
    return {
        "change": type(change).__name__.lower(),
        "detail": f"{author_of(entry, roster)} {effect_of(entry, roster)}",
        **{name: value for name, value in fields.items() if not isinstance(value, bytes | tuple)},
    }
