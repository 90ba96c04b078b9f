"""A running endpoint's part in its fleet: it follows the roster, and acts on each change."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.discovery.client import Client
from mobistream.discovery.directory import Directory
from mobistream.errors import ConfigError, describe
from mobistream.fleet.entries import Entry
from mobistream.fleet.requests import Download, Requests
from mobistream.fleet.storage import StoredRoster
from mobistream.ids import Contact
from mobistream.links.manager import LinkManager
from mobistream.links.tasks import Waiters

# Waiting for the first news, which may give a name to another id, or be the first to know it.
KNOWN_NAME_TIMEOUT, UNKNOWN_NAME_TIMEOUT = 2.0, 10.0
UPLOAD_SPREAD = 1.0  # seconds, and as many again for each thousand members
UPLOAD_REST = 30.0
SAVE_RETRY = 5.0


@dataclass
class _Source:
    """What we keep about one nameserver."""

    download: Download
    cursor: m.Cursor | None = None  # as it last told us
    denied: bool = False  # ever
    uploading: bool = False
    difference: int = 0  # between its roster and ours, that our last upload left
    left_at: m.Cursor | None = None  # its cursor after our last upload


class Membership:
    def __init__(self, roster: StoredRoster, links: LinkManager, directory: Directory) -> None:
        self.roster = roster
        self.on_change: list[Callable[[list[Entry]], object]] = []
        self._links, self._directory = links, directory
        self._sources = {client: _Source(Download(roster)) for client in directory.clients}
        self._is_current = not directory.clients  # or we have given up waiting
        self._waiters = Waiters()
        self._retries_saving = False
        directory.follower = self

    async def wait_for_news(self, name: str) -> None:
        """The roster on disk may be old, so a name is looked up once a nameserver has answered."""
        if self._is_current:
            return
        id = self.roster.id_of(name)
        with contextlib.ExitStack() as stack, contextlib.suppress(TimeoutError):
            if id:  # so that its records come with the news, and no round trip is lost
                self._directory.watch(id, nobody := lambda: None)
                loop = asyncio.get_running_loop()
                stack.callback(loop.call_soon, self._directory.unwatch, id, nobody)
            async with asyncio.timeout(KNOWN_NAME_TIMEOUT if id else UNKNOWN_NAME_TIMEOUT):
                await self._waiters.until(lambda: self._is_current)
        self._is_current |= id is not None

    # What the nameservers' clients ask

    def follow(self, client: Client) -> m.Follow:
        return m.Follow(self.roster.fleet, self._sources[client].cursor or self.roster.cursor)

    def on_entries(self, client: Client, frame: m.Entries) -> None:
        source = self._sources[client]
        source.cursor = frame.cursor
        if gained := source.download.take(frame):
            for callback in self.on_change:
                callback(gained)
            self._save()
        if not frame.more:
            self._stop_waiting()
            for other in filter(self._may_lack_entries, self._sources):
                self._upload_soon(other)

    def on_denied(self, client: Client, denied: m.Denied) -> None:
        self._sources[client].denied = True
        if all(source.denied for source in self._sources.values()):
            self._stop_waiting()
        if denied.wants_roster:
            self._upload_soon(client)

    # Internals

    def _stop_waiting(self) -> None:
        self._is_current = True
        self._waiters.check()

    def _save(self) -> None:
        try:
            self.roster.save()
        except (OSError, ConfigError) as error:
            if not self._retries_saving:
                file, self._retries_saving = str(self.roster.path), True
                log.warning("cannot save the roster", file=file, cause=describe(error))
                self._links.tasks.start(self._retry_saving())

    async def _retry_saving(self) -> None:
        """Or a restart would undo a removal."""
        while self._retries_saving:
            await asyncio.sleep(SAVE_RETRY)
            with contextlib.suppress(OSError, ConfigError):
                self.roster.save()
                self._retries_saving = False

    def _may_lack_entries(self, client: Client) -> bool:
        source = self._sources[client]
        settled = 0, source.difference
        return source.cursor is not None and self.roster.difference(source.cursor) not in settled

    def _upload_soon(self, client: Client) -> None:
        if not self._sources[client].uploading:
            self._sources[client].uploading = True
            self._links.tasks.start(self._upload(client, self._sources[client]))

    async def _upload(self, client: Client, source: _Source) -> None:
        """Give a nameserver what it has lost. All members try, so most should find it done."""
        roster = self.roster
        spread = UPLOAD_SPREAD * (1 + len(roster.members) / 1000)
        await asyncio.sleep(spread * self._links.host.jitter())
        try:
            if client.route and not (client.attached and source.cursor == roster.cursor):
                contacts = [Contact(client.id, client.route.named)]
                async with Requests.open(self._links, contacts, roster.fleet) as requests:
                    cursor = (await requests.outline()).cursor
                    if roster.difference(cursor) != source.difference:
                        await requests.upload(roster, cursor)
                        cursor = (await requests.outline()).cursor
                        source.difference = roster.difference(cursor)
                if cursor != source.left_at:  # or it would only deny us, and ask again
                    source.left_at = cursor
                    client.hurry()
        except OSError as error:
            log.debug("cannot give the roster back", nameserver=client.address, cause=str(error))
            await asyncio.sleep(UPLOAD_REST)
        await asyncio.sleep(spread)
        source.uploading = False
        if client.attached and self._may_lack_entries(client):  # more has come meanwhile
            self._upload_soon(client)
