"""A running endpoint's part in its fleet: it follows the roster, and acts on each change.

Entries come from the nameservers, from peers, and from the file that other programs share with us.
"""

import asyncio
import contextlib
from collections.abc import Callable

from mobistream import log
from mobistream.config import Config
from mobistream.discovery import messages as m
from mobistream.discovery.client import Client
from mobistream.discovery.directory import Directory
from mobistream.errors import ConfigError, describe
from mobistream.fleet.entries import Entry
from mobistream.fleet.exchange import Exchange
from mobistream.fleet.listing import MemberInfo, list_members
from mobistream.fleet.requests import Nameservers, Requests, Source
from mobistream.fleet.storage import StoredRoster
from mobistream.identity import Identity
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.tasks import Waiters

# We wait for the first news, which may give a name to another id, or be the first to know it.
# For a known name, a nameserver gets time to take our connection, and then to answer.
CONNECT_TIMEOUT, ANSWER_TIMEOUT, UNKNOWN_NAME_TIMEOUT = 1.0, 1.0, 10.0
POLL_INTERVAL = 1.0  # We poll the file, and the wall clock, which a timer would not follow.


class Membership:
    """Owns a running member's roster. `on_change` is given the entries that it gains, if any."""

    def __init__(
        self,
        roster: StoredRoster,
        identity: Identity,
        config: Config,
        links: LinkManager,
        directory: Directory,
        on_change: Callable[[list[Entry]], None],
    ) -> None:
        self.roster = roster
        self._on_change = on_change
        self.exchange = Exchange(roster, self._catch_up)
        self._identity, self._config = identity, config
        self._links, self._directory = links, directory
        self._sources: dict[Client, Source] = {}
        self._unreachable: set[Client] = set()
        self._acted_on = len(roster.entries)
        self._waiters = Waiters()
        self._cannot_save = False
        self._use_nameservers()
        # This becomes true once a nameserver has answered, or we have given up waiting.
        self.is_current = not directory.clients
        links.tasks.start(self._poll())

    async def wait_for_news(self, name: str) -> None:
        """The roster on disk may be old, so a name is looked up once a nameserver has answered."""
        if self.is_current:
            return
        clients = self._directory.clients

        def is_decided() -> bool:
            return self.is_current or self._unreachable.issuperset(clients)

        if not self.roster.id_of(name):
            await self._waiters.within(UNKNOWN_NAME_TIMEOUT, lambda: self.is_current)
            return
        await self._waiters.within(CONNECT_TIMEOUT, is_decided)
        if any(each.has_connected and each not in self._unreachable for each in clients):
            await self._waiters.within(ANSWER_TIMEOUT, is_decided)
        self.is_current = True

    async def members(self) -> list[MemberInfo]:
        return list_members(self.roster, await self.census(), self._identity.id)

    async def census(self) -> dict[str, list[m.Presence]]:
        """What each nameserver says of each member."""
        roster, contacts = self.roster, self._config.nameservers
        async with Nameservers.open(self._links, contacts, roster, self._identity) as nameservers:
            presences = await nameservers.census(list(roster.members))
        self._catch_up()
        return presences

    # What the nameservers' clients ask

    def follow(self, client: Client) -> m.Follow:
        return self._sources[client].follow()

    def on_entries(self, client: Client, frame: m.Entries) -> None:
        if source := self._sources.get(client):
            source.on_entries(frame)
            if not frame.more:
                self._catch_up()
                self._stop_waiting()

    def on_denied(self, client: Client, denied: m.Denied) -> None:
        if source := self._sources.get(client):
            source.on_denied(denied)
            if all(each.denied for each in self._sources.values()):
                self._stop_waiting()

    def on_unreachable(self, client: Client) -> None:
        if not self.is_current:
            self._unreachable.add(client)
            self._waiters.check()

    async def on_other_key(self, link: Link) -> None:
        """It is a stranger, but it may have the edit that makes it our nameserver."""
        with contextlib.closing(Requests(link, self.roster.fleet)) as requests:
            if self.roster.entries:
                with contextlib.suppress(OSError):
                    await requests.fetch(self.roster, is_stranger=True)
                self._catch_up()

    # Internals

    def _stop_waiting(self) -> None:
        self.is_current = True
        self._waiters.check()

    async def _poll(self) -> None:
        while True:
            self._catch_up()
            await asyncio.sleep(POLL_INTERVAL)

    def _catch_up(self) -> None:
        """Access changes first, as saving may take long."""
        self._act()
        try:
            self.roster.save()
        except (OSError, ConfigError) as error:
            if not self._cannot_save:
                log.warning(
                    "cannot save the roster", file=str(self.roster.path), cause=describe(error)
                )
            self._cannot_save = True
        else:
            self._cannot_save = False
        self._act()  # Saving has read what other programs had saved.
        for source in self._sources.values():
            source.report()

    def _act(self) -> None:
        gained, self._acted_on = self.roster.entries[self._acted_on :], len(self.roster.entries)
        if self.roster.end_grants() or gained:
            self._on_change(gained)
        if any(entry.is_edit for entry in gained):
            self.exchange.announce_soon()
            self._use_nameservers()

    def _use_nameservers(self) -> None:
        self._directory.use(self._config.use_fleet(self.roster).nameservers, self)
        self._sources = {
            client: self._sources.get(client)
            or Source(client, self.roster, self._identity, self._links)
            for client in self._directory.clients
        }
