"""The endpoint's side of a relay: a link to the peer, inside a link to the nameserver."""

import asyncio
from typing import Any

from mobistream.discovery import messages as m
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.routes import Path, Route
from mobistream.protocol.codec import ProtocolError, printable
from mobistream.protocol.frames import SESSION


class RelayDenied(ConnectionRefusedError):
    def __init__(self, denied: m.Denied) -> None:
        super().__init__(printable(denied.detail))
        self.code = denied.code


async def splice(links: LinkManager, route: Route, request: m.Relay | m.AcceptRelay) -> Link:
    """Give a link to the other end. If we asked for it, its key has been verified."""
    assert route.relay
    outer = await links.dial(route, route.relay, m.AS_ENDPOINT)
    expect = request.id if isinstance(request, m.Relay) else None
    # A first try is seldom denied, so the inner handshake need not wait for the answer.
    is_eager = route.instance == m.ONLY_SERVER
    with outer.dropped_on_error():
        outer.send([request])
        tunnel = Tunnel(outer, inner := Link(links.tls_context, SESSION, expect=expect))
        if is_eager:
            inner.connection_made(tunnel)
        match await outer.receive():
            case m.Spliced(seen_as, may_unwrap):
                outer.seen_as = seen_as
                if may_unwrap:
                    outer.expects_unwrap = tunnel.is_to_unwrap = True
                    outer.send([m.MayUnwrap()])
            case m.Denied() as denied:
                raise RelayDenied(denied)
            case other:
                raise ProtocolError(f"{type(other).__name__} instead of a splice")
        if is_eager:  # Its hello has waited at the relay, which is no part of its round trip.
            inner.spoke_at = asyncio.get_running_loop().time() - outer.round_trip
        else:
            inner.connection_made(tunnel)
        outer.attach(tunnel)
        if expect:
            await inner.secured()
    return inner


class Tunnel(asyncio.Transport):
    """Makes the data frames of a link to a relay the pipe of another link."""

    def __init__(self, outer: Link, inner: Link) -> None:
        super().__init__({"path": Path.RELAY, "outer_chunk": outer.chunk})
        self._outer, self._inner = outer, inner
        self._closing = self.is_to_unwrap = False
        inner.outer = outer

    # The outer link's owner

    def on_frames(self, link: Link, frames: list[Any]) -> None:
        # An empty batch is passed on too, as a sign of life.
        self._inner.data_received(b"".join(frame for frame in frames if type(frame) is bytes))

    def on_room(self, link: Link) -> None:
        self._inner.resume_writing()

    def on_broken(self, link: Link, error: Exception) -> None:
        # Only the peer can end a stream, so whatever the relay did is just a broken pipe.
        self._close(ConnectionResetError(f"the relay failed: {error}"))

    # The inner link's transport

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._outer.send([bytes(data)])
        if self.is_to_unwrap and self._inner.peer_id:
            # The inner handshake is over, so a firewall sees the same kind of records as before.
            self.is_to_unwrap = False
            self._outer.unwrap()
        if not self._outer.room:
            self._inner.pause_writing()

    def write_eof(self) -> None:
        self._outer.finish()
        self._close(None)

    def abort(self) -> None:
        if not self._closing:
            self._outer.drop()
            self._close(None)

    def is_closing(self) -> bool:
        return self._closing

    def pause_reading(self) -> None:
        self._outer.pause_reading()

    def resume_reading(self) -> None:
        self._outer.resume_reading()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        """The outer link's limits hold for both."""

    def _close(self, error: Exception | None) -> None:
        if not self._closing:
            self._closing = True
            asyncio.get_running_loop().call_soon(self._inner.connection_lost, error)
