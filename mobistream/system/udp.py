"""Local UDP sockets, which tell how long each datagram has waited for us."""

import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from mobistream.errors import describe
from mobistream.protocol.addresses import Address
from mobistream.system import local
from mobistream.system.host import closed_on_error
from mobistream.system.lifecycle import handover

MOST_AT_ONCE = 64
RECEIVE_BUFFER = 1 << 20
_SO_TIMESTAMP = 29 if sys.platform == "linux" else 0x400
_TIMEVAL = struct.Struct("ll" if sys.platform == "linux" else "li")


async def listen(address: Address) -> socket.socket:
    if inherited := handover.take(label := f"local listener {address}"):
        (sock := socket.socket(fileno=inherited)).setblocking(False)
        return handover.keep(label, sock)
    try:
        return handover.keep(label, await _open(address, socket.socket.bind))
    except OSError as error:
        raise OSError(error.errno, f"cannot listen on {address}: {describe(error)}") from None


async def connect(address: Address) -> socket.socket:
    return await _open(address, socket.socket.connect)


def receive_all(sock: socket.socket) -> Iterator[tuple[bytes, Address, float]]:
    """Give datagrams, each with its source and its seconds in the queue, as over a reload."""
    for _ in range(MOST_AT_ONCE):
        try:
            data, notes, _, source = sock.recvmsg(1 << 16, socket.CMSG_SPACE(16))
        except BlockingIOError:
            return
        seconds, microseconds = _TIMEVAL.unpack_from(notes[0][2])
        waited = max(time.time() - seconds - microseconds / 1e6, 0.0)
        yield data, Address(*source[:2]), waited


async def _open(address: Address, step: Callable[[socket.socket, Any], None]) -> socket.socket:
    # Nothing tells which of a name's addresses has the server, and most listen on IPv4.
    family, where = min(await local.resolve(address), key=lambda each: each[0] != socket.AF_INET)
    with closed_on_error(socket.socket(family, socket.SOCK_DGRAM)) as sock:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER)
        step(sock, where)
        return sock
