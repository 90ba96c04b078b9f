"""Local UDP sockets, which tell how long each datagram has waited for us."""

import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mobistream.protocol.addresses import Address
from mobistream.system import local
from mobistream.system.host import closed_on_error, naming_the_listener
from mobistream.system.lifecycle import handover

MOST_AT_ONCE = 64
RECEIVE_BUFFER = 1 << 20
_SO_TIMESTAMP = 29 if sys.platform == "linux" else 0x400
_TIMEVAL = struct.Struct("ll" if sys.platform == "linux" else "li")
# These are IP_PKTINFO and IPV6_RECVPKTINFO.
_TELL_DESTINATION = {
    socket.AF_INET: (socket.IPPROTO_IP, 8 if sys.platform == "linux" else 26),
    socket.AF_INET6: (socket.IPPROTO_IPV6, 49 if sys.platform == "linux" else 61),
}

Notes = list[tuple[int, int, bytes]]


async def listen(address: Address) -> socket.socket:
    if inherited := handover.take_socket(label := f"local listener {address}"):
        return inherited
    with naming_the_listener(address):
        return handover.keep(label, await _open(address, socket.socket.bind))


async def connect(address: Address) -> socket.socket:
    return await _open(address, socket.socket.connect)


class UdpPacket(NamedTuple):
    data: bytes
    source: Address
    waited: float  # It has been in the socket's queue for so many seconds, as over a reload.
    destination: Notes  # At a wildcard address, an answer needs this to come from the right one.


def receive_all(sock: socket.socket) -> Iterator[UdpPacket]:
    for _ in range(MOST_AT_ONCE):
        try:
            data, notes, _, source = sock.recvmsg(1 << 16, 2 * socket.CMSG_SPACE(20))
        except BlockingIOError:
            return
        stamp = next(value for level, _, value in notes if level == socket.SOL_SOCKET)
        seconds, microseconds = _TIMEVAL.unpack_from(stamp)
        waited = max(time.time() - seconds - microseconds / 1e6, 0.0)
        # An IPv4 note starts with the interface, which the routing table is to choose.
        destination = [
            (level, kind, bytes(4) + value[4:] if level == socket.IPPROTO_IP else value)
            for level, kind, value in notes
            if level != socket.SOL_SOCKET
        ]
        yield UdpPacket(data, Address(*source[:2]), waited, destination)


async def _open(address: Address, step: Callable[[socket.socket, Any], None]) -> socket.socket:
    # Nothing tells which of a name's addresses has the server, and most listen on IPv4.
    family, where = min(await local.resolve(address), key=lambda each: each[0] != socket.AF_INET)
    with closed_on_error(socket.socket(family, socket.SOCK_DGRAM)) as sock:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER)
        if not isinstance(where, str) and Address(*where[:2]).is_wildcard:
            sock.setsockopt(*_TELL_DESTINATION[family], 1)
        step(sock, where)
        return sock
