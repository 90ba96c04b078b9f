"""A fleet's roster in memory, kept the same as the store's, to which other replicas may append."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from mobistream import log
from mobistream.errors import describe
from mobistream.fleet.entries import Entry, Join, Rejected
from mobistream.fleet.roster import Roster
from mobistream.tasks import Tasks
from nameserver.store import Store

VERIFIED_A_TURN = 50  # entries, before the links get a turn
STORED_AT_ONCE = 1000


@dataclass(frozen=True, slots=True, eq=False)
class _Append:
    entry: Entry
    check: Callable[[int], None]
    done: asyncio.Future[bool]


class RosterCopy:
    """`on_gain` gets new entries. After `on_restore`, `roster` is another, perhaps reordered.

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
        self.problem: str | None = None  # why it may be out of date
        self._store, self._tasks = store, tasks
        self._on_gain, self._on_restore = on_gain, on_restore
        self._stored: list[bytes] = []  # what we know the store to hold
        self._appends: list[_Append] = []  # for the next round
        self._next_round: asyncio.Event | None = None  # set at its end. None if none is wanted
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
        if self._store.is_shared:  # or nobody else can have changed it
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
        if batch and await self._put(list(batch.values()), self._stored):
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
        last = self._stored[-1:]
        found = await self._store.read_roster(self.roster.fleet, len(self._stored) - len(last))
        if found[: len(last)] != last:
            await self._restore()
        elif new := found[len(last) :]:
            entries = await self._verified(new)
            self._stored += new
            self._on_gain(_add_all(self.roster, entries))

    async def _restore(self) -> None:
        """The store has lost entries, as Redis may in a failover. Put ours back."""
        while True:  # other replicas are doing the same, so one that loses a race starts again
            roster = Roster(self.roster.fleet)
            stored = await self._store.read_roster(roster.fleet, 0)
            _add_all(roster, await self._verified(stored))
            if await self._put(_add_all(roster, self.roster.entries), stored):
                break
        log.warning("roster restored to the store", fleet=roster.fleet, entries=len(stored))
        self.roster, self._stored = roster, stored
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
        entries = []
        for count, raw in enumerate(raws, 1):
            try:
                entry = Entry.parse(raw)
                entries.append(entry if entry in self.roster else entry.verify(self.roster.fleet))
            except Rejected as error:  # members will give back the entry that it was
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
