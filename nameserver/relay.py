"""The relay: it asks a target to accept, and then passes data between the two links.

If an end is attached to another replica, a link to that replica takes its place, and the endpoint's
`Relay` or `AcceptRelay` is forwarded on it.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.errors import describe
from mobistream.identity import Identity
from mobistream.ids import Contact
from mobistream.links.dialler import dial_any
from mobistream.links.link import FINISH_TIMEOUT, STEP, Link
from mobistream.links.manager import LinkManager
from mobistream.protocol.buffers import append, pop
from mobistream.protocol.codec import Chunk, Codec, ProtocolError, Unwrap, message, printable
from mobistream.protocol.handshake import milliseconds
from mobistream.system.host import Host
from mobistream.tasks import Tasks, Timer, Waiters
from nameserver.fronts import AcceptedLink
from nameserver.limits import Account, Refusal, Totals, loop_time
from nameserver.server import Registry
from nameserver.store import REPLICA_TOKEN_SIZE, Replica, Store

# A target that is attached here is asked this much sooner than at other replicas. They are asked
# too, because its link to us may be one that it has left behind.
HEAD_START = 0.25
# At a low rate, data still leaves this often. The stream inside takes a pause for a dead link.
PIECES_A_SECOND = 100
# Rule 19: a sender may give up its bytes, and be unable to tell us. So they wait only this long
# for an endpoint that has gone silent. A replica is exempt, as it stops reading for a slow one.
LONGEST_STALL = 10
DIAL_TIMEOUT = 3.0
NO_ADDRESS = "it has no address of its own: give each replica an --advertise"


@message
class RelayFor(m.Relay):
    """`silence_ms` is how long the sender's streams may be silent."""

    sender: str
    silence_ms: int

    def __post_init__(self) -> None:
        m.check_id(self.id)
        m.check_id(self.sender)


@message
class AcceptFor(m.AcceptRelay):
    sender: str

    def __post_init__(self) -> None:
        m.check_id(self.sender)


@message
class Joined:
    """Says, before `Spliced`, who is at the other end, and how long both may be silent."""

    id: str
    silence_ms: int


CODEC = Codec(
    m.AS_NAMESERVER.hello, {**m.AS_NAMESERVER.messages, 64: RelayFor, 65: AcceptFor, 66: Joined}
)


class CircuitEnd:
    """One link of a circuit, with the data that came from it and has not been passed on.

    `id` is the endpoint's, even if the link is to a replica. `request` is the link's first frame,
    or None if we dialled it.
    """

    def __init__(
        self, link: Link, id: str, request: object, account: Account, on_event: Callable[[], None]
    ) -> None:
        self.link, self.id, self.request = link, id, request
        self.timer = Timer(on_event)  # It rings when the id's rate allows the next piece.
        self._bucket = account.relayed_bytes
        self._on_event = on_event
        self._chunks = deque[Chunk]()
        # These count bytes. Those that are paid for may leave at `_paid_at`.
        self._received = self._paid = self._passed = 0
        self._paid_at = 0.0
        self._unwrapped_at: int | None = None
        self._may_unwrap = False
        link.attach(self)
        link.keep_queue_in_kernel()

    @property
    def has_data(self) -> bool:
        return bool(self._chunks)

    @property
    def is_closed(self) -> bool:
        return self.link.error is not None

    @property
    def was_reset(self) -> bool:
        """An end that closes in good order gives an error without a number."""
        return bool(getattr(self.link.error, "errno", None))

    def pass_to(self, sink: "CircuitEnd", now: float) -> int:
        """Send what its room and the id's rate allow, and give the count."""
        before, bucket = self._passed, self._bucket
        while self._chunks and sink.link.room:
            if self._passed == self._unwrapped_at:
                self._unwrapped_at = None
                if sink._may_unwrap:  # Here one of the inner link's records begins.
                    sink.link.unwrap()
            if self._paid == self._passed:
                waiting = (self._unwrapped_at or self._received) - self._passed
                size = max(int(min(waiting, sink.link.room, bucket.rate / PIECES_A_SECOND)), 1)
                self._paid, self._paid_at = self._paid + size, now + bucket.take(size, now)
            if now < self._paid_at:
                self.timer.set(self._paid_at)
                break
            sink.link.send(pop(self._chunks, self._paid - self._passed))
            self._passed = self._paid
        if before < self._passed and not self._is_full:
            self.link.resume_reading()
        return self._passed - before

    @property
    def _is_full(self) -> bool:
        return self._received - self._passed >= STEP

    def on_frames(self, link: Link, frames: list[Any]) -> None:
        for frame in frames:
            match frame:
                case bytes() if frame:
                    append(self._chunks, frame)
                    self._received += len(frame)
                case m.MayUnwrap() if link.expects_unwrap:
                    self._may_unwrap = True
                case Unwrap() if link.expects_unwrap:
                    self._unwrapped_at = self._received
                case _ if frame != b"":
                    link.fail(ProtocolError("a spliced link carries only data"))
                    return
        self._on_event()
        if self._is_full and not self.is_closed:
            link.pause_reading()

    def on_room(self, link: Link) -> None:
        self._on_event()

    def on_broken(self, link: Link, error: Exception) -> None:
        self._on_event()


class Circuit:
    """Owns one relayed connection. It has one end while it waits for an answer, and then two.

    Only the id `target` may accept it here, and it may be idle for `silence` seconds. `asked` is
    the number of links and replicas that may accept it.
    """

    def __init__(self, ticket: bytes, target: str | None, silence: float, asked: int) -> None:
        self.ticket, self.target, self.silence = ticket, target, silence
        self.ends: list[CircuitEnd] = []
        self._unanswered = asked
        self._refusal = Refusal("the peer did not answer")
        self._payer: Account | None = None
        self._active_at = loop_time()
        self._waiters = Waiters()
        self._totals: Totals | None = None  # It has these while it passes data.

    def is_settled(self) -> bool:
        """Has it been accepted, refused by everyone, or given up by its first end?"""
        return len(self.ends) == 2 or not self._unanswered or self.ends[0].is_closed

    def add(self, link: Link, id: str, request: object, account: Account) -> None:
        self.ends.append(CircuitEnd(link, id, request, account, self._on_event))
        self._on_event()

    def refuse(self, refusal: Refusal) -> None:
        """Count one refusal. The target's own `Decline` is final."""
        self._unanswered = 0 if refusal.frame.code == m.Code.DECLINED else self._unanswered - 1
        if not self._unanswered:
            self._refusal = refusal
            self._on_event()

    def charge(self, account: Account | None) -> None:
        """Count it among that account's relays, instead of the one that was charged before."""
        if self._payer:
            self._payer.relays -= 1
        if account:
            account.relays += 1
        self._payer = account

    async def wait_for_answer(self, timeout: float) -> None:
        await self._waiters.within(timeout, self.is_settled)

    async def run(self, totals: Totals) -> None:
        """Deny it if nobody accepted. Otherwise pass data until it closes or stays idle."""
        if len(self.ends) < 2:
            self._refusal.send(self.ends[0].link)
            return
        first, second = self.ends
        log.debug("relaying", peer=first.id, target=second.id)
        self._confirm(first, second.id)
        self._confirm(second, first.id)

        def check_silence() -> None:
            # Once an end has closed, wait only briefly for the other: it may be dead too.
            limit = FINISH_TIMEOUT if first.is_closed or second.is_closed else self.silence
            if loop_time() < self._active_at + limit:
                timer.set(min(self._active_at + self.silence, loop_time() + FINISH_TIMEOUT))
            else:
                self.abort()

        timer = Timer(check_silence)
        check_silence()
        try:
            self._totals = totals
            self._on_event()
            await self._waiters.until(lambda: first.is_closed and second.is_closed)
        finally:
            self._totals = None
            for each in timer, first.timer, second.timer:
                each.cancel()

    def abort(self) -> None:
        for end in self.ends:
            end.link.drop()
        self._on_event()

    def revoke(self, refusal: Refusal) -> None:
        self.abort()

    def _confirm(self, end: CircuitEnd, other_id: str) -> None:
        if isinstance(end.request, RelayFor | AcceptFor):
            end.link.send([Joined(other_id, milliseconds(self.silence)), m.Spliced()])
        elif isinstance(end.link, AcceptedLink):
            end.link.limit_stalls(LONGEST_STALL)
            end.link.expects_unwrap = True
            end.link.send([m.Spliced(end.link.client_address, may_unwrap=True)])

    def _on_event(self) -> None:
        self._active_at = now = loop_time()
        if totals := self._totals:
            for source, sink in self.ends, self.ends[::-1]:
                if source.was_reset:  # It may have given up the bytes that we hold (rule 19).
                    sink.link.drop()
                elif source.has_data and not sink.is_closed:
                    totals.relayed_bytes += source.pass_to(sink, now)
                if source.is_closed and not source.has_data:
                    sink.link.finish()
        self._waiters.check()


class ReplicaLinks:
    """Dials the other replicas, and recognises their links and tickets."""

    def __init__(self, store: Store, host: Host, identity: Identity, read_rate: float) -> None:
        self._store, self._host = store, host
        self._log_limiter = log.LogLimiter(loop_time)
        if store.is_shared:
            # Replicas reach each other directly, so a proxy in the environment is not for them.
            self._links = LinkManager(host, identity)
            self._links.tls_context.rate_limiter.rate = read_rate

    async def aclose(self) -> None:
        if self._store.is_shared:
            await self._links.aclose()

    def new_ticket(self) -> bytes:
        """A ticket starts with our token, as its `AcceptRelay` may reach another replica."""
        token = self._store.replica.token
        return token + self._host.token()[len(token) :]

    def issuer(self, ticket: bytes) -> Replica | None:
        return self._store.replicas().get(ticket[:REPLICA_TOKEN_SIZE])

    def sender(self, link: Link, first_frame: object) -> str:
        """The id that a link acts for. Only a replica may act for another id."""
        if not isinstance(first_frame, RelayFor | AcceptFor):
            return link.peer_id
        if all(replica.id != link.peer_id for replica in self._store.replicas().values()):
            raise Refusal("this id is not that of a replica")
        return first_frame.sender

    async def forward(self, replica: Replica, request: RelayFor | AcceptFor) -> tuple[Link, Joined]:
        """Return a link that carries the other end's data, or raise `Refusal`."""
        try:
            link = await self._dial(replica)
            with link.dropped_on_error():
                link.send([request])
                answer = await link.receive()
                if isinstance(answer, m.Denied):
                    raise Refusal(printable(answer.detail), printable(answer.code))
                if not isinstance(answer, Joined) or await link.receive() != m.Spliced():
                    raise ProtocolError("it did not splice")
                return link, answer
        except (OSError, ProtocolError) as error:
            raise Refusal(f"another replica failed: {describe(error)}") from None

    async def _dial(self, replica: Replica) -> Link:
        # An address that we have too, such as a container bridge's, would lead back here.
        own = self._store.replica.addresses
        contacts = [Contact(replica.id, each) for each in replica.addresses if each not in own]
        try:
            if not contacts:
                raise ConnectionError(NO_ADDRESS)
            return await dial_any(self._links, contacts, CODEC, DIAL_TIMEOUT, once=True)
        except ConnectionError as error:
            if self._log_limiter.allows(replica.id):
                addresses = [str(each.address) for each in contacts]
                log.warning("replica unreachable", addresses=addresses, cause=str(error))
            # The report has the replicas' private addresses, which endpoints are not told.
            raise ConnectionError("it can't be reached") from None


class RelayService:
    """Owns the circuits. It finds each one's other end, and keeps them within the limits."""

    def __init__(
        self, registry: Registry, tasks: Tasks, replicas: ReplicaLinks, allow: Callable[[str], bool]
    ) -> None:
        self._registry, self._limits = registry, registry.limits
        self._tasks, self._replicas, self._allows = tasks, replicas, allow
        self._by_ticket: dict[bytes, Circuit] = {}

    def request(self, link: Link, caller: str, request: m.Relay) -> None:
        self._check_limits(caller)
        ticket, instance = self._replicas.new_ticket(), self._instance_for(request)
        # A stream's heartbeat is the longer of its ends', and each end's ttl is several of its own.
        ttls = [self._limits.silence, *self._registry.table.ttls(caller)]
        elsewhere: Sequence[Replica] = ()
        if isinstance(request, RelayFor):
            ttls.append(request.silence_ms / 1000)
        elif self._allows(request.id):
            elsewhere = self._registry.table.replicas_with(request.id, instance)
        target, asked, delay = self._registry.attached.get((request.id, instance)), 0, 0.0
        if target and target.offer(m.Incoming(caller, ticket)):
            ttls.append(target.ttl)
            asked, delay = 1, HEAD_START
        elif not elsewhere:
            raise Refusal("the peer is not attached to this nameserver")
        circuit = Circuit(ticket, request.id, max(ttls), asked + len(elsewhere))
        # Only the caller is charged, so that nobody can use up a popular target's relays.
        circuit.charge(self._add_end(circuit, link, caller, request))
        onward = RelayFor(request.id, instance, caller, milliseconds(circuit.silence))
        self._start(circuit, elsewhere, onward, delay)

    def accept(self, link: Link, target: str, accept: m.AcceptRelay) -> None:
        if circuit := self._pending(target, accept.ticket):
            self._add_end(circuit, link, target, accept)
        elif not isinstance(accept, AcceptFor) and (issuer := self._replicas.issuer(accept.ticket)):
            self._check_limits(target)
            circuit = Circuit(self._replicas.new_ticket(), None, self._limits.silence, asked=1)
            # The target is charged until we know the caller.
            circuit.charge(self._add_end(circuit, link, target, accept))
            self._start(circuit, [issuer], AcceptFor(accept.ticket, target), 0.0)
        else:
            # This is not logged, as it usually means that a direct dial won the race.
            Refusal("nobody is waiting on that ticket").send(link)

    def decline(self, id: str, ticket: bytes) -> None:
        if circuit := self._pending(id, ticket):
            circuit.refuse(Refusal("the peer declined", m.Code.DECLINED))

    def _instance_for(self, request: m.Relay) -> bytes:
        if request.instance != m.ONLY_SERVER:
            return request.instance
        records = self._registry.table.get(request.id)
        servers = [record.instance for record in records if record.attached and record.services]
        return servers[0] if len(servers) == 1 else m.ONLY_SERVER

    def _check_limits(self, id: str) -> None:
        account, limits = self._registry.accounts.get(id), self._limits
        if account and account.relays >= limits.relays:
            raise Refusal(
                f"this id has {limits.relays} relayed connections, "
                "which is the nameserver's --max-relays-per-id"
            )
        if len(self._by_ticket) >= limits.total_relays:
            raise Refusal(
                f"the relay has {limits.total_relays} connections, "
                "which is the nameserver's --max-relays"
            )

    def _pending(self, target: str, ticket: bytes) -> Circuit | None:
        circuit = self._by_ticket.get(ticket)
        is_pending = circuit and circuit.target == target and not circuit.is_settled()
        return circuit if is_pending else None

    def _add_end(self, circuit: Circuit, link: Link, id: str, request: object = None) -> Account:
        account = self._registry.add(id, circuit)
        circuit.add(link, id, request, account)
        return account

    def _start(
        self, circuit: Circuit, others: Sequence[Replica], frame: RelayFor | AcceptFor, delay: float
    ) -> None:
        self._by_ticket[circuit.ticket] = circuit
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
                circuit.refuse(refusal)
            return
        if circuit.is_settled():
            link.drop()
        elif not self._allows(joined.id):
            link.drop()
            circuit.refuse(Refusal("the peer is not admitted"))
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
            # A caller that asks as it starts may have attached only since.
            ttls = self._registry.table.ttls(circuit.ends[0].id)
            circuit.silence = max([circuit.silence, *ttls])
            await circuit.run(self._registry.totals)
        except asyncio.CancelledError:
            # The daemon closes only the links that it accepted.
            circuit.abort()
            raise
        finally:
            del self._by_ticket[circuit.ticket]
            circuit.charge(None)
            for id in {end.id for end in circuit.ends}:
                self._registry.remove(id, circuit)
            # Otherwise the ends' buffers would wait for the cycle collector.
            circuit.ends.clear()
