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
from nameserver.fleet_requests import FleetRequests
from nameserver.fleets import Fleets
from nameserver.fronts import AcceptedLink
from nameserver.limits import Accounts, Limits, Refusal
from nameserver.metrics import Totals
from nameserver.store import Store, StoreFull

BATCH = 64  # how many frames and records one link handles before the others get a turn
PUBLISH_COST = 100  # in frames, as it goes to the disk and to every watcher
APPEND_COST = 10  # for its signatures


def deny(link: Link, detail: str, wants_roster: bool = False, code: str = "") -> None:
    link.send([m.Denied(detail, wants_roster, code)])
    link.finish()


class Registry:
    """What the links share: the store, the accounts, who watches whom, and who is attached here."""

    def __init__(
        self, store: Store, limits: Limits, accounts: Accounts, totals: Totals, fleets: Fleets
    ) -> None:
        self.store = store
        self.fleets = fleets
        self.limits = limits
        self.accounts = accounts
        self.totals = totals
        self._attached: dict[str, dict[bytes, ClientHandler]] = {}  # by id and instance
        self._watchers: dict[str, dict[ClientHandler, None]] = {}  # by the watched id

    async def records(self, id: str) -> m.Records:
        records = await self.store.get(id)
        if len(records) > m.MAX_INSTANCES:
            # Prefer instances that serve something, as the others do the dialling themselves.
            ranked = sorted(records, key=lambda record: (not record.services, not record.attached))
            records = tuple(ranked[: m.MAX_INSTANCES])
        return m.Records(id, records)

    def handler_of(self, id: str, instance: bytes) -> "ClientHandler | None":
        """The link on which that instance last published here."""
        return self._attached.get(id, {}).get(instance)

    def ttls(self, id: str) -> list[float]:
        """The ttls of the id's attached instances, at every replica."""
        here = [handler.ttl for handler in self._attached.get(id, {}).values()]
        return [*here, *self.store.ttls_elsewhere(id)]

    def watch(self, id: str, handler: "ClientHandler") -> None:
        self._watchers.setdefault(id, {})[handler] = None

    def unwatch(self, id: str, handler: "ClientHandler") -> None:
        del self._watchers[id][handler]
        if not self._watchers[id]:
            del self._watchers[id]

    def on_change(self, id: str) -> None:
        for handler in self._watchers.get(id, ()):
            handler.on_change(id)

    def attach(self, id: str, instance: bytes, handler: "ClientHandler") -> None:
        """Any older link of that instance is dead, even if it looks alive, so it is closed."""
        older = self.handler_of(id, instance)
        self._attached.setdefault(id, {})[instance] = handler
        if older and older is not handler:
            older.close()

    def detach(self, id: str, instance: bytes, handler: "ClientHandler") -> None:
        if self.handler_of(id, instance) is handler:
            del self._attached[id][instance]
            if not self._attached[id]:
                del self._attached[id]


class ClientHandler:
    """Answers one link's requests in order, and sends it the changes of the ids that it watches.

    While the link is full nothing is answered, and soon nothing more is read. Only the id of a
    change is queued, so a slow reader takes no more memory however often that id changes.
    """

    def __init__(
        self,
        link: AcceptedLink,
        registry: Registry,
        on_decline: Callable[[str, bytes], None],
        on_refusal: Callable[[Link, str], None],
    ) -> None:
        self.id = link.peer_id
        self.ttl = registry.limits.silence
        self._loop = asyncio.get_running_loop()
        self._link = link
        self._registry = registry
        self._store, self._limits = registry.store, registry.limits
        self._accounts, self._totals = registry.accounts, registry.totals
        self._on_decline, self._on_refusal = on_decline, on_refusal
        self._account = self._accounts.add(self.id, self)
        self._frame_bucket = self._account.frames
        self._record: m.Record | None = None
        self._requests: deque[Any] = deque()
        self._watched: set[str] = set()
        self._changed: OrderedDict[str, None] = OrderedDict()
        self._heard_at = self._loop.time()
        self._timer = Timer(self._check_silence)
        self._waiters = Waiters()
        self._fleet = FleetRequests(self.id, registry.fleets, self._waiters.check)

    async def run(self, first_frame: object) -> None:
        """Serve until the link ends. If cancelled, the record stays for the next daemon."""
        self._account.links += 1
        try:
            await self._serve(first_frame)
            await self._release(self._heard_at + self.ttl - self._loop.time())
        finally:
            self.close()
            self._account.links -= 1
            self._accounts.remove(self.id, self)
            self._timer = Timer(lambda: None)  # break the only cycle, to be freed at once

    def close(self) -> None:
        if not self._link.error:
            self._link.drop()
        self._timer.cancel()
        self._requests.clear()
        for id in list(self._watched):
            self._unwatch(id)
        self._fleet.close()
        self._waiters.check()

    def revoke(self, detail: str) -> None:
        self.ttl = 0.0
        self._refuse(detail)

    def offer(self, incoming: m.Incoming) -> bool:
        """Pass on a request for a relay, and return whether the link could take it."""
        if reachable := bool(self._link.room and not self._link.error):
            self._link.send([incoming])
        return reachable

    def on_change(self, id: str) -> None:
        self._changed[id] = None
        self._waiters.check()

    # What the link calls

    def on_frames(self, link: Link, frames: list[Any]) -> None:
        if frames:
            self._heard_at = self._loop.time()
            self._requests += frames
            self._waiters.check()
        if len(self._requests) > BATCH:
            link.pause_reading()

    def on_room(self, link: Link) -> None:
        self._waiters.check()

    def on_broken(self, link: Link, error: Exception) -> None:
        log.debug("link ended", peer=self.id, cause=describe(error))
        if isinstance(error, ProtocolError):
            self._refuse(str(error))
        self._waiters.check()

    # Internals

    async def _serve(self, first_frame: object) -> None:
        link = self._link
        if self._account.links > self._limits.links:
            self._refuse(f"this id has {self._limits.links} links, which is the limit")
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
            self._refuse(str(refusal))
            return
        self._send(frames + await self._notifications())
        if not self._requests:
            self._link.resume_reading()
        # Sleep even within the rate, so that the other links get a turn.
        await asyncio.sleep(self._frame_bucket.take(cost, self._loop.time()) if cost else 0)

    async def _notifications(self) -> list[object]:
        frames: list[object] = []
        cost = 0
        while self._changed and cost < BATCH:
            id, _ = self._changed.popitem(last=False)
            frames.append(await self._registry.records(id))
            cost += _cost(frames[-1])
        self._totals.notifications += len(frames)
        return frames

    async def _answer(self, request: object) -> object | None:
        match request:
            case m.Lookup(id):
                self._totals.lookups += 1
                return await self._registry.records(id)
            case Ping():
                return Pong()
            case m.Watch(id):
                self._watch(id)
                self._totals.lookups += 1
                return await self._registry.records(id)
            case m.Publish():
                self._totals.publishes += 1
                await self._publish(request)
                return m.Published()
            case m.Follow() | m.Describe() | m.Append() | m.Census():
                return await self._fleet.answer(request)
            case m.Receipt():
                self._fleet.on_receipt(request)
            case m.Unwatch(id):
                self._unwatch(id)
            case m.Withdraw():
                await self._release(0.0)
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
            self._registry.watch(id, self)

    def _unwatch(self, id: str) -> None:
        if id in self._watched:
            self._watched.remove(id)
            self._changed.pop(id, None)
            self._account.watches -= 1
            self._registry.unwatch(id, self)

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
        try:
            held = await self._store.hold(self.id, record, ttl, limit)
        except StoreFull:
            raise Refusal(f"this id has {limit} instances attached, which is the limit") from None
        if held:
            log.debug("published", peer=self.id, addresses=list(map(str, addresses)))
            self._record, self.ttl = record, ttl
            self._registry.attach(self.id, record.instance, self)
            self._timer.set(self._heard_at + ttl)
            if record.services:
                await self._warn_of_clones()
        await self._fleet.on_publish(publish)

    async def _warn_of_clones(self) -> None:
        twice = m.names_served_twice((await self._registry.records(self.id)).records)
        for service in sorted(twice - self._account.served_twice):
            peer = self._registry.fleets.describe(self.id)
            log.warning("two machines hold one id", peer=peer, service=service, cure=m.CLONE_CURE)
        self._account.served_twice = twice

    async def _release(self, lifetime: float) -> None:
        if record := self._record:
            self._record = None
            self._registry.detach(self.id, record.instance, self)
            await self._store.release(self.id, record, lifetime)
            self._fleet.on_release(silence=self._loop.time() - self._heard_at)

    def _send(self, frames: list[object]) -> None:
        if frames:
            self._link.send(frames)

    def _refuse(self, detail: str) -> None:
        self._on_refusal(self._link, detail)
        self.close()

    def _check_silence(self) -> None:
        if self._loop.time() < self._heard_at + self.ttl:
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
