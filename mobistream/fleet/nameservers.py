"""A command's links to all of the fleet's nameservers, so that each hears of an edit."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Self

from mobistream.discovery.messages import Presence
from mobistream.fleet.entries import Accept, Entry, Rejected
from mobistream.fleet.requests import Denied, Requests, Unreachable
from mobistream.fleet.screening import screen
from mobistream.fleet.storage import StoredRoster
from mobistream.identity import Identity
from mobistream.ids import Contact
from mobistream.links.manager import LinkManager

GRACE = 3.0  # for the others, once one nameserver has answered


class Nameservers:
    def __init__(self, links: LinkManager, roster: StoredRoster, identity: Identity) -> None:
        self.reached: dict[str, Requests] = {}  # by id
        self.failures: dict[str, OSError] = {}  # likewise
        self._links, self._roster, self._identity = links, roster, identity
        self._stack = contextlib.AsyncExitStack()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls,
        links: LinkManager,
        contacts: Sequence[Contact],
        roster: StoredRoster,
        identity: Identity,
    ) -> AsyncIterator[Self]:
        """Bring `roster` and each nameserver up to date, now and again at the end."""
        nameservers = cls(links, roster, identity)
        async with nameservers._stack:
            await nameservers._reach_all(contacts)
            yield nameservers
            await nameservers._finish()

    @property
    def skew(self) -> float:
        """By how much our clock is ahead of a nameserver's, at worst."""
        return max((each.skew or 0.0 for each in self.reached.values()), key=abs, default=0.0)

    def require_one(self) -> None:
        """Raise if none was reached. A refusal says more than silence."""
        if not self.reached:
            failures = sorted(
                self.failures.values(), key=lambda each: isinstance(each, Unreachable)
            )
            raise failures[0] if failures else Unreachable("no nameserver is set")

    async def reach(self, contacts: Sequence[Contact]) -> None:
        """Add one nameserver, given its addresses."""
        opening = Requests.open(self._links, contacts, self._roster.fleet)
        requests = await self._stack.enter_async_context(opening)
        await requests.sync(self._roster, self._identity)
        self.reached[contacts[0].id] = requests
        self.failures.pop(contacts[0].id, None)

    async def append(self, entries: Sequence[Entry]) -> None:
        """One nameserver gets them now, and the others at the end. None can veto them.

        Raise `Rejected` if our own roster shows that one is void.
        """
        roster = self._roster
        for id, requests in list(self.reached.items()):
            with self._noting_failure(id):
                try:
                    await requests.append(*entries)
                except Rejected as error:
                    await requests.outline()  # Any entry that is the cause comes before that.
                    raise Denied(f"the nameserver refused the change: {error}") from None
                # By following it, we also get any join that came just before. It is in no hurry
                # to send acceptances.
                for entry in entries:
                    if not isinstance(entry.change, Accept):
                        await requests.await_entry(entry, roster)
                break
        for entry in entries:
            if entry not in roster:
                screen(roster, entry, self._identity.id, now=0)
                roster.add(entry)

    async def census(self, ids: Sequence[str]) -> dict[str, list[Presence]]:
        """What each nameserver says of each id."""
        presences: dict[str, list[Presence]] = {}
        for id, requests in list(self.reached.items()):
            with self._noting_failure(id):
                for member, presence in (await requests.census(ids)).items():
                    presences.setdefault(member, []).append(presence)
        return presences

    async def _reach_all(self, contacts: Sequence[Contact]) -> None:
        async def reach(id: str) -> None:
            self.failures[id] = Unreachable(f"the nameserver at {addresses[id][0].address} is slow")
            with self._noting_failure(id):
                await self.reach(addresses[id])

        addresses = {one.id: [each for each in contacts if each.id == one.id] for one in contacts}
        async with asyncio.TaskGroup() as group:
            waiting = {group.create_task(reach(id)) for id in addresses}
            while waiting and not self.reached:
                _, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            if waiting:
                await asyncio.wait(waiting, timeout=GRACE)
            for task in waiting:
                task.cancel()

    async def _finish(self) -> None:
        if self._roster.path.exists():
            self._roster.save()
        for id, requests in list(self.reached.items()):
            with self._noting_failure(id):
                await requests.finish(self._roster, self._identity)

    @contextlib.contextmanager
    def _noting_failure(self, id: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.reached.pop(id, None)
            self.failures[id] = error
