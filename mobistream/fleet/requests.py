"""Asking a nameserver about a roster, on a link of its own."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

from mobistream.discovery import messages as m
from mobistream.errors import describe
from mobistream.fleet.download import Download
from mobistream.fleet.entries import Appeal, Entry, Rejected
from mobistream.fleet.receipts import sign_receipt
from mobistream.fleet.roster import Roster
from mobistream.fleet.storage import StoredRoster
from mobistream.identity import Identity
from mobistream.ids import Contact
from mobistream.links.budget import DataBudget
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.single import dial_any
from mobistream.protocol.codec import ProtocolError, printable

T = TypeVar("T")

DIAL_TIMEOUT, ANSWER_TIMEOUT = 10.0, 30.0
PIPELINE = 16  # requests at once


class Unreachable(ConnectionError):
    """No nameserver gave an answer, so a later try may succeed."""


class Unanswered(Unreachable):
    """It was reached, and hung up or stayed silent."""


class Denied(ConnectionRefusedError):
    """The nameserver will not serve us."""


class Requests:
    def __init__(self, link: Link, fleet: str) -> None:
        self.skew: float | None = None  # by which our clock is ahead of its, if it has told us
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

    async def outline(self) -> m.Outline:
        self._link.send([m.Describe(self._fleet)])
        outline = await self._answer(m.Outline)
        self.skew = time.time() - outline.time if outline.time else None
        return outline

    async def append(self, *entries: Entry) -> None:
        """Raise `Rejected` if the nameserver won't have one."""
        for batch in _batched(entries, PIPELINE):
            for answer in await self._append(batch):
                if answer.refusal:
                    raise Rejected(printable(answer.refusal), answer.code)

    async def await_entry(self, entry: Entry, roster: Roster) -> None:
        """After `fetch`, go on following until `roster` has it."""
        while entry not in roster:
            await self._answer(m.Entries)

    async def sync(self, roster: Roster, identity: Identity) -> None:
        """Give each end what it lacks."""
        outline = await self.outline()
        if outline.to_stranger or outline.cursor.count <= len(roster.entries):
            await self.upload(roster, outline, identity, may_appeal=True)
        await self.fetch(roster)
        if roster.difference(outline.cursor):  # Our next edit may follow one that it lacks.
            await self.upload(roster, await self.outline(), identity)

    async def finish(self, roster: StoredRoster, identity: Identity) -> None:
        """After `sync`, say what we have, and give it what `roster` has gained elsewhere."""
        if self.skew is not None:  # or it is of release 0.2.0, which takes no receipts
            self._link.send([sign_receipt(roster, identity)])
        await self.upload(roster, await self.outline(), identity)

    async def fetch(self, roster: Roster, *, is_stranger: bool = False) -> None:
        self._download = Download(roster, self._link.peer_id if is_stranger else None)
        self._link.send([m.Follow(self._fleet, roster.cursor, roster.earlier_cursors)])
        while (await self._answer(m.Entries)).more and not self._download.is_over_limit:
            pass

    async def upload(
        self, roster: Roster, outline: m.Outline, identity: Identity, *, may_appeal: bool = False
    ) -> bool:
        """Give it what it may lack, and say whether it refuses our own join.

        An appeal gets us listed as contested, so that an administrator can reach and accept us.
        """
        claim = roster.state.members.claims.get(identity.id) if outline.to_stranger else None
        left = await self._give(roster, outline, claim.entry if claim else None)
        if not (claim and left):
            return False
        # A later edit may have accepted our join.
        if (await self._append([claim.entry]))[0].refusal:
            if may_appeal:
                appeal = Appeal(identity.id, (), claim.entry.raw)
                await self._append([Entry.sign(self._fleet, appeal, identity)])
            return True
        for batch in _batched(left, PIPELINE):  # Now it takes them on our word.
            await self._append(batch)
        return False

    async def census(self, ids: Sequence[str]) -> dict[str, m.Presence]:
        presences: dict[str, m.Presence] = {}
        for pages in _batched(_batched(ids, m.MAX_CENSUS), PIPELINE):
            self._link.send([m.Census(self._fleet, tuple(page)) for page in pages])
            for page in pages:
                presences |= zip(page, (await self._answer(m.Presences)).presences, strict=False)
        return presences

    async def _give(self, roster: Roster, outline: m.Outline, own: Entry | None) -> list[Entry]:
        """Return what it has not taken. `own` is our join, if we are a stranger to it."""
        at, cursor = roster.shared_with(*outline.earlier), outline.cursor
        left: list[Entry] = []
        while roster.difference(cursor):
            at = max(at, roster.shared_with(cursor))  # Others may be doing the same.
            if not (batch := roster.entries[at : at + PIPELINE]):
                break
            at += len(batch)
            if own and left:  # It hangs up on a stranger after a few refusals.
                left += [each for each in batch if not (each.is_edit or each == own)]
                batch = [each for each in batch if each.is_edit or each == own]
            for entry, answer in zip(batch, await self._append(batch), strict=True):
                cursor = answer.cursor
                left += [entry] * bool(answer.refusal)
        return left

    async def _append(self, entries: Sequence[Entry]) -> list[m.Appended]:
        self._link.send([m.Append(self._fleet, entry.raw) for entry in entries])
        return [await self._answer(m.Appended) for _ in entries]

    async def _answer(self, kind: type[T]) -> T:
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT):
                while isinstance(frame := await self._link.receive(), m.Entries):
                    if self._download is not None:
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
