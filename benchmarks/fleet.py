"""The endpoints of `benchmarks.nameserver`: the library's own client, without any streams.

Times are `time.monotonic()`, which all processes of a machine share.
"""

import asyncio
import functools
import gc
import itertools
import random
import resource
import time

import uvloop

from mobistream import Identity
from mobistream.discovery import messages as m
from mobistream.discovery.directory import Directory
from mobistream.ids import Contact
from mobistream.links.manager import LinkManager
from mobistream.links.routes import Route
from mobistream.protocol.addresses import Address
from mobistream.system.host import BoundPort, Host

JOINING_AT_ONCE = 32
PEER_PORT = 7401


class ThinHost(Host):
    """It dials for real. It has no other socket, so that one process can be thousands."""

    def watch(self, on_change, on_wake):
        return lambda: None

    def local_addresses(self):
        return []

    def addresses(self):
        return []

    async def listen(self, address, accept):
        return BoundPort(address, lambda: None)


class Member(Directory):
    def __init__(self, id, links, nameserver, follower=None):
        super().__init__(links, heartbeat=None, consents=lambda id: False)
        self.use([nameserver], follower)
        self.id, self.links, self.follower = id, links, follower
        self.published_at = {}  # by count of moves

    def publication(self, client):
        self.published_at[self.links.monitor.address_update.moves] = time.monotonic()
        return super().publication(client)


class Asker:
    """It keeps `depth` look-ups of random ids under way on one link."""

    def __init__(self, link, ids, depth):
        self.link, self.answers = link, 0
        self._lookups = itertools.cycle(random.sample(ids, len(ids)))
        link.attach(self)
        link.send(list(itertools.islice(self._lookups, depth)))

    def on_frames(self, link, frames):
        self.answers += sum(len(frame.records) for frame in frames)
        link.send(list(itertools.islice(self._lookups, len(frames))))

    def on_room(self, link):
        pass

    def on_broken(self, link, error):
        raise error


class Fleet:
    def __init__(self, contact):
        self._nameserver = Contact.parse(contact)
        self._members = []
        self._heard_at = {}
        self._buffer = None
        self._addresses = (
            Address(f"127.{1 + n // 250**2}.{n // 250 % 250}.{1 + n % 250}", PEER_PORT)
            for n in itertools.count()
        )

    async def join(self, count):
        """Attach new endpoints, each with a key and an address of its own. Give their ids."""
        for number in range(count):
            id, links = self._links(on_event=functools.partial(self._tell, len(self._members)))
            await links.migrate(next(self._addresses))
            await links.start([next(self._addresses)])
            self._members.append(member := Member(id, links, self._nameserver))
            member.offer(["ssh"])
            if number >= JOINING_AT_ONCE:
                await until(lambda: self._members[-JOINING_AT_ONCE].clients[0].attached)
        await self.settle()
        return [member.id for member in self._members]

    async def settle(self):
        """Wait until all are attached."""
        for member in self._members:
            await until(lambda client=member.clients[0]: client.attached)

    async def notice_loss(self):
        await until(lambda: not any(member.clients[0].attached for member in self._members))

    async def look_up(self, ids, links, depth, seconds):
        """How many look-ups were answered with a record. Each link has an id of its own."""
        lookups, nameserver = list(map(m.Lookup, ids)), self._nameserver
        dials = (
            self._links()[1].dial(Route(nameserver.address), nameserver.id, m.AS_ENDPOINT)
            for _ in range(links)
        )
        askers = [Asker(link, lookups, depth) for link in await asyncio.gather(*dials)]
        before, started = sum(asker.answers for asker in askers), time.monotonic()
        await asyncio.sleep(seconds)
        for asker in askers:
            asker.link.drop()
        return sum(asker.answers for asker in askers) - before, time.monotonic() - started

    async def watch(self, ids):
        [watcher] = self._members

        def note(id):
            for record in watcher.records(id).values():
                self._heard_at.setdefault((id, record.moves), time.monotonic())

        for id in ids:
            watcher.watch(id, lambda id=id: note(id))
        await until(lambda: len(self._heard_at) >= len(ids))

    async def hearings(self, moves):
        """When the watcher heard of each (id, count of moves)."""
        for move in moves:
            await until(lambda move=move: move in self._heard_at)
        return [self._heard_at[move] for move in moves]

    async def roam(self, rate, seconds):
        """Move endpoints at random times. Each loses its link, and dials from a new address."""
        moves, due = [], time.monotonic()
        for member in itertools.islice(itertools.cycle(self._members), int(rate * seconds)):
            due += random.expovariate(rate)
            await asyncio.sleep(due - time.monotonic())
            moved_at = time.monotonic()
            await member.links.migrate(next(self._addresses))
            moves.append((member, member.links.monitor.address_update.moves, moved_at))
        await self.settle()
        return [((each.id, count), at, each.published_at[count]) for each, count, at in moves]

    def _tell(self, place, event):
        if place < len(self._members):
            self._members[place].on_network_event(event)

    def _links(self, identity=None, on_event=lambda event: None):
        identity = identity or Identity.generate()
        links = LinkManager(ThinHost(), identity, on_event=on_event)
        self._buffer = self._buffer or links.tls_context.receive_buffer
        links.tls_context.receive_buffer = self._buffer
        links.tls_context.rate_limiter.rate = 1e9  # or our own pace, for answers, would be measured
        return identity.id, links


async def until(condition):
    async with asyncio.timeout(300):
        while not condition():
            await asyncio.sleep(0.005)


def obey(pipe, kind, contact):
    """Call the methods of a `Fleet` that come through a `multiprocessing` pipe."""

    async def answer():
        fleet = kind(contact)
        while True:
            method, arguments = await asyncio.to_thread(pipe.recv)
            pipe.send(await getattr(fleet, method)(*arguments))

    gc.disable()  # its pauses would be taken for the nameserver's
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(answer())
