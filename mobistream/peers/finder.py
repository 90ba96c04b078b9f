"""Finding a link to a peer."""

from mobistream.discovery.messages import Relay
from mobistream.discovery.relay import splice
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.routes import Route
from mobistream.protocol.addresses import LineAddress
from mobistream.protocol.frames import STREAM
from mobistream.serial.lines import Lines


async def follow(route: Route, peer_id: str, links: LinkManager, lines: Lines) -> Link:
    """A link to the holder of `peer_id`, by any kind of route."""
    if isinstance(route.place, LineAddress):
        return await lines.dial(route.place, peer_id)
    if route.relay and route.instance:
        return await splice(links, route.relay, route.address, Relay(peer_id, route.instance))
    return await links.dial(route.address, peer_id, STREAM)
