"""Which user made a TCP connection on loopback. Only Linux tells.

Linux forgets the user of a closed socket once our kernel has acknowledged its FIN, which takes
about 40 ms even if we have yet to accept it. So a filter on the listener drops each FIN. An
accepted socket inherits the filter, and loses it once its user is known.
"""

import array
import contextlib
import os
import re
import socket
import struct
from pathlib import Path
from typing import NamedTuple

# From linux/netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_REQUEST = struct.Struct("=IHH8x BBxxI 4s16s16s4x8s")
_ANSWER = struct.Struct("=4xH10x xBxx 4s44x 8xIII")
_ALL_STATES, _NO_COOKIE = 0xFFFFFFFF, b"\xff" * 8
_CLOSING = 4  # TCP_FIN_WAIT1
# From asm-generic/socket.h, linux/tcp.h and linux/filter.h.
_SO_ATTACH_FILTER, _SO_DETACH_FILTER, _SO_MEMINFO, _TCP_QUICKACK = 26, 27, 55, 12
_DROPS = struct.Struct("=32xI")
_DROP_FINS = (
    (0x30, 0, 0, 13),  # Load the TCP header's flags.
    (0x45, 0, 1, 0x01),  # Unless FIN is set, skip a line.
    (0x06, 0, 0, 0),  # Drop the segment.
    (0x06, 0, 0, 0xFFFFFFFF),  # Keep all of it.
)
# Without the filter, we must get through the queue in those 40 ms. Others wait in `connect`.
SHORT_BACKLOG = 64

Name = tuple[str, int]


class _Client(NamedTuple):
    state: int
    unacknowledged: int  # A FIN counts as one byte.
    uid: int
    inode: int


def keep_users_known(listener: socket.socket) -> None:
    """Do what this kernel allows for clients that close before they are accepted."""
    if _remembers_closed():
        code = array.array("B", b"".join(struct.pack("HBBI", *line) for line in _DROP_FINS))
        program = struct.pack("HP", len(_DROP_FINS), code.buffer_info()[0])
        try:
            listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
        except OSError:  # Some kernels ask for CAP_NET_ADMIN.
            listener.listen(SHORT_BACKLOG)


def user_of(sock: socket.socket) -> int | None:
    """The uid at the other end of an accepted socket. None if the kernel no longer knows."""
    if not (client := _client_of(sock)):
        return None
    # Once its program has closed it, a socket that has forgotten its user passes for root's.
    is_known = client.inode or client.uid or (client.state == _CLOSING and _remembers_closed())
    return client.uid if is_known else None


def release_fin(sock: socket.socket) -> bool:
    """Let an accepted socket receive its FIN. Say whether one was dropped, and nothing else.

    TCP would take 200 ms or more to send that FIN again, so we end the socket's input ourselves.
    """
    with contextlib.suppress(OSError):  # It has no filter, or its client has reset it.
        sock.setsockopt(socket.SOL_SOCKET, _SO_DETACH_FILTER, 0)
        if _DROPS.unpack(sock.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _DROPS.size))[0]:
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_QUICKACK, 1)  # Acknowledge all that has come.
            client = _client_of(sock)
            if client and client.state == _CLOSING and client.unacknowledged == 1:
                sock.shutdown(socket.SHUT_RD)
                return True
    return False


def _client_of(sock: socket.socket) -> _Client | None:
    client, server = sock.getpeername()[:2], sock.getsockname()[:2]
    with contextlib.suppress(OSError):
        return _ask_netlink(sock.family, client, server)
    with contextlib.suppress(OSError):
        _ask_netlink(sock.family, server, client)
        return None  # Netlink finds our own end, so the other is gone.
    # A sandbox forbids netlink. The file is a thousand times slower.
    return _search_proc(sock.family, client, server)


def _remembers_closed() -> bool:
    return tuple(map(int, re.findall("[0-9]+", os.uname().release)[:2])) >= (6, 17)


def _ask_netlink(family: int, client: Name, server: Name) -> _Client | None:
    ports = struct.pack("!HH", client[1], server[1])
    ips = [socket.inet_pton(family, host) for host, _ in (client, server)]
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    query = family, socket.IPPROTO_TCP, _ALL_STATES, ports, *ips, _NO_COOKIE
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as netlink:
        netlink.send(_REQUEST.pack(*header, *query))
        answer = netlink.recv(4096)
    kind, state, found_ports, *rest = _ANSWER.unpack_from(answer)
    if kind != _SOCK_DIAG_BY_FAMILY:  # the socket is gone, or the kernel lacks tcp_diag
        raise OSError
    return _Client(state, *rest) if found_ports == ports else None  # else a listener on its port


def _search_proc(family: int, client: Name, server: Name) -> _Client | None:
    def spelled(ip: bytes, port: int) -> str:
        return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", ip)) + f":{port:04X}"

    mapped = b"" if family == socket.AF_INET6 else bytes(10) + b"\xff\xff"
    for table, prefix in ("tcp", b""), ("tcp6", mapped):
        wanted = [
            spelled(prefix + socket.inet_pton(family, h), port) for h, port in (client, server)
        ]
        for row in map(str.split, Path("/proc/net", table).read_text().splitlines()):
            if row[1:3] == wanted:
                return _Client(int(row[3], 16), int(row[4][:8], 16), int(row[7]), int(row[9]))
    return None
