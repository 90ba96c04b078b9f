"""This machine's interfaces: reading their addresses and routes, and hearing when they change.

On Linux, reading takes ioctls and /proc. The usual getifaddrs() takes netlink, which sandboxes
forbid, and doesn't tell which addresses are deprecated or unusable.
"""

import array
import asyncio
import contextlib
import errno
import fcntl
import ipaddress
import itertools
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from mobistream.protocol.codec import message

PROC_NET = Path("/proc/self/net")  # Unlike /proc/net, it is there under systemd's ProcSubset=pid.
MOST_ROUTES = 1024  # We read this many of each family, as a router's table can hold a million.
TICK = 1.0
SLEPT_AFTER = 3.0
_MOST_EVENTS_AT_ONCE = 1024
_MODEMS = "ww", "rmnet"  # Many modems pose as Ethernet, but their drivers give them these names.

IPNetwork = ipaddress.IPv4Network | ipaddress.IPv6Network
SocketAddress = tuple[str, int] | tuple[str, int, int, int]

# These are from linux/sockios.h, if.h, if_addr.h, if_arp.h, ethtool.h and route.h.
_SIOCGIFCONF, _SIOCGIFFLAGS, _SIOCGIFHWADDR, _SIOCETHTOOL = 0x8912, 0x8913, 0x8927, 0x8946
_IFCONF = struct.Struct("iP")
_IFREQ_SIZE = struct.calcsize("16sLLHBBB0L")
_IFF_BROADCAST, _IFF_RUNNING, _IFF_NOARP, _IFF_MULTICAST = 0x2, 0x40, 0x80, 0x1000
_IFA_F_DADFAILED, _IFA_F_DEPRECATED, _IFA_F_TENTATIVE = 0x08, 0x20, 0x40
_RTF_REJECT = 0x200
_ARPHRD_ETHER, _ARPHRD_PPP, _ARPHRD_RAWIP = 1, 512, 519
_ETHTOOL_GDRVINFO = 3
_DRVINFO = struct.Struct("I32s64x32s64x")  # It holds the command, the driver and the bus address.
# These groups of linux/rtnetlink.h report links, and the addresses, routes and rules of both IPs.
_NETLINK_GROUPS = 0x1 | 0x10 | 0x40 | 0x80 | 0x100 | 0x400 | 0x40000


@message
class LocalAddress:
    """An IP address without a zone. A deprecated one works, but is not for new connections."""

    ip: str
    interface: str
    deprecated: bool = False


@message
class RouteEntry:
    destination: str  # The network and its mask are in hexadecimal, as /proc gives them.
    is_default: bool
    interface: str
    metric: int
    ipv6: bool

    @property
    def network(self) -> IPNetwork:
        digits, size = self.destination.split("/")
        if self.ipv6:
            return ipaddress.IPv6Network((int(digits, 16), int(size, 16)))
        return ipaddress.IPv4Network((socket.ntohl(int(digits, 16)), int(size, 16).bit_count()))

    def may_outrank(self, default: "RouteEntry") -> bool:
        """IPv6's routes come from every table, so their metrics can't be compared."""
        wins = self.ipv6 or not self.is_default or self.metric <= default.metric
        return wins and self.ipv6 == default.ipv6


@message
class Uplink:
    """An interface with a default route. The `diverted` networks are routed into a VPN instead."""

    interface: str
    ipv6: bool
    diverted: tuple[IPNetwork, ...] = ()

    def may_carry(self, ip: str) -> bool:
        return not any(ipaddress.ip_address(ip) in network for network in self.diverted)


def addresses() -> list[LocalAddress]:
    """The usable addresses of the interfaces that are up, the best to be dialled at first."""
    found = _linux_addresses() if sys.platform == "linux" else _portable_addresses()
    outward = {route.interface for route in routes() if route.is_default}
    return sorted(found, key=lambda each: (each.deprecated, each.interface not in outward))


def routes() -> list[RouteEntry]:
    """The routes that lead somewhere. Only Linux tells them, and for IPv4 only its main table."""
    ipv4 = [
        RouteEntry(f"{network}/{mask}", int(mask, 16) == 0, name, int(metric), ipv6=False)
        for name, network, _, flags, _, _, metric, mask, *_ in _table("route", MOST_ROUTES)[1:]
        if not int(flags, 16) & _RTF_REJECT
    ]
    ipv6 = [
        RouteEntry(f"{network}/{length}", int(length, 16) == 0, name, int(metric, 16), ipv6=True)
        for network, length, *_, metric, _, _, flags, name in _table("ipv6_route", MOST_ROUTES)
        if not int(flags, 16) & _RTF_REJECT
    ]
    return ipv4 + ipv6


def uplinks() -> list[Uplink]:
    """A VPN is no uplink, so that nothing that is routed into one is sent around it."""
    table = routes()
    vpns = set(filter(_is_vpn, {route.interface for route in table}))
    into_vpns = [route for route in table if route.interface in vpns]
    found: dict[tuple[str, bool], Uplink] = {}
    for route in table:  # An interface's best default route comes first.
        if route.is_default and route.interface not in vpns:
            diverted = tuple(each.network for each in into_vpns if each.may_outrank(route))
            key = route.interface, route.ipv6
            found.setdefault(key, Uplink(*key, diverted))
    return list(found.values())


def is_lan(interface: str) -> bool:
    """A modem or a tunnel is none, as multicast would cost data there or leave the site."""
    if interface.startswith(_MODEMS):
        return False
    if sys.platform != "linux":
        import psutil

        flags = getattr(psutil.net_if_stats().get(interface), "flags", "")
        return "broadcast" in flags and "multicast" in flags
    with unless_withheld(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        wanted = _IFF_BROADCAST | _IFF_MULTICAST
        can_multicast = _read_short(sock, _SIOCGIFFLAGS, interface) & wanted == wanted
        return can_multicast and not _is_vpn(interface)
    return False


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def socket_address(ip: str, port: int) -> SocketAddress:
    """What a socket takes. It heeds the zone in `fe80::5%eth0` only as a number of its own."""
    if not (zone := ip.partition("%")[2]):
        return ip, port
    try:
        name = socket.if_indextoname(int(zone)) if zone.isdecimal() else zone
        return ip, port, 0, socket.if_nametoindex(name)
    except (OSError, OverflowError):
        raise OSError(errno.ENODEV, os.strerror(errno.ENODEV)) from None


def _is_vpn(interface: str) -> bool:
    """Any tunnel or kill switch counts, and so does an interface of which we may learn nothing.

    /sys would tell too, but a sandbox may hide it, or show that of another network namespace.
    """
    with unless_withheld(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        driver, bus_address = _driver(sock, interface)
        if driver == b"tun":  # This driver also makes taps, which look like Ethernet.
            return True
        if bus_address:  # It is real hardware, though a modem may lack ARP or a link layer.
            return False
        kind = _read_short(sock, _SIOCGIFHWADDR, interface)
        if kind == _ARPHRD_ETHER:  # A kill switch is a dummy interface, which has no neighbours.
            return bool(_read_short(sock, _SIOCGIFFLAGS, interface) & _IFF_NOARP)
        return kind not in (_ARPHRD_PPP, _ARPHRD_RAWIP)
    return True


def _driver(sock: socket.socket, interface: str) -> tuple[bytes, bytes]:
    """The driver's name and the device's bus address, which are empty if it doesn't tell."""
    info = array.array("B", _DRVINFO.pack(_ETHTOOL_GDRVINFO, b"", b""))
    request = struct.pack("16sP", os.fsencode(interface), info.buffer_info()[0])
    try:
        fcntl.ioctl(sock, _SIOCETHTOOL, request.ljust(_IFREQ_SIZE, b"\0"))
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
    _, driver, bus_address = _DRVINFO.unpack(info)
    return driver.rstrip(b"\0"), bus_address.rstrip(b"\0").removeprefix(b"N/A")


def _linux_addresses() -> list[LocalAddress]:
    with unless_withheld(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        found = [*_ipv4_addresses(sock), *_ipv6_addresses()]
        return [address for address in found if not _is_down(sock, address.interface)]
    return []


def _ipv4_addresses(sock: socket.socket) -> Iterator[LocalAddress]:
    listing, used = array.array("B"), 0
    while used == len(listing):  # A full buffer may have left some addresses out.
        listing = array.array("B", bytes(2 * used + 32 * _IFREQ_SIZE))
        request = _IFCONF.pack(len(listing), listing.buffer_info()[0])
        used, _ = _IFCONF.unpack(fcntl.ioctl(sock, _SIOCGIFCONF, request))
    for start in range(0, used, _IFREQ_SIZE):
        label, ip = struct.unpack_from("16s4x4s", listing, start)
        name = label.partition(b"\0")[0].partition(b":")[0]  # eth0:1 is a label on eth0.
        yield LocalAddress(socket.inet_ntoa(ip), os.fsdecode(name))


def _ipv6_addresses() -> Iterator[LocalAddress]:
    for digits, _, _, _, flags, name in _table("if_inet6"):
        if not int(flags, 16) & (_IFA_F_TENTATIVE | _IFA_F_DADFAILED):
            ip = socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits))
            yield LocalAddress(ip, name, deprecated=bool(int(flags, 16) & _IFA_F_DEPRECATED))


def _is_down(sock: socket.socket, interface: str) -> bool:
    with unless_withheld():  # A label need not name its interface, and then this fails.
        return not _read_short(sock, _SIOCGIFFLAGS, interface) & _IFF_RUNNING
    return False


def _read_short(sock: socket.socket, command: int, interface: str) -> int:
    request = os.fsencode(interface).ljust(_IFREQ_SIZE, b"\0")
    return int(struct.unpack_from("16xH", fcntl.ioctl(sock, command, request))[0])


def _table(name: str, most_rows: int | None = None) -> list[list[str]]:
    with unless_withheld(), open(PROC_NET / name, "rb") as file:
        return [list(map(os.fsdecode, row.split())) for row in itertools.islice(file, most_rows)]
    return []


@contextlib.contextmanager
def unless_withheld() -> Iterator[None]:
    """Go on without what the system lacks or forbids. A lack of descriptors is not that."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise


def _portable_addresses() -> list[LocalAddress]:
    import psutil  # It is slow to load, and Linux does without it.

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return [
        LocalAddress(entry.address.partition("%")[0], name)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and name in up
    ]


class Watcher:
    """Reports network changes and waking from sleep. Without netlink, it polls `snapshot`."""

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
        except OSError:  # We are out of descriptors, and the next tick tries again.
            return
        if snapshot != self._polled:
            self._polled = snapshot
            self._on_change()


def _open_netlink() -> socket.socket | None:
    if sys.platform == "linux":
        # Android and some sandboxes forbid netlink.
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_error:
            netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
            on_error.enter_context(netlink).bind((0, _NETLINK_GROUPS))
            netlink.setblocking(False)
            on_error.pop_all()
            return netlink
    return None
