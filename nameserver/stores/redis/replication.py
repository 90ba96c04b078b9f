"""Replication through Redis: writing our own records, and following the other replicas'."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from redis.asyncio import Connection

from mobistream import log
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import ProtocolError
from mobistream.tasks import Tasks
from nameserver.store import TOKEN_SIZE, Replica
from nameserver.stores.memory import Changes, Key, Row
from nameserver.stores.redis import layout
from nameserver.stores.redis.connection import FAILURES, Connector, Location, ask, transact
from nameserver.stores.redis.mirrors import Mirrors

ROWS_A_SECOND = 10_000  # the slowest write that is not a failure
READ_TIMEOUT = 30.0  # long enough for a large hash; writes notice an outage sooner
CLOSE_GRACE = 1.0


@dataclass(frozen=True, kw_only=True)
class Timing:
    beat: float = 1.0
    """How often a replica writes when nothing has changed, and retries in an outage."""

    lease: float = 5.0
    """How long a replica may be silent before its records are detached."""

    timeout: float = 3.0
    """How long Redis has to answer."""

    fleet_timeout: float = 2.0
    """The same for a request about a fleet, for which a caller is waiting."""


class Replicator:
    """`rows()` gives all of our own rows, and `note_change` tells it of each change to them."""

    def __init__(
        self,
        location: Location,
        connector: Connector,
        timing: Timing,
        rows: Callable[[], Iterable[Row]],
        mirrors: Mirrors,
    ) -> None:
        self.problem: str | None = "Redis has not been reached yet"
        self._loop = asyncio.get_running_loop()
        self._token = os.urandom(TOKEN_SIZE)
        self._replica = Replica(self._token, "", ())
        self._location = location
        self._timing = timing
        self._rows, self._mirrors = rows, mirrors
        self._connector = connector
        self._channel = layout.channel_of(location.database)
        self._sequence = 0
        self._longest_lifetime = 0.0
        self._unsent: dict[Key, Row | None] | None = None  # None while there is no connection
        self._write_due = asyncio.Event()
        self._closing = False
        self._tried, self._wrote_last = asyncio.Event(), asyncio.Event()
        self._log_limiter = log.LogLimiter(self._loop.time)
        self._tasks = Tasks()
        self._tasks.start(self._keep_connected())

    def introduce(self, id: str, addresses: Sequence[Address]) -> bytes:
        self._replica = Replica(self._token, id, tuple(addresses))
        self._write_due.set()
        return self._token

    def note_change(self, key: Key, row: Row | None) -> None:
        if row:
            self._longest_lifetime = max(self._longest_lifetime, row.lifetime)
        if self._unsent is not None:
            self._unsent[key] = row
            self._write_due.set()

    async def wait_for_first_try(self) -> None:
        await self._tried.wait()

    async def aclose(self) -> None:
        self._closing = True
        self._write_due.set()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0 if self.problem else CLOSE_GRACE):
                    await self._wrote_last.wait()
        finally:
            await self._tasks.aclose()

    async def _keep_connected(self) -> None:
        # Not `while True`: a task group that is failing can swallow a cancellation.
        while not self._closing:
            try:
                await self._replicate(await self._connector.find_master())
            except* FAILURES as errors:
                self._report(self._location.explain(errors.exceptions[0]))
            self._unsent = None  # the next connection starts by writing every row
            await asyncio.sleep(0 if self._closing else self._timing.beat)

    def _report(self, cause: str | None) -> None:
        if cause and not (self.problem and self._tried.is_set()):
            log.warning("store unreachable, serving from memory", cause=cause)
        elif not cause and self.problem and self._tried.is_set():
            log.info("store reachable again")
        self.problem = cause and f"Redis is unusable: {cause}"
        self._tried.set()

    async def _replicate(self, master: Address) -> None:
        connect = self._connector.connect
        async with connect(master) as subscriber, connect(master) as writer:
            async with asyncio.timeout(self._timing.timeout):
                await ask(subscriber, ("SUBSCRIBE", self._channel))
                tokens = await ask(writer, ("SMEMBERS", layout.REPLICAS))
            # A replica that we know will show by its next write whether we have missed any.
            unknown = [each for each in tokens if each != self._token and each not in self._mirrors]
            await self._load(master, unknown)
            self._mirrors.renew_leases()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_writing(writer))
                tasks.create_task(self._keep_reading(master, subscriber))
                tasks.create_task(self._follow_failovers(master))

    async def _keep_writing(self, connection: Connection) -> None:
        """Start with the whole hash, and write it again if Redis turns out to have lost a write."""
        written: bytes | None = None
        while not self._wrote_last.is_set():
            whole = written is None
            self._sequence += 2 if whole else 1  # a gap makes the others read the hash
            keep = self._timing.lease + self._longest_lifetime
            head = layout.Head(
                self._replica, self._sequence, self._loop.time(), keep, self._closing
            )
            changes = self._take_changes(whole)
            commands = layout.write_commands(head, changes, self._channel, whole)
            async with asyncio.timeout(self._timing.timeout + len(changes) / ROWS_A_SECOND):
                found, *_ = await transact(connection, commands)
            written = layout.encode_head(head) if whole or found == written else None
            if written and head.last:
                self._wrote_last.set()
            elif written:
                beat = self._loop.call_later(self._timing.beat, self._write_due.set)
                await self._write_due.wait()
                beat.cancel()

    def _take_changes(self, whole: bool) -> Changes:
        changes, self._unsent = self._unsent or {}, {}
        self._write_due.clear()
        return {row.key: row for row in self._rows()} if whole else changes

    async def _keep_reading(self, master: Address, connection: Connection) -> None:
        aged_at = self._loop.time()
        while True:
            async with asyncio.timeout(READ_TIMEOUT):
                *_, message = await connection.read_response()
            try:
                head, changes = layout.decode_update(message)
            except ProtocolError as error:
                self._ignore(error)
                continue
            if head.replica.token != self._token:
                if not self._mirrors.apply(head, changes):
                    await self._load(master, [head.replica.token])
                continue
            # Our own write has come back, so we have every write before it. We count silence only
            # now, and by at most one beat, so that our own stalls don't count against the others.
            self._report(None)
            passed, aged_at = self._loop.time() - aged_at, self._loop.time()
            await self._mirrors.age(min(passed, self._timing.beat))

    async def _load(self, master: Address, tokens: list[bytes]) -> None:
        if not tokens:
            return
        async with self._connector.connect(master) as connection:
            for token in tokens:
                name = layout.hash_of(token)
                async with asyncio.timeout(READ_TIMEOUT):
                    flat, left = await transact(connection, [("HGETALL", name), ("PTTL", name)])
                    if not flat:
                        await ask(connection, ("SREM", layout.REPLICAS, token))
                        continue
                fields = dict(zip(flat[::2], flat[1::2], strict=True))
                try:
                    await self._mirrors.load(fields, left / 1000)
                except ProtocolError as error:
                    self._ignore(error)

    async def _follow_failovers(self, master: Address) -> None:
        """Keep asking Sentinel: an old master that it can't reach would still take our writes."""
        named = master
        while named == master:
            await asyncio.sleep(self._timing.lease / 2)
            with contextlib.suppress(*FAILURES):  # without Sentinels, the master is still good
                named = await self._connector.find_master()
        raise ConnectionError(f"the master is now {named}")

    def _ignore(self, error: ProtocolError) -> None:
        if self._log_limiter.allows(""):
            log.warning("store entry ignored", cause=str(error))
