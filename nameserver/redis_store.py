"""The store that replicas share, over Redis or Valkey. docs/spec/storage.md has the layout.

Each replica writes only its own hash, and announces each write on a channel. So writes never
conflict, and no script has to compare serials, which are too large for Lua's numbers. Only a
fleet's keys are written by every replica.
"""

import asyncio
import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from redis.asyncio import Connection

from mobistream import log
from mobistream.discovery.messages import Sighting
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import Codec, Hello, Parser, ProtocolError, decode, pack
from mobistream.tasks import Tasks
from nameserver.limits import loop_time
from nameserver.redis_connection import (
    FAILURES,
    Command,
    Connector,
    SharedConnection,
    ask,
    transact,
)
from nameserver.store import (
    REPLICA_TOKEN_SIZE,
    Changes,
    Key,
    RecordTable,
    Replica,
    Row,
    RowHolder,
    Store,
)

FORMAT = 1
PREFIX = f"mobistream:{FORMAT}:"
REPLICAS = f"{PREFIX}replicas"
ROSTER, SIGHTINGS = f"{PREFIX}roster:", f"{PREFIX}sightings:"
HEAD = b"head"

# A write that is slower than this has failed.
ROWS_A_SECOND = 10_000
# The event loop gets a turn after so many rows of a hash are loaded.
ROWS_A_TURN = 256
# Each request for a page of a fleet's items has its own timeout, so size causes no failure.
PAGE = 1000
# A read may take long enough for a large hash, since writes notice an outage sooner.
READ_TIMEOUT = 30.0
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
    """How long it has to answer a request about a fleet, for which a caller is waiting."""


@dataclass(frozen=True, slots=True)
class Head:
    """The start of every write.

    `sequence` rises by one with each write, so that a reader can tell what it has missed. `clock`
    is the writer's own, to compare only with its rows' `written`. The hash outlives the write by
    `keep` seconds. If `last` is set, the replica has stopped.
    """

    replica: Replica
    sequence: int
    clock: float
    keep: float
    last: bool


@dataclass(frozen=True, slots=True)
class Gone:
    """A row was removed."""

    id: str
    instance: bytes


_CODEC = Codec(Hello("mobistream-replica", FORMAT), {2: Head, 3: Row, 4: Gone}, 1 << 14)


class Mirror(RowHolder):
    """Keeps another replica's rows in the table, and decides when that replica counts as dead.

    It ignores older writes, so nothing is lost if Redis comes back empty or stale. `silent_for`
    counts only the time in which we could have heard from the replica.
    """

    def __init__(self, table: RecordTable, head: Head, lease: float) -> None:
        super().__init__(head.replica)
        self.head = head
        self.silent_for = 0.0
        self._table, self._lease = table, lease
        self._applied_sequence = 0

    @property
    def is_expired(self) -> bool:
        return not self.alive and self.silent_for > self.head.keep and not self._table.rows_of(self)

    def follow(self, head: Head, changes: list[Row | Gone]) -> bool:
        """Apply one write. Return False if we have missed one, and need the whole hash."""
        if self.alive and head.sequence == self._applied_sequence + 1:
            self.head, self.replica, self.silent_for = head, head.replica, 0.0
            self._applied_sequence = head.sequence
            self._apply(changes)
            if head.last:
                self._mark_dead()
        return head.sequence <= self._applied_sequence

    async def load(self, head: Head, values: list[bytes], time_left: float) -> None:
        """Apply a whole hash, which Redis will keep for `time_left`."""
        if head.sequence <= self._applied_sequence:
            return
        self.head, self.replica = head, head.replica
        self.silent_for = max(head.keep - time_left, 0.0)
        self.alive = not head.last and self.silent_for < self._lease
        missing = {row.key for row in self._table.rows_of(self)}
        for start in range(0, len(values), ROWS_A_TURN):
            frames = b"".join(values[start : start + ROWS_A_TURN])
            rows = _checked(Parser(_CODEC, greeted=True).feed(frames))
            self._apply(rows)
            missing -= {row.key for row in rows if isinstance(row, Row)}
            await asyncio.sleep(0)
        self._apply(Gone(*key) for key in missing)
        self._applied_sequence = head.sequence

    def age(self, seconds: float) -> None:
        """Count `seconds` in which Redis worked."""
        self.silent_for += seconds
        if self.alive and self.silent_for > self._lease:
            self._mark_dead()

    def _apply(self, changes: Iterable[Row | Gone]) -> None:
        for change in changes:
            if isinstance(change, Gone):
                self._table.remove(self, (change.id, change.instance))
            elif change.record.attached and self.alive:
                self._table.put(self, change)
            else:
                lifetime = change.time_left(self.head.clock) - self.silent_for
                self._table.put_detached(self, change, lifetime)

    def _mark_dead(self) -> None:
        self.alive = False
        self._apply(row for row in self._table.rows_of(self) if row.record.attached)


class RedisStore(Store):
    """Owns the connections to Redis, and a mirror of each other replica.

    Only the calls about fleets wait for Redis, apart from one try on opening and one on closing.
    """

    is_shared = True

    def __init__(self, url: str, timing: Timing | None = None) -> None:
        super().__init__()
        self._timing = timing or Timing()
        self._connector = Connector(url, self._timing.timeout)
        # A channel belongs to the whole server, so its name has the database in it.
        self._channel = f"{PREFIX}news:{self._connector.database}"
        self._mirrors: dict[bytes, Mirror] = {}

    async def open(self, table: RecordTable) -> None:
        self.problem = "Redis has not been reached yet"
        self._table = table
        self._fleets = SharedConnection(self._connector, self._timing.fleet_timeout)
        self.replica = Replica(os.urandom(REPLICA_TOKEN_SIZE), "", ())
        self._sequence = 0
        self._longest_lifetime = 0.0
        # Nothing is queued without a connection, as the next one starts by writing every row.
        self._unsent: Changes | None = None
        self._write_due = asyncio.Event()
        self._closing = False
        self._tried, self._wrote_last = asyncio.Event(), asyncio.Event()
        self._log_limiter = log.LogLimiter(loop_time)
        self._tasks = Tasks()
        self._tasks.start(self._keep_connected())
        try:
            await self._tried.wait()
        except BaseException:
            await table.aclose()
            raise

    async def aclose(self) -> None:
        self._closing = True
        self._write_due.set()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0 if self.problem else CLOSE_GRACE):
                    await self._wrote_last.wait()
        finally:
            await self._tasks.aclose()
        await self._fleets.aclose()
        self._mirrors.clear()

    def save(self, key: Key, row: Row | None) -> None:
        if row:
            self._longest_lifetime = max(self._longest_lifetime, row.lifetime)
        if self._unsent is not None:
            self._unsent[key] = row
            self._write_due.set()

    def introduce(self, id: str, addresses: Sequence[Address]) -> None:
        self.replica = Replica(self.replica.token, id, tuple(addresses))
        self._write_due.set()

    def replicas(self) -> Mapping[bytes, Replica]:
        return {token: mirror.head.replica for token, mirror in self._mirrors.items()}

    async def read_roster(self, fleet: str, start: int) -> list[bytes]:
        entries: list[bytes] = []
        while True:
            at = max(start, 0) + len(entries)
            page = await self._fleets.ask(("LRANGE", ROSTER + fleet, at, at + PAGE - 1))
            entries += page
            if len(page) < PAGE:
                return entries

    async def append_roster(self, fleet: str, at: int, *entries: bytes) -> bool:
        return await self._fleets.append_at(ROSTER + fleet, at, entries)

    async def sightings(self, fleet: str) -> Mapping[str, Sighting]:
        name, cursor, cause = SIGHTINGS + fleet, b"0", None
        found: dict[str, Sighting] = {}
        while True:
            cursor, flat = await self._fleets.ask(("HSCAN", name, cursor, "COUNT", PAGE))
            for id, value in zip(flat[::2], flat[1::2], strict=True):
                try:
                    found[id.decode()] = decode(Sighting, value)
                except (ProtocolError, UnicodeError) as error:
                    cause = str(error)
            if cursor == b"0":
                break
        if cause:
            log.warning("store entry ignored", cause=cause)
        return found

    async def save_sightings(self, fleet: str, changes: Mapping[str, Sighting | None]) -> None:
        name, items = SIGHTINGS + fleet, list(changes.items())
        for start in range(0, len(items), PAGE):
            page = items[start : start + PAGE]
            commands: list[Command] = []
            if kept := [part for id, each in page if each for part in (id, pack(each))]:
                commands.append(("HSET", name, *kept))
            if gone := [id for id, each in page if each is None]:
                commands.append(("HDEL", name, *gone))
            await self._fleets.ask(*commands)

    async def _keep_connected(self) -> None:
        # A task group that is failing can swallow a cancellation, so the loop checks for itself.
        while not self._closing:
            try:
                await self._replicate(await self._connector.find_master())
            except* FAILURES as errors:
                self._report(self._connector.explain(errors.exceptions[0]))
            self._unsent = None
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
                tokens = await ask(writer, ("SMEMBERS", REPLICAS))
            # A replica that we know will show by its next write whether we have missed any.
            await self._load(master, set(tokens) - {self.replica.token, *self._mirrors})
            # While Redis was out of reach, the others may have been unable to write too.
            for mirror in self._mirrors.values():
                if mirror.alive:
                    mirror.silent_for = 0.0
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_writing(writer))
                tasks.create_task(self._keep_reading(master, subscriber))
                tasks.create_task(self._follow_failovers(master))

    async def _keep_writing(self, connection: Connection) -> None:
        """Start with the whole hash, and write it again if Redis turns out to have lost a write."""
        written: bytes | None = None
        while not self._wrote_last.is_set():
            whole = written is None
            # A gap in the sequence makes the others read the whole hash.
            self._sequence += 2 if whole else 1
            keep = self._timing.lease + self._longest_lifetime
            head = Head(self.replica, self._sequence, loop_time(), keep, self._closing)
            changes = self._take_changes(whole)
            commands = _write_commands(head, changes, self._channel, whole)
            async with asyncio.timeout(self._timing.timeout + len(changes) / ROWS_A_SECOND):
                found, *_ = await transact(connection, commands)
            written = _encode_head(head) if whole or found == written else None
            if written and head.last:
                self._wrote_last.set()
            elif written:
                beat = asyncio.get_running_loop().call_later(self._timing.beat, self._write_due.set)
                await self._write_due.wait()
                beat.cancel()

    def _take_changes(self, whole: bool) -> Changes:
        changes, self._unsent = self._unsent or {}, {}
        self._write_due.clear()
        return {row.key: row for row in self._table.rows_of(self._table.own)} if whole else changes

    async def _keep_reading(self, master: Address, connection: Connection) -> None:
        aged_at = loop_time()
        while True:
            async with asyncio.timeout(READ_TIMEOUT):
                *_, message = await connection.read_response()
            try:
                head, changes = _decode_update(message)
            except ProtocolError as error:
                self._ignore(error)
                continue
            if (token := head.replica.token) != self.replica.token:
                if not (token in self._mirrors and self._mirrors[token].follow(head, changes)):
                    await self._load(master, {token})
                continue
            # Our own write has come back, so we have every write before it. We count silence only
            # now, and by at most one beat, so that our own stalls don't count against the others.
            self._report(None)
            passed, aged_at = loop_time() - aged_at, loop_time()
            for token, mirror in list(self._mirrors.items()):
                mirror.age(min(passed, self._timing.beat))
                if mirror.is_expired:
                    del self._mirrors[token]

    async def _load(self, master: Address, tokens: set[bytes]) -> None:
        if not tokens:
            return
        async with self._connector.connect(master) as connection:
            for token in tokens:
                name = _hash_of(token)
                async with asyncio.timeout(READ_TIMEOUT):
                    flat, left = await transact(connection, [("HGETALL", name), ("PTTL", name)])
                    if not flat:
                        await ask(connection, ("SREM", REPLICAS, token))
                        continue
                fields = dict(zip(flat[::2], flat[1::2], strict=True))
                try:
                    head, _ = _decode_update(fields.pop(HEAD, b""))
                    mirror = Mirror(self._table, head, self._timing.lease)
                    mirror = self._mirrors.setdefault(head.replica.token, mirror)
                    await mirror.load(head, list(fields.values()), left / 1000)
                except ProtocolError as error:
                    self._ignore(error)

    async def _follow_failovers(self, master: Address) -> None:
        """Keep asking Sentinel: an old master that it can't reach would still take our writes."""
        named = master
        while named == master:
            await asyncio.sleep(self._timing.lease / 2)
            # The master is still good while no Sentinel answers.
            with contextlib.suppress(*FAILURES):
                named = await self._connector.find_master()
        raise ConnectionError(f"the master is now {named}")

    def _ignore(self, error: ProtocolError) -> None:
        if self._log_limiter.allows(""):
            log.warning("store entry ignored", cause=str(error))


def _hash_of(token: bytes) -> str:
    return f"{PREFIX}replica:{token.hex()}"


def _encode_head(head: Head) -> bytes:
    return _CODEC.encode([_CODEC.hello, head])


def _write_commands(head: Head, changes: Changes, channel: str, whole: bool) -> list[Command]:
    """One transaction, whose first answer is the head that was there before."""
    name, start = _hash_of(head.replica.token), _encode_head(head)
    kept = {_field(key): _CODEC.encode([row]) for key, row in changes.items() if row}
    gone = [key for key, row in changes.items() if row is None]
    commands: list[Command] = [("HGET", name, HEAD)]
    if whole:
        commands.append(("UNLINK", name))
    elif gone:
        commands.append(("HDEL", name, *map(_field, gone)))
    update = [] if whole else [*kept.values(), _CODEC.encode(Gone(*key) for key in gone)]
    return [
        *commands,
        ("HSET", name, HEAD, start, *(part for pair in kept.items() for part in pair)),
        ("PEXPIRE", name, int(head.keep * 1000)),
        ("SADD", REPLICAS, head.replica.token),
        ("PUBLISH", channel, b"".join([start, *update])),
    ]


def _decode_update(message: bytes) -> tuple[Head, list[Row | Gone]]:
    match Parser(_CODEC).feed(message):
        case [Head() as head, *changes]:
            return head, _checked(changes)
    raise ProtocolError("news without a head")


def _checked(frames: list[Any]) -> list[Row | Gone]:
    if not all(type(frame) in (Row, Gone) for frame in frames):
        raise ProtocolError("a frame that is no change")
    return frames


def _field(key: Key) -> bytes:
    return f"{key[0]}:{key[1].hex()}".encode()
