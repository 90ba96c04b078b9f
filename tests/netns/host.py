"""A machine in a lab, and all that can happen to its network."""

import contextlib
import json
import re
import time
from ipaddress import ip_address

from tests.netns import no_netlink
from tests.netns.namespace import Namespace, wait_for

GATEWAY = {4: "10.0.0.1", 6: "fe80::1"}
PUBLIC = {4: ip_address("10.1.0.0"), 6: ip_address("fd00:1::")}
PRIVATE = ip_address("192.168.0.0")

# The kernel reports its own multicast groups for a second or two after an interface comes up.
_METER_RULES = """
table inet %(table)s {
    counter traffic {}
    chain count { icmpv6 type mld2-listener-report return; counter name traffic; }
    chain received { type filter hook prerouting priority raw; iif %(on)s jump count; }
    chain sent { type filter hook postrouting priority raw; oif %(on)s jump count; }
}
"""
_LOSS_RULES = """
table inet loss {
    chain received {
        type filter hook prerouting priority raw
        iif != lo numgen random mod 10000 < %d drop
    }
}
"""
_SIZE_RULES = """
table inet sizes {
    chain crossing { type filter hook forward priority filter; %s %s meta length > %d drop; }
}
"""


class Host(Namespace):
    def __init__(self, lab, label):
        super().__init__(label, lab.folder / "hosts")
        self.label = label
        self.dns_name = f"{label}.test"
        self.plugged_at = None  # `time.monotonic()` just before it was last given addresses
        self.published = None  # the ports outside and inside, if its NAT forwards one
        self._lab = lab
        self._ports = {}  # the router's end of each interface
        self._plugged = {}  # the addresses of each interface, the newest last
        self._mappings = {}  # the public address for each private one

    @property
    def addresses(self):
        """Its own, those that it prefers first."""
        return [str(ip) for ips in reversed(self._plugged.values()) for ip in ips]

    @property
    def public_address(self):
        """That of the NAT in front of its preferred address."""
        return str(self._mappings[ip_address(self.addresses[0])])

    def start(self, *command, **options):
        sandbox = () if self._lab.netlink else no_netlink.PREFIX
        return super().start(*sandbox, *command, **options)

    def plug(self, interface="eth0", *, ipv4=True, ipv6=False, nat=False, default_route=True):
        """Join a new network, which becomes the preferred one. `nat` applies to IPv4.

        An interface whose name starts with `tun` is a tun device.
        """
        number, port = next(self._lab.numbers), self.router_port(interface)
        ips = [(PRIVATE if nat else PUBLIC[4]) + number] * ipv4 + [PUBLIC[6] + number] * ipv6
        self._plugged[interface] = ips
        self._lab.update_names()
        self._lab.router.ip(*(f"route add {ip} dev {port}" for ip in ips))
        if ipv4 and nat:
            self._map(ips[0])
        steps = [f"address add {ip} dev {interface}" for ip in ips]
        if default_route:
            steps += [_default_route(ip, interface, metric=1_000_000 - number) for ip in ips]
        self.plugged_at = time.monotonic()
        self.ip(*steps)

    def unplug(self, interface=None):
        """Lose the addresses and routes of one interface, or of all."""
        for name in [interface] if interface else list(self._plugged):
            ips = self._plugged.pop(name)
            steps = [f"address delete {ip}/{ip.max_prefixlen} dev {name}" for ip in ips]
            # IPv4's routes go with the last address, and IPv6's don't.
            self.ip(*steps, *(f"route delete ::/0 dev {name}" for ip in ips if ip.version == 6))
            self._lab.router.ip(*(f"route delete {ip}" for ip in ips))
        self._lab.update_names()

    def move(self, **network):
        """Break before make."""
        self._lab.move(self, **network)

    def rebind(self):
        """Its NAT gets another public address. Connections die, and the host is told nothing."""
        for private, public in list(self._mappings.items()):
            self._lab.router.nft(
                f"add element inet lab forgotten {{ {public} }}",
                f"delete element inet lab mappings {{ {private} }}",
            )
            del self._mappings[private]
            if str(private) in self.addresses:
                self._map(private)

    def publish(self, outside, inside):
        """Have its NAT forward a port, from each public address that it has or will have."""
        self.published = outside, inside
        for private, public in self._mappings.items():
            self._forward_port(private, public)

    def cut(self):
        """Reset its TCP connections."""
        self.run("ss", "--kill", "--tcp", "state", "established")

    @contextlib.contextmanager
    def black_hole(self, interface="eth0", *, inbound=True, outbound=True):
        """Silently drop what it is sent, what it sends, or both."""
        sets = ["deafened"] * inbound + ["muted"] * outbound
        elements = [f"element inet lab {name} {{ {self._ports[interface]} }}" for name in sets]
        self._lab.router.nft(*(f"add {element}" for element in elements))
        try:
            yield
        finally:
            self._lab.router.nft(*(f"delete {element}" for element in elements))

    def drop_over(self, size, direction, interface="eth0"):
        """Silently drop larger IP packets. It needs `Lab.mtu`, so that each is one segment."""
        side = {"inbound": "oifname", "outbound": "iifname"}[direction]
        self._lab.router.nft(_SIZE_RULES % (side, self._ports[interface], size))

    def segment_sizes(self):
        """The largest segment that each of its TCP connections may send."""
        listing = self.run("ss", "--tcp", "--info", "--numeric", "state", "established")
        return [int(size) for size in re.findall(r"\bmss:(\d+)", listing)]

    def throttle(self, rate, interface="eth0", *, queue=0.1):
        """Let it receive `rate` bytes a second, through a `queue` of that many seconds."""
        bucket = "tbf", "rate", f"{rate}bps", "burst", "4k", "latency", f"{queue}s"
        self._lab.router.run("tc", "qdisc", "add", "dev", self._ports[interface], "root", *bucket)

    def lose(self, share):
        """Drop this share of the packets that it is sent."""
        self.nft(_LOSS_RULES % round(share * 10_000))

    def meter(self, interface=None):
        """Start counting. Gives a function for the bytes of IP packets since, in and out."""
        table = f"usage{next(self._lab.numbers)}"
        self.nft(_METER_RULES % {"table": table, "on": interface or "!= lo"})

        def read():
            listing = json.loads(self.run("nft", "--json", f"list counter inet {table} traffic"))
            return listing["nftables"][-1]["counter"]["bytes"]

        return read

    def dials(self):
        """How many TCP connections it has begun."""
        names, counts = (
            line.split()
            for line in self.run("cat", "/proc/net/snmp").splitlines()
            if "Tcp:" in line
        )
        return int(counts[names.index("ActiveOpens")])

    def wait_for_port(self, port):
        listing = "ss", "--no-header", "--listening", "--tcp", "--udp", f"sport = :{port}"
        wait_for(lambda: self.run(*listing), f"{self.label} to listen on port {port}")

    def router_port(self, interface="eth0"):
        if interface not in self._ports:
            self._ports[interface] = port = f"port{next(self._lab.numbers)}"
            if interface.startswith("tun"):
                self._lab.start_tun("tunnel.py", port, interface)
                steps = [f"link set {interface} netns {self.name}", f"link set {port} up"]
            else:
                steps = [f"link add {port} up type veth peer name {interface} netns {self.name}"]
            self._lab.router.ip(
                *steps,
                f"address add {GATEWAY[4]}/32 dev {port}",
                f"address add {GATEWAY[6]}/64 dev {port}",
            )
            self.ip(f"link set {interface} up")
            if mtu := self._lab.mtu:
                self._lab.router.ip(f"link set {port} mtu {mtu}")
                self.ip(f"link set {interface} mtu {mtu} gso_max_segs 1")
        return self._ports[interface]

    def _map(self, private):
        self._mappings[private] = public = PUBLIC[4] + next(self._lab.numbers)
        self._lab.router.nft(f"add element inet lab mappings {{ {private} : {public} }}")
        if self.published:
            self._forward_port(private, public)

    def _forward_port(self, private, public):
        outside, inside = self.published
        match = f"ip daddr {public} tcp dport {outside}"
        self._lab.router.nft(f"add rule inet lab published {match} dnat to {private}:{inside}")


def _default_route(ip, interface, metric):
    everywhere = "0.0.0.0/0" if ip.version == 4 else "::/0"
    return (
        f"route add {everywhere} via {GATEWAY[ip.version]} dev {interface} onlink metric {metric}"
    )
