"""Daemons that keep a fleet, and its devices, on a network in memory."""

import contextlib
from math import inf

from mobistream import Endpoint
from mobistream.config import Home
from mobistream.discovery import messages as m
from mobistream.fleet import joining
from mobistream.fleet.admin import Admin, own_roster, synced
from mobistream.fleet.requests import Requests
from mobistream.identity import Identity
from mobistream.ids import Contact
from mobistream.links.manager import LinkManager
from mobistream.testing import Network
from nameserver.daemon import Nameserver
from tests.nameserver.support import ask, dial, instance, publish


class Daemon(contextlib.AsyncExitStack):
    """It keeps its key and address through restarts."""

    def __init__(self, site):
        super().__init__()
        self._site, self._identity, self._host = site, Identity.generate(), site.network.machine()

    async def start(self, store=None, **options):
        await self.aclose()
        options |= {"admins": self._site.fleet, "store": store, "host": self._host}
        self.nameserver = await self.enter_async_context(Nameserver(self._identity, **options))
        self.contact = Contact.parse(self.nameserver.contact)
        return self

    async def ids(self):
        return {id for id, _, _ in await self.nameserver.listing()}


class Device:
    def __init__(self, site, name):
        self.name, self.home = name, Home(site.folder / name)
        self.id = self.home.identity().id
        self._site, self._serial = site, 0

    @contextlib.asynccontextmanager
    async def links(self):
        links = LinkManager(self._site.network.machine(), self.home.identity())
        async with contextlib.aclosing(links):
            await links.start([])
            yield links

    @contextlib.asynccontextmanager
    async def requests(self, daemon):
        async with self.links() as links:
            async with Requests.open(links, [daemon.contact], self._site.fleet) as requests:
                yield requests

    async def join(self, token, daemon):
        token = type(token)(token.fleet, (daemon.contact,), token.secret)
        async with self.links() as links:
            await joining.join(self.home, links, token, self.name)
        return self

    async def endpoint(self, stack=None):
        """Behind a NAT, so that its streams are relayed."""
        endpoint = Endpoint(home=self.home.path, host=self._site.network.machine(nat=True))
        await endpoint.__aenter__()
        (stack or self._site).push_async_callback(endpoint.__aexit__, Exception, Exception(), None)
        return endpoint

    async def dial(self, daemon):
        link = await dial(str(daemon.contact), self.home.identity(), self._site.network.machine())
        self._site.callback(link.drop)
        return link

    async def attach(self, daemon, services=("ssh",), version="1.0"):
        """Give a link that has published, and has been sent the roster."""
        link, self._serial = await self.dial(daemon), self._serial + 1
        frame = publish(instance(self._serial), services=services)
        follow = m.Follow(self._site.fleet, m.Cursor(0, b""))
        frame = m.Publish(
            frame.instance, 1, services, frame.address_update, 60_000, follow, version
        )
        assert await ask(link, frame) == m.Published()
        assert isinstance(await link.receive(), m.Entries)
        return link


class Site(contextlib.AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.network = folder, Network()
        self.admin = Device(self, "desk")
        self.fleet = self.admin.id

    async def daemon(self, store=None, **options):
        return await (await self.enter_async_context(Daemon(self))).start(store, **options)

    async def create(self, daemon):
        """The administrator's edits go to this daemon."""
        async with self.admin.links() as links:
            await joining.create(self.admin.home, links, daemon.contact, "desk", "admins")
        await self.edit("grant", "admins", "robots", [])

    async def edit(self, method, *arguments):
        async with self.admin.links() as links, Admin.open(self.admin.home, links) as admin:
            return await getattr(admin, method)(*arguments)

    async def invite(self, uses=1):
        return await self.edit("invite", "robots", uses, inf)

    async def member(self, name, daemon):
        return await Device(self, name).join(await self.invite(), daemon)

    async def presence(self, device, daemon):
        async with self.admin.requests(daemon) as requests:
            return (await requests.census([device.id]))[device.id]

    async def names(self):
        home = self.admin.home
        async with self.admin.links() as links, synced(home, links, roster := own_roster(home)):
            return {member.name for member in roster.members.values()}
