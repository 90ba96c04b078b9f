"""A machine in a lab, and all that can happen to its network."""

import contextlib
import json
import time
from ipaddress import ip_address

from tests.netns import no_netlink
from tests.netns.namespace import Namespace, wait_for

GATEWAY = {4: "10.0.0.1", 6: "fe80::1"}
PUBLIC = {4: ip_address("10.1.0.0"), 6: ip_address("fd00:1::")}
PRIVATE = ip_address("192.168.0.0")

_METER_RULES = """
table inet usage {
    counter traffic {}
    chain received { type filter hook prerouting priority raw; iif != lo counter name traffic; }
    chain sent { type filter hook postrouting priority raw; oif != lo counter name traffic; }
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


class Host(Namespace):
    def __init__(self, lab, label):
        super().__init__(label, lab.folder / "hosts")
        self.label = label
        self.dns_name = f"{label}.test"
        self.plugged_at = None  # `time.monotonic()` just before it was last given addresses
        self._lab = lab
        self._ports = {}  # the router's end of each interface
        self._plugged = {}  # the addresses of each interface, the newest last
        self._mappings = {}  # the public address for each private one

    @property
    def addresses(self):
        """Its own, those that it prefers first."""
        return [str(ip) for ips in reversed(self._plugged.values()) for ip in ips]

    def start(self, *command, **options):
        sandbox = () if self._lab.netlink else no_netlink.PREFIX
        return super().start(*sandbox, *command, **options)

    def plug(self, interface="eth0", *, ipv4=True, ipv6=False, nat=False, default_route=True):
        """Join a new network, which becomes the preferred one. `nat` applies to IPv4."""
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

    def throttle(self, rate, interface="eth0"):
        """Let it receive `rate` bytes a second, through a queue of a tenth of a second."""
        bucket = "tbf", "rate", f"{rate}bps", "burst", "4k", "latency", "100ms"
        self._lab.router.run("tc", "qdisc", "add", "dev", self._ports[interface], "root", *bucket)

    def lose(self, share):
        """Drop this share of the packets that it is sent."""
        self.nft(_LOSS_RULES % round(share * 10_000))

    def meter(self):
        """Start counting. Gives a function for the bytes of IP packets since, in and out."""
        self.nft(_METER_RULES)

        def read():
            listing = json.loads(self.run("nft", "--json", "list counter inet usage traffic"))
            return listing["nftables"][-1]["counter"]["bytes"]

        return read

    def wait_for_port(self, port):
        listing = "ss", "--no-header", "--listening", "--tcp", "--udp", f"sport = :{port}"
        wait_for(lambda: self.run(*listing), f"{self.label} to listen on port {port}")

    def router_port(self, interface="eth0"):
        if interface not in self._ports:
            self._ports[interface] = port = f"port{next(self._lab.numbers)}"
            self._lab.router.ip(
                f"link add {port} up type veth peer name {interface} netns {self.name}",
                f"address add {GATEWAY[4]}/32 dev {port}",
                f"address add {GATEWAY[6]}/64 dev {port}",
            )
            self.ip(f"link set {interface} up")
        return self._ports[interface]

    def _map(self, private):
        self._mappings[private] = public = PUBLIC[4] + next(self._lab.numbers)
        self._lab.router.nft(f"add element inet lab mappings {{ {private} : {public} }}")


def _default_route(ip, interface, metric):
    everywhere = "0.0.0.0/0" if ip.version == 4 else "::/0"
    return (
        f"route add {everywhere} via {GATEWAY[ip.version]} dev {interface} onlink metric {metric}"
    )
