"""A fleet's roster and sightings in memory, kept in step with a store that replicas may share."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.errors import describe
from mobistream.fleet.entries import Entry, Join, Rejected
from mobistream.fleet.roster import Roster
from mobistream.protocol.codec import printable
from mobistream.protocol.mux_frames import MAX_SERVICES
from mobistream.tasks import Tasks
from nameserver.store import RecordTable, Store

# The links get a turn after so many entries are verified.
VERIFIED_A_TURN = 50
STORED_AT_ONCE = 1000
MAX_VERSION = 40
# Sightings that were read from a shared store serve for this long, so one listing takes one read.
FRESH_FOR = 1.0


@dataclass(frozen=True, slots=True, eq=False)
class _Append:
    entry: Entry
    check: Callable[[int], None]
    done: asyncio.Future[bool]


class RosterCopy:
    """Owns a fleet's roster. While that may be out of date, `problem` says why.

    `on_gain` gets new entries. After `on_restore`, `roster` is another, perhaps reordered.

    One task talks to the store, in rounds. Callers that waited together share a read, a write, and
    a timeout if the store is stuck, so that a rush of joins forms no long queue.
    """

    def __init__(
        self,
        fleet: str,
        store: Store,
        tasks: Tasks,
        on_gain: Callable[[Sequence[Entry]], None],
        on_restore: Callable[[], None],
    ) -> None:
        self.roster = Roster(fleet)
        self.is_loaded = False
        self.problem: str | None = None
        self._store, self._tasks = store, tasks
        self._on_gain, self._on_restore = on_gain, on_restore
        self._known_stored: list[bytes] = []
        # If another round is wanted, it takes these appends, and sets this event at its end.
        self._appends: list[_Append] = []
        self._next_round: asyncio.Event | None = None
        self._worker: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        """Take what other replicas have appended. A failure shows in `problem`."""
        if self._store.is_shared or not self.is_loaded:
            await self._want_round().wait()

    async def append(self, entry: Entry, check: Callable[[int], None]) -> bool:
        """Return whether it is new. `check` is told how many others wait to be stored with it."""
        self._appends.append(_Append(entry, check, done := asyncio.Future[bool]()))
        self._want_round()
        return await done

    def _want_round(self) -> asyncio.Event:
        self._next_round = self._next_round or asyncio.Event()
        if not self._worker or self._worker.done():
            self._worker = self._tasks.start(self._work())
        return self._next_round

    async def _work(self) -> None:
        while ended := self._next_round:
            appends, self._appends, self._next_round = self._appends, [], None
            try:
                await self._read()
                await self._write(appends)
            except OSError as error:
                self._note_problem(describe(error))
                for each in _open(appends):
                    each.done.set_exception(error)
            else:
                self._note_problem(None)
                self.is_loaded = True
            finally:
                ended.set()
            if left := _open(appends):
                self._appends[:0] = left
                self._want_round()

    def _note_problem(self, problem: str | None) -> None:
        """A roster can only be out of date if another replica may have changed it."""
        if self._store.is_shared:
            if problem and not self.problem:
                log.warning("roster unreachable", fleet=self.roster.fleet, cause=problem)
            elif self.problem and not problem:
                log.info("roster reachable again", fleet=self.roster.fleet)
            self.problem = problem

    async def _write(self, appends: Iterable[_Append]) -> None:
        """Store those that can go together. The rest stay open, as all do if a replica is first."""
        batch: dict[_Append, Entry] = {}
        for each in _open(appends):
            if len(batch) == STORED_AT_ONCE:
                break
            if each.entry in self.roster:
                each.done.set_result(False)
            elif batch and not self._is_independent(each.entry, batch.values()):
                break
            else:
                try:
                    each.check(len(batch))
                    batch[each] = each.entry
                except Rejected as error:
                    each.done.set_exception(error)
        if batch and await self._put(list(batch.values()), self._known_stored):
            self._on_gain(_add_all(self.roster, batch.values()))
            for each in _open(batch):
                each.done.set_result(True)

    def _is_independent(self, entry: Entry, others: Iterable[Entry]) -> bool:
        """Would the roster judge it the same after `others`? Only joins come in numbers."""
        join = entry.change
        if not isinstance(join, Join) or not (invited := self.roster.invitations.get(join.signer)):
            return False
        uses = len(invited.used_by)
        for other in (each.change for each in others):
            if not isinstance(other, Join) or other.id == join.id or other.name == join.name:
                return False
            uses += other.signer == join.signer
        return uses < invited.terms.uses

    async def _read(self) -> None:
        last = self._known_stored[-1:]
        start = len(self._known_stored) - len(last)
        found = await self._store.read_roster(self.roster.fleet, start)
        if found[: len(last)] != last:
            await self._restore()
        elif new := found[len(last) :]:
            entries = await self._verified(new)
            self._known_stored += new
            self._on_gain(_add_all(self.roster, entries))

    async def _restore(self) -> None:
        """The store has lost entries, as Redis may in a failover. Put ours back."""
        # Other replicas are doing the same, so one that loses a race starts again.
        while True:
            roster = Roster(self.roster.fleet)
            stored = await self._store.read_roster(roster.fleet, 0)
            _add_all(roster, await self._verified(stored))
            if await self._put(_add_all(roster, self.roster.entries), stored):
                break
        log.warning("roster restored to the store", fleet=roster.fleet, entries=len(stored))
        self.roster, self._known_stored = roster, stored
        self._on_restore()

    async def _put(self, entries: Sequence[Entry], stored: list[bytes]) -> bool:
        """Return whether all went behind `stored`, which gains those that did."""
        for at in range(0, len(entries), STORED_AT_ONCE):
            raws = [entry.raw for entry in entries[at : at + STORED_AT_ONCE]]
            if not await self._store.append_roster(self.roster.fleet, len(stored), *raws):
                return False
            stored += raws
        return True

    async def _verified(self, raws: Iterable[bytes]) -> list[Entry]:
        """Skip damaged entries, as members will give them back."""
        entries = []
        for count, raw in enumerate(raws, 1):
            try:
                entry = Entry.parse(raw)
                entries.append(entry if entry in self.roster else entry.verify(self.roster.fleet))
            except Rejected as error:
                log.warning("store entry ignored", cause=str(error))
            if count % VERIFIED_A_TURN == 0:
                await asyncio.sleep(0)
        return entries


def _open(appends: Iterable[_Append]) -> list[_Append]:
    return [each for each in appends if not each.done.done()]


def _add_all(roster: Roster, entries: Iterable[Entry]) -> list[Entry]:
    gained = []
    for entry in entries:
        with contextlib.suppress(Rejected):
            if roster.add(entry):
                gained.append(entry)
    return gained


class Sightings:
    """Owns when each member of a fleet was last seen, with its services, version and receipt.

    Sightings change far more often than they are read, so they are saved in batches. An unsaved
    one holds only what this daemon saw, as another replica may know the rest better.
    """

    def __init__(self, fleet: str, table: RecordTable) -> None:
        self._fleet, self._table, self._store = fleet, table, table.store
        self._saved: dict[str, m.Sighting] = {}
        self._unsaved: dict[str, m.Sighting | None] = {}
        self._loaded_at = -inf
        self._lock = asyncio.Lock()

    def note(self, id: str, sighting: m.Sighting) -> None:
        self._unsaved[id] = _merged(self._unsaved.get(id), sighting)

    def note_publish(self, id: str, publish: m.Publish) -> None:
        # The version that a device serves with says more than that of a passing `connect`.
        served = online.services if (online := self._online(id)) else ()
        version = printable(publish.version, MAX_VERSION) if publish.services or not served else ""
        # A device's programs stop one by one, so one that offers nothing changes nothing.
        self.note(id, m.Sighting(int(time.time()), served if publish.services else (), version))

    def note_online(self, ids: Iterable[str]) -> None:
        for id in ids:
            if online := self._online(id):
                self.note(id, online)

    def forget(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._saved.pop(id, None)
            self._unsaved[id] = None

    def save_again(self) -> None:
        """The store may have lost them. Its own still count, if it has any."""
        for id, sighting in self._saved.items():
            self.note(id, m.Sighting(sighting.at, (), ""))

    async def census(self, ids: Iterable[str]) -> m.Presences:
        async with self._lock:
            await self._load(FRESH_FOR)
        return m.Presences(tuple(map(self._presence, ids)))

    async def save(self) -> None:
        async with self._lock:
            unsaved = filter(None, self._unsaved.values())
            if not all(each.services and each.version and each.receipt for each in unsaved):
                await self._load(0.0)
            if not (noted := dict(self._unsaved)):
                return
            changes = {id: each and self._latest(id) for id, each in noted.items()}
            # The store reports its own failures.
            with contextlib.suppress(OSError):
                await self._store.save_sightings(self._fleet, changes)
                for id, sighting in changes.items():
                    if self._unsaved[id] is noted[id]:
                        del self._unsaved[id]
                    if sighting and not self._is_forgotten(id):
                        self._saved[id] = sighting

    async def _load(self, fresh_for: float) -> None:
        clock = asyncio.get_running_loop().time
        may_be_old = self._store.is_shared and clock() >= self._loaded_at + fresh_for
        if self._loaded_at == -inf or (may_be_old and not self._store.problem):
            with contextlib.suppress(OSError):
                for id, stored in (await self._store.sightings(self._fleet)).items():
                    if not self._is_forgotten(id):
                        self._saved[id] = _merged(self._saved.get(id), stored)
            self._loaded_at = clock()

    def _is_forgotten(self, id: str) -> bool:
        return id in self._unsaved and self._unsaved[id] is None

    def _latest(self, id: str) -> m.Sighting | None:
        saved, unsaved = self._saved.get(id), self._unsaved.get(id)
        return _merged(saved, unsaved) if unsaved else saved

    def _presence(self, id: str) -> m.Presence:
        sighting = self._latest(id)
        if online := self._online(id):
            sighting = replace(_merged(sighting, online), services=online.services)
        return m.Presence(online is not None, sighting)

    def _online(self, id: str) -> m.Sighting | None:
        """A sighting of now, if the id is attached to any replica."""
        attached = [record for record in self._table.get(id) if record.attached]
        served = sorted({service for record in attached for service in record.services})
        return m.Sighting(int(time.time()), tuple(served[:MAX_SERVICES]), "") if attached else None


def _merged(old: m.Sighting | None, new: m.Sighting) -> m.Sighting:
    if not old:
        return new
    services, version = new.services or old.services, new.version or old.version
    return m.Sighting(max(old.at, new.at), services, version, new.receipt or old.receipt)
