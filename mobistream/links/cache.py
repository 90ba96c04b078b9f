"""The addresses at which each DNS name and peer was last found, for when nobody can tell us."""

import contextlib
from collections.abc import Sequence

from mobistream.protocol.addresses import MAX_CANDIDATES, Address, parse_ip
from mobistream.system.host import Host

# These are folders. The number is their format's version.
NAMES, PEERS, PATHS = "dns-1", "peers-1", "paths-1"
MAX_OF_OTHER_PROGRAMS = 4


def last_ips(host: Host, name: str) -> list[str]:
    return list(filter(parse_ip, host.recall(NAMES, name)))[:MAX_CANDIDATES]


def remember_ips(host: Host, name: str, ips: Sequence[str]) -> None:
    """Answers that rotate must not wear the disk, so each is added to the ones before."""
    if not set(ips[:MAX_CANDIDATES]).issubset(last := last_ips(host, name)):
        host.remember(NAMES, name, list(dict.fromkeys([*ips, *last]))[:MAX_CANDIDATES])


def last_addresses(host: Host, id: str) -> tuple[Address, ...]:
    addresses = []
    for text in host.recall(PEERS, id)[: MAX_CANDIDATES + MAX_OF_OTHER_PROGRAMS]:
        with contextlib.suppress(ValueError):
            addresses.append(Address.parse(text))
    return tuple(each for each in addresses if each.ip and each.port)


def needed_relay(host: Host, id: str) -> bool:
    return "relay" in host.recall(PATHS, id)


def remember_peer(host: Host, id: str, addresses: Sequence[Address], *, needed_relay: bool) -> None:
    """The addresses replace what was known of their program. Other ports may be other programs'."""
    ports = {each.port for each in addresses}
    others = [each for each in last_addresses(host, id) if each.port not in ports]
    host.remember(PEERS, id, [str(each) for each in (*addresses, *others[:MAX_OF_OTHER_PROGRAMS])])
    host.remember(PATHS, id, ["relay"] * needed_relay)
