"""Hosts in network namespaces, around one router that has no way out.

    with Lab(round_trip=0.1) as lab:
        laptop, robot = lab.host("laptop", nat=True), lab.host("robot", ipv6=True)
        robot.start("sshd", "-D")
        robot.wait_for_port(22)
        laptop.move()
        with robot.black_hole(inbound=False):
            ...

No address is used twice, and packets for a former one vanish without an ICMP error. To a process
from `start`, `NAME.test` resolves to the present addresses of the host NAME.
"""

import contextlib
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.netns.host import GATEWAY, Host
from tests.netns.namespace import Namespace

_SYSCTLS = (
    "net.ipv4.conf.all.rp_filter=0",
    "net.ipv4.conf.default.rp_filter=0",
    "net.ipv6.conf.default.accept_dad=0",
    "net.ipv6.conf.default.accept_ra=0",
)
# The router is also every host's NAT. A delayed packet crosses it twice, and is translated once.
_ROUTER_RULES = """
table inet lab {
    set muted { type ifname; }
    set deafened { type ifname; }
    set forgotten { type ipv4_addr; }
    map mappings { type ipv4_addr : ipv4_addr; }
    chain arriving {
        type filter hook prerouting priority raw
        iifname "delay" notrack
        ip daddr @forgotten drop
    }
    chain published { type nat hook prerouting priority dstnat; }
    chain crossing {
        type filter hook forward priority filter
        iifname @muted drop
        oifname @deafened drop
        ip saddr @forgotten drop
        ct status dnat accept
        ip daddr 192.168.0.0/16 ct state new,invalid drop
    }
    chain leaving {
        type nat hook postrouting priority srcnat
        snat ip to ip saddr map @mappings fully-random
    }
}
"""
_HOME_RULES = """
table ip home {
    chain leaving { type nat hook postrouting priority srcnat; oifname eth0 masquerade %s; }
    chain entering { type filter hook input priority filter; iifname eth0 drop; }
}
"""


class Lab:
    def __init__(self, *, round_trip=0.0):
        """`round_trip` is the delay in seconds between any two hosts and back."""
        self.round_trip = round_trip
        self.netlink = True  # whether the programs that hosts start may use it
        self.mtu = None  # for interfaces yet to be made; with one, they send no offloaded packets
        self.hosts = []
        self._names = []  # more lines for /etc/hosts
        self.numbers = itertools.count(1)  # for addresses and ports

    def __enter__(self):
        with contextlib.ExitStack() as self._exits:
            self.folder = Path(self._exits.enter_context(tempfile.TemporaryDirectory()))
            self.update_names()
            self.router = self._prepare(Namespace("router", self.folder / "hosts"))
            self.router.run("sysctl", "net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1")
            self.router.ip("route add blackhole 0.0.0.0/0", "route add blackhole ::/0")
            self.router.nft(_ROUTER_RULES)
            if self.round_trip:
                self._add_delay()
            self._exits = self._exits.pop_all()
        return self

    def __exit__(self, *error):
        self._exits.close()

    def host(self, label, *, backup=False, **network):
        """A new host, plugged in, with any `backup` uplink on wwan0. See `Host.plug`."""
        self.hosts.append(host := self.unplugged_host(label))
        if backup:
            host.plug("wwan0", **network)
        host.plug(**network)
        return host

    def move(self, *hosts, **network):
        """Move hosts at once: each has lost its old addresses before any has a new one."""
        for host in hosts:
            host.unplug()
        for host in hosts:
            host.plug(**network)

    def unplugged_host(self, label):
        return self._prepare(Host(self, label))

    def cable(self, *hosts, ipv4=True):
        """Join two hosts by a LAN with no gateway. Without `ipv4`, it has only link-local IPv6.

        Give the name of its interface at both, and the start of its IPv4 addresses.
        """
        number = next(self.numbers)
        device, subnet = f"lan{number}", f"172.20.{number}."
        hosts[0].ip(f"link add {device} type veth peer name {device} netns {hosts[1].name}")
        for place, host in enumerate(hosts, 1):
            addresses = [f"address add {subnet}{place}/24 dev {device}"] * ipv4
            host.ip(*addresses, f"link set {device} up")
        return device, subnet

    def host_at_home(self, label, *, keeps_ports=True):
        """A new host behind a router of its own, which lets only answers in. Give both."""
        box, host = self.host(f"{label}-router"), self.unplugged_host(label)
        box.run("sysctl", "net.ipv4.ip_forward=1")
        box.nft(_HOME_RULES % ("" if keeps_ports else "random"))
        host.ip(f"route add default via {self.cable(box, host)[1]}1")
        return host, box

    def add_nat64(self, prefix):
        """Translate IPv6 under a /96 prefix, and tell of it as the carrier's DNS would."""
        config = self.folder / "tayga.conf"
        settings = {"tun-device": "nat64", "ipv4-addr": "10.64.0.1", "prefix": f"{prefix}/96"}
        settings["dynamic-pool"] = "10.64.0.0/24"
        config.write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
        self.router.run("tayga", "-c", config, "--mktun")
        routes = (f"route add {each} dev nat64" for each in ("10.64.0.0/24", f"{prefix}/96"))
        self.router.ip("link set nat64 up", *routes)
        self.router.start("tayga", "-c", config, "-d", stdout=subprocess.DEVNULL)
        self._names = [f"{prefix}c000:aa ipv4only.arpa\n"]
        self.update_names()

    def set_round_trip(self, seconds):
        """It must have begun with one."""
        self._delay.stdin.write(b"%f\n" % (seconds / 2))
        self._delay.stdin.flush()

    def update_names(self):
        lines = [f"{ip} {host.dns_name}\n" for host in self.hosts for ip in host.addresses]
        text = "".join(["127.0.0.1 localhost\n", *lines, *self._names])
        # In place, as it is mounted, and never empty, as a look-up may come at any time.
        (path := self.folder / "hosts").touch()
        with path.open("r+") as file:
            file.write(text.ljust(path.stat().st_size))

    def start_tun(self, script, *arguments):
        """Run a script of this folder on the router, until it has made its tun devices."""
        command = sys.executable, Path(__file__).with_name(script), *arguments
        process = self.router.start(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not process.stdout.readline():
            raise OSError(f"{script} did not start: it needs /dev/net/tun")
        return process

    def _prepare(self, namespace):
        self._exits.callback(namespace.close)
        namespace.run("sysctl", *_SYSCTLS)
        namespace.ip("link set lo up")
        return namespace

    def _add_delay(self):
        self._delay = self.start_tun("delay.py", "delay", str(self.round_trip / 2))
        self.router.ip("link set delay txqueuelen 10000 up")
        detour = "route add default dev delay table 1", "rule add not iif delay table 1"
        for family in GATEWAY:
            self.router.ip(*detour, family=family)
