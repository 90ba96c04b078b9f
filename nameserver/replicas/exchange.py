"""Staying in touch with Redis: writing our own holdings, and reading the other replicas'."""

import asyncio
import contextlib
from dataclasses import dataclass

from redis.asyncio import Connection

from mobistream import log
from mobistream.links.tasks import Tasks
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import ProtocolError
from nameserver.replicas import layout
from nameserver.replicas.connection import FAILURES, Connector, ask, transact
from nameserver.replicas.holdings import Own
from nameserver.replicas.mirrors import Mirrors
from nameserver.replicas.url import Location
from nameserver.store import Replica

ROWS_A_SECOND = 10_000  # the slowest write that is not a failure
READ_TIMEOUT = 30.0  # long enough for a large hash; writes notice an outage sooner
FAREWELL_TIMEOUT = 1.0


@dataclass(frozen=True, kw_only=True)
class Timing:
    beat: float = 1.0
    """How often a replica writes when it has nothing to say, and retries in an outage."""

    lease: float = 5.0
    """How long a replica may be silent before its records are detached."""

    timeout: float = 3.0
    """How long Redis has to answer."""


class Exchange:
    def __init__(
        self, location: Location, timing: Timing, replica: Replica, own: Own, mirrors: Mirrors
    ) -> None:
        self.replica = replica
        self.problem: str | None = "Redis has not been reached yet"
        self._loop = asyncio.get_running_loop()
        self._location = location
        self._timing = timing
        self._own, self._mirrors = own, mirrors
        self._connector = Connector(location, timing.timeout)
        self._channel = layout.channel_of(location.database)
        self._sequence = 0
        self._closing = False
        self._tried, self._said_farewell = asyncio.Event(), asyncio.Event()
        self._log_limiter = log.LogLimiter(self._loop.time)
        self._tasks = Tasks()
        self._tasks.start(self._keep_in_touch())

    async def first_try(self) -> None:
        await self._tried.wait()

    async def aclose(self) -> None:
        self._closing = True
        self._own.due.set()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0 if self.problem else FAREWELL_TIMEOUT):
                    await self._said_farewell.wait()
        finally:
            await self._tasks.aclose()

    async def _keep_in_touch(self) -> None:
        # Not `while True`: a task group that is failing can swallow a cancellation.
        while not self._closing:
            try:
                await self._exchange(await self._connector.find_master())
            except* FAILURES as errors:
                self._report(self._location.explain(errors.exceptions[0]))
            self._own.forget_changes()
            await asyncio.sleep(0 if self._closing else self._timing.beat)

    def _report(self, cause: str | None) -> None:
        if cause and not (self.problem and self._tried.is_set()):
            log.warning("store unreachable, serving from memory", cause=cause)
        elif not cause and self.problem and self._tried.is_set():
            log.info("store reachable again")
        self.problem = cause and f"Redis is unusable: {cause}"
        self._tried.set()

    async def _exchange(self, master: Address) -> None:
        connect = self._connector.connect
        async with connect(master) as news, connect(master) as writer:
            async with asyncio.timeout(self._timing.timeout):
                await ask(news, ("SUBSCRIBE", self._channel))
                tokens = await ask(writer, ("SMEMBERS", layout.REPLICAS))
            # Those that we know will show by their next write whether we have missed any.
            known = {self.replica.token, *self._mirrors.by_token}
            await self._load(master, [token for token in tokens if token not in known])
            self._mirrors.give_time()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_writing(writer))
                tasks.create_task(self._keep_reading(master, news))
                tasks.create_task(self._follow_failovers(master))

    async def _keep_writing(self, connection: Connection) -> None:
        """Start with the whole hash, and write it again if Redis turns out to have lost a write."""
        written: bytes | None = None
        while not self._said_farewell.is_set():
            whole = written is None
            self._sequence += 2 if whole else 1  # a gap makes the others read the hash
            keep = self._timing.lease + self._own.longest_lifetime
            head = layout.Head(self.replica, self._sequence, self._loop.time(), keep, self._closing)
            changes = self._own.take_changes(whole=whole)
            commands = layout.writing(head, changes, self._channel, whole)
            async with asyncio.timeout(self._timing.timeout + len(changes) / ROWS_A_SECOND):
                found, *_ = await transact(connection, commands)
            written = layout.encode_head(head) if whole or found == written else None
            if written and head.last:
                self._said_farewell.set()
            elif written:
                beat = self._loop.call_later(self._timing.beat, self._own.due.set)
                await self._own.due.wait()
                beat.cancel()

    async def _keep_reading(self, master: Address, connection: Connection) -> None:
        aged_at = self._loop.time()
        while True:
            async with asyncio.timeout(READ_TIMEOUT):
                *_, news = await connection.read_response()
            try:
                head, changes = layout.split_news(news)
            except ProtocolError as error:
                self._ignore(error)
                continue
            if head.replica.token != self.replica.token:
                if not self._mirrors.hear(head, changes):
                    await self._load(master, [head.replica.token])
                continue
            # Our own write has come back, so we have heard all that was said before it. Silence
            # is counted only now, a beat at a time, so that others are not blamed for our stalls.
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
        """A deposed master that Sentinel can't reach would go on taking our writes."""
        named = master
        while named == master:
            await asyncio.sleep(self._timing.lease / 2)
            with contextlib.suppress(*FAILURES):  # without Sentinels, the master is still good
                named = await self._connector.find_master()
        raise ConnectionError(f"the master is now {named}")

    def _ignore(self, error: ProtocolError) -> None:
        if self._log_limiter.allows(""):
            log.warning("store entry ignored", cause=str(error))
