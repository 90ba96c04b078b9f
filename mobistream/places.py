"""Where a local socket is, as users write it."""

import os
import re

from mobistream.protocol.addresses import LOOPBACK, Address
from mobistream.redaction import redacted

Place = Address | str  # a str is the path of a Unix socket

DEFAULT_PORTS = {"tcp": None, "http": 80, "https": 443}
_QUOTED = re.compile(r"""(?s)(["'])(.*)\1""")
_URL = re.compile(r"(?s)([a-zA-Z][a-zA-Z0-9+.-]*)://(.*)")
_PATH = re.compile(r"(?s)(?!//[^/]*:)(?i:unix:(?://)?)?((?:\.{0,2}|~[\w.-]*)/.*)")
# Without ./ before it, a path must not look like an address, as 80/udp and example.com/app do.
_BARE_PATH = re.compile(r"(?s)[\w.][\w. +-]*/.+")
_LIKE_AN_ADDRESS = re.compile(
    r"(?si)(?!.*\.sock$)([0-9]+|localhost|[\w-]+\.[\w.-]+)/.*|[^/]*/[0-9]+"
)


def parse_place(text: str) -> Place:
    """Read `[HOST:]PORT`, which is on loopback unless it names a host, or a path with a `/`."""
    if "/" in (text := plain_place(text)):
        return os.path.expanduser(text)
    return Address.parse_local(text, default_host=LOOPBACK)


def parse_target(text: str) -> Place:
    place = parse_place(text)
    if isinstance(place, Address) and not place.port:
        raise ValueError(f"{text!r} is no target: port 0 can't be connected to")
    return place


def plain_place(text: str) -> str:
    """Give the `[HOST:]PORT` or path in `text`, without quotes, a URL's scheme or a `/tcp`."""
    text = text.strip()
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[2].strip()
    shown = repr(*redacted([text]))
    if path := _PATH.fullmatch(text):
        return path[1]
    if url := _URL.fullmatch(text):
        scheme, address = url[1].lower(), url[2].removesuffix("/")
        if scheme not in DEFAULT_PORTS:
            raise ValueError(f"{shown} is no TCP address: give [HOST:]PORT, or a socket's path")
        if not address or re.search("[/?#@]", address):
            raise ValueError(f"{shown} must have only HOST:PORT after {scheme}://")
        return str(Address.parse_local(address, DEFAULT_PORTS[scheme], default_host=LOOPBACK))
    if _BARE_PATH.fullmatch(text) and not _LIKE_AN_ADDRESS.fullmatch(text):
        return text
    address, _, protocol = re.sub("(?i)^tcp:", "", text).partition("/")
    if protocol.lower() == "udp" or address.lower().startswith("udp:"):
        raise ValueError(f"{shown} is a UDP port, and only TCP and Unix sockets are carried")
    if protocol.lower() in ("", "tcp") and re.fullmatch(r"[0-9]+|[^@]*:[^@]*", address):
        return address
    name = text if re.fullmatch(r"[\w.-]{1,40}", text) else "NAME"
    raise ValueError(f"{shown} is neither [HOST:]PORT nor a socket's path, such as ./{name}")
