"""One nameserver, as a running member sees it: following it, and giving back what it has lost."""

import asyncio

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.discovery.client import Client
from mobistream.fleet.download import Download
from mobistream.fleet.receipts import sign_receipt
from mobistream.fleet.requests import Requests
from mobistream.fleet.storage import StoredRoster
from mobistream.identity import Identity
from mobistream.ids import Contact
from mobistream.links.manager import LinkManager

UPLOAD_SPREAD = 1.0  # seconds, and as many again for each thousand members
UPLOAD_REST = 30.0
APPEAL_AFTER = 10.0  # seconds, within which another member may give our join back


class Source:
    def __init__(
        self, client: Client, roster: StoredRoster, identity: Identity, links: LinkManager
    ) -> None:
        self.denied = False  # ever
        self._client, self._roster, self._identity, self._links = client, roster, identity, links
        self._download = Download(roster)
        self._cursor: m.Cursor | None = None  # as it last told us
        self._takes_receipts = self._has_more = False
        self._reported: object = None  # the link and the state of our last receipt
        self._uploading = False
        self._difference = 0  # between its roster and ours, that our last upload left
        self._left_at: m.Cursor | None = None  # its cursor after our last upload

    def follow(self) -> m.Follow:
        roster = self._roster
        # It may have lost entries since it told us its cursor.
        ours = roster.cursor, *roster.earlier_cursors
        cursor = self._cursor or roster.cursor
        return m.Follow(roster.fleet, cursor, tuple(each for each in ours if each != cursor))

    def on_entries(self, frame: m.Entries) -> None:
        self._cursor, self._takes_receipts = frame.cursor, frame.time > 0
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
        if self._takes_receipts and self._client.attached and state != self._reported:
            self._reported = state
            self._client.send(sign_receipt(roster, self._identity))
        if self._may_lack_entries:
            self._upload_soon()

    @property
    def _may_lack_entries(self) -> bool:
        if not self._cursor or self._has_more:
            return False
        return self._roster.difference(self._cursor) not in (0, self._difference)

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
            is_done = client.attached and self._cursor == roster.cursor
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
        if outline.cursor != self._left_at:  # Or it would only deny us, and ask again.
            self._left_at = outline.cursor
            client.hurry()
        return is_shut_out
