"""What `serve` prints: the commands that reach it, ready to paste on the other side."""

import getpass
import shlex
import socket
from collections.abc import Iterator, Mapping

from mobistream.endpoint import Endpoint
from mobistream.ids import Contact
from mobistream.protocol.addresses import Address, LineAddress
from mobistream.streams.local import parse_place


def invitation(endpoint: Endpoint, targets: Mapping[str, str]) -> Iterator[str]:
    nameservers = endpoint.config.nameservers
    options = [word for contact in nameservers for word in ("--nameserver", str(contact))]
    addresses = _addresses(endpoint)
    best, others = next(iter(addresses), None), addresses[1:]
    line = LineAddress.parse(endpoint.lines[0]) if endpoint.lines else None
    peer = str(Contact(endpoint.id, None if nameservers else best, line))
    for service, target in targets.items():
        connect = shlex.join(["mobistream", "connect", *options, peer, service])
        yield f"To reach {service}, run this on the other side:"
        if service.lower() == "ssh":
            yield "  " + shlex.join(["ssh", "-o", f"ProxyCommand={connect}", _login()])
        else:
            route = f"{_local_for(service, target)}={service}"
            yield "  " + shlex.join(["mobistream", "forward", *options, peer, route])
            yield "or, for stdin and stdout:"
            yield "  " + connect
    if line:
        yield f"In place of {line.device}, name the device at that end of the line."
    if others and not nameservers:
        yield f"This machine is also at {', '.join(map(str, others))}."


def _addresses(endpoint: Endpoint) -> list[Address]:
    """The likeliest first. While the machine is offline, its name is the best that we have."""
    addresses = sorted(map(Address.parse, endpoint.addresses), key=lambda a: a.is_loopback)
    return addresses or ([Address(socket.gethostname(), endpoint.port)] if endpoint.port else [])


def _local_for(service: str, target: str) -> str:
    """A port that recalls the target's, needs no root, and is unlikely to be taken."""
    place = parse_place(target)
    return str(20000 + place.port % 10000) if isinstance(place, Address) else f"./{service}.sock"


def _login() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        return socket.gethostname()
