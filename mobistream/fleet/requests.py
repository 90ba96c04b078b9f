"""Asking a nameserver about a roster, on a link of its own."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import TypeVar

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.errors import describe
from mobistream.fleet.entries import Entry, Join, Rejected
from mobistream.fleet.roster import Refused, Roster
from mobistream.ids import Contact
from mobistream.links.budget import DataBudget
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.single import dial_any
from mobistream.protocol.codec import ProtocolError, printable

T = TypeVar("T")

DIAL_TIMEOUT, ANSWER_TIMEOUT = 10.0, 30.0
PIPELINE = 16  # requests at once
MAX_PENDING = 10_000  # entries, so that a download without end can't fill the memory


class Unreachable(ConnectionError):
    """No nameserver gave an answer, so a later try may succeed."""


class Unanswered(Unreachable):
    """It was reached, and hung up or stayed silent."""


class Denied(ConnectionRefusedError):
    """The nameserver will not serve us."""


class Download:
    """Holds entries back until the last has come, so that no state in between grants anything."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._pending: dict[bytes, Entry] = {}
        self._log_limiter = log.LogLimiter(time.monotonic)

    def take(self, frame: m.Entries) -> list[Entry]:
        """Give the entries that the roster has gained."""
        roster, gained = self._roster, []
        for raw in frame.entries:
            with self._ignoring_bad_ones():
                entry = Entry.parse(raw)
                if entry not in roster and entry.hash not in self._pending:
                    self._pending[entry.hash] = entry.verify(roster.fleet)
        if not frame.more or len(self._pending) > MAX_PENDING:
            pending, self._pending = self._pending, {}
            for entry in pending.values():
                with self._ignoring_bad_ones(entry):
                    if roster.add(entry):
                        gained.append(entry)
        return gained

    @contextlib.contextmanager
    def _ignoring_bad_ones(self, entry: Entry | None = None) -> Iterator[None]:
        try:
            yield
        except Rejected as error:
            # Those who heard of a join first may have taken it, so say which id to remove.
            joiner = entry.change.id if entry and isinstance(entry.change, Join) else ""
            if self._log_limiter.allows(""):
                about = {"joiner": joiner} if joiner else {}
                log.warning("roster entry ignored", cause=str(error), **about)


class Requests:
    def __init__(self, link: Link, fleet: str) -> None:
        self._link, self._fleet = link, fleet
        self._download: Download | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls,
        links: LinkManager,
        nameservers: Sequence[Contact],
        fleet: str,
        budget: DataBudget | None = None,
    ) -> AsyncIterator["Requests"]:
        """Talk to the first of `nameservers` to answer that keeps the fleet."""
        failure: OSError | None = None
        while nameservers:
            try:
                link = await dial_any(links, nameservers, m.AS_ENDPOINT, DIAL_TIMEOUT, budget)
            except ConnectionError as error:
                also = f"; as for another, {failure}" if failure else ""
                raise Unreachable(f"cannot reach the nameserver: {error}{also}") from None
            with contextlib.closing(cls(link, fleet)) as requests:
                try:
                    if len({each.id for each in nameservers}) > 1:
                        await requests.outline()
                except (Unreachable, Denied) as error:
                    failure = error
                else:
                    yield requests
                    return
            nameservers = [each for each in nameservers if each.id != link.peer_id]
            if budget:  # or the others would have to wait for the one that failed
                budget.waive(asyncio.get_running_loop().time())
        raise Unreachable("no nameserver is set")

    def close(self) -> None:
        self._link.drop()

    async def outline(self, invitation: str = "") -> m.Outline:
        self._link.send([m.Describe(self._fleet, invitation)])
        return await self._answer(m.Outline)

    async def append(self, entry: Entry) -> None:
        """Raise `Refused` if the nameserver won't have it."""
        self._link.send([m.Append(self._fleet, entry.raw)])
        if (answer := await self._answer(m.Appended)).refusal:
            raise Refused(printable(answer.refusal), answer.code)

    async def await_entry(self, entry: Entry, roster: Roster) -> None:
        """After `fetch`, go on following until `roster` has it."""
        while entry not in roster:
            await self._answer(m.Entries)

    async def sync(self, roster: Roster) -> None:
        """Give each end what it lacks."""
        cursor = (await self.outline()).cursor
        is_behind = cursor.count <= len(roster.entries)  # so it may not know us
        if is_behind:
            await self.upload(roster, cursor)
        cursor = await self.fetch(roster)
        if not is_behind:
            await self.upload(roster, cursor)

    async def fetch(self, roster: Roster) -> m.Cursor:
        self._download = Download(roster)
        self._link.send([m.Follow(self._fleet, roster.cursor)])
        while (frame := await self._answer(m.Entries)).more:
            pass
        return frame.cursor

    async def upload(self, roster: Roster, cursor: m.Cursor) -> None:
        """Give a nameserver that has `cursor` what it may lack. Others may be doing the same."""
        at = 0
        while roster.difference(cursor):
            at = max(at, roster.shared_with(cursor))
            if not (batch := roster.entries[at : at + PIPELINE]):
                return
            self._link.send([m.Append(self._fleet, entry.raw) for entry in batch])
            for _ in batch:
                cursor = (await self._answer(m.Appended)).cursor
            at += len(batch)

    async def census(self, ids: Sequence[str]) -> dict[str, m.Presence]:
        presences: dict[str, m.Presence] = {}
        for pages in _batched(_batched(ids, m.MAX_CENSUS), PIPELINE):
            self._link.send([m.Census(self._fleet, tuple(page)) for page in pages])
            for page in pages:
                presences |= zip(page, (await self._answer(m.Presences)).presences, strict=False)
        return presences

    async def _answer(self, kind: type[T]) -> T:
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT):
                while isinstance(frame := await self._link.receive(), m.Entries) and self._download:
                    self._download.take(frame)
                    if kind is m.Entries:
                        break
        except (OSError, ProtocolError) as error:
            cause = f"{describe(error)}: it may be too busy, or of release 0.1.0"
            raise Unanswered(f"the nameserver gave no answer ({cause})") from None
        if isinstance(frame, m.Denied):
            raise Denied(f"the nameserver refused: {printable(frame.detail)}")
        if not isinstance(frame, kind):
            raise Unreachable(f"the nameserver sent {type(frame).__name__} out of turn")
        return frame


def _batched(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[at : at + size] for at in range(0, len(items), size)]
