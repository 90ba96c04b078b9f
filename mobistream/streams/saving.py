"""Saving an endpoint's sessions and streams, and restoring them in the next program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mobistream.peers.channel import Channel
from mobistream.peers.driver import Allows, Driver
from mobistream.peers.table import Table
from mobistream.protocol.stream import StreamState
from mobistream.saved import SavedChannel, SavedDriver, SavedRuntime
from mobistream.stream import Stream
from mobistream.streams.admission import Admission
from mobistream.streams.opening import Opening


@dataclass(frozen=True)
class Saving:
    table: Table
    admission: Admission
    opening: Opening

    def save(
        self, channels: Sequence[Channel]
    ) -> tuple[tuple[SavedDriver, ...], tuple[SavedChannel, ...]]:
        """`channels` are all that are open, and any that are over and still have bytes to give."""
        table = self.table
        places = {driver: place for place, driver in enumerate(table.drivers.values())}
        drivers = tuple(table.peer(driver.peer_id).save(driver) for driver in places)
        return drivers, tuple(self._save(channel, places) for channel in channels)

    def restore(self, saved: SavedRuntime, allows: Callable[[str], Allows]) -> list[Stream]:
        """`allows` gives each service's predicate. The caller starts the streams' transports."""
        self.table.endings.restore(saved.endings, saved.unconfirmed)
        drivers = [self.table.peer(each.peer_id).add_saved(each) for each in saved.drivers]
        streams = [self._restore(each, drivers, allows) for each in saved.channels]
        for driver, each in zip(drivers, saved.drivers, strict=True):
            driver.carry_on(each.mux)
        for channel in (stream.transport.channel for stream in streams):
            if channel.state.over:
                channel.notify()  # it keeps its place until its bytes are read
        return streams

    def _save(self, channel: Channel, places: dict[Driver, int]) -> SavedChannel:
        driver, target = channel.driver, self.opening.target_of(channel)
        # Once it is over, its multiplexer has said all that there is to say.
        place = places[driver] if driver and not channel.state.over else None
        where = (target.address, target.line) if target else (None, None)
        return SavedChannel(channel.peer_id, channel.state.save(), place, *where, channel.resumes)

    def _restore(
        self, saved: SavedChannel, drivers: Sequence[Driver], allows: Callable[[str], Allows]
    ) -> Stream:
        peer = self.table.peer(saved.peer_id)
        state = StreamState.restore(saved.state, peer.window(saved.state.window_floor))
        channel = Channel(state, peer.id, peer.name)
        driver = None if saved.driver is None else drivers[saved.driver]
        channel.restore(driver, saved.resumes)
        if driver:
            driver.adopt(state, channel.notify, None if state.opener else allows(state.service))
        if state.opener:
            stream = self.opening.request(channel, saved.address, saved.line)
        else:
            stream = self.admission.admit(channel)
        self.table.forget_if_unused(peer)
        return stream
