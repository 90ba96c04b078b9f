"""The options and counters of a TCP socket that asyncio has no words for."""

import contextlib
import fcntl
import socket
import struct
import sys
import termios
from math import inf
from typing import NamedTuple

TELLS_QUEUE = sys.platform == "linux"  # Elsewhere, `unsent` and `queued` don't work.
# Pythons built against old headers, such as conda-forge's, lack this in `socket`.
TCP_NOTSENT_LOWAT = 25 if sys.platform == "linux" else 0x201
_SIOCOUTQNSD = 0x894B  # This is from linux/sockios.h.
# Of linux/tcp.h's tcp_info, this reads unacked, last_data_recv, last_ack_recv, rtt and rttvar.
_INFO = struct.Struct("24xI24xII8xII")


class TcpState(NamedTuple):
    """What TCP knows of the other end, even while a program there is too busy to answer."""

    quiet_for: float = inf
    awaits_ack: bool = False
    timeout: float = 0.0  # This is RFC 6298's, without its minimum.


def reset_on_close(sock: socket.socket, reset: bool = True) -> None:
    _set(sock, socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))


def send_promptly(sock: socket.socket) -> None:
    _set(sock, socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def limit_segments(sock: socket.socket, size: int) -> None:
    """Call it before connecting. On macOS, which allows it only afterwards, it does nothing."""
    _set(sock, socket.IPPROTO_TCP, socket.TCP_MAXSEG, size)


def limit_unsent(sock: socket.socket, count: int) -> None:
    """Make it writable only while fewer than `count` bytes wait to leave. Zero lifts the limit."""
    _set(sock, socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, count)


def limit_stalls(sock: socket.socket, seconds: int) -> None:
    """Have Linux break the connection and discard its queue if bytes go unacknowledged so long."""
    if sys.platform == "linux":
        _set(sock, socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)


def share_port(sock: socket.socket) -> None:
    """Let another socket, which must say the same, connect from this one's port."""
    _set(sock, socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def state(sock: socket.socket) -> TcpState:
    """Only Linux tells."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _INFO.size)
            unacked, data_age, ack_age, round_trip, variation = _INFO.unpack(info)
            quiet_for = min(data_age, ack_age) / 1e3
            return TcpState(quiet_for, unacked > 0, (round_trip + 4 * variation) / 1e6)
    return TcpState()


def unsent(descriptor: int) -> int:
    """The bytes that have yet to leave."""
    return int.from_bytes(fcntl.ioctl(descriptor, _SIOCOUTQNSD, bytes(4)), sys.byteorder)


def queued(descriptor: int) -> int:
    """The bytes that are unsent or unacknowledged."""
    return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def _set(sock: socket.socket, level: int, option: int, value: int | bytes) -> None:
    with contextlib.suppress(OSError, ValueError):  # uvloop raises the latter for a closed socket.
        sock.setsockopt(level, option, value)
