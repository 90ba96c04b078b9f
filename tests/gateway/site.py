"""A fleet on loopback whose robots have web servers, and a client that speaks to its gateway."""

import asyncio
import contextlib
import hashlib

import h11
from aiohttp import web

from mobistream import FLEET, Endpoint, Identity
from mobistream.fleet import joining
from mobistream.gateway.gateway import Gateway
from mobistream.ids import Contact
from mobistream.links.manager import LinkManager
from mobistream.protocol.addresses import LOOPBACK, Address
from mobistream.reload.endpoint import ReloadableEndpoint
from mobistream.system.host import Host
from nameserver.daemon import Nameserver
from tests.fleet import support
from tests.traffic import payload

SERVICES = "web", "ssh", "8080", "Metrics", "secret"


class Site(support.Site):
    def __init__(self, stack, folder):
        super().__init__(None, folder)
        self.enter, self.robots, self.ports = stack.enter_async_context, {}, {}
        self._stack = stack

    async def found(self):
        self.servers = await self.enter(contextlib.AsyncExitStack())
        nameserver = Nameserver(Identity.generate(), listen=f"{LOOPBACK}:0", admins=self.id("desk"))
        self.nameserver = await self.servers.enter_async_context(nameserver)
        contact = Contact.parse_nameserver(nameserver.contact)
        async with self.links("desk") as links:
            await joining.create(self.home("desk"), links, contact, "desk", "admins")
        await self.invite("robots")

    def links(self, device):
        return contextlib.aclosing(LinkManager(Host(), self.home(device).identity()))

    async def add_robot(self, name):
        await self.add(name, "robots")
        await (runner := web.AppRunner(application(name), shutdown_timeout=0.01)).setup()
        self._stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, LOOPBACK, 0).start()
        self.ports[name] = runner.addresses[0][1]
        running = await self.enter(contextlib.AsyncExitStack())
        robot = await running.enter_async_context(Endpoint(home=self.home(name).path))
        self.robots[name], robot.stop = robot, running.aclose
        for service in SERVICES:
            await robot.expose(str(self.ports[name]), service, allow=FLEET)
        while not any(each.name == name and each.services for each in await robot.members()):
            await asyncio.sleep(0.01)

    async def gateway(self, port=0, **options):
        """Give its port."""
        self.desk = await self.enter(ReloadableEndpoint(home=self.home("desk").path, **options))
        self.running = Gateway(self.desk, Address(LOOPBACK, port))
        return (await self.enter(self.running.listening(any_user=False))).port

    async def script(self, service, handler):
        """Have rover-7 serve this, to the desk."""
        await self.robots["rover-7"].start_server(handler, service, allow=[self.id("desk")])


def application(name):
    async def hello(request):
        return web.Response(text=name)

    async def seen(request):
        return web.json_response([request.raw_path, list(request.headers.items())])

    async def upload(request):
        digest = hashlib.sha256()
        async for piece in request.content.iter_any():
            digest.update(piece)
        return web.Response(text=digest.hexdigest())

    async def download(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(payload(int(request.query["size"])))
        return response

    async def socket(request):
        await (websocket := web.WebSocketResponse(max_msg_size=0)).prepare(request)
        async for message in websocket:
            await websocket.send_bytes(message.data)
        return websocket

    async def metrics(request):
        return web.Response(text=f'battery{{of="{name}"}} 1\n')

    (app := web.Application()).add_routes(
        [
            web.get("/", hello),
            web.post("/upload", upload),
            *(web.get(f"/{each.__name__}", each) for each in (seen, download, socket, metrics)),
        ]
    )
    return app


class Connection:
    """One connection to the gateway, which is never replaced behind a test's back."""

    def __init__(self, port):
        self._port, self._unread = port, b""

    async def __aenter__(self):
        self.reader, self.writer = await asyncio.open_connection(LOOPBACK, self._port)
        return self

    async def __aexit__(self, *_):
        self.writer.transport.abort()

    def send(self, url, *headers, method="GET", host="ignored"):
        lines = [f"{method} {url} HTTP/1.1", f"Host: {host}", *headers, "", ""]
        self.writer.write("\r\n".join(lines).encode())

    async def response(self, method="GET"):
        """Give the status and the body. `headers` has the rest."""
        client, body = h11.Connection(h11.CLIENT), bytearray()
        client.send(h11.Request(method=method, target="/", headers=[("Host", "any")]))
        if self._unread:
            client.receive_data(self._unread)
        while not isinstance(event := client.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                client.receive_data(await self.reader.read(1 << 16))
            elif isinstance(event, h11.Response):
                status, self.headers = event.status_code, dict(event.headers)
            elif isinstance(event, h11.Data):
                body += event.data
        self._unread = client.trailing_data[0]
        return status, bytes(body)

    async def get(self, url, *headers, **options):
        self.send(url, *headers, **options)
        return await self.response(options.get("method", "GET"))

    async def socks(self, host, port=80, command=1):
        """Give the reply's code."""
        request = bytes([5, command, 0, 3, len(host)]) + host.encode() + port.to_bytes(2)
        self.writer.write(b"\5\1\0" + request)
        assert await self.reader.readexactly(2) == b"\5\0"
        return (await self.reader.readexactly(10))[1]

    async def tunnel(self, target):
        self.send(target, method="CONNECT")
        return int((await self.reader.readuntil(b"\r\n\r\n")).split()[1])


async def get(port, url, *headers, **options):
    async with Connection(port) as connection:
        return await connection.get(url, *headers, **options)


async def page(port, path):
    return await get(port, path, host=f"{LOOPBACK}:{port}")


def digest_of(data):
    return hashlib.sha256(data).hexdigest().encode()
