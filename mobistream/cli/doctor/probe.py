"""What the checks on the network share: our credentials, look-ups, and the links to clean up."""

import asyncio
import contextlib

from mobistream.cli.doctor.findings import Trail
from mobistream.identity import Identity
from mobistream.links.host import Host
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.protocol.addresses import MAX_CANDIDATES, Address
from mobistream.serial.lines import Lines


class Probe:
    """Unlike an endpoint it neither listens nor publishes, so it leaves no trace."""

    def __init__(self, host: Host, identity: Identity) -> None:
        self.id = identity.id
        self.links = LinkManager(host, identity)
        self.lines = Lines(self.links)
        self._links = contextlib.ExitStack()

    def deadline(self, seconds: float) -> float:
        return asyncio.get_running_loop().time() + seconds

    def own(self, link: Link) -> Link:
        self._links.callback(link.drop)
        return link

    async def resolve(self, address: Address, trail: Trail, step: str) -> list[Address]:
        if address.ip:
            return [address]
        cure = "check the name's spelling, and this machine's DNS"
        look_up = self.links.host.resolve(address.host)
        found = await trail.attempt(step, address.host, look_up, lambda _: cure)
        if ips := (found or [])[:MAX_CANDIDATES]:
            trail.ok(step, f"{address.host} is {', '.join(ips)}")
        return [Address(ip, address.port) for ip in ips]

    async def aclose(self) -> None:
        self._links.close()
        await self.links.aclose()
        await self.lines.aclose()
