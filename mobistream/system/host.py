"""All that an endpoint asks of its operating system, so that a simulated one can stand in."""

import asyncio
import contextlib
import errno
import functools
import hashlib
import os
import random
import socket
import termios
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from mobistream.errors import describe
from mobistream.files import write_private
from mobistream.protocol.addresses import Address, LineAddress
from mobistream.protocol.frames import TOKEN_SIZE
from mobistream.system import control, instances, interfaces, locks, tcp
from mobistream.system.interfaces import (
    LocalAddress,
    Uplink,
    family_of,
    socket_address,
    unless_withheld,
)
from mobistream.system.lifecycle import Descriptors, handover
from mobistream.system.multicast import Multicast, OnPacket
from mobistream.system.proxy import Proxy

BACKLOG = 1024
SO_BINDTODEVICE = 25  # Only Linux has this option, and only there do we find uplinks.
# These addresses are reserved for documentation, so only a default route leads there.
FAR_AWAY = "198.51.100.1", "2001:db8::1"
MAX_CACHE_FILE = 4096
# This clock counts sleep. macOS has no other name for it, as its monotonic one does.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_NO_PORT = "it is no serial port: check the path"
_DEVICE_FAULTS = {
    errno.ENOENT: "there is no such device: plug it in, or check the path",
    errno.EBUSY: "it is busy: stop the other program that has it open",
    errno.EACCES: "permission denied: join the group that owns it, often dialout",
    errno.ENOTTY: _NO_PORT,
    errno.EISDIR: _NO_PORT,
}


@dataclass(frozen=True)
class BoundPort:
    """A listener, with the port that the system chose for it."""

    address: Address
    close: Callable[[], None]


@dataclass(frozen=True, slots=True)
class DialOptions:
    source: str | None = None
    interface: str | None = None
    segment_size: int | None = None  # Neither end may send a larger segment.
    proxy: Proxy | None = None
    source_port: int = 0  # Another of our connections has this port.


class Host:
    """The real machine. It owns only the count of free descriptors, and no sockets."""

    @property
    def environment(self) -> Mapping[str, str]:
        return os.environ

    @functools.cached_property
    def descriptors(self) -> Descriptors:
        return Descriptors()

    def has_descriptors(self, promised: Callable[[], int]) -> bool:
        """Would a new stream leave enough file descriptors to resume the others?"""
        return self.descriptors.admit_stream(asyncio.get_running_loop().time(), promised)

    def clock(self) -> float:
        """Unlike the event loop's, it counts the time that the machine sleeps."""
        return time.clock_gettime(_CLOCK)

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
        with closed_on_error(socket.socket(family_of(hop.host))) as sock:
            _prepare(sock, options)
            await loop.sock_connect(sock, socket_address(hop.host, hop.port))
            if options.proxy:
                await options.proxy.open(sock, address)
        # If this is cancelled, uvloop closes the transport without telling the link. A link that
        # has been given up closes its transport itself when it gets it.
        await asyncio.shield(loop.create_connection(lambda: link, sock=sock))

    async def listen(
        self, address: Address, accept: Callable[[], asyncio.BaseProtocol]
    ) -> BoundPort:
        sock = await self.bind(address)
        tcp.send_promptly(sock)  # Accepted sockets inherit the option.
        host, port = sock.getsockname()[:2]
        host += "".join(address.host.partition("%")[1:])  # The kernel leaves out the zone.
        server = await asyncio.get_running_loop().create_server(accept, sock=sock, backlog=BACKLOG)
        return BoundPort(Address(address.host and host, port), server.close)

    async def bind(self, address: Address) -> socket.socket:
        """A listening socket. With no host, it takes both IPv4 and IPv6 where it can."""
        if inherited := handover.take_socket(label := f"listener {address}"):
            return inherited
        with naming_the_listener(address):
            host = address.host
            if host and not address.ip:
                host = (await self.resolve(host))[0]
            both = host in ("", "::") and socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else family_of(host)
            where = socket_address(host, address.port)
            sock = socket.create_server(where, family=family, dualstack_ipv6=both)
        return handover.keep(label, sock)

    async def open_device(self, address: LineAddress, protocol: asyncio.Protocol) -> None:
        """Open a serial port raw, 8N1 and without flow control, locked against other programs."""

        def failure(code: int, cause: str) -> OSError:
            return OSError(code, f"cannot open {address.device}: {cause}")

        try:
            import serialx
        except ImportError:
            cause = "serial lines need an extra: pip install 'mobistream[serial]'"
            raise failure(errno.ENOSYS, cause) from None
        # This class, unlike serialx's functions, only ever opens a local path.
        loop = asyncio.get_running_loop()
        transport = serialx.SerialTransport(loop, protocol)  # type: ignore[abstract]
        try:
            await transport.connect(path=address.device, baudrate=address.baud, exclusive=True)
        except (OSError, termios.error) as error:
            code = error.args[0] if isinstance(error.args[0], int) else errno.EIO
            raise failure(code, _DEVICE_FAULTS.get(code) or os.strerror(code)) from None
        except serialx.SerialException as error:
            raise failure(errno.EINVAL, str(error)) from None

    async def resolve(self, name: str) -> list[str]:
        """The loop's own look-ups would hold up exit until a dead server times out."""
        result: Future[list[str]] = Future()
        result.set_running_or_notify_cancel()

        def look_up() -> None:
            try:
                found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
            except OSError as error:
                result.set_exception(error)
            except UnicodeError:
                cause = "that is no valid host name"
                result.set_exception(socket.gaierror(socket.EAI_NONAME, cause))
            else:
                result.set_result(list(dict.fromkeys(str(address[0]) for *_, address in found)))

        threading.Thread(target=look_up, name="mobistream dns", daemon=True).start()
        return await asyncio.wrap_future(result)

    def recall(self, folder: str, name: str) -> list[str]:
        """What any of this user's programs has been told to `remember`."""
        with contextlib.suppress(OSError), cache_file(folder, name).open(errors="replace") as file:
            return file.read(MAX_CACHE_FILE).split()
        return []

    def remember(self, folder: str, name: str, addresses: list[str]) -> None:
        """Write only a change. The event loop does not wait for the disk, as this is a cache."""
        if set(addresses) != set(self.recall(folder, name)):
            with contextlib.suppress(OSError):
                content = "\n".join(addresses).encode()
                write_private(cache_file(folder, name), content, replace=True, durable=False)

    def local_addresses(self) -> list[LocalAddress]:
        return interfaces.addresses()

    def is_lan(self, interface: str) -> bool:
        return interfaces.is_lan(interface)

    def open_multicast(self, on_group: OnPacket, on_reply: OnPacket) -> Multicast:
        return Multicast(on_group, on_reply)

    def uplinks(self) -> list[Uplink]:
        return interfaces.uplinks()

    def addresses(self) -> list[str]:
        """The IP addresses that we can be dialled at, the likeliest first."""
        ips = [*self._default_sources(), *(address.ip for address in self.local_addresses())]
        return list(dict.fromkeys(ips))

    def source_for(self, ip: str) -> str | None:
        """The local address that the routing table picks for `ip`. No packet is sent."""
        with unless_withheld(), socket.socket(family_of(ip), socket.SOCK_DGRAM) as probe:
            probe.connect(socket_address(ip, 9))
            return str(probe.getsockname()[0])
        return None

    def watch(
        self, on_change: Callable[[], None], on_wake: Callable[[], None]
    ) -> Callable[[], None]:
        """Report network events and waking from sleep, until the returned function is called."""
        return interfaces.Watcher(self._snapshot, on_change, on_wake).close

    def _snapshot(self) -> list[object]:
        return [self._default_sources(), self.local_addresses(), interfaces.routes()]

    def _default_sources(self) -> list[str]:
        return [source for ip in FAR_AWAY if (source := self.source_for(ip))]

    def claim(self, name: str) -> Callable[[], None] | None:
        """Hold `name` on this machine until the result is called. Give None if it is held."""
        return locks.claim(name)

    def register(self, instance: bytes | None = None) -> tuple[bytes, Callable[[], None]]:
        """Give `instance` or a new instance id, which is alive until the function is called."""
        return instances.register(instance)

    def is_dead(self, instance: bytes, own_instance: bytes) -> bool:
        """Did `instance` run on this machine, and has it ended?"""
        return instances.is_dead(instance, own_instance)

    async def serve_status(self, answer: control.Answerer) -> None:
        """Let `mobistream status` reach `answer`, until cancelled."""
        await control.serve(answer)


@contextlib.contextmanager
def closed_on_error(sock: socket.socket) -> Iterator[socket.socket]:
    try:
        yield sock
    except BaseException:
        sock.close()
        raise


@contextlib.contextmanager
def naming_the_listener(place: Address | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot listen on {place}: {describe(error)}") from None


def _prepare(sock: socket.socket, options: DialOptions) -> None:
    sock.setblocking(False)
    tcp.send_promptly(sock)
    if options.segment_size:
        tcp.limit_segments(sock, options.segment_size)
    if options.interface:
        sock.setsockopt(socket.SOL_SOCKET, SO_BINDTODEVICE, os.fsencode(options.interface))
    if options.source_port:
        tcp.share_port(sock)
    if options.source:
        sock.bind(socket_address(options.source, options.source_port))


def cache_file(folder: str, name: str) -> Path:
    digest = hashlib.sha256(name.encode()).hexdigest()
    return platformdirs.user_cache_path("mobistream") / folder / digest
