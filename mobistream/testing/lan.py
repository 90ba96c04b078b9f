"""One endpoint's UDP sockets on a simulated LAN."""

from collections.abc import Callable, Iterable

from mobistream.protocol.addresses import Address
from mobistream.system.interfaces import LocalAddress
from mobistream.system.multicast import Multicast, OnPacket

# It takes a packet, its source port, its destination unless that is the group, and any source IP.
Send = Callable[[bytes, int, Address | None, str | None], None]


class LanSocket(Multicast):
    """It is among its machine's `sockets` until it is closed."""

    def __init__(
        self,
        port: int,
        on_group: OnPacket,
        on_reply: OnPacket,
        sockets: list["LanSocket"],
        send: Send,
    ) -> None:
        self._port, self._on_group, self._on_reply = port, on_group, on_reply
        self._sockets, self._send = sockets, send
        self._families: set[bool] = set()
        sockets.append(self)

    def join(self, addresses: Iterable[LocalAddress]) -> None:
        self._families = {":" in each.ip for each in addresses}

    def send_to_group(self, packet: bytes, addresses: Iterable[LocalAddress]) -> None:
        for each in addresses:
            self._send(packet, self._port, None, each.ip)

    def reply(self, packet: bytes, to: Address, source: str | None) -> None:
        self._send(packet, self._port, to, source)

    def receive(self, packet: bytes, source: Address, to: Address | None) -> None:
        if to and to.port == self._port:
            self._on_reply(packet, source)
        elif not to and (":" in source.host) in self._families:
            self._on_group(packet, source)

    def close(self) -> None:
        self._sockets.remove(self)
