"""Hearing from the operating system that the network has changed, or that we have slept."""

import asyncio
import contextlib
import socket
import sys
import time
from collections.abc import Callable

TICK = 1.0
SLEPT_AFTER = 3.0
# From linux/rtnetlink.h: links, and the addresses, routes and rules of IPv4 and IPv6.
_NETLINK_GROUPS = 0x1 | 0x10 | 0x40 | 0x80 | 0x100 | 0x400 | 0x40000
_MOST_EVENTS_AT_ONCE = 1024


class Watcher:
    def __init__(
        self,
        snapshot: Callable[[], object],
        on_change: Callable[[], None],
        on_wake: Callable[[], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._snapshot, self._on_change, self._on_wake = snapshot, on_change, on_wake
        self._netlink = _open_netlink()
        if self._netlink:
            self._loop.add_reader(self._netlink, self._on_netlink, self._netlink)
        self._polled = None if self._netlink else snapshot()
        self._schedule_tick()

    def close(self) -> None:
        self._timer.cancel()
        if self._netlink:
            self._loop.remove_reader(self._netlink)
            self._netlink.close()

    def _on_netlink(self, netlink: socket.socket) -> None:
        # The messages are only a wake-up, so an overflow (ENOBUFS) loses nothing.
        with contextlib.suppress(OSError):
            for _ in range(_MOST_EVENTS_AT_ONCE):
                netlink.recv(1)
        self._on_change()

    def _schedule_tick(self) -> None:
        self._timer = self._loop.call_later(TICK, self._tick, time.time())

    def _tick(self, last_tick: float) -> None:
        self._schedule_tick()
        if not self._netlink:
            self._poll()
        # The loop's clock stands still in sleep, and the wall clock doesn't. If that was only
        # stepped, the cost is one ping for each link.
        if abs(time.time() - last_tick - TICK) > SLEPT_AFTER:
            self._on_wake()

    def _poll(self) -> None:
        try:
            snapshot = self._snapshot()
        except OSError:  # out of descriptors; the next tick tries again
            return
        if snapshot != self._polled:
            self._polled = snapshot
            self._on_change()


def _open_netlink() -> socket.socket | None:
    if sys.platform != "linux":
        return None
    netlink = None
    try:
        netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        netlink.bind((0, _NETLINK_GROUPS))
    except OSError:  # Android and some sandboxes forbid it
        if netlink:
            netlink.close()
        return None
    netlink.setblocking(False)
    return netlink
