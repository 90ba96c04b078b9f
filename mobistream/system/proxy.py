"""Proxies: which one the user has named, for which hosts, and asking it for a connection."""

import asyncio
import base64
import contextlib
import ipaddress
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import printable

VARIABLES = "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"  # The first good one counts.
DEFAULT_PORTS = {"http": 80, "socks5": 1080, "socks5h": 1080, "socks": 1080}
MAX_REPLY = 1 << 14
MAX_SOCKS_FIELD = 255
SWITCHING_PROTOCOLS = 101
# `urlsplit` won't do, as people leave characters such as # and / in a password unescaped.
_URL = re.compile(
    r"(?s)(?:(?P<scheme>[a-zA-Z0-9+.-]*)://)?"
    r"(?:(?P<user>[^:]*)(?::(?P<password>.*))?@)?(?P<at>[^@]*)"
)
_STATUS_LINE = re.compile(
    rb"HTTP/[0-9]\.[0-9] (?P<code>[1-9][0-9]{2})(?: (?P<reason>[^\r\n]*))?\r?\n"
)
_END_OF_HEAD = re.compile(rb"\n\r?\n")


class ProxyError(ConnectionError):
    """The proxy was reached, and gave no connection."""


class ProxyLoginError(ProxyError):
    """The proxy wants a user and password, or other ones."""


@dataclass(frozen=True, slots=True)
class Proxy:
    """An HTTP or SOCKS5 proxy, and the login for it."""

    scheme: str
    address: Address
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)

    @classmethod
    def parse(cls, url: str) -> "Proxy":
        """Read `[SCHEME://][USER[:PASSWORD]@]HOST[:PORT]`. No error repeats any of the login."""
        match = _URL.fullmatch(url.strip())
        assert match
        scheme = (match["scheme"] or "http").lower()
        if scheme not in DEFAULT_PORTS:
            raise ValueError(
                f"a proxy's URL starts with http:// or socks5://, not {scheme[:20]}://"
            )
        try:
            address = Address.parse(match["at"].removesuffix("/"), DEFAULT_PORTS[scheme])
        except ValueError:  # Its message would repeat a login that lacks its @.
            address = None
        if not (address and address.host and address.port):
            raise ValueError(
                "a proxy's URL must end with HOST or HOST:PORT, with a port up to 65535"
            )
        user, password = (
            unquote(match[part] or "", errors="surrogateescape") for part in ("user", "password")
        )
        if scheme != "http" and not all(map(_fits_socks, (user, password))):
            raise ValueError(
                f"a SOCKS user or password is up to {MAX_SOCKS_FIELD} ASCII characters"
            )
        return cls(scheme, address, user, password)

    async def open(self, sock: socket.socket, target: Address) -> None:
        """Make `sock`, which is connected to the proxy, lead to `target`."""
        target = Address(target.ascii_host, target.port)
        try:
            await (self._open_http if self.scheme == "http" else self._open_socks)(sock, target)
        except (ConnectionResetError, BrokenPipeError):
            # A reset would be taken for the target's, and a nameserver's makes us hold off.
            raise ProxyError("the proxy hung up") from None

    async def _open_http(self, sock: socket.socket, target: Address) -> None:
        # python-socks takes one read for the whole reply, which a proxy may send in pieces.
        lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
        if self.user or self.password:
            login = f"{self.user}:{self.password}".encode(errors="surrogateescape")
            lines.append(f"Proxy-Authorization: Basic {base64.b64encode(login).decode()}")
        await asyncio.get_running_loop().sock_sendall(sock, "\r\n".join([*lines, "\r\n"]).encode())
        code, reason = await _final_status(sock)
        if code >= 300:
            # Some proxies answer a wrong password with 401.
            error = ProxyLoginError if code in (401, 407) else ProxyError
            raise error(f"the proxy answered {code} {printable(reason, 80)}".strip())

    async def _open_socks(self, sock: socket.socket, target: Address) -> None:
        import python_socks
        from python_socks.async_.asyncio import Proxy as Client

        connected: Any = _Connected(sock)
        user, password = self.user or None, self.password or None
        client = Client(
            python_socks.ProxyType.SOCKS5, "", 0, user, password, rdns=True, forward=connected
        )
        try:
            await client.connect(target.host, target.port)
        except UnicodeDecodeError:  # A host name in the reply is not text.
            raise ProxyError("the proxy did not answer in SOCKS") from None
        except python_socks.ProxyError as error:
            # python-socks gives a refused login neither a type nor a code of its own.
            kind = ProxyLoginError if "authentication" in str(error).lower() else ProxyError
            raise kind(f"the SOCKS proxy failed: {error}") from None

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}"


@dataclass(frozen=True)
class _Connected:
    """Stands for an earlier proxy in a chain, so that python-socks uses our socket."""

    sock: socket.socket

    async def connect(self, **_: object) -> socket.socket:
        return self.sock


@dataclass(frozen=True)
class ProxySettings:
    """The proxy, the entries of `no_proxy`, why any variables are ignored, and which was used."""

    proxy: Proxy | None = None
    exceptions: tuple[str, ...] = ()
    fault: str = ""
    variable: str = ""

    @classmethod
    def read(cls, url: str | None, environment: Mapping[str, str]) -> "ProxySettings":
        """`url` overrides the environment's proxy, and an empty one means none.

        A bad `url` raises. A bad variable may be meant for other programs, and must not stop us.
        """
        listed = environment.get("no_proxy") or environment.get("NO_PROXY", "")
        exceptions = tuple(listed.lower().replace(",", " ").split())
        if url is not None:
            return cls(Proxy.parse(url) if url.strip() else None, exceptions)
        proxy, variable = None, ""
        faults: dict[str, str] = {}  # Several variables often hold one URL, which is the key.
        for name in VARIABLES:
            if not proxy and (url := environment.get(name, "").strip()):
                try:
                    proxy, variable = Proxy.parse(url), name
                except ValueError as error:
                    faults.setdefault(url, f"{name}: {error}")
        return cls(proxy, exceptions, "; ".join(faults.values()), variable)

    def proxy_for(self, target: Address) -> Proxy | None:
        if "%" in target.host or any(_matches(entry, target) for entry in self.exceptions):
            return None
        return self.proxy


async def _final_status(sock: socket.socket) -> tuple[int, str]:
    """Read an HTTP reply's head, and give its code and reason.

    Its headers are skipped: a client must ignore the framing ones after a successful CONNECT
    (RFC 9110, section 9.3.6), and h11 would reject a bad value.
    """
    received, start = b"", 0
    while b"HTTP/".startswith(received[start : start + 5]):
        if end := _END_OF_HEAD.search(received, start):
            status = _STATUS_LINE.match(received, start)
            if not status or (code := int(status["code"])) == SWITCHING_PROTOCOLS:
                break
            if code >= 200:
                return code, (status["reason"] or b"").decode(errors="replace")
            start = end.end()
        elif not (room := MAX_REPLY - len(received)):
            raise ProxyError(f"the proxy's answer is longer than {MAX_REPLY} bytes")
        elif data := await asyncio.get_running_loop().sock_recv(sock, room):
            received += data
        else:
            raise ConnectionResetError
    raise ProxyError("the proxy did not answer in HTTP")


def _fits_socks(text: str) -> bool:
    return text.isascii() and len(text) <= MAX_SOCKS_FIELD


def _matches(entry: str, target: Address) -> bool:
    """An entry is `*`, a network, or an address or domain with an optional port."""
    with contextlib.suppress(ValueError):
        if "/" in entry:
            return target.ip is not None and target.ip in ipaddress.ip_network(entry, strict=False)
        listed = Address.parse(entry.lstrip("*."), target.port)
        domain, host = listed.host.removesuffix("."), target.host.removesuffix(".")
        same = listed.ip == target.ip if target.ip else f".{host}".endswith(f".{domain}")
        return entry == "*" or (same and listed.port == target.port)
    return False
