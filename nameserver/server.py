"""Serving control links: publishing records, looking them up and watching them.

docs/spec/nameserver-protocol.md has the rules. Each link has a `ClientHandler`, and they share one
`Registry`.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.errors import describe
from mobistream.links.link import Link
from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.frames import Ping, Pong
from mobistream.tasks import Timer, Waiters
from nameserver.fleets import FleetRequests, KeptFleets
from nameserver.fronts import AcceptedLink
from nameserver.limits import Account, Limits, Refusal, Revocable, Totals, loop_time
from nameserver.store import Key, RecordTable

# One link handles so many frames and records before the others get a turn.
BATCH = 64
# These count as many frames: a publish is stored and sent to watchers, and an entry is verified.
PUBLISH_COST, APPEND_COST = 100, 10
REMEMBERED_REFUSALS = 1024


class Registry:
    """What all links share. It owns the accounts, who is attached here, and who watches whom."""

    def __init__(self, table: RecordTable, fleets: KeptFleets, limits: Limits) -> None:
        self.table, self.fleets, self.limits = table, fleets, limits
        self.totals = Totals()
        self.accounts: dict[str, Account] = {}
        self.attached: dict[Key, ClientHandler] = {}
        self.watchers: dict[str, dict[ClientHandler, None]] = {}
        self._logged_refusals: deque[tuple[str, str]] = deque(maxlen=REMEMBERED_REFUSALS)
        self._log_limiter = log.LogLimiter(loop_time)

    def add(self, id: str, connection: Revocable) -> Account:
        """An id has an account for as long as it has a connection."""
        if id not in self.accounts:
            self.accounts[id] = Account(self.limits)
        self.accounts[id].connections[connection] = None
        return self.accounts[id]

    def remove(self, id: str, connection: Revocable) -> None:
        del self.accounts[id].connections[connection]
        if not self.accounts[id].connections:
            del self.accounts[id]

    def records(self, id: str) -> m.Records:
        records = self.table.get(id)
        if len(records) > m.MAX_INSTANCES:
            # Prefer instances that serve something, as the others do the dialling themselves.
            ranked = sorted(records, key=lambda record: (not record.services, not record.attached))
            records = tuple(ranked[: m.MAX_INSTANCES])
        return m.Records(id, records)

    def refuse(self, link: Link, refusal: Refusal) -> None:
        self.totals.denials += 1
        # Clients retry for ever, so log each refusal only once.
        id, cause = link.peer_id, str(refusal)
        if (id, cause) not in self._logged_refusals and self._log_limiter.allows(id):
            self._logged_refusals.append((id, cause))
            log.info("denied", peer=self.fleets.describe(id), source=str(link.remote), cause=cause)
        refusal.send(link)


class ClientHandler:
    """Answers one link's requests in order, and sends it the changes of the ids that it watches.

    While the link is full nothing is answered, and soon nothing more is read. Only the id of a
    change is queued, so a slow reader takes no more memory however often that id changes.
    """

    def __init__(
        self, link: AcceptedLink, registry: Registry, on_decline: Callable[[str, bytes], None]
    ) -> None:
        self.id = link.peer_id
        self.ttl = registry.limits.silence
        self._link, self._registry, self._on_decline = link, registry, on_decline
        self._limits, self._totals = registry.limits, registry.totals
        self._account = registry.add(self.id, self)
        self._record: m.Record | None = None
        self._requests: deque[Any] = deque()
        self._watched: set[str] = set()
        self._changed: OrderedDict[str, None] = OrderedDict()
        self._heard_at = loop_time()
        self._timer = Timer(self._check_silence)
        self._waiters = Waiters()
        self._fleet = FleetRequests(self.id, registry.fleets, self._waiters.check)

    async def run(self, first_frame: object) -> None:
        """Serve until the link ends. If cancelled, the record stays for the next daemon."""
        self._account.links += 1
        try:
            await self._serve(first_frame)
            self._release(self._heard_at + self.ttl - loop_time())
        finally:
            self.close()
            self._account.links -= 1
            self._registry.remove(self.id, self)
            # This breaks the only reference cycle, so that the link's buffers are freed at once.
            self._timer = Timer(lambda: None)

    def close(self) -> None:
        if not self._link.error:
            self._link.drop()
        self._timer.cancel()
        self._requests.clear()
        for id in list(self._watched):
            self._unwatch(id)
        self._fleet.unfollow()
        self._waiters.check()

    def revoke(self, refusal: Refusal) -> None:
        self.ttl = 0.0
        self._refuse(refusal)

    def offer(self, incoming: m.Incoming) -> bool:
        """Pass on a request for a relay, and return whether the link could take it."""
        if reachable := bool(self._link.room and not self._link.error):
            self._link.send([incoming])
        return reachable

    def on_change(self, id: str) -> None:
        self._changed[id] = None
        self._waiters.check()

    def on_frames(self, link: Link, frames: list[Any]) -> None:
        if frames:
            self._heard_at = loop_time()
            self._requests += frames
            self._waiters.check()
        if len(self._requests) > BATCH:
            link.pause_reading()

    def on_room(self, link: Link) -> None:
        self._waiters.check()

    def on_broken(self, link: Link, error: Exception) -> None:
        log.debug("link ended", peer=self.id, cause=describe(error))
        if isinstance(error, ProtocolError):
            self._refuse(Refusal(str(error)))
        self._waiters.check()

    async def _serve(self, first_frame: object) -> None:
        link = self._link
        if self._account.links > self._limits.links:
            self._refuse(Refusal(f"this id has {self._limits.links} links, which is the limit"))
        if not link.error:
            self._requests.append(first_frame)
            link.attach(self)
        self._check_silence()
        while True:
            await self._waiters.until(self._has_work)
            # Requests are served even after the link's end, as a `Withdraw` comes just before it.
            if link.error and not self._requests:
                return
            await self._serve_batch()

    def _has_work(self) -> bool:
        owes = self._requests or self._changed or self._fleet.has_news
        return bool(self._link.error or (self._link.room and owes))

    async def _serve_batch(self) -> None:
        frames: list[object] = []
        cost = 0
        try:
            while self._requests and cost < BATCH:
                request = self._requests.popleft()
                if answer := await self._answer(request):
                    frames.append(answer)
                cost += PUBLISH_COST if isinstance(request, m.Publish) else _cost(answer)
            if self._fleet.has_news:
                frames.append(news := self._fleet.news())
                cost += len(news.entries)
        except Refusal as refusal:
            self._send(frames)
            self._refuse(refusal)
            return
        self._send(frames + self._notifications())
        if not self._requests:
            self._link.resume_reading()
        # Sleep even within the rate, so that the other links get a turn.
        await asyncio.sleep(self._account.frames.take(cost, loop_time()) if cost else 0)

    def _notifications(self) -> list[object]:
        frames: list[object] = []
        cost = 0
        while self._changed and cost < BATCH:
            id, _ = self._changed.popitem(last=False)
            frames.append(self._registry.records(id))
            cost += _cost(frames[-1])
        self._totals.notifications += len(frames)
        return frames

    async def _answer(self, request: object) -> object | None:
        match request:
            case m.Lookup(id):
                self._totals.lookups += 1
                return self._registry.records(id)
            case Ping():
                return Pong()
            case m.Watch(id):
                self._watch(id)
                self._totals.lookups += 1
                return self._registry.records(id)
            case m.Publish():
                self._totals.publishes += 1
                await self._publish(request)
                return m.Published()
            case m.Follow() | m.Describe() | m.Append() | m.Census():
                return await self._fleet.answer(request)
            case m.RosterReceipt():
                self._fleet.note_seen(receipt=request)
            case m.Unwatch(id):
                self._unwatch(id)
            case m.Withdraw():
                self._release(0.0)
            case m.Decline(ticket):
                self._on_decline(self.id, ticket)
            case _:
                name = "data" if type(request) is bytes else type(request).__name__
                raise Refusal(f"a {name} frame has no place here")
        return None

    def _watch(self, id: str) -> None:
        if id not in self._watched:
            if self._account.watches >= self._limits.watches:
                raise Refusal(f"this id has {self._limits.watches} watches, which is the limit")
            self._watched.add(id)
            self._account.watches += 1
            self._registry.watchers.setdefault(id, {})[self] = None

    def _unwatch(self, id: str) -> None:
        if id in self._watched:
            self._watched.remove(id)
            self._changed.pop(id, None)
            self._account.watches -= 1
            watchers = self._registry.watchers
            del watchers[id][self]
            if not watchers[id]:
                del watchers[id]

    async def _publish(self, publish: m.Publish) -> None:
        if self._record and self._record.instance != publish.instance:
            raise Refusal("a link publishes one instance")
        update = publish.address_update
        addresses = self._link.addresses_from(update)
        record = m.Record(
            publish.instance,
            publish.serial,
            update.moves,
            publish.services,
            addresses,
            attached=True,
        )
        ttl, limit = min(publish.ttl_ms / 1000, self._limits.longest_ttl), self._limits.records
        if await self._registry.table.hold(self.id, record, ttl, limit):
            log.debug("published", peer=self.id, addresses=list(map(str, addresses)))
            self._record, self.ttl = record, ttl
            # An older link of this instance is dead, even if it looks alive.
            older = self._registry.attached.get((self.id, record.instance))
            if older and older is not self:
                older.close()
            self._registry.attached[self.id, record.instance] = self
            self._timer.set(self._heard_at + ttl)
            if record.services:
                self._warn_of_clones()
        await self._fleet.on_publish(publish)

    def _warn_of_clones(self) -> None:
        twice = m.names_served_twice(self._registry.records(self.id).records)
        for service in sorted(twice - self._account.cloned_services_logged):
            peer = self._registry.fleets.describe(self.id)
            log.warning("two machines hold one id", peer=peer, service=service, cure=m.CLONE_CURE)
        self._account.cloned_services_logged = twice

    def _release(self, lifetime: float) -> None:
        if record := self._record:
            self._record = None
            if self._registry.attached.get((self.id, record.instance)) is self:
                del self._registry.attached[self.id, record.instance]
            self._registry.table.release(self.id, record, lifetime)
            self._fleet.note_seen(ago=loop_time() - self._heard_at)

    def _send(self, frames: list[object]) -> None:
        if frames:
            self._link.send(frames)

    def _refuse(self, refusal: Refusal) -> None:
        self._registry.refuse(self._link, refusal)
        self.close()

    def _check_silence(self) -> None:
        if loop_time() < self._heard_at + self.ttl:
            self._timer.set(self._heard_at + self.ttl)
        else:
            log.debug("link ended", peer=self.id, cause="silence")
            self.close()


def _cost(answer: object) -> int:
    match answer:
        case m.Records(records=records):
            return max(len(records), 1)
        case m.Presences(presences):
            return max(len(presences), 1)
        case m.Appended():
            return APPEND_COST
    return 1
