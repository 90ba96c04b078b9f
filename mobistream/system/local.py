"""The local sockets that streams are joined to: a TCP address, a Unix path, or a private pair.

Linux also tells which user made a TCP connection on loopback. It forgets the user of a closed
socket once our kernel has acknowledged its FIN, which takes about 40 ms even if we have yet to
accept it. So a filter on the listener drops each FIN. An accepted socket inherits the filter, and
loses it once its user is known.
"""

import array
import asyncio
import contextlib
import errno
import fcntl
import os
import re
import socket
import stat
import struct
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from mobistream.protocol.addresses import Address
from mobistream.system import tcp
from mobistream.system.host import BACKLOG, Host, closed_on_error, naming_the_listener
from mobistream.system.interfaces import PROC_NET, SocketAddress, family_of, socket_address
from mobistream.system.lifecycle import handover

TELLS_USERS = sys.platform == "linux"
PAIR_TIMEOUT = 5.0
FIRST_RETRY, LONGEST_RETRY = 0.002, 0.1
# Loopback has no delay to cover, yet the kernel would queue megabytes there, and a Ctrl-C would
# wait behind them all. Linux grows the other end's send buffer to many times the window that we
# announce, and to at least ten of our segments. So both start small, until the path is fast.
WIDE_BUFFER = 1 << 18
LOOPBACK_BUFFER = 1 << 13 if sys.platform == "linux" else WIDE_BUFFER
LOOPBACK_SEGMENT = 1400
NARROW_READ = 1 << 16
LAP = 1 << 20  # A path that takes this much in a second soon empties even a wide socket's queue.

_SO_NWRITE = 0x1024  # This option is macOS's.
# These are from linux/netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_REQUEST = struct.Struct("=IHH8x BBxxI 4s16s16s4x8s")
_ANSWER = struct.Struct("=4xH10x xBxx 4s44x 8xIII")
_ALL_STATES, _NO_COOKIE = 0xFFFFFFFF, b"\xff" * 8
_TCP_FIN_WAIT1 = 4
# These are from asm-generic/socket.h, linux/tcp.h and linux/filter.h.
_SO_ATTACH_FILTER, _SO_DETACH_FILTER, _SO_MEMINFO, _TCP_QUICKACK = 26, 27, 55, 12
_DROPS = struct.Struct("=32xI")
_DROP_FINS = (
    (0x30, 0, 0, 13),  # Load the TCP header's flags.
    (0x45, 0, 1, 0x01),  # Unless FIN is set, skip a line.
    (0x06, 0, 0, 0),  # Drop the segment.
    (0x06, 0, 0, 0xFFFFFFFF),  # Keep all of it.
)
# Without the filter, we must accept a client within 40 ms. The rest wait in `connect`.
SHORT_BACKLOG = 64

_Name = tuple[str, int]
Place = Address | str  # A string is the path of a Unix socket.


async def connect(place: Place) -> socket.socket:
    error: OSError = socket.gaierror(socket.EAI_NONAME, "no address")
    for family, address in await resolve(place):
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
    if inherited := handover.take_socket(label := f"local listener {place}"):
        return inherited
    with naming_the_listener(place):
        family, address = (await resolve(place))[0]
        with _new_socket(family, address) as sock:
            if isinstance(place, str):
                _remove_if_stale(place)
                sock.bind(place)
                os.chmod(place, 0o600)  # Whoever connects acts with our identity.
            else:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                sock.bind(address)
            sock.listen(BACKLOG)
    return handover.keep(label, sock)


def pair() -> tuple[socket.socket, socket.socket]:
    """Our end, and the application's. Unlike a Unix pair, TCP can tell a loss from an end."""
    with _new_socket(socket.AF_INET, ("127.0.0.1", 0)) as listener, contextlib.closing(listener):
        listener.bind(("127.0.0.1", 0))
        listener.listen(BACKLOG)
        listener.settimeout(PAIR_TIMEOUT)
        theirs = socket.create_connection(listener.getsockname(), PAIR_TIMEOUT)
        with closed_on_error(theirs):
            while True:
                ours, source = listener.accept()
                if source == theirs.getsockname():
                    break
                ours.close()  # Another process was quicker.
    theirs.settimeout(socket.getdefaulttimeout())
    tcp.send_promptly(theirs)
    return ours, theirs


class LocalReceiver:
    """Reads one socket, pipe or file, and widens it once its path has shown itself fast."""

    def __init__(self) -> None:
        self.count = 0  # It has read this many bytes.
        self._size = NARROW_READ
        self._lap_began, self._lap_end = time.monotonic(), LAP

    def receive(self, source: socket.socket | int) -> bytes:
        size = self._size
        data = os.read(source, size) if isinstance(source, int) else source.recv(size)
        self.count += len(data)
        if self.count >= self._lap_end:
            if (now := time.monotonic()) - self._lap_began < 1:
                _widen(source)
                self._size = WIDE_BUFFER
            self._lap_began, self._lap_end = now, self.count + LAP
        return data


def _widen(sock: socket.socket | int) -> None:
    """Let a loopback socket or a pipe take bigger pieces, which cost less and queue more."""
    with contextlib.suppress(OSError):
        if isinstance(sock, int):
            if sys.platform == "linux" and fcntl.fcntl(sock, fcntl.F_GETPIPE_SZ) < WIDE_BUFFER:
                fcntl.fcntl(sock, fcntl.F_SETPIPE_SZ, WIDE_BUFFER)
        elif sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) < WIDE_BUFFER:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, WIDE_BUFFER)
            if sys.platform == "linux":  # Linux keeps the limit that the socket connected with.
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_WINDOW_CLAMP, WIDE_BUFFER)


def unacknowledged(sock: socket.socket) -> int:
    """How much we have sent that the other end's kernel has not taken, even after a reset."""
    if sock.family == socket.AF_UNIX:  # A Unix socket refuses at once what it can't take.
        return 0
    if sys.platform != "linux":
        return sock.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
    return tcp.queued(sock.fileno())


def reset(sock: socket.socket) -> None:
    tcp.reset_on_close(sock)
    sock.close()


async def resolve(place: Place) -> list[tuple[socket.AddressFamily, str | SocketAddress]]:
    if isinstance(place, str):
        return [(socket.AF_UNIX, place)]
    ips = [place.host] if place.ip else await Host().resolve(place.host)
    return [(family_of(ip), socket_address(ip, place.port)) for ip in ips]


@contextlib.contextmanager
def _new_socket(
    family: socket.AddressFamily, address: str | SocketAddress
) -> Iterator[socket.socket]:
    with closed_on_error(socket.socket(family)) as sock:
        sock.setblocking(False)
        if not isinstance(address, str):
            # If we were killed, an end of file would make half a transfer look whole. So closing
            # resets, until an orderly end says otherwise. Accepted sockets inherit the option.
            tcp.reset_on_close(sock)
            tcp.send_promptly(sock)
            if Address(*address[:2]).is_loopback:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, LOOPBACK_BUFFER)
                tcp.limit_segments(sock, LOOPBACK_SEGMENT)
        yield sock


def _remove_if_stale(path: str) -> None:
    """A killed listener leaves its socket's file behind. Any other file stays."""
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


# The user at the other end


class _Client(NamedTuple):
    state: int
    unacknowledged: int  # A FIN counts as one byte.
    uid: int
    inode: int


def keep_users_known(listener: socket.socket, *, wanted: bool = True) -> None:
    """Do, or undo, what this kernel allows for clients that close before they are accepted."""
    if not wanted:
        listener.listen(BACKLOG)
        with contextlib.suppress(OSError):
            listener.setsockopt(socket.SOL_SOCKET, _SO_DETACH_FILTER, 0)
    elif _remembers_closed():
        code = array.array("B", b"".join(struct.pack("HBBI", *line) for line in _DROP_FINS))
        program = struct.pack("HP", len(_DROP_FINS), code.buffer_info()[0])
        try:
            listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
        except OSError:  # Some kernels ask for CAP_NET_ADMIN.
            listener.listen(SHORT_BACKLOG)


def user_of(sock: socket.socket) -> int | None:
    """The uid at the other end of an accepted socket, or None if the kernel has forgotten it."""
    if not (client := _client_of(sock)):
        return None
    # Once its program has closed it, a socket that has forgotten its user passes for root's.
    is_remembered = client.state == _TCP_FIN_WAIT1 and _remembers_closed()
    return client.uid if client.inode or client.uid or is_remembered else None


def udp_user_of(sock: socket.socket, sender: Address) -> int | None:
    """The uid of the local socket that has sent to ours, or None if that has closed."""
    ours, theirs = sock.getsockname()[:2], (sender.host, sender.port)
    with contextlib.suppress(OSError):
        # For UDP, the kernel names the socket that would get a packet from us.
        return _ask_netlink(sock.family, ours, theirs, socket.IPPROTO_UDP)[1].uid
    with contextlib.suppress(OSError):
        _ask_netlink(sock.family, theirs, ours, socket.IPPROTO_UDP)
        return None  # Netlink finds our own socket, so the other is gone.
    with contextlib.suppress(OSError):
        users = {int(row[7]) for _, row in _proc_rows("udp") if int(row[1][-4:], 16) == sender.port}
        # Several may have that port, at different addresses. Then any stranger counts.
        return max(users, key=lambda user: user not in (0, os.geteuid()), default=None)
    return None


def release_fin(sock: socket.socket) -> bool:
    """Let an accepted socket receive its FIN. Say whether one was dropped, and nothing else.

    TCP would take 200 ms or more to send that FIN again, so we end the socket's input ourselves.
    """
    with contextlib.suppress(OSError):  # It has no filter, or its client has reset it.
        sock.setsockopt(socket.SOL_SOCKET, _SO_DETACH_FILTER, 0)
        if _DROPS.unpack(sock.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _DROPS.size))[0]:
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_QUICKACK, 1)  # Acknowledge all that has come.
            client = _client_of(sock)
            if client and client.state == _TCP_FIN_WAIT1 and client.unacknowledged == 1:
                sock.shutdown(socket.SHUT_RD)
                return True
    return False


def _client_of(sock: socket.socket) -> _Client | None:
    client, server = sock.getpeername()[:2], sock.getsockname()[:2]
    with contextlib.suppress(OSError):
        ports, found = _ask_netlink(sock.family, client, server)
        # With other ports, the answer is about a listener on the client's port.
        return found if ports == (client[1], server[1]) else None
    with contextlib.suppress(OSError):
        _ask_netlink(sock.family, server, client)
        return None  # Netlink finds our own end, so the other is gone.
    # A sandbox forbids netlink. The file is a thousand times slower.
    return _search_proc(sock.family, client, server)


def _remembers_closed() -> bool:
    return tuple(map(int, re.findall("[0-9]+", os.uname().release)[:2])) >= (6, 17)


def _ask_netlink(
    family: int, client: _Name, server: _Name, protocol: int = socket.IPPROTO_TCP
) -> tuple[tuple[int, ...], _Client]:
    ports = struct.pack("!HH", client[1], server[1])
    ips = [socket.inet_pton(family, host) for host, _ in (client, server)]
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    query = family, protocol, _ALL_STATES, ports, *ips, _NO_COOKIE
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as netlink:
        netlink.send(_REQUEST.pack(*header, *query))
        answer = netlink.recv(4096)
    kind, state, found_ports, *rest = _ANSWER.unpack_from(answer)
    if kind != _SOCK_DIAG_BY_FAMILY:  # The socket is gone, or the kernel lacks its diag module.
        raise OSError
    return struct.unpack("!HH", found_ports), _Client(state, *rest)


def _search_proc(family: int, client: _Name, server: _Name) -> _Client | None:
    def spelled(ip: bytes, port: int) -> str:
        return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", ip)) + f":{port:04X}"

    mapped = b"" if family == socket.AF_INET6 else bytes(10) + b"\xff\xff"
    wanted = {
        table: [spelled(prefix + socket.inet_pton(family, h), port) for h, port in (client, server)]
        for table, prefix in (("tcp", b""), ("tcp6", mapped))
    }
    for table, row in _proc_rows("tcp"):
        if row[1:3] == wanted[table]:
            return _Client(int(row[3], 16), int(row[4][:8], 16), int(row[7]), int(row[9]))
    return None


def _proc_rows(protocol: str) -> Iterator[tuple[str, list[str]]]:
    has_ipv6 = (PROC_NET / f"{protocol}6").exists()
    for table in (protocol, f"{protocol}6") if has_ipv6 else (protocol,):
        for line in (PROC_NET / table).read_text().splitlines()[1:]:
            yield table, line.split()
