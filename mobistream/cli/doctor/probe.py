"""The part of an endpoint that `doctor` dials with."""

import asyncio
import contextlib

from mobistream.cli.doctor.checks import Check
from mobistream.identity import Identity
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.routes import Route
from mobistream.protocol.addresses import MAX_CANDIDATES
from mobistream.protocol.codec import Codec
from mobistream.serial.lines import Lines
from mobistream.system.host import Host
from mobistream.system.proxy import ProxySettings


class _Links(LinkManager):
    """Notes how far each dial got, so that a failure of TCP can be told from one of TLS."""

    def __init__(self, host: Host, identity: Identity, proxies: ProxySettings) -> None:
        super().__init__(host, identity, proxies)
        self.connected: set[Route] = set()

    async def connect(
        self, route: Route, peer_id: str, codec: Codec, segment_size: int | None = None
    ) -> Link:
        link = await super().connect(route, peer_id, codec, segment_size)
        self.connected.add(route)
        return link


class Probe:
    """Dials as an endpoint does, but neither listens nor publishes, so it leaves no trace."""

    def __init__(self, host: Host, identity: Identity, proxies: ProxySettings) -> None:
        self.id = identity.id
        self.links = _Links(host, identity, proxies)
        self.lines = Lines(self.links)
        self.named: set[str] = set()  # the network's conditions that have been reported
        self.cure_for_refusal = (
            f"on the peer, add `--allow {self.id}` to `mobistream serve`, or use its allow file"
        )
        self._cleanup = contextlib.ExitStack()

    def deadline(self, seconds: float) -> float:
        return asyncio.get_running_loop().time() + seconds

    def own(self, link: Link) -> Link:
        """Drop `link` when the probe closes."""
        self._cleanup.callback(link.drop)
        return link

    async def resolve(self, name: str, check: Check, step: str) -> list[str]:
        cure = "check the name's spelling, and this machine's DNS"
        found = await check.attempt(step, name, self.links.host.resolve(name), lambda _: cure)
        if ips := (found or [])[:MAX_CANDIDATES]:
            check.ok(step, f"{name} is {', '.join(ips)}")
        return ips

    async def aclose(self) -> None:
        self._cleanup.close()
        await self.links.aclose()
        await self.lines.aclose()
