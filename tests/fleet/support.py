"""A fleet on the simulated network."""

import asyncio
import contextlib
import time
from math import inf

from mobistream import FLEET
from mobistream.config import Home
from mobistream.fleet import joining
from mobistream.fleet.admin import Admin, synced
from mobistream.fleet.storage import StoredRoster
from mobistream.ids import Contact
from mobistream.links.manager import LinkManager
from nameserver.store import Store
from tests.fleet import branches
from tests.limits.rogue import echo


def stored(path, entries):
    roster = StoredRoster(branches.FOUNDER, path)
    for entry in entries:
        roster.add(entry)
    roster.create()
    return roster


class Site:
    """A fleet that `desk` has founded. Each device goes by the name of its config folder."""

    def __init__(self, world, folder):
        self.world, self.folder = world, folder
        self.store = Store()

    async def found(self):
        await self.start_nameserver()
        contact = Contact.parse_nameserver(self.world.nameserver.contact)
        async with self.links("desk") as links:
            await joining.create(self.home("desk"), links, contact, "desk", "admins")

    async def start_nameserver(self, keep=None):
        """With `keep`, it has lost all but that many entries."""
        await self.world.stop_nameserver()
        fleet = self.id("desk")
        kept, self.store = (await self.entries())[:keep], Store()
        for at, entry in enumerate(kept):
            await self.store.append_roster(fleet, at, entry)
        await self.world.start_nameserver(allow=lambda id: False, admins=fleet, store=self.store)

    async def entries(self):
        return await self.store.read_roster(self.id("desk"), 0)

    def home(self, device):
        return Home(self.folder / device)

    def id(self, device):
        return self.home(device).identity().id

    def roster(self, device):
        return StoredRoster.load(self.home(device).roster_file)

    def links(self, device):
        identity = self.home(device).identity()
        return contextlib.aclosing(LinkManager(self.world.network.machine(), identity))

    @contextlib.asynccontextmanager
    async def admin(self, device="desk"):
        async with self.links(device) as links, Admin.open(self.home(device), links) as admin:
            yield admin

    async def synced(self, device):
        """Its roster, after a command has brought that up to date."""
        async with self.links(device) as links:
            async with synced(self.home(device), links, roster := self.roster(device)):
                return roster

    async def edit(self, method, *arguments, by="desk"):
        async with self.admin(by) as admin:
            return await getattr(admin, method)(*arguments)

    async def invite(self, group, uses=1, lifetime=inf, name=None):
        return await self.edit("invite", group, uses, lifetime, name)

    async def join(self, device, token, name=None, **options):
        async with self.links(device) as links:
            return await joining.join(self.home(device), links, token, name or device, **options)

    async def add(self, device, group, name=None):
        return await self.join(device, await self.invite(group, name=name), name)

    async def start(self, device, *, nat=False, allow=FLEET):
        """Each serves an echo, as `ssh` and as `web`."""
        machine = self.world.network.machine(nat=nat)
        endpoint = await self.world.endpoint(machine, home=self.home(device).path)
        for service in "ssh", "web":
            await endpoint.start_server(echo, service, allow=allow)
        await asyncio.sleep(0.1)
        return endpoint


async def echoes(stream):
    reader, writer = stream
    writer.write(b"hello")
    return await reader.readexactly(5) == b"hello"


async def reaches(endpoint, peer, service="ssh"):
    stream = await endpoint.open_connection(peer, service)
    with contextlib.closing(stream[1]):
        return await echoes(stream)


async def working(endpoint, peer, service="ssh"):
    stream = await endpoint.open_connection(peer, service)
    assert await echoes(stream)
    return stream


def let_invitations_age(monkeypatch, seconds):
    """Expiry goes by the wall clock, which the virtual one doesn't move."""
    later = time.time() + seconds
    monkeypatch.setattr(time, "time", lambda: later)


def granted(roster):
    return {(each.source, each.target, each.service) for each in roster.grants()}


def direct(name, endpoint):
    return f"{name}@{endpoint.addresses[0]}"
