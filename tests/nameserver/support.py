"""A nameserver on an in-memory network, with real endpoints and with links driven by hand."""

import asyncio
import contextlib

from mobistream import ANYONE, Identity, testing
from mobistream.discovery import messages as m
from mobistream.ids import Contact
from mobistream.links.link import Link
from mobistream.links.tls import TlsContext
from mobistream.protocol.addresses import Address, AddressUpdate
from mobistream.system.host import Host
from nameserver.limits import Limits

INSTANCE = bytes(16)


class World(testing.World):
    """Its nameserver waits for `start()`, and admits every id that is not banned."""

    def __init__(self):
        super().__init__(round_trip=0.02)
        self.banned = set()
        self._links = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        for link in self._links:
            link.drop()
        await super().__aexit__(*exception)

    async def start(self, *, allow=None, relay=None, **limits):
        allow = allow or (lambda id: id not in self.banned)
        await self.start_nameserver(allow=allow, relay=relay, limits=Limits(**limits))

    def ban(self, id):
        self.banned.add(id)
        self.nameserver.check_access()

    async def dial(self, identity=None, machine=None):
        link = await dial(self.nameserver.contact, identity, machine or self.network.machine())
        self._links.append(link)
        return link

    async def published(self, identity, machine=None, **fields):
        link = await self.dial(identity, machine)
        assert await ask(link, publish(**fields)) == m.Published()
        return link

    async def lookup(self, id):
        link = await self.dial()
        records = (await ask(link, m.Lookup(id))).records
        link.drop()
        return records


async def dial(contact, identity=None, host=None):
    contact = Contact.parse(contact)
    link = Link(TlsContext(identity or Identity.generate()), m.AS_ENDPOINT, expect=contact.id)
    await (host or Host()).connect(contact.address, link)
    await link.secured()
    return link


async def ask(link, frame):
    link.send([frame])
    return await link.receive()


def publish(instance=INSTANCE, serial=1, services=("echo",), ttl=60, addresses=(), port=None):
    address_update = AddressUpdate(0, tuple(map(Address.parse, addresses)), port)
    return m.Publish(instance, serial, services, address_update, int(ttl * 1000))


def instance(number):
    return number.to_bytes(16)


def now():
    return asyncio.get_running_loop().time()


async def serve_echo(endpoint, allow=ANYONE):
    async def echo(reader, writer):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
        writer.close()

    await endpoint.start_server(echo, "echo", allow=allow)


async def echoes(reader, writer, data=b"hello", within=5):
    writer.write(data)
    async with asyncio.timeout(within):
        return await reader.readexactly(len(data)) == data
