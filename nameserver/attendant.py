"""Serving one endpoint's link: its requests in order, and news of the ids that it watches."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.errors import describe
from mobistream.links.link import Link
from mobistream.links.tasks import Timer
from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.frames import Ping, Pong
from nameserver.accounts import Refusal
from nameserver.registry import Registry
from nameserver.store import StoreFull
from nameserver.watchlist import Watchlist

BATCH = 64  # how many frames and records one link handles before the others get a turn
PUBLISH_COST = 100  # in frames, as it goes to the disk and to every watcher


class Attendant:
    """While the link is full nothing is answered, and soon nothing more is read."""

    def __init__(
        self,
        link: Link,
        registry: Registry,
        on_decline: Callable[[str, bytes], None],
        on_refusal: Callable[[Link, str], None],
    ) -> None:
        self.id = link.peer_id
        self.ttl = registry.limits.silence
        self._loop = asyncio.get_running_loop()
        self._link = link
        self._registry = registry
        self._limits = registry.limits
        self._on_decline, self._on_refusal = on_decline, on_refusal
        self._account = registry.accounts.join(self.id, self)
        self._totals = registry.accounts.totals
        self._record: m.Record | None = None
        self._requests: deque[Any] = deque()
        self._heard_at = self._loop.time()
        self._timer = Timer(self._check_silence)
        self._stirred = asyncio.Event()
        self._watchlist = Watchlist(registry, self._account, self._stirred.set)

    async def run(self, greeting: object) -> None:
        """Serve until the link ends. If cancelled, the record stays for the next daemon."""
        self._account.links += 1
        try:
            await self._serve(greeting)
            await self._release(self._heard_at + self.ttl - self._loop.time())
        finally:
            self.close()
            self._account.links -= 1
            self._registry.accounts.leave(self._account, self)
            self._timer = Timer(lambda: None)  # the only cycle, so this is freed with no collector

    def close(self) -> None:
        if not self._link.error:
            self._link.drop()
        self._timer.cancel()
        self._requests.clear()
        self._watchlist.clear()
        self._stirred.set()

    def revoke(self, detail: str) -> None:
        self.ttl = 0.0
        self._refuse(detail)

    def invite(self, incoming: m.Incoming) -> bool:
        if reachable := bool(self._link.room and not self._link.error):
            self._link.send([incoming])
        return reachable

    # The link's owner

    def on_frames(self, link: Link, frames: list[Any]) -> None:
        if frames:
            self._heard_at = self._loop.time()
            self._requests += frames
            self._stirred.set()
        if len(self._requests) > BATCH:
            link.pause_reading()

    def on_room(self, link: Link) -> None:
        self._stirred.set()

    def on_broken(self, link: Link, error: Exception) -> None:
        log.debug("link ended", peer=self.id, cause=describe(error))
        if isinstance(error, ProtocolError):
            self._refuse(str(error))
        self._stirred.set()

    # Internals

    async def _serve(self, greeting: object) -> None:
        link = self._link
        if self._account.links > self._limits.links:
            self._refuse(f"this id has {self._limits.links} links, which is the limit")
        if not link.error:
            self._requests.append(greeting)
            link.attach(self)
        self._check_silence()
        # Requests outlast the link, because a `Withdraw` comes just before its end.
        while self._requests or not link.error:
            if (self._requests or self._watchlist.news) and (link.room or link.error):
                await self._take_turn()
            else:
                self._stirred.clear()
                await self._stirred.wait()

    async def _take_turn(self) -> None:
        frames: list[object] = []
        cost = 0
        try:
            while self._requests and cost < BATCH:
                request = self._requests.popleft()
                if answer := await self._answer(request):
                    frames.append(answer)
                cost += PUBLISH_COST if isinstance(request, m.Publish) else _weight(answer)
        except Refusal as refusal:
            self._send(frames)
            self._refuse(str(refusal))
            return
        self._send(frames + await self._gather_news())
        if not self._requests:
            self._link.resume_reading()
        await (self._account.frames.spend(cost) if cost else asyncio.sleep(0))

    async def _gather_news(self) -> list[object]:
        frames: list[object] = []
        news, weight = self._watchlist.news, 0
        while news and weight < BATCH:
            frames.append(await self._registry.records(news.popitem(last=False)[0]))
            weight += _weight(frames[-1])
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
                self._watchlist.add(id)
                self._totals.lookups += 1
                return await self._registry.records(id)
            case m.Publish():
                self._totals.publishes += 1
                await self._publish(request)
                return m.Published()
            case m.Unwatch(id):
                self._watchlist.discard(id)
            case m.Withdraw():
                await self._release(0.0)
            case m.Decline(ticket):
                self._on_decline(self.id, ticket)
            case _:
                name = "data" if type(request) is bytes else type(request).__name__
                raise Refusal(f"a {name} frame has no place here")
        return None

    async def _publish(self, publish: m.Publish) -> None:
        if self._record and self._record.instance != publish.instance:
            raise Refusal("a link publishes one instance")
        where = publish.address_update
        addresses = where.seen_from(self._link.remote)
        record = m.Record(
            publish.instance,
            publish.serial,
            where.moves,
            publish.services,
            addresses,
            attached=True,
        )
        ttl, limit = min(publish.ttl_ms / 1000, self._limits.longest_ttl), self._limits.records
        try:
            held = await self._registry.store.hold(self.id, record, ttl, limit)
        except StoreFull:
            raise Refusal(f"this id has {limit} instances attached, which is the limit") from None
        if held:
            log.debug("published", peer=self.id, addresses=list(map(str, addresses)))
            self._record, self.ttl = record, ttl
            self._registry.attach(self.id, record.instance, self)
            self._timer.set(self._heard_at + ttl)
            if record.services:
                await self._note_clones()

    async def _note_clones(self) -> None:
        twice = m.names_served_twice((await self._registry.records(self.id)).records)
        for service in sorted(twice - self._account.served_twice):
            log.warning(
                "two machines hold one id", peer=self.id, service=service, cure=m.CLONE_CURE
            )
        self._account.served_twice = twice

    async def _release(self, lifetime: float) -> None:
        if record := self._record:
            self._record = None
            self._registry.detach(self.id, record.instance, self)
            await self._registry.store.release(self.id, record, lifetime)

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


def _weight(answer: object) -> int:
    return max(len(answer.records), 1) if isinstance(answer, m.Records) else 1
