"""UDP to and from one multicast group of each IP family, on chosen interfaces."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from mobistream import log
from mobistream.errors import describe
from mobistream.protocol.addresses import Address, parse_ip
from mobistream.protocol.rates import TokenBucket
from mobistream.system.interfaces import LocalAddress, family_of, socket_address

PORT = 7401
# No router passes these on: the first has a hop limit of 1, and the second is link-local.
GROUPS = {socket.AF_INET: "239.255.74.1", socket.AF_INET6: "ff12::7401"}
LARGEST_PACKET = 512
READ_RATE, READ_BURST = 1000, 200  # Each socket reads so many packets, and the kernel drops more.

OnPacket = Callable[[bytes, Address], None]


class _Interface(NamedTuple):
    """IPv4 names an interface by one of its addresses, and IPv6 by its index."""

    family: socket.AddressFamily
    number: int
    ipv4: bytes

    @property
    def selector(self) -> bytes:
        return self.ipv4 or struct.pack("I", self.number)


class Multicast:
    """Owns a socket of each family that hears the group, and one that asks it and hears replies."""

    def __init__(self, on_group: OnPacket, on_reply: OnPacket) -> None:
        self._on_group, self._on_reply = on_group, on_reply
        self._joined: list[_Interface] = []
        self._listeners: list[_Socket] = []
        self._senders: dict[socket.AddressFamily, _Socket] = {}

    def join(self, addresses: Iterable[LocalAddress]) -> None:
        """Hear the group on the interfaces of these addresses, and on no others."""
        if (interfaces := _interfaces(addresses)) == self._joined:
            return
        self._joined = interfaces
        while self._listeners:
            self._listeners.pop().close()
        for family in {each.family for each in interfaces}:
            try:
                self._listen(family)
            except OSError as error:
                log.warning("cannot listen on the LAN", port=PORT, cause=describe(error))

    def send_to_group(self, packet: bytes, addresses: Iterable[LocalAddress]) -> None:
        for each in _interfaces(addresses):
            with contextlib.suppress(OSError):  # It is like a packet that was lost.
                sock = self._sender(each.family)
                if each.ipv4:
                    sock.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, each.ipv4)
                    sock.sendto(packet, (GROUPS[each.family], PORT))
                else:
                    sock.sendto(packet, (GROUPS[each.family], PORT, 0, each.number))

    def reply(self, packet: bytes, to: Address, source: str | None) -> None:
        family = family_of(to.host)
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
            if source:
                sock.bind(socket_address(source, 0))
            sock.sendto(packet, socket.MSG_DONTWAIT, socket_address(to.host, to.port))

    def close(self) -> None:
        self.join([])
        while self._senders:
            self._senders.popitem()[1].close()

    def _listen(self, family: socket.AddressFamily) -> None:
        self._listeners.append(listener := _Socket(family, self._on_heard))
        sock, group = listener.sock, GROUPS[family]
        # Every endpoint on this machine hears each question.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if family == socket.AF_INET:
            option = socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP
            sock.bind((group, PORT))
        else:
            option = socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            sock.bind(("::", PORT))  # Binding to this group would take a socket for each interface.
        for each in (each for each in self._joined if each.family == family):
            with contextlib.suppress(OSError):  # It has just gone, or the kernel takes no more.
                sock.setsockopt(*option, socket.inet_pton(family, group) + each.selector)

    def _on_heard(self, packet: bytes, source: Address) -> None:
        if ":" not in source.host or "%" in source.host:  # Any other may be from the internet.
            self._on_group(packet, source)

    def _sender(self, family: socket.AddressFamily) -> socket.socket:
        if family not in self._senders:
            self._senders[family] = _Socket(family, self._on_reply)
        return self._senders[family].sock


class _Socket:
    """It reads at a limited rate, so that a flood can't take the event loop."""

    def __init__(self, family: socket.AddressFamily, on_packet: OnPacket) -> None:
        self.sock = socket.socket(family, socket.SOCK_DGRAM)
        self.sock.setblocking(False)
        self._loop, self._on_packet = asyncio.get_running_loop(), on_packet
        self._reads = TokenBucket(READ_RATE, READ_BURST)
        self._rest: asyncio.TimerHandle | None = None
        self._resume()

    def close(self) -> None:
        if self._rest:
            self._rest.cancel()
        self._loop.remove_reader(self.sock)
        self.sock.close()

    def _resume(self) -> None:
        self._loop.add_reader(self.sock, self._read)

    def _read(self) -> None:
        if self._reads.take(1, self._loop.time()):
            self._loop.remove_reader(self.sock)
            self._rest = self._loop.call_later(READ_BURST / READ_RATE, self._resume)
        try:
            packet, source = self.sock.recvfrom(LARGEST_PACKET + 1)
            address = _address(source)
        except OSError:
            return
        if len(packet) <= LARGEST_PACKET:
            self._on_packet(packet, address)


def _address(source: tuple[Any, ...]) -> Address:
    host, ip = source[0], parse_ip(source[0])
    if ip and ip.version == 6 and ip.is_link_local:
        host = f"{host.partition('%')[0]}%{socket.if_indextoname(source[3])}"
    return Address(host, source[1])


def _interfaces(addresses: Iterable[LocalAddress]) -> list[_Interface]:
    found: dict[tuple[socket.AddressFamily, int], bytes] = {}
    for each in addresses:
        with contextlib.suppress(OSError):  # It has just gone.
            key = family_of(each.ip), socket.if_nametoindex(each.interface)
            found.setdefault(key, b"" if ":" in each.ip else socket.inet_aton(each.ip))
    return [_Interface(*key, ipv4) for key, ipv4 in found.items()]
