"""What becomes of a peer's request for a stream: who may have one, and how many."""

import asyncio
import functools
from collections import Counter
from collections.abc import Callable

from mobistream import log
from mobistream.links.manager import LinkManager
from mobistream.peers.channel import Channel
from mobistream.peers.driver import Driver
from mobistream.peers.peer import Peer
from mobistream.protocol.mux_frames import Open
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.stream import FIRST_CREDIT, StreamState
from mobistream.server import Server, Services
from mobistream.settings import Settings
from mobistream.stream import Stream, Streams

# A first window is not charged to the budget, so only this many accepted streams start with
# `Settings.window`. The rest start small, and grow like any other.
MAX_ROOMY, MAX_ROOMY_PER_PEER = 1024, 512


class Admission:
    def __init__(
        self,
        links: LinkManager,
        services: Services,
        streams: Streams,
        settings: Settings,
        describe: Callable[[str], str],
    ) -> None:
        self._links, self._describe = links, describe
        self._servers = services.servers
        self._streams = streams
        self._settings = settings
        self._places: Counter[str] = Counter()  # by peer
        self._count = 0
        self._roomy: set[Channel] = set()
        self._log_limiter = log.LogLimiter(asyncio.get_running_loop().time)

    def on_open(self, peer: Peer, driver: Driver, number: int, request: Open) -> None:
        server = self._servers.get(request.service)
        if server is None:
            driver.refuse(number, Loss(Reason.NO_SERVICE, False, repr(request.service)))
        elif not server.allows(peer.id):
            if self._log_limiter.allows(peer.id):
                log.warning("peer refused", peer=self._describe(peer.id), service=request.service)
            driver.refuse(number, peer.refusal(request.service))
        elif busy := self._why_busy(peer.id):
            driver.refuse(number, busy)
        else:
            server.context.copy().run(self._accept, peer, driver, number, request, server)

    def serves_any_to(self, peer_id: str) -> bool:
        if any(server.allows(peer_id) for server in self._servers.values()):
            return True
        if self._servers and self._log_limiter.allows(peer_id):
            log.warning("peer refused", peer=self._describe(peer_id))
        return False

    def _why_busy(self, peer_id: str) -> Loss | None:
        settings = self._settings
        if self._count >= settings.max_streams:
            return Loss(Reason.BUSY, by_peer=False)
        if self._places[peer_id] >= settings.max_streams_per_peer:
            return Loss(Reason.BUSY, False, "for one identity")
        if not self._links.host.has_descriptors():
            return Loss(Reason.BUSY, False, "it has too few file descriptors left")
        return None

    def _accept(
        self, peer: Peer, driver: Driver, number: int, request: Open, server: Server
    ) -> None:
        roomy = len(self._roomy) < MAX_ROOMY and self._places[peer.id] < MAX_ROOMY_PER_PEER
        size = self._settings.window if roomy else min(self._settings.window, FIRST_CREDIT)
        state = StreamState(request.id, request.service, opener=False, window=peer.window(size))
        channel = Channel(state, peer.id, peer.name)
        channel.driver = driver
        driver.accept(number, request, state, channel.notify, server.allows)
        stream = self.admit(channel, server)
        channel.notify()
        stream.transport.start(server.factory)

    def admit(self, channel: Channel, server: Server | None = None) -> Stream:
        """Give an accepted stream its place. One from before a reload has no server."""
        self._places[channel.peer_id] += 1
        self._count += 1
        if channel.state.window.floor >= self._settings.window:
            self._roomy.add(channel)
        stream = self._streams[channel] = Stream(channel)
        if server:
            server.streams[stream] = None
        channel.on_over = functools.partial(self._on_over, server)
        return stream

    def _on_over(self, server: Server | None, channel: Channel) -> None:
        stream = self._streams.pop(channel)
        if server:
            del server.streams[stream]
        if channel.state.has_unread:
            self._links.tasks.start(self._release_once_read(channel))
        else:
            self._release(channel)

    async def _release_once_read(self, channel: Channel) -> None:
        """A stream that is over still counts while we hold its bytes, or a peer could pile up."""
        state = channel.state
        window = state.window
        window.share.charge(held := max(state.received - state.consumed - window.floor, 0))
        try:
            await channel.until(lambda: not state.has_unread)
        finally:
            window.share.charge(-held)
            self._release(channel)

    def _release(self, channel: Channel) -> None:
        self._roomy.discard(channel)
        self._count -= 1
        self._places[channel.peer_id] -= 1
        if not self._places[channel.peer_id]:
            del self._places[channel.peer_id]
