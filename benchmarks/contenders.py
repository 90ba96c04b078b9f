"""The stacks whose speed is compared, each as a way to serve and a way to connect."""

import asyncio
import functools
import os
import socket
import ssl
import tempfile

from benchmarks.stacks import self_signed

READER_LIMIT = 256 << 10


class Tcp:
    def __init__(self, exits, host):
        self.exits, self.host = exits, host

    async def serve(self, handler, **options):
        server = await asyncio.start_server(
            handler, self.host, 0, limit=READER_LIMIT, backlog=1024, **options
        )
        return server.sockets[0].getsockname()

    async def connect(self, address, **options):
        return await asyncio.open_connection(*address, limit=READER_LIMIT, **options)


class Tls(Tcp):
    """The baseline: uvloop's own TLS 1.3, with an Ed25519 certificate that the client checks."""

    client_proves_itself = False

    async def serve(self, handler):
        pem = _key_and_certificate()
        return [await super().serve(handler, ssl=self._context(ssl.PROTOCOL_TLS_SERVER, pem)), pem]

    async def connect(self, address):
        where, pem = address
        return await super().connect(where, ssl=self._context(ssl.PROTOCOL_TLS_CLIENT, pem))

    @functools.cache  # noqa: B019
    def _context(self, protocol, pem):
        context = ssl.SSLContext(protocol)
        context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
        with tempfile.NamedTemporaryFile("w") as file:
            print(pem, file=file, flush=True)
            context.load_cert_chain(file.name)
            context.load_verify_locations(file.name)
        if self.client_proves_itself:
            context.verify_mode = ssl.CERT_REQUIRED
        return context


class MutualTls(Tls):
    client_proves_itself = True


class ProxiedTls(Tls):
    async def connect(self, address):
        from mobistream.protocol.addresses import Address
        from mobistream.system.proxy import Proxy

        (where, pem), proxy = address, Proxy.parse(os.environ["BENCH_PROXY"])
        sock = socket.create_connection((proxy.address.host, proxy.address.port))
        sock.setblocking(False)
        await proxy.open(sock, Address(*where))
        context = self._context(ssl.PROTOCOL_TLS_CLIENT, pem)
        return await super(Tls, self).connect((), sock=sock, ssl=context, server_hostname="")


class Pipe(asyncio.Protocol):
    """One side of the simplest relay that uvloop allows. It only copies."""

    def __init__(self, other=None):
        self.other = other

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.other.transport.write(data)

    def pause_writing(self):
        self.other.transport.pause_reading()

    def resume_writing(self):
        self.other.transport.resume_reading()

    def connection_lost(self, exc):
        self.other.transport.close()


class Aioquic(Tcp):
    async def serve(self, handler):
        import aioquic.asyncio
        from aioquic.quic.configuration import QuicConfiguration

        options, handlers = QuicConfiguration(is_client=False), set()
        options.private_key, options.certificate = self_signed()
        server = await aioquic.asyncio.serve(
            self.host,
            0,
            configuration=options,
            stream_handler=lambda *ends: handlers.add(asyncio.create_task(handler(*ends))),
        )
        return server._transport.get_extra_info("sockname")

    async def connect(self, address):
        import aioquic.asyncio
        from aioquic.quic.configuration import QuicConfiguration

        options = QuicConfiguration(verify_mode=ssl.CERT_NONE)
        connecting = aioquic.asyncio.connect(*address, configuration=options)
        return await (await self.exits.enter_async_context(connecting)).create_stream()


class Mobistream(Tcp):
    """Default settings. Only the listening address is given."""

    endpoint = None

    async def serve(self, handler):
        import mobistream

        endpoint = await self._start()
        await endpoint.start_server(handler, "bench", allow=mobistream.ANYONE)
        return f"{endpoint.id}@{endpoint.addresses[0]}"

    async def connect(self, address):
        return await (self.endpoint or await self._start()).open_connection(address, "bench")

    def _options(self):
        return {"listen": f"{self.host}:0"}

    async def _start(self):
        import mobistream

        endpoint = mobistream.Endpoint(mobistream.Identity.generate(), **self._options())
        self.endpoint = await self.exits.enter_async_context(endpoint)
        return endpoint


class Protocols(Mobistream):
    """Through `create_connection`, with asyncio's own protocol on top."""

    async def connect(self, address):
        reader = asyncio.StreamReader(READER_LIMIT)
        transport, protocol = await (self.endpoint or await self._start()).create_connection(
            lambda: asyncio.StreamReaderProtocol(reader), address, "bench"
        )
        return reader, asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())


class Sockets(Mobistream):
    async def connect(self, address):
        sock = await (self.endpoint or await self._start()).open_socket(address, "bench")
        return await asyncio.open_connection(sock=sock, limit=READER_LIMIT)


class Blocking(Mobistream):
    async def connect(self, address):
        from mobistream import Identity, blocking

        self.endpoint = self.endpoint or blocking.Endpoint(Identity.generate(), **self._options())
        sock = self.endpoint.connect(address, "bench")
        return await asyncio.open_connection(sock=sock, limit=READER_LIMIT)


class Relayed(Mobistream):
    async def serve(self, handler):
        import mobistream

        await (await self._start()).start_server(handler, "bench", allow=mobistream.ANYONE)
        return self.endpoint.id

    def _options(self):
        return {"listen": None, "nameserver": os.environ["BENCH_NAMESERVER"]}


class Proxied(Mobistream):
    def _options(self):
        from tests.networks.proxies import Isolated

        return {**super()._options(), "host": Isolated(), "proxy": os.environ["BENCH_PROXY"]}


CONTENDERS = {
    "mobistream": Mobistream,
    "protocols": Protocols,
    "open_socket": Sockets,
    "blocking": Blocking,
    "relay": Relayed,
    "proxy": Proxied,
    "TLS": Tls,
    "proxied TLS": ProxiedTls,
    "mutual TLS": MutualTls,
    "TCP": Tcp,
    "aioquic": Aioquic,
}


def _key_and_certificate():
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, certificate = self_signed()
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return (private + certificate.public_bytes(Encoding.PEM)).decode()
