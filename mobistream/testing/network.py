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
from mobistream.protocol.addresses import Address
from mobistream.protocol.frames import TOKEN_SIZE
from mobistream.system.control import Answerer
from mobistream.system.host import BoundPort, DialOptions, Host
from mobistream.system.instances import Origin
from mobistream.system.interfaces import LocalAddress, Uplink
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
        self.dials = 0
        self.traffic = 0  # This counts roughly the bytes of its IP packets, in and out.
        self.dials_on: Counter[str] = Counter()
        self.connections: dict[PipeEnd, None] = {}
        self._public: dict[str, str] = {}  # This maps each of `ips` to what the network sees.
        self._listeners: dict[int, Callable[[], asyncio.BaseProtocol]] = {}
        self._watchers: list[tuple[Callable[[], None], Callable[[], None]]] = []
        self._remembered: dict[str, list[str]] = {}
        self._claims: set[str] = set()
        self._ports = itertools.count(20000)
        self._hardware = self._boot = self.token().hex()

    # Disturbances

    def move(self, *, ipv4: bool = True, ipv6: bool = False) -> None:
        """Lose every address, and get new ones."""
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
        successor._hardware = self._hardware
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
        if (
            not source
            or self._uplink_of(source) in self.dead_uplinks
            or name not in self.network.names
        ):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return list(self.network.names[name])

    def recall(self, name: str) -> list[str]:
        return self._remembered.get(name, [])

    def remember(self, name: str, ips: list[str]) -> None:
        self._remembered[name] = ips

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
        network, target = self.network, self.portal or address
        options = options or DialOptions()
        ip = self.modem if options.interface == "wwan0" else self.source_for(address.host)
        if ip is None or self.dial_error:
            raise os_error(self.dial_error or errno.ENETUNREACH)
        self.dials_on[self._uplink_of(ip)] += 1
        public, wait = self._public[ip], 1.0
        while not (other := self._reach(public, target.host)):
            self.traffic += SYN
            await asyncio.sleep(wait)  # TCP repeats its SYN at these intervals.
            wait *= 2
        self.traffic += SYN + HEADERS
        await asyncio.sleep(network.round_trip)
        if not other.ips or (accept := other._listeners.get(target.port)) is None:
            raise os_error(errno.ECONNREFUSED)

        def is_open() -> bool:
            return self._reach(public, target.host) is not None

        def meter(size: int) -> None:
            self.traffic += size
            other.traffic += size

        meter(3 * SYN)  # This covers the rest of opening it, and closing it.
        fits = min(self.mtu or inf, other.mtu or inf) - HEADERS
        largest_write = inf if (options.segment_size or inf) <= fits else fits
        wire = Wire(network.round_trip / 2, network.rate, is_open, largest_write)
        port = next(self._ports) % 40000 + 20000
        near, far = cast(Link, link), cast(Link, accept())
        ours = PipeEnd(near, Address(ip, port), address, wire, self.connections.pop, meter)
        theirs = PipeEnd(far, target, Address(public, port), wire, other.connections.pop, meter)
        ours.other, theirs.other = theirs, ours
        self.connections[ours] = other.connections[theirs] = None
        far.connection_made(theirs)
        near.connection_made(ours)
        if not self._public:  # The machine crashed or was unplugged meanwhile.
            ours.fail(os_error(errno.ENETDOWN), tell=False)

    def _reach(self, public: str, ip: str) -> "Machine | None":
        """The machine at `ip`, if packets pass between it and our address `public`."""
        sender, holder = self.network.holder_of(public), self.network.holder_of(ip)
        if sender is None or holder is None or sender.silenced or holder.silenced or holder.nat:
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
