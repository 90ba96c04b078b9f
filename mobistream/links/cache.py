"""The addresses at which each DNS name and peer was last found, for when nobody can tell us."""

import contextlib
from collections.abc import Sequence

from mobistream.protocol.addresses import MAX_CANDIDATES, Address, parse_ip
from mobistream.system.host import Host

MAX_OF_OTHER_PROGRAMS = 4


def last_ips(host: Host, name: str) -> list[str]:
    return list(filter(parse_ip, host.recall(name)))[:MAX_CANDIDATES]


def last_addresses(host: Host, id: str) -> tuple[Address, ...]:
    addresses = []
    for text in host.recall(id)[: MAX_CANDIDATES + MAX_OF_OTHER_PROGRAMS]:
        with contextlib.suppress(ValueError):
            addresses.append(Address.parse(text))
    return tuple(each for each in addresses if each.ip and each.port)


def remember_addresses(host: Host, id: str, addresses: Sequence[Address]) -> None:
    """These replace what was known of their program. Other ports may be other programs'."""
    ports = {each.port for each in addresses}
    others = [each for each in last_addresses(host, id) if each.port not in ports]
    host.remember(id, [str(each) for each in (*addresses, *others[:MAX_OF_OTHER_PROGRAMS])])
