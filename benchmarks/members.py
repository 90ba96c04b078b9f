"""The members of `benchmarks.roster`. Thousands share a process, so they only count entries."""

import asyncio
import time

from benchmarks.fleet import Fleet, Member, until
from mobistream import Identity
from mobistream.discovery import messages as m
from mobistream.fleet import entries as e
from mobistream.fleet.requests import Requests, Unreachable
from mobistream.fleet.token import Token

JOINING_AT_ONCE = 100
TLS_OVERHEAD = 22  # of a record


class Counter:
    """It stands in for a member's roster."""

    def __init__(self, fleet):
        self.fleet, self.cursor = fleet, m.Cursor(0, b"")
        self.is_current = False
        self.frames, self.last, self.heard_at = 0, None, None

    def follow(self, client):
        return m.Follow(self.fleet, self.cursor)

    def on_entries(self, client, frame):
        self.cursor, self.heard_at = frame.cursor, time.monotonic()
        self.frames += 1
        self.is_current = not frame.more
        self.last = frame if len(frame.entries) == 1 else None

    def on_denied(self, client, denied):
        pass


class Members(Fleet):
    async def enrol(self, text, count):
        """Each joins, attaches and fetches the roster. Count the frames and the retries."""
        token, numbers = Token.parse(text), iter(range(count))
        invitation, retries = token.identity, []

        async def join(links, identity, name):
            while True:  # as `join --wait` does
                try:
                    async with Requests.open(links, [self._nameserver], token.fleet) as requests:
                        parents = (await requests.outline()).parents
                        change = e.Join(invitation.id, parents, identity.id, name)
                        entry = e.Entry.sign(token.fleet, change, invitation, identity)
                        return await requests.append(entry)
                except Unreachable:
                    retries.append(name)

        async def work():
            for number in numbers:
                id, links = self._links(identity := Identity.generate())
                await links.migrate(next(self._addresses))
                await links.start([next(self._addresses)])
                await join(links, identity, f"rover-{number}")
                self._members.append(member := Member(id, links, self._nameserver))
                member.follower = Counter(token.fleet)
                member.offer(["ssh"])
                await until(lambda counter=member.follower: counter.is_current)

        await asyncio.gather(*(work() for _ in range(JOINING_AT_ONCE)))
        await self.have(max(member.follower.cursor.count for member in self._members))
        return sum(member.follower.frames for member in self._members), len(retries)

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
