"""Which user made a TCP connection on loopback. Only Linux tells."""

import os
import re
import socket
import struct
from pathlib import Path

# From linux/netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_REQUEST = struct.Struct("=IHH8x BBxxI 4s16s16s4x8s")
_ANSWER = struct.Struct("=4xH10x xBxx 4s44x 12xII")
_ALL_STATES, _NO_COOKIE = 0xFFFFFFFF, b"\xff" * 8
_CLOSING = 4  # TCP_FIN_WAIT1

Name = tuple[str, int]


def user_of(sock: socket.socket) -> int | None:
    """The uid at the other end of an accepted socket. None if the kernel no longer knows."""
    client, server = sock.getpeername()[:2], sock.getsockname()[:2]
    try:
        found = _ask_netlink(sock.family, client, server)
    except OSError:  # a sandbox forbids it. The file is a thousand times slower.
        found = _search_proc(sock.family, client, server)
    if found is None:
        return None
    state, uid, inode = found
    # Once its program has closed it, a socket that has forgotten its user passes for root's.
    return uid if inode or uid or (state == _CLOSING and _remembers_closed()) else None


def _remembers_closed() -> bool:
    return tuple(map(int, re.findall("[0-9]+", os.uname().release)[:2])) >= (6, 17)


def _ask_netlink(family: int, client: Name, server: Name) -> tuple[int, int, int] | None:
    ports = struct.pack("!HH", client[1], server[1])
    ips = [socket.inet_pton(family, host) for host, _ in (client, server)]
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    query = family, socket.IPPROTO_TCP, _ALL_STATES, ports, *ips, _NO_COOKIE
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as netlink:
        netlink.send(_REQUEST.pack(*header, *query))
        answer = netlink.recv(4096)
    kind, state, found_ports, uid, inode = _ANSWER.unpack_from(answer)
    if kind != _SOCK_DIAG_BY_FAMILY:  # the socket is gone, or the kernel lacks tcp_diag
        raise OSError
    return (state, uid, inode) if found_ports == ports else None  # else a listener on its port


def _search_proc(family: int, client: Name, server: Name) -> tuple[int, int, int] | None:
    def spelled(ip: bytes, port: int) -> str:
        return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", ip)) + f":{port:04X}"

    mapped = b"" if family == socket.AF_INET6 else bytes(10) + b"\xff\xff"
    for table, prefix in ("tcp", b""), ("tcp6", mapped):
        wanted = [
            spelled(prefix + socket.inet_pton(family, h), port) for h, port in (client, server)
        ]
        for row in map(str.split, Path("/proc/net", table).read_text().splitlines()):
            if row[1:3] == wanted:
                return int(row[3], 16), int(row[7]), int(row[9])
    return None
