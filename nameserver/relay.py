"""The relay: it asks a target to accept, and then passes data between the two links.

If an end is attached to another replica, a link to that replica takes its place.
"""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.links.link import FINISH_TIMEOUT, STEP, Link
from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.handshake import milliseconds
from mobistream.tasks import Tasks, Timer, Waiters
from nameserver.limits import Account, Refusal
from nameserver.metrics import Totals
from nameserver.replicas import AcceptFor, Joined, RelayFor, ReplicaLinks
from nameserver.server import Registry, deny
from nameserver.store import Replica

# A target that is attached here is asked this much sooner than at other replicas. They are asked
# too, because its link to us may be one that it has left behind.
HEAD_START = 0.25
# At a low rate, data still leaves this often. The stream inside takes a pause for a dead link.
PIECES_A_SECOND = 100
# Rule 19: a sender may give up its bytes, and be unable to tell us. So they wait only this long
# for an endpoint that has gone silent. A replica is exempt, as it stops reading for a slow one.
LONGEST_STALL = 10


class End:
    """One link of a circuit, with the data that came from it and has not been passed on."""

    def __init__(
        self, link: Link, id: str, request: object, account: Account, on_event: Callable[[], None]
    ) -> None:
        self.link = link
        self.id = id  # of the endpoint, even if the link is to a replica
        self.request = request  # the link's first frame, or None if we dialled it
        self._bucket = account.relayed_bytes
        self._on_event = on_event
        self._buffer = bytearray()
        link.attach(self)

    @property
    def has_data(self) -> bool:
        return bool(self._buffer)

    @property
    def is_closed(self) -> bool:
        return self.link.error is not None

    async def read(self, limit: int) -> bytes:
        """Take up to `limit` bytes, and wait until they are within the id's rate."""
        size = max(int(min(limit, self._bucket.rate / PIECES_A_SECOND)), 1)
        piece = bytes(self._buffer[:size])
        del self._buffer[:size]
        if len(self._buffer) < STEP:
            self.link.resume_reading()
        await asyncio.sleep(self._bucket.take(len(piece), asyncio.get_running_loop().time()))
        return piece

    def on_frames(self, link: Link, frames: list[Any]) -> None:
        if any(type(frame) is not bytes for frame in frames):
            link.fail(ProtocolError("a spliced link carries only data"))
            return
        self._buffer += b"".join(frames)
        if len(self._buffer) >= STEP:
            link.pause_reading()
        self._on_event()

    def on_room(self, link: Link) -> None:
        self._on_event()

    def on_broken(self, link: Link, error: Exception) -> None:
        self._on_event()

    @property
    def was_reset(self) -> bool:
        """An end that closes in good order gives an error without a number."""
        return bool(getattr(self.link.error, "errno", None))


class Circuit:
    """One relayed connection. It has one end while it waits for an answer, and then two."""

    def __init__(self, ticket: bytes, target: str | None, silence: float, asked: int) -> None:
        self.ticket = ticket
        self.target = target  # the id that may accept it here
        self.silence = silence  # how long it may be idle
        self.ends: list[End] = []
        self._unanswered = asked  # how many of the links and replicas that we asked may yet accept
        self._refusal, self._code = "the peer did not answer", ""
        self._payer: Account | None = None
        self._loop = asyncio.get_running_loop()
        self._active_at = self._loop.time()
        self._waiters = Waiters()

    def is_settled(self) -> bool:
        """Has it been accepted, refused by everyone, or given up by its first end?"""
        return len(self.ends) == 2 or not self._unanswered or self.ends[0].is_closed

    def add(self, link: Link, id: str, request: object, account: Account) -> None:
        self.ends.append(End(link, id, request, account, self._on_event))
        self._on_event()

    def refuse(self, detail: str, code: str = "") -> None:
        """Count one refusal. The target's own `Decline` is final."""
        self._unanswered = 0 if code == m.Code.DECLINED else self._unanswered - 1
        if not self._unanswered:
            self._refusal, self._code = detail, code
            self._on_event()

    def charge(self, account: Account | None) -> None:
        """Count it among that account's relays, instead of the one that was charged before."""
        if self._payer:
            self._payer.relays -= 1
        if account:
            account.relays += 1
        self._payer = account

    async def wait_for_answer(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._waiters.until(self.is_settled)

    async def run(self, totals: Totals) -> None:
        """Deny it if nobody accepted. Otherwise pass data until it closes or stays idle."""
        if len(self.ends) < 2:
            deny(self.ends[0].link, self._refusal, code=self._code)
            return
        first, second = self.ends
        log.debug("relaying", peer=first.id, target=second.id)
        self._confirm(first, second.id)
        self._confirm(second, first.id)

        def check_silence() -> None:
            # Once an end has closed, wait only briefly for the other: it may be dead too.
            limit = FINISH_TIMEOUT if first.is_closed or second.is_closed else self.silence
            if self._loop.time() < self._active_at + limit:
                timer.set(min(self._active_at + self.silence, self._loop.time() + FINISH_TIMEOUT))
            else:
                self.abort()

        timer = Timer(check_silence)
        check_silence()
        try:
            async with asyncio.TaskGroup() as directions:
                directions.create_task(self._copy(first, second.link, totals))
                directions.create_task(self._copy(second, first.link, totals))
        finally:
            timer.cancel()

    def abort(self) -> None:
        for end in self.ends:
            end.link.drop()
        self._on_event()

    def revoke(self, detail: str) -> None:
        self.abort()

    def _confirm(self, end: End, other_id: str) -> None:
        if isinstance(end.request, RelayFor | AcceptFor):
            end.link.send([Joined(other_id, milliseconds(self.silence)), m.Spliced()])
        elif end.request:
            end.link.limit_stalls(LONGEST_STALL)
            end.link.send([m.Spliced()])

    async def _copy(self, source: End, sink: Link, totals: Totals) -> None:
        def has_work() -> object:
            return (
                sink.error
                or source.was_reset
                or (sink.room and (source.has_data or source.is_closed))
            )

        while True:
            await self._waiters.until(has_work)
            if source.was_reset:
                self.abort()  # It may have given up the bytes that we hold (rule 19).
            if sink.error or not source.has_data:
                break
            sink.send([piece := await source.read(sink.room)])
            totals.relayed_bytes += len(piece)
            self._active_at = self._loop.time()
        sink.finish()
        self._on_event()

    def _on_event(self) -> None:
        self._active_at = self._loop.time()
        self._waiters.check()


class Relay:
    """Makes a circuit for each request, finds its other end, and keeps it within the limits."""

    def __init__(
        self, registry: Registry, tasks: Tasks, replicas: ReplicaLinks, allow: Callable[[str], bool]
    ) -> None:
        self._registry = registry
        self._store, self._limits = registry.store, registry.limits
        self._accounts, self._totals = registry.accounts, registry.totals
        self._tasks = tasks
        self._replicas = replicas
        self._allows = allow
        self._circuits: dict[bytes, Circuit] = {}  # by ticket

    def request(self, link: Link, caller: str, request: m.Relay) -> None:
        self._check_limits(caller)
        ticket = self._replicas.new_ticket()
        # A stream's heartbeat is the longer of its ends', and each end's ttl is several of its own.
        ttls = [self._limits.silence, *self._registry.ttls(caller)]
        elsewhere: Sequence[Replica] = ()
        if isinstance(request, RelayFor):
            ttls.append(request.silence_ms / 1000)
        elif self._allows(request.id):
            elsewhere = self._store.holders(request.id, request.instance)
        target, asked, delay = self._registry.handler_of(request.id, request.instance), 0, 0.0
        if target and target.offer(m.Incoming(caller, ticket)):
            ttls.append(target.ttl)
            asked, delay = 1, HEAD_START
        elif not elsewhere:
            raise Refusal("the peer is not attached to this nameserver")
        circuit = Circuit(ticket, request.id, max(ttls), asked + len(elsewhere))
        # Only the caller is charged, so that nobody can use up a popular target's relays.
        circuit.charge(self._add_end(circuit, link, caller, request))
        onward = RelayFor(request.id, request.instance, caller, milliseconds(circuit.silence))
        self._start(circuit, elsewhere, onward, delay)

    def accept(self, link: Link, target: str, accept: m.Accept) -> None:
        if circuit := self._pending(target, accept.ticket):
            self._add_end(circuit, link, target, accept)
        elif not isinstance(accept, AcceptFor) and (issuer := self._replicas.issuer(accept.ticket)):
            self._check_limits(target)
            circuit = Circuit(self._replicas.new_ticket(), None, self._limits.silence, asked=1)
            circuit.charge(self._add_end(circuit, link, target, accept))  # until we know the caller
            self._start(circuit, [issuer], AcceptFor(accept.ticket, target), 0.0)
        else:  # not logged, as it usually means that a direct dial won the race
            deny(link, "nobody is waiting on that ticket")

    def decline(self, id: str, ticket: bytes) -> None:
        if circuit := self._pending(id, ticket):
            circuit.refuse("the peer declined", m.Code.DECLINED)

    def _check_limits(self, id: str) -> None:
        account, limits = self._accounts.get(id), self._limits
        if account and account.relays >= limits.relays:
            raise Refusal(
                f"this id has {limits.relays} relayed connections, "
                "which is the nameserver's --max-relays-per-id"
            )
        if len(self._circuits) >= limits.total_relays:
            raise Refusal(
                f"the relay has {limits.total_relays} connections, "
                "which is the nameserver's --max-relays"
            )

    def _pending(self, target: str, ticket: bytes) -> Circuit | None:
        circuit = self._circuits.get(ticket)
        return (
            circuit if circuit and circuit.target == target and not circuit.is_settled() else None
        )

    def _add_end(self, circuit: Circuit, link: Link, id: str, request: object = None) -> Account:
        account = self._accounts.add(id, circuit)
        circuit.add(link, id, request, account)
        return account

    def _start(
        self, circuit: Circuit, others: Sequence[Replica], frame: RelayFor | AcceptFor, delay: float
    ) -> None:
        self._circuits[circuit.ticket] = circuit
        asking = [self._tasks.start(self._ask(circuit, each, frame, delay)) for each in others]
        self._tasks.start(self._serve(circuit, asking))

    async def _ask(
        self, circuit: Circuit, replica: Replica, request: RelayFor | AcceptFor, delay: float
    ) -> None:
        await asyncio.sleep(delay)
        try:
            link, joined = await self._replicas.forward(replica, request)
        except Refusal as refusal:
            if not circuit.is_settled():
                circuit.refuse(str(refusal), refusal.code)
            return
        if circuit.is_settled():
            link.drop()
        elif not self._allows(joined.id):
            link.drop()
            circuit.refuse("the peer is not admitted")
        else:
            circuit.silence = max(circuit.silence, joined.silence_ms / 1000)
            account = self._add_end(circuit, link, joined.id)
            if isinstance(request, AcceptFor):
                circuit.charge(account)

    async def _serve(self, circuit: Circuit, asking: list["asyncio.Task[None]"]) -> None:
        try:
            await circuit.wait_for_answer(self._limits.answer_timeout)
            for task in asking:
                task.cancel()
            await circuit.run(self._totals)
        except asyncio.CancelledError:
            circuit.abort()  # the daemon closes only the links that it accepted
            raise
        finally:
            del self._circuits[circuit.ticket]
            circuit.charge(None)
            for id in {end.id for end in circuit.ends}:  # both ends may have one id
                self._accounts.remove(id, circuit)
            circuit.ends.clear()  # or their buffers would wait for the cycle collector
