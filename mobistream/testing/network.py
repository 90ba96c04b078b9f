"""A small internet in memory. Pass one of its machines to `Endpoint(host=...)`."""

import asyncio
import contextlib
import errno
import itertools
import random
import socket
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf
from typing import cast

from mobistream.links.link import Link
from mobistream.links.nat64 import IPV4_ONLY
from mobistream.protocol.addresses import Address, parse_ip
from mobistream.protocol.frames import TOKEN_SIZE
from mobistream.system.control import Answerer
from mobistream.system.host import BoundPort, DialOptions, Host
from mobistream.system.instances import Origin
from mobistream.system.interfaces import LocalAddress, Uplink
from mobistream.system.multicast import Multicast, OnPacket
from mobistream.testing.pipe import PipeEnd, Wire, os_error

# These are the bytes of IPv4's and TCP's headers, of a SYN, and of a name's look-up.
HEADERS, SYN, LOOK_UP = 40, 60, 400


class Network:
    """Owns the addresses and DNS names. An address that nobody holds drops every packet.

    `round_trip` and `rate`, in bytes a second, apply to connections that are made from then on.
    """

    def __init__(
        self, *, round_trip: float = 0.002, rate: float | None = None, seed: int = 0
    ) -> None:
        self.round_trip = round_trip
        self.rate = rate
        self.names: dict[str, list[str]] = {}
        self.random = random.Random(seed)
        self.nat64: str | None = None  # IPv4 is translated under this /96 prefix, such as `fd64::`.
        self._holders: dict[str, Machine] = {}
        self._numbers = itertools.count(1)

    def machine(self, *, nat: bool = False) -> "Machine":
        """A new machine with an IPv4 address. Behind a NAT, it can dial and can't be dialled."""
        machine = Machine(self, nat=nat)
        machine.move()
        return machine

    def new_address(self, *, ipv6: bool = False) -> str:
        number = next(self._numbers)
        return f"fd00::{number:x}" if ipv6 else socket.inet_ntoa((10 << 24 | number).to_bytes(4))

    def holder_of(self, ip: str) -> "Machine | None":
        return self._holders.get(ip)

    def neighbours(self, machine: "Machine") -> list["Machine"]:
        """The machines on its LAN, with itself."""
        if not machine.lan or machine.silenced:
            return []
        everyone = dict.fromkeys(self._holders.values())
        return [each for each in everyone if each.lan == machine.lan and not each.silenced]

    def untranslated(self, ip: str) -> str:
        """The IPv4 address that `ip` stands for, if it is under the NAT64 prefix."""
        prefix, address = parse_ip(self.nat64 or ""), parse_ip(ip)
        is_translated = prefix and address and address.packed[:12] == prefix.packed[:12]
        return socket.inet_ntoa(address.packed[12:]) if address and is_translated else ip

    def reassign(self, machine: "Machine", old: Iterable[str], new: Iterable[str]) -> None:
        for ip in old:
            del self._holders[ip]
        self._holders.update(dict.fromkeys(new, machine))


class Machine(Host):
    """A simulated `Host`, which owns its addresses, listeners and connections."""

    def __init__(self, network: Network, *, nat: bool) -> None:
        self.network = network
        self.nat = nat
        self._random = network.random
        self.ips: list[str] = []
        self.bridges: list[str] = []  # These addresses lead nowhere, like a container host's.
        self.silenced = False  # If set, all its packets vanish, and it is not told.
        self.portal: Address | None = None  # All its dials end up at this captive portal.
        self.dial_error: int | None = None  # All its dials fail with this errno.
        self.mtu: int | None = None  # New connections lose larger packets silently.
        self.modem: str | None = None  # This is the address of `wwan0`, a second uplink.
        self.dead_uplinks: set[str] = set()  # These seem to be up, and pass nothing.
        self.keeps_ports = False  # If set, its NAT lets hole punching through.
        self.lan: str | None = None  # Machines with the same one hear each other's multicast.
        self.has_gateway = True  # Without one, its packets stay on its LAN.
        self.has_dns = True
        self.multicasts: list[bytes] = []  # It has sent these packets over UDP.
        self.dials = 0
        self.traffic = 0  # This counts roughly the bytes of its IP packets, in and out.
        self.dials_on: Counter[str] = Counter()
        self.connections: dict[PipeEnd, None] = {}
        self._public: dict[str, str] = {}  # This maps each of `ips` to what the network sees.
        self._listeners: dict[int, Callable[[], asyncio.BaseProtocol]] = {}
        self._watchers: list[tuple[Callable[[], None], Callable[[], None]]] = []
        self._remembered: dict[tuple[str, str], list[str]] = {}
        self.sockets: list[LanSocket] = []
        self._punching: dict[tuple[int, Address], tuple[Link, asyncio.Future[None]]] = {}
        self._claims: set[str] = set()
        self._ports = itertools.count(20000)
        self._hardware = self._boot = self.token().hex()

    # Disturbances

    def move(
        self, *, ipv4: bool = True, ipv6: bool = False, lan: str | None = None, gateway: bool = True
    ) -> None:
        """Lose every address, and get new ones, perhaps on a `lan` that has no `gateway`."""
        self.lan, self.has_gateway = lan, gateway
        families = [False] * ipv4 + [True] * ipv6
        self.ips = [self.network.new_address(ipv6=family) for family in families]
        self.rebind()
        self.notify()

    def unplug(self) -> None:
        """Be without a network until the next `move()`."""
        self.move(ipv4=False)

    def add_modem(self) -> None:
        """Get a second IPv4 uplink, which ranks below the first and can't be dialled."""
        self.modem = self.network.new_address()
        self._set_public({**self._public, self.modem: self.modem})
        self.notify()

    def rebind(self) -> None:
        """Give the NAT, if any, a new address. The machine is told nothing."""
        public = {
            ip: self.network.new_address(ipv6=":" in ip) if self.nat else ip for ip in self.ips
        }
        self._set_public(public | ({self.modem: self.modem} if self.modem else {}))

    def cut(self, code: int = errno.ECONNRESET) -> None:
        """Fail every connection with an errno. Only a reset reaches the other end."""
        for end in list(self.connections):
            end.fail(os_error(code), tell=code == errno.ECONNRESET)

    @contextlib.contextmanager
    def outage(self) -> Iterator[None]:
        """Drop every packet to and from this machine, silently."""
        before, self.silenced = self.silenced, True
        try:
            yield
        finally:
            self.silenced = before

    def crash(self) -> "Machine":
        """Kill every program on it, and return the machine that comes back at the same addresses.

        During an `outage()` nobody hears of it, as with a power cut.
        """
        self.cut()
        successor = Machine(self.network, nat=self.nat)
        successor._hardware, successor._remembered = self._hardware, self._remembered
        successor.lan, successor.has_gateway = self.lan, self.has_gateway
        self.modem, successor.modem = None, self.modem
        public = self._public
        self.ips, successor.ips = [], self.ips
        self._set_public({})
        successor._set_public(public)
        return successor

    def notify(self) -> None:
        """Report a network event."""
        for on_change, _ in list(self._watchers):
            on_change()

    def wake(self) -> None:
        """Report waking from sleep."""
        for _, on_wake in list(self._watchers):
            on_wake()

    # What an endpoint asks of its host

    @property
    def environment(self) -> Mapping[str, str]:
        return {}

    def uplinks(self) -> list[Uplink]:
        held = (each for each in self.local_addresses() if each.ip not in self.bridges)
        return [Uplink(each.interface, ":" in each.ip) for each in held]

    def clock(self) -> float:
        return asyncio.get_running_loop().time()

    def token(self) -> bytes:
        return self._random.randbytes(TOKEN_SIZE)

    def has_descriptors(self, promised: Callable[[], int]) -> bool:
        return True

    def jitter(self) -> float:
        return self._random.random()

    def local_addresses(self) -> list[LocalAddress]:
        held = {"br0": self.bridges, "eth0": self.ips, "wwan0": self._modem_ips}
        return [LocalAddress(ip, interface) for interface, ips in held.items() for ip in ips]

    def source_for(self, ip: str) -> str | None:
        own = [*self.ips, *self._modem_ips]
        return next((each for each in own if (":" in each) == (":" in ip)), None)

    async def resolve(self, name: str) -> list[str]:
        self.traffic += LOOK_UP
        await asyncio.sleep(self.network.round_trip)
        source = self.source_for("0.0.0.0") or self.source_for("::")
        names, prefix = self.network.names, self.network.nat64
        if prefix:
            names = {IPV4_ONLY: [f"{prefix}192.0.0.170"], **names}
        is_online = source and self._uplink_of(source) not in self.dead_uplinks and self.has_gateway
        if not (is_online and self.has_dns and name in names):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return list(names[name])

    def recall(self, folder: str, name: str) -> list[str]:
        return self._remembered.get((folder, name), [])

    def remember(self, folder: str, name: str, addresses: list[str]) -> None:
        self._remembered[folder, name] = addresses

    def is_lan(self, interface: str) -> bool:
        return interface == "eth0" and self.lan is not None

    def open_multicast(self, on_group: OnPacket, on_reply: OnPacket) -> Multicast:
        return LanSocket(self, next(self._ports), on_group, on_reply)

    def watch(
        self, on_change: Callable[[], None], on_wake: Callable[[], None]
    ) -> Callable[[], None]:
        self._watchers.append((on_change, on_wake))
        return lambda: self._watchers.remove((on_change, on_wake))

    def claim(self, name: str) -> Callable[[], None] | None:
        if name in self._claims:
            return None
        self._claims.add(name)
        return lambda: self._claims.remove(name)

    def register(self, instance: bytes | None = None) -> tuple[bytes, Callable[[], None]]:
        origin = Origin.from_facts(self._hardware, self._boot, self._boot, self._boot)
        instance = instance or origin.instance(self.token())
        return instance, self.claim(instance.hex()) or (lambda: None)

    def is_dead(self, instance: bytes, own_instance: bytes) -> bool:
        ran_here = Origin.of(instance).shares_machine_with(Origin.of(own_instance))
        return ran_here and instance.hex() not in self._claims

    async def serve_status(self, answer: Answerer) -> None:
        """Nothing of a simulated machine shows on the real one."""

    async def listen(
        self, address: Address, accept: Callable[[], asyncio.BaseProtocol]
    ) -> BoundPort:
        port = address.port or next(self._ports)
        if port in self._listeners:
            raise os_error(errno.EADDRINUSE)
        self._listeners[port] = accept
        return BoundPort(Address(address.host, port), lambda: self._listeners.__delitem__(port))

    async def connect(
        self, address: Address, link: asyncio.BaseProtocol, options: DialOptions | None = None
    ) -> None:
        self.dials += 1
        network, options = self.network, options or DialOptions()
        target = self.portal or Address(network.untranslated(address.host), address.port)
        ip = self.modem if options.interface == "wwan0" else self.source_for(address.host)
        if ip is None or self.dial_error:
            raise os_error(self.dial_error or errno.ENETUNREACH)
        self.dials_on[self._uplink_of(ip)] += 1
        if options.source_port:
            await self._punch(cast(Link, link), Address(ip, options.source_port), target)
            return
        public, wait = self._public[ip], 1.0
        while not (other := self._reach(public, target.host)):
            self.traffic += SYN
            await asyncio.sleep(wait)  # TCP repeats its SYN at these intervals.
            wait *= 2
        self.traffic += SYN + HEADERS
        await asyncio.sleep(network.round_trip)
        if not other.ips or (accept := other._listeners.get(target.port)) is None:
            raise os_error(errno.ECONNREFUSED)
        port = next(self._ports) % 40000 + 20000
        ours = self._join(
            other,
            (cast(Link, link), Address(ip, port), address),
            (cast(Link, accept()), target, Address(public, port)),
            lambda: self._reach(public, target.host) is not None,
            options.segment_size,
        )
        if not self._public:  # The machine crashed or was unplugged meanwhile.
            ours.fail(os_error(errno.ENETDOWN), tell=False)

    def _send_on_lan(self, packet: bytes, port: int, to: Address | None, ip: str | None) -> None:
        """Without `to`, it goes to the group. Without `ip`, it comes from the usual address."""
        if not (source := ip or (to and self.source_for(to.host))):
            return
        self.multicasts.append(packet)
        self.traffic += HEADERS + len(packet)

        def arrive() -> None:
            for other in self.network.neighbours(self):
                if to.host in other.ips if to else other.source_for(source):
                    for sock in other.sockets:
                        sock.receive(packet, Address(source, port), to)

        asyncio.get_running_loop().call_later(self.network.round_trip / 2, arrive)

    async def _punch(self, link: Link, local: Address, target: Address) -> None:
        """Whichever of the two ends connects later joins them."""
        self.traffic += SYN
        public = Address(self._public[local.host], local.port)
        other = self.network.holder_of(target.host)
        await asyncio.sleep(self.network.round_trip)

        def is_open() -> bool:
            return self._reach(public.host, target.host, through_nat=True) is not None

        may_pass = other and other.keeps_ports and self.keeps_ports and is_open()
        if other and may_pass and (waiting := other._punching.get((target.port, public))):
            far = waiting[0], Address(other.ips[0], target.port), public
            self._join(other, (link, local, target), far, is_open, None)
            waiting[1].set_result(None)
            return
        self._punching[local.port, target] = link, (joined := asyncio.Future[None]())
        try:
            await asyncio.shield(joined)
        finally:
            del self._punching[local.port, target]

    def _join(
        self,
        other: "Machine",
        near: tuple[Link, Address, Address],
        far: tuple[Link, Address, Address],
        is_open: Callable[[], bool],
        segment_size: int | None,
    ) -> PipeEnd:
        """Each end is a link, with its local and its remote address. Give ours."""

        def meter(size: int) -> None:
            self.traffic += size
            other.traffic += size

        meter(3 * SYN)  # This covers the rest of opening it, and closing it.
        fits = min(self.mtu or inf, other.mtu or inf) - HEADERS
        largest_write = inf if (segment_size or inf) <= fits else fits
        wire = Wire(self.network.round_trip / 2, self.network.rate, is_open, largest_write)
        ours = PipeEnd(*near, wire, self.connections.pop, meter)
        theirs = PipeEnd(*far, wire, other.connections.pop, meter)
        ours.other, theirs.other = theirs, ours
        self.connections[ours] = other.connections[theirs] = None
        far[0].connection_made(theirs)
        near[0].connection_made(ours)
        return ours

    def _reach(self, public: str, ip: str, *, through_nat: bool = False) -> "Machine | None":
        """The machine at `ip`, if packets pass between it and our address `public`."""
        sender, holder = self.network.holder_of(public), self.network.holder_of(ip)
        if sender is None or sender.silenced:
            return None
        if near := [each for each in self.network.neighbours(sender) if ip in each.ips]:
            return near[0]
        if holder is None or holder.silenced:
            return None
        if (holder.nat and not through_nat) or not (sender.has_gateway and holder.has_gateway):
            return None
        uplinks = sender._uplink_of(public), holder._uplink_of(ip)
        if uplinks[0] in sender.dead_uplinks or uplinks[1] in {"wwan0", *holder.dead_uplinks}:
            return None
        return None if self.portal and ip != self.portal.host else holder

    @property
    def _modem_ips(self) -> list[str]:
        return [self.modem] if self.modem else []

    def _uplink_of(self, ip: str) -> str:
        return "wwan0" if ip == self.modem else "eth0"

    def _set_public(self, public: dict[str, str]) -> None:
        self.network.reassign(self, self._public.values(), public.values())
        self._public = public


class LanSocket(Multicast):
    """One endpoint's UDP sockets. It is among its machine's `sockets` until it is closed."""

    def __init__(self, machine: Machine, port: int, on_group: OnPacket, on_reply: OnPacket) -> None:
        self._machine, self._port = machine, port
        self._on_group, self._on_reply = on_group, on_reply
        self._families: set[bool] = set()
        machine.sockets.append(self)

    def join(self, addresses: Iterable[LocalAddress]) -> None:
        self._families = {":" in each.ip for each in addresses}

    def send_to_group(self, packet: bytes, addresses: Iterable[LocalAddress]) -> None:
        for each in addresses:
            self._machine._send_on_lan(packet, self._port, None, each.ip)

    def reply(self, packet: bytes, to: Address, source: str | None) -> None:
        self._machine._send_on_lan(packet, self._port, to, source)

    def receive(self, packet: bytes, source: Address, to: Address | None) -> None:
        if to and to.port == self._port:
            self._on_reply(packet, source)
        elif not to and (":" in source.host) in self._families:
            self._on_group(packet, source)

    def close(self) -> None:
        self._machine.sockets.remove(self)
