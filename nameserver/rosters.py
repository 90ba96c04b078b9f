"""A fleet's roster in memory, kept the same as the store's, to which other replicas may append."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from mobistream import log
from mobistream.errors import describe
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.roster import Roster
from nameserver.store import Store

VERIFIED_A_TURN = 50  # entries, before the links get a turn


class RosterCopy:
    """`on_gain` gets new entries. After `on_restore`, `roster` is another, perhaps reordered."""

    def __init__(
        self,
        fleet: str,
        store: Store,
        on_gain: Callable[[Sequence[Entry]], None],
        on_restore: Callable[[], None],
    ) -> None:
        self.roster = Roster(fleet)
        self.is_loaded = False
        self.problem: str | None = None  # why it may be out of date
        self._store, self._on_gain, self._on_restore = store, on_gain, on_restore
        self._stored: list[bytes] = []  # what we know the store to hold
        self._reads = 0  # that have begun
        self._lock = asyncio.Lock()

    async def refresh(self) -> None:
        """Take what other replicas have appended. A failure shows in `problem`."""
        if self._store.is_shared or not self.is_loaded:
            reads = self._reads
            async with self._lock:
                with contextlib.suppress(OSError):
                    await self._read_since(reads)

    async def append(self, entry: Entry, check: Callable[[], None]) -> bool:
        """Return whether it is new. `check` sees the roster just as the entry would follow it."""
        reads = self._reads
        async with self._lock:
            await self._read_since(reads)
            while entry not in self.roster:
                check()
                with self._noting_failure():
                    if await self._put(entry, self._stored):
                        self.roster.add(entry)
                        self._on_gain([entry])
                        return True
                await self._read_since(self._reads)
        return False

    async def _read_since(self, reads: int) -> None:
        """Those who waited together share one read, and one timeout if the store is stuck."""
        if self._reads == reads:
            self._reads += 1
            with self._noting_failure():
                await self._read()
            if self.problem:
                log.info("roster reachable again", fleet=self.roster.fleet)
            self.is_loaded, self.problem = True, None
        elif self.problem:
            raise OSError(self.problem)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._store.is_shared:  # or nobody else can have changed it
                if not self.problem:
                    log.warning(
                        "roster unreachable", fleet=self.roster.fleet, cause=describe(error)
                    )
                self.problem = describe(error)
            raise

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
        roster = Roster(self.roster.fleet)
        stored: list[bytes] = []

        async def catch_up() -> bool:
            stored.extend(new := await self._store.read_roster(roster.fleet, len(stored)))
            _add_all(roster, await self._verified(new))
            return bool(new)

        await catch_up()
        for entry in self.roster.entries:
            with contextlib.suppress(Rejected):  # a join that conflicts with one made since
                while entry not in roster:
                    roster.check(entry)
                    if await self._put(entry, stored):
                        roster.add(entry)
                    elif not await catch_up():  # other replicas are doing the same
                        raise OSError("the store lost the roster again")
        log.warning("roster restored to the store", fleet=roster.fleet, entries=len(stored))
        self.roster, self._stored = roster, stored
        self._on_restore()

    async def _put(self, entry: Entry, stored: list[bytes]) -> bool:
        if fits := await self._store.append_roster(self.roster.fleet, len(stored), entry.raw):
            stored.append(entry.raw)
        return fits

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


def _add_all(roster: Roster, entries: Iterable[Entry]) -> list[Entry]:
    gained = []
    for entry in entries:
        with contextlib.suppress(Rejected):
            if roster.add(entry):
                gained.append(entry)
    return gained
