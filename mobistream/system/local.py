"""The local sockets that streams are joined to: a TCP address, a Unix path, or a private pair."""

import asyncio
import contextlib
import errno
import fcntl
import os
import socket
import stat
import sys
import termios
from collections.abc import Iterator

from mobistream.errors import describe
from mobistream.places import Place
from mobistream.protocol.addresses import Address
from mobistream.system import dns, handover
from mobistream.system.host import BACKLOG, SocketAddress, socket_address
from mobistream.system.tcp import reset_on_close

PAIR_TIMEOUT = 5.0
FIRST_RETRY, LONGEST_RETRY = 0.002, 0.1
# Loopback has no delay to cover, yet the kernel would queue megabytes there, and a Ctrl-C would
# wait behind them all. Linux grows the other end's send buffer to many times the window that we
# announce, and to at least ten of our segments. So both start small, until `widen`.
WIDE_BUFFER = 1 << 18
LOOPBACK_BUFFER = 1 << 13 if sys.platform == "linux" else WIDE_BUFFER
LOOPBACK_SEGMENT = 1400


async def connect(place: Place) -> socket.socket:
    error: OSError = socket.gaierror(socket.EAI_NONAME, "no address")
    for family, address in await _resolve(place):
        try:
            with _new_socket(family, address) as sock:
                if family == socket.AF_UNIX:
                    await _connect_unix(sock, address)
                else:
                    await asyncio.get_running_loop().sock_connect(sock, address)
                return sock
        except OSError as failure:
            error = failure
    raise error


async def _connect_unix(sock: socket.socket, path: str | SocketAddress) -> None:
    """A full backlog gives EAGAIN, which asyncio takes for a connection under way."""
    delay = FIRST_RETRY
    while True:
        with contextlib.suppress(BlockingIOError):
            return sock.connect(path)
        await asyncio.sleep(delay)
        delay = min(2 * delay, LONGEST_RETRY)


async def listen(place: Place) -> socket.socket:
    if inherited := handover.take(label := f"local listener {place}"):
        (sock := socket.socket(fileno=inherited)).setblocking(False)
        return handover.keep(label, sock)
    try:
        family, address = (await _resolve(place))[0]
        with _new_socket(family, address) as sock:
            if isinstance(place, str):
                _remove_if_stale(place)
                sock.bind(place)
                os.chmod(place, 0o600)  # whoever connects acts with our identity
            else:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                sock.bind(address)
            sock.listen(BACKLOG)
            return handover.keep(label, sock)
    except OSError as error:
        raise OSError(error.errno, f"cannot listen on {place}: {describe(error)}") from None


def pair() -> tuple[socket.socket, socket.socket]:
    """Our end, and the application's. Unlike a Unix pair, TCP can tell a loss from an end."""
    with _new_socket(socket.AF_INET, ("127.0.0.1", 0)) as listener, contextlib.closing(listener):
        listener.bind(("127.0.0.1", 0))
        listener.listen(BACKLOG)
        listener.settimeout(PAIR_TIMEOUT)
        with _closed_on_error(
            socket.create_connection(listener.getsockname(), PAIR_TIMEOUT)
        ) as theirs:
            while True:
                ours, source = listener.accept()
                if source == theirs.getsockname():
                    break
                ours.close()  # another process was quicker
    theirs.settimeout(socket.getdefaulttimeout())
    theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return ours, theirs


def widen(sock: socket.socket) -> None:
    """Let a loopback socket take bigger pieces, which cost less and queue more."""
    with contextlib.suppress(OSError):
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) < WIDE_BUFFER:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, WIDE_BUFFER)
            if sys.platform == "linux":  # which keeps the limit that it connected with
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_WINDOW_CLAMP, WIDE_BUFFER)


def unacknowledged(sock: socket.socket) -> int:
    """How much we have sent that the other end's kernel has not taken, even after a reset."""
    if sock.family == socket.AF_UNIX:  # it refuses at once what it can't take
        return 0
    if sys.platform != "linux":
        return sock.getsockopt(socket.SOL_SOCKET, 0x1024)  # SO_NWRITE
    return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def reset(sock: socket.socket) -> None:
    reset_on_close(sock)
    sock.close()


async def _resolve(place: Place) -> list[tuple[socket.AddressFamily, str | SocketAddress]]:
    if isinstance(place, str):
        return [(socket.AF_UNIX, place)]
    ips = [place.host] if place.ip else await dns.resolve(place.host)
    return [
        (socket.AF_INET6 if ":" in ip else socket.AF_INET, socket_address(ip, place.port))
        for ip in ips
    ]


@contextlib.contextmanager
def _new_socket(
    family: socket.AddressFamily, address: str | SocketAddress
) -> Iterator[socket.socket]:
    with _closed_on_error(socket.socket(family)) as sock:
        sock.setblocking(False)
        if not isinstance(address, str):
            # Until an orderly end says otherwise. If we are killed, the kernel would send end of
            # file, and half a transfer would look whole. Accepted sockets inherit it.
            reset_on_close(sock)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if Address(*address[:2]).is_loopback:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, LOOPBACK_BUFFER)
                with contextlib.suppress(OSError):  # macOS only takes it once connected
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, LOOPBACK_SEGMENT)
        yield sock


@contextlib.contextmanager
def _closed_on_error(sock: socket.socket) -> Iterator[socket.socket]:
    try:
        yield sock
    except BaseException:
        sock.close()
        raise


def _remove_if_stale(path: str) -> None:
    """A killed listener leaves its socket's file behind. Any other file stays."""
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)
