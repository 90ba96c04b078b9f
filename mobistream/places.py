"""Where a local socket is, as users write it."""

import os

from mobistream.protocol.addresses import LOOPBACK, Address

Place = Address | str  # a str is the path of a Unix socket


def parse_place(text: str) -> Place:
    """Read `[HOST:]PORT`, which is on loopback unless it names a host, or a path with a `/`."""
    text = text.strip()
    if "/" in text:
        return os.path.expanduser(text)
    if ":" not in text and not text.isdecimal():
        raise ValueError(f"{text!r} is neither [HOST:]PORT nor a socket's path, such as ./{text}")
    return Address.parse_local(text, default_host=LOOPBACK)


def parse_target(text: str) -> Place:
    place = parse_place(text)
    if isinstance(place, Address) and not place.port:
        raise ValueError(f"{text!r} is no target: port 0 can't be connected to")
    return place
