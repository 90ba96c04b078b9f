"""Keeping a roster in step with the fleet's nameservers.

`Requests` asks one of them, on a link of its own. A command uses all at once, as `Nameservers`.
A running endpoint has a `Source` for each.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Self, TypeVar

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.discovery.client import Client
from mobistream.errors import describe
from mobistream.fleet.entries import AcceptJoins, Appeal, Entry, Rejected, sign_receipt
from mobistream.fleet.roster import Roster
from mobistream.fleet.screening import Download, screen
from mobistream.fleet.storage import StoredRoster
from mobistream.identity import Identity
from mobistream.ids import Contact
from mobistream.links.budget import DataBudget
from mobistream.links.dialler import dial_any
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.protocol.codec import ProtocolError, printable

T = TypeVar("T")

DIAL_TIMEOUT, ANSWER_TIMEOUT = 10.0, 30.0
PIPELINE = 16  # This many requests are sent at once.
GRACE = 3.0  # Once one nameserver has answered, the others get this long.
UPLOAD_SPREAD = 1.0  # Uploads are spread over this long, and as long again for each 1,000 members.
UPLOAD_REST = 30.0
APPEAL_AFTER = 10.0  # Another member may give our join back within this time.


class Unreachable(ConnectionError):
    """No nameserver gave an answer, so a later try may succeed."""


class Unanswered(Unreachable):
    """A nameserver was reached, but hung up or stayed silent."""


class NotServed(ConnectionRefusedError):
    """The nameserver will not serve us."""


class Requests:
    """One link to a nameserver. `skew` is how far our clock is ahead of its, if it has told us."""

    def __init__(self, link: Link, fleet: str) -> None:
        self.skew: float | None = None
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
                except (Unreachable, NotServed) as error:
                    failure = error
                else:
                    yield requests
                    return
            nameservers = [each for each in nameservers if each.id != link.peer_id]
            if budget:  # The others must not have to wait for the one that failed.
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
        if self.skew is not None:  # Release 0.2.0 tells no time, and takes no receipts.
            self._link.send([_receipt(roster, identity)])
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
            raise NotServed(f"the nameserver refused: {printable(frame.detail)}")
        if not isinstance(frame, kind):
            raise Unreachable(f"the nameserver sent {type(frame).__name__} out of turn")
        return frame


class Nameservers:
    """A command's links to all of the fleet's nameservers, by id, so that each hears of an edit."""

    def __init__(self, links: LinkManager, roster: StoredRoster, identity: Identity) -> None:
        self.reached: dict[str, Requests] = {}
        self.failures: dict[str, OSError] = {}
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
            failures = self.failures.values() or [Unreachable("no nameserver is set")]
            raise min(failures, key=lambda each: isinstance(each, Unreachable))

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
                    raise NotServed(f"the nameserver refused the change: {error}") from None
                # By following it, we also get any join that came just before. It is in no hurry
                # to send acceptances.
                for entry in entries:
                    if not isinstance(entry.change, AcceptJoins):
                        await requests.await_entry(entry, roster)
                break
        for entry in entries:
            if entry not in roster:
                screen(roster, entry, self._identity.id, now=0)
                roster.add(entry)

    async def census(self, ids: Sequence[str]) -> dict[str, list[m.Presence]]:
        """What each nameserver says of each id."""
        presences: dict[str, list[m.Presence]] = {}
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


class Source:
    """One nameserver of a running member, which follows it and gives back what it has lost."""

    def __init__(
        self, client: Client, roster: StoredRoster, identity: Identity, links: LinkManager
    ) -> None:
        self.denied = False
        self._client, self._roster, self._identity, self._links = client, roster, identity, links
        self._download = Download(roster)
        self._its_cursor: m.Cursor | None = None
        self._takes_receipts = self._has_more = False
        self._last_receipt: object = None
        self._uploading = False
        # These are as our last upload left them, so that what it refuses is not sent for ever.
        self._difference = 0
        self._left_at: m.Cursor | None = None

    def follow(self) -> m.Follow:
        roster = self._roster
        # It may have lost entries since it told us its cursor.
        ours = roster.cursor, *roster.earlier_cursors
        cursor = self._its_cursor or roster.cursor
        return m.Follow(roster.fleet, cursor, tuple(each for each in ours if each != cursor))

    def on_entries(self, frame: m.Entries) -> None:
        self._its_cursor, self._takes_receipts = frame.cursor, frame.time > 0
        self._has_more = frame.more
        self._download.take(frame)

    def on_denied(self, denied: m.Denied) -> None:
        self.denied = True
        if denied.wants_roster:
            self._upload_soon()

    def report(self) -> None:
        """Tell it of whatever it may not know: which edits we have, and the entries themselves."""
        roster, link = self._roster, self._client.link
        state = link, roster.edit_digest, roster.is_saved
        if self._takes_receipts and self._client.attached and state != self._last_receipt:
            self._last_receipt = state
            self._client.send(_receipt(roster, self._identity))
        if self._may_lack_entries:
            self._upload_soon()

    @property
    def _may_lack_entries(self) -> bool:
        if not self._its_cursor or self._has_more:
            return False
        return self._roster.difference(self._its_cursor) not in (0, self._difference)

    def _upload_soon(self) -> None:
        if not self._uploading and self._roster.entries:
            self._uploading = True
            self._links.tasks.start(self._upload())

    async def _upload(self) -> None:
        """All members try, so most should find it done."""
        roster, client = self._roster, self._client
        spread = UPLOAD_SPREAD * (1 + len(roster.members) / 1000)
        await asyncio.sleep(spread * self._links.host.jitter())
        try:
            is_done = client.attached and self._its_cursor == roster.cursor
            if not is_done and await self._give_back(may_appeal=False):
                await asyncio.sleep(APPEAL_AFTER)
                await self._give_back(may_appeal=True)
        except OSError as error:
            log.debug("cannot give the roster back", nameserver=client.address, cause=str(error))
            await asyncio.sleep(UPLOAD_REST)
        await asyncio.sleep(spread)
        self._uploading = False
        if client.attached and self._may_lack_entries:  # More has come meanwhile.
            self._upload_soon()

    async def _give_back(self, *, may_appeal: bool) -> bool:
        """Return whether it has refused our own join."""
        roster, client, is_shut_out = self._roster, self._client, False
        if not client.route:
            return False
        contacts = [Contact(client.id, client.route.named)]
        async with Requests.open(self._links, contacts, roster.fleet) as requests:
            outline = await requests.outline()
            if may_appeal or roster.difference(outline.cursor) != self._difference:
                is_shut_out = await requests.upload(
                    roster, outline, self._identity, may_appeal=may_appeal
                )
                outline = await requests.outline()
                self._difference = roster.difference(outline.cursor)
        if outline.cursor != self._left_at:  # If nothing has changed, it would only deny us again.
            self._left_at = outline.cursor
            client.hurry()
        return is_shut_out


def _receipt(roster: StoredRoster, identity: Identity) -> m.RosterReceipt:
    return sign_receipt(roster.fleet, roster.edit_digest, roster.is_saved, identity)


def _batched(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[at : at + size] for at in range(0, len(items), size)]
