"""The members of `benchmarks.roster`. Thousands share a process, so they only count entries."""

import asyncio
import time

from benchmarks.fleet import Fleet, Member, until
from mobistream import Identity
from mobistream.discovery import messages as m
from mobistream.fleet.requests import Requests, Unreachable
from mobistream.fleet.token import Token

SEEDERS = 32
TLS_OVERHEAD = 22  # of a record


class Counter:
    """It stands in for a member's roster."""

    on_other_key = None

    def __init__(self, fleet, cursor):
        self.fleet, self.cursor = fleet, cursor
        self.is_current = False
        self.last = self.heard_at = None

    def follow(self, client):
        return m.Follow(self.fleet, self.cursor)

    def on_entries(self, client, frame):
        self.cursor, self.heard_at = frame.cursor, time.monotonic()
        self.is_current = not frame.more
        self.last = frame if len(frame.entries) == 1 else None

    def on_unreachable(self, client):
        pass

    def on_denied(self, client, denied):
        pass


class Members(Fleet):
    async def seed(self, text, count):
        """Members that have the roster already. A few links carry all their joins."""
        token, identities = Token.parse(text), [Identity.generate() for _ in range(count)]

        async def work(share):
            async with self._requests(await self._started(share[0]), token) as requests:
                parents = (await requests.outline()).parents
                for identity in share:
                    await requests.append(_join(token, parents, identity))
                return (await requests.outline()).cursor

        shares = (identities[at::SEEDERS] for at in range(min(SEEDERS, count)))
        cursor = max(await asyncio.gather(*map(work, shares)), key=lambda each: each.count)
        await _in_parallel(lambda each: self._attach(each, token, cursor), identities, SEEDERS)

    async def enrol(self, text, count):
        """Each joins, attaches and fetches the roster. Give how many had to try again."""
        token, retries = Token.parse(text), []

        async def work(identity):
            while True:  # as `join --wait` does
                try:
                    async with self._requests(await self._started(identity), token) as requests:
                        parents = (await requests.outline()).parents
                        await requests.append(_join(token, parents, identity))
                    return await self._attach(identity, token, m.Cursor(0, b""))
                except Unreachable:
                    retries.append(identity)

        await _in_parallel(work, [Identity.generate() for _ in range(count)], count)
        await self.have(max(member.follower.cursor.count for member in self._members))
        return len(retries)

    def _requests(self, links, token):
        return Requests.open(links, [self._nameserver], token.fleet)

    async def _started(self, identity):
        links = self._links(identity)[1]
        await links.migrate(next(self._addresses))
        await links.start([next(self._addresses)])
        return links

    async def _attach(self, identity, token, cursor):
        links, counter = await self._started(identity), Counter(token.fleet, cursor)
        member = Member(identity.id, links, self._nameserver, counter)
        self._members.append(member)
        member.offer(["ssh"])
        await until(lambda: member.follower.is_current)

    async def have(self, count):
        """Wait until all have that many entries, and give the time at which the last had."""
        for member in self._members:
            await until(lambda member=member: member.follower.cursor.count >= count)
        return max(member.follower.heard_at for member in self._members)

    async def last_size(self):
        """The most bytes in which a member got the last entry."""
        frames = (member.follower.last for member in self._members)
        return max(len(m.AS_ENDPOINT.encode([frame])) for frame in frames) + TLS_OVERHEAD

    async def tell_all(self):
        """How long a record's change takes to reach all, if all watch it."""
        teller, heard = self._members[-1], {}
        for member in self._members:
            member.watch(teller.id, lambda member=member: heard.update({member: time.monotonic()}))
        await until(lambda: len(heard) == len(self._members))
        heard.clear()
        started = time.monotonic()
        teller.offer(["ssh", "web"])
        await until(lambda: len(heard) == len(self._members))
        return max(heard.values()) - started


def _join(token, parents, identity):
    return token.sign_join(identity, f"rover-{identity.id[:8]}", parents)


async def _in_parallel(work, items, at_once):
    remaining = iter(items)

    async def worker():
        for item in remaining:
            await work(item)

    await asyncio.gather(*(worker() for _ in range(at_once)))
