"""All that an endpoint asks of its operating system, so that a simulated one can stand in."""

import asyncio
import contextlib
import errno
import functools
import os
import random
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mobistream.protocol.addresses import Address, LineAddress
from mobistream.protocol.frames import TOKEN_SIZE
from mobistream.system import control, dns, handover, instances, interfaces, locks
from mobistream.system.device import open_device
from mobistream.system.events import Watcher
from mobistream.system.interfaces import LocalAddress, Uplink
from mobistream.system.limits import Descriptors
from mobistream.system.proxy import Proxy

BACKLOG = 1024
SO_BINDTODEVICE = 25  # only Linux has it, and only there do we find uplinks
# Reserved for documentation, so only a default route leads there.
FAR_AWAY = "198.51.100.1", "2001:db8::1"

SocketAddress = tuple[str, int] | tuple[str, int, int, int]


@dataclass(frozen=True)
class Listener:
    address: Address  # with the port that was chosen
    close: Callable[[], None]


@dataclass(frozen=True, slots=True)
class DialOptions:
    source: str | None = None
    interface: str | None = None
    segment_size: int | None = None  # the largest that either end may send
    proxy: Proxy | None = None


class Host:
    @property
    def environment(self) -> Mapping[str, str]:
        return os.environ

    @functools.cached_property
    def descriptors(self) -> Descriptors:
        return Descriptors()

    def has_descriptors(self, promised: Callable[[], int]) -> bool:
        """Would a new stream leave enough file descriptors to resume the others?"""
        return self.descriptors.admit_stream(asyncio.get_running_loop().time(), promised)

    def token(self) -> bytes:
        return os.urandom(TOKEN_SIZE)

    def jitter(self) -> float:
        return random.random()

    async def connect(
        self, address: Address, link: asyncio.BaseProtocol, options: DialOptions | None = None
    ) -> None:
        """`address` must be an IP address, unless it is behind a proxy that has one."""
        loop, options = asyncio.get_running_loop(), options or DialOptions()
        hop = options.proxy.address if options.proxy else address
        with contextlib.ExitStack() as on_error:
            family = socket.AF_INET6 if ":" in hop.host else socket.AF_INET
            sock = on_error.enter_context(socket.socket(family))
            _prepare(sock, options)
            await loop.sock_connect(sock, socket_address(hop.host, hop.port))
            if options.proxy:
                await options.proxy.open(sock, address)
            on_error.pop_all()
        # If this is cancelled, uvloop may close the descriptor and leave `sock` to close it again.
        # A link that has been given up closes its transport when it gets it.
        await asyncio.shield(loop.create_connection(lambda: link, sock=sock))

    async def listen(
        self, address: Address, accept: Callable[[], asyncio.BaseProtocol]
    ) -> Listener:
        sock = await self.bind(address)
        _send_promptly(sock)  # accepted sockets inherit it
        host, port = sock.getsockname()[:2]
        host += "".join(address.host.partition("%")[1:])  # the zone, if any
        server = await asyncio.get_running_loop().create_server(accept, sock=sock, backlog=BACKLOG)
        return Listener(Address(address.host and host, port), server.close)

    async def bind(self, address: Address) -> socket.socket:
        """A listening socket. With no host, it takes both IPv4 and IPv6 where it can."""
        if inherited := handover.take(label := f"listener {address}"):
            return handover.keep(label, socket.socket(fileno=inherited))
        try:
            host = address.host
            if host and not address.ip:
                host = (await self.resolve(host))[0]
            both = host in ("", "::") and socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
            where = socket_address(host, address.port)
            return handover.keep(
                label, socket.create_server(where, family=family, dualstack_ipv6=both)
            )
        except OSError as error:
            code = error.errno or errno.EINVAL
            cause = os.strerror(code) if code > 0 else error.strerror
            raise OSError(code, f"cannot listen on {address}: {cause}") from None

    async def open_device(self, address: LineAddress, protocol: asyncio.Protocol) -> None:
        await open_device(address, protocol)

    async def resolve(self, name: str) -> list[str]:
        return await dns.resolve(name)

    def recall(self, name: str) -> list[str]:
        """What any of this user's programs has been told to `remember`."""
        return dns.recall(name)

    def remember(self, name: str, ips: list[str]) -> None:
        dns.remember(name, ips)

    def local_addresses(self) -> list[LocalAddress]:
        return interfaces.addresses()

    def uplinks(self) -> list[Uplink]:
        return interfaces.uplinks()

    def addresses(self) -> list[str]:
        """The IP addresses that we can be dialled at, the likeliest first."""
        ips = [*self._default_sources(), *(address.ip for address in self.local_addresses())]
        return list(dict.fromkeys(ips))

    def source_for(self, ip: str) -> str | None:
        """The local address that the routing table picks for `ip`. No packet is sent."""
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((ip, 9))
                return str(probe.getsockname()[0])
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise  # which says nothing about routes
            return None

    def watch(
        self, on_change: Callable[[], None], on_wake: Callable[[], None]
    ) -> Callable[[], None]:
        """Report network events and waking from sleep, until the returned function is called."""
        return Watcher(self._snapshot, on_change, on_wake).close

    def _snapshot(self) -> list[object]:
        return [self._default_sources(), self.local_addresses(), interfaces.routes()]

    def _default_sources(self) -> list[str]:
        return [source for ip in FAR_AWAY if (source := self.source_for(ip))]

    def claim(self, name: str) -> Callable[[], None] | None:
        """Hold `name` on this machine until the returned function is called. None if it is held."""
        return locks.claim(name)

    def register(self, instance: bytes | None = None) -> tuple[bytes, Callable[[], None]]:
        """`instance` or else a new instance id, which is alive until the function is called."""
        return instances.register(instance)

    def is_dead(self, instance: bytes, own_instance: bytes) -> bool:
        """Did `instance` run on this machine, and has it ended?"""
        return instances.is_dead(instance, own_instance)

    async def serve_status(self, answer: control.Answerer) -> None:
        """Let `mobistream status` reach `answer`, until cancelled."""
        await control.serve(answer)


def socket_address(ip: str, port: int) -> SocketAddress:
    """What a socket takes. It heeds the zone in `fe80::5%eth0` only as a number of its own."""
    if not (zone := ip.partition("%")[2]):
        return ip, port
    try:
        name = socket.if_indextoname(int(zone)) if zone.isdecimal() else zone
        return ip, port, 0, socket.if_nametoindex(name)
    except (OSError, OverflowError):
        raise OSError(errno.ENODEV, os.strerror(errno.ENODEV)) from None


def _prepare(sock: socket.socket, options: DialOptions) -> None:
    sock.setblocking(False)
    _send_promptly(sock)
    if options.segment_size:
        with contextlib.suppress(OSError):  # macOS allows it only on a connected socket
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, options.segment_size)
    if options.interface:
        sock.setsockopt(socket.SOL_SOCKET, SO_BINDTODEVICE, os.fsencode(options.interface))
    if options.source:
        sock.bind(socket_address(options.source, 0))


def _send_promptly(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
