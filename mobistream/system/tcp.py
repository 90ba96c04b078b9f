"""The options and counters of a TCP socket that asyncio has no words for."""

import contextlib
import fcntl
import socket
import struct
import sys
import termios
from math import inf

IS_LINUX = sys.platform == "linux"
# Pythons built against old headers, such as conda-forge's, lack this in `socket`.
TCP_NOTSENT_LOWAT = 25 if IS_LINUX else 0x201
_SIOCOUTQNSD = 0x894B  # This is from linux/sockios.h.
# It reads the ages of the last data and ack from the tcp_info of linux/tcp.h.
_LAST_RECEIVED = struct.Struct("52xII")


def reset_on_close(sock: socket.socket, reset: bool = True) -> None:
    _set(sock, socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))


def limit_unsent(sock: socket.socket, count: int) -> None:
    """Make it writable only while fewer than `count` bytes wait to leave. Zero lifts the limit."""
    _set(sock, socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, count)


def limit_stalls(sock: socket.socket, seconds: int) -> None:
    """Have Linux break the connection and discard its queue if bytes go unacknowledged so long."""
    if sys.platform == "linux":
        _set(sock, socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)


def quiet_for(sock: socket.socket) -> float:
    """How long ago TCP last heard from the other end, even while a program was too busy to."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_RECEIVED.size)
            return int(min(_LAST_RECEIVED.unpack(info))) / 1000
    return inf


def unsent(descriptor: int) -> int:
    """The bytes that have yet to leave. Only Linux tells."""
    return int.from_bytes(fcntl.ioctl(descriptor, _SIOCOUTQNSD, bytes(4)), sys.byteorder)


def queued(descriptor: int) -> int:
    """The bytes that are unsent or unacknowledged. Only Linux tells."""
    return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def _set(sock: socket.socket, level: int, option: int, value: int | bytes) -> None:
    with contextlib.suppress(OSError, ValueError):  # uvloop raises the latter for a closed socket.
        sock.setsockopt(level, option, value)
