"""Accepting links that may come through a front: a reverse proxy, such as nginx or HAProxy."""

import asyncio
import ipaddress
from collections.abc import Callable, Iterable
from typing import cast

from mobistream import log
from mobistream.links.link import Link
from mobistream.links.tls import TlsContext
from mobistream.protocol.addresses import Address, AddressUpdate, candidates, parse_ip
from mobistream.protocol.codec import Codec
from nameserver import proxy_protocol
from nameserver.proxy_protocol import NO_HEADER, Header, HeaderError

HEADER_TIMEOUT = 2.0  # from its first byte. A front writes it all at once

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class Fronts:
    """The addresses whose PROXY headers are believed."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._networks = list(map(_parse_network, texts))

    def __contains__(self, source: Address | None) -> bool:
        ip = source.ip if source else None
        return ip is not None and any(ip in network for network in self._networks)


class AcceptedLink(Link):
    """A link that may begin with a PROXY header.

    On a link from a front, `on_client(link, address)` gives the client's address, or the front's
    if it names none.
    """

    def __init__(
        self,
        tls_context: TlsContext,
        codec: Codec,
        fronts: Fronts,
        log_limiter: log.LogLimiter,
        *,
        on_connected: Callable[["AcceptedLink"], None],
        on_client: Callable[[Link, Address | None], None],
    ) -> None:
        super().__init__(
            tls_context, codec, on_connected=cast(Callable[[Link], None], on_connected)
        )
        self._fronts = fronts
        self._log_limiter = log_limiter
        self._on_client = on_client
        self._header: Header | None = None
        self._header_timer: asyncio.TimerHandle | None = None
        self._unread = b""

    @property
    def remote_is_front(self) -> bool:
        """Is `remote` a front's address, which may stand for any client?"""
        return not (self._header and self._header.client) and self.remote in self._fronts

    def addresses_from(self, update: AddressUpdate) -> tuple[Address, ...]:
        """Where the endpoint that sent `update` may be dialled."""
        if self.remote_is_front:
            return candidates(update.addresses, self.remote)
        return update.seen_from(self.remote)

    # What the pipe calls

    def data_received(self, ciphertext: bytes | memoryview) -> None:
        if self._header:
            super().data_received(ciphertext)
        elif not self.error:
            self._unread += ciphertext
            if self._read_header():
                unread, self._unread = self._unread, b""
                super().data_received(unread)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    # Internals

    def _read_header(self) -> bool:
        """Return whether TLS comes next."""
        from_front = self.remote in self._fronts
        try:
            header = proxy_protocol.parse(self._unread)
        except HeaderError as error:
            self._refuse(error)
            return False
        if header is None:
            if not self._header_timer:
                late = HeaderError(f"its PROXY header took more than {HEADER_TIMEOUT:g} s")
                self._header_timer = self._loop.call_later(HEADER_TIMEOUT, self._refuse, late)
            return False
        self._cancel_header_timer()
        if header != NO_HEADER and not from_front:
            self._refuse_unnamed()
            return False
        self._header, self._unread = header, self._unread[header.size :]
        if from_front:
            self._on_client(self, header.client or self.remote)
        return True

    def _refuse(self, error: HeaderError) -> None:
        if self.remote_is_front:  # the operator can do nothing about anyone else's garbage
            self._warn(error)
        self.fail(error)

    def _refuse_unnamed(self) -> None:
        error = HeaderError("it sent a PROXY header, but is not named as a front")
        # A connection that is reset before we accept it has no address. HAProxy's checks do that.
        if host := self.remote and self.remote.host:
            cure = f"if {host} is your own proxy, start the nameserver with --front {host}"
            self._warn(error, cure=cure)
        self.fail(error)

    def _warn(self, error: HeaderError, **fields: str) -> None:
        if self.remote and self._log_limiter.allows(self.remote.host):
            log.warning("header refused", source=str(self.remote), cause=str(error), **fields)

    def _cancel_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None


def _parse_network(text: str) -> Network:
    host, slash, prefix = text.strip().partition("/")
    try:
        given = ipaddress.ip_interface(f"{parse_ip(host)}{slash}{prefix}")
    except ValueError:
        raise ValueError(f"{text!r} is no front: expected IP or IP/PREFIX") from None
    if not given.network.prefixlen or (given.ip.is_unspecified and not slash):
        raise ValueError(
            f"{text!r} is no front: name the address that the proxy connects from, "
            "as a front can claim any address for a client"
        )
    if given.ip != given.network.network_address:
        raise ValueError(f"{text!r} is ambiguous as a front: use {given.ip} or {given.network}")
    return given.network
