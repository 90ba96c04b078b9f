"""An endpoint whose streams are all joined to sockets, so that another program can go on."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable

from mobistream.endpoint import Endpoint
from mobistream.errors import PeerUnreachable
from mobistream.protocol.reasons import Loss, Reason
from mobistream.saved import SavedBridge, SavedState
from mobistream.stream import Stream
from mobistream.system.lifecycle import handover

SETTLE_TIME, SETTLE_STEP = 0.1, 0.002


class ReloadableEndpoint(Endpoint):
    def continue_from(self, saved: SavedState) -> None:
        """Be the instance that saved this. Then enter the endpoint, and at once `restore`."""
        if saved.runtime.id != self.id:
            raise ValueError("the identity has changed, which takes a restart")
        self._saved = saved

    def check_access(self) -> None:
        """Of every stream, even one whose service was removed by a reload."""
        self._running().check_access()

    async def settle(self) -> None:
        """Let connections to targets finish, as one that is cut off is made a second time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SETTLE_TIME):
                while not all(bridge.sock for bridge in self._running().bridges):
                    await asyncio.sleep(SETTLE_STEP)

    def save(self, reloads: int) -> SavedState:
        """This changes nothing, and holds only until the loop's next turn."""
        runtime = self._running()
        transports = [bridge.stream for bridge in runtime.bridges if bridge.stream]
        for transport in transports:
            transport.send_batch()
        channels = dict.fromkeys([*runtime.streams, *(each.channel for each in transports)])
        places = {channel: place for place, channel in enumerate(channels)}
        bridges = tuple(
            bridge.save(places[bridge.stream.channel] if bridge.stream else None)
            for bridge in runtime.bridges
        )
        return SavedState(reloads, runtime.save(list(channels)), bridges, handover.kept())

    def restore(self, allows: Callable[[str, str], bool]) -> None:
        """`allows` takes a service and an id. If this raises, the streams are lost, and reset."""
        runtime, saved, self._saved = self._running(), self._saved, None
        assert saved
        streams: list[Stream] = []
        try:
            predicates = functools.cache(lambda service: functools.partial(allows, service))
            streams = runtime.restore(saved.runtime, predicates)
            for bridge in saved.bridges:
                stream = None if bridge.channel is None else streams[bridge.channel]
                runtime.bridges.restore(bridge, stream, functools.partial(self._open, bridge))
        except Exception:
            self._abandon(saved, streams)
            raise
        joined = {bridge.channel for bridge in saved.bridges}
        for place, stream in enumerate(streams):
            if place not in joined:  # whatever read and wrote it has gone with the old program
                stream.transport.fail(Reason.ABORTED, "its program was reloaded")

    def _abandon(self, saved: SavedState, streams: list[Stream]) -> None:
        """Undo a `restore`, however far it got."""
        runtime = self._running()
        untaken = {bridge.descriptor for bridge in saved.bridges if bridge.descriptor is not None}
        for bridge in list(runtime.bridges):
            if bridge.sock:
                untaken.discard(bridge.sock.fileno())
            bridge.abort(Reason.UNKNOWN_STREAM)
        for descriptor in untaken:
            with contextlib.suppress(OSError):  # a bad one may be what failed
                os.close(descriptor)  # which resets it
        # Before their sessions end, or those that await an answer would be opened again.
        for stream in [*streams, *runtime.streams.values()]:
            stream.transport.fail(Reason.UNKNOWN_STREAM)
            stream.transport.channel.state.window.close()
        runtime.abandon(Loss(Reason.UNKNOWN_STREAM, by_peer=False))

    async def _open(
        self, bridge: SavedBridge, protocol: asyncio.BaseProtocol, *, wait: bool = True
    ) -> Stream:
        try:
            open = await self._opener(bridge.peer, bridge.service)
        except ValueError as error:
            raise PeerUnreachable(str(error)) from None
        return await open(protocol, wait=wait)
