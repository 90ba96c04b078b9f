"""The endpoint's side of a relay: a link to the peer, inside a link to the nameserver."""

from mobistream.discovery import messages as m
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.routes import Route
from mobistream.links.tunnel import Tunnel
from mobistream.protocol.codec import ProtocolError, printable
from mobistream.protocol.frames import SESSION


class RelayDenied(ConnectionRefusedError):
    def __init__(self, denied: m.Denied) -> None:
        super().__init__(printable(denied.detail))
        self.code = denied.code


async def splice(links: LinkManager, route: Route, request: m.Relay | m.Accept) -> Link:
    """Give a link to the other end. If we asked for it, its key has been verified."""
    assert route.relay
    outer = await links.dial(route, route.relay, m.AS_ENDPOINT)
    with outer.dropped_on_error():
        outer.send([request])
        match await outer.receive():
            case m.Spliced():
                pass
            case m.Denied() as denied:
                raise RelayDenied(denied)
            case other:
                raise ProtocolError(f"{type(other).__name__} instead of a splice")
        expect = request.id if isinstance(request, m.Relay) else None
        inner = Link(links.tls_context, SESSION, expect=expect)
        Tunnel(outer, inner).open()
        if expect:
            await inner.secured()
    return inner
