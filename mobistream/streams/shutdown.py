"""Leaving. No kernel sends our leftovers after exit, so we stay until the peers hold them."""

import asyncio
import contextlib

from mobistream.peers.channel import Channel
from mobistream.peers.table import Table
from mobistream.protocol.reasons import Loss, Reason
from mobistream.stream import Streams

# How long to stay only so that peers hear our `close`, beyond a few round trips.
CLOSE_GRACE = 1.0
LONGEST_CLOSE_GRACE = 15.0
MAX_UNSEEN = 16
SHUTDOWN = Loss(Reason.SHUTDOWN, by_peer=False)


class Shutdown:
    def __init__(self, table: Table, streams: Streams, linger: float) -> None:
        self._table = table
        self._streams = streams
        self._linger = linger
        self._unseen: list[OSError] = []

    def note_loss(self, error: OSError) -> None:
        """A program that writes, closes and leaves must still hear that its bytes were lost."""
        self._unseen = list(dict.fromkeys([*_never_raised(self._unseen)[-MAX_UNSEEN:], error]))

    async def deliver(self) -> None:
        """Wait for what was written. Raise if some of it, or of an earlier stream's, is lost."""
        streams = list(self._streams.items())
        closing = [channel for channel, stream in streams if stream.transport.end_with_endpoint()]
        await asyncio.gather(*map(self._linger_on, closing))
        lost = [channel.error for channel in closing if channel.undelivered and channel.error]
        if errors := _never_raised(lost + self._unseen):
            raise errors[0]

    async def close_sessions(self) -> None:
        """Abort whatever is left, and give the peers a moment to hear of it."""
        for stream in list(self._streams.values()):
            stream.transport.fail(Reason.SHUTDOWN)
        sessions = (driver.session for driver in self._table.drivers.values())
        slowest = max((session.round_trip.smoothed for session in sessions), default=0)
        await self._close_within(min(CLOSE_GRACE + 4 * slowest, LONGEST_CLOSE_GRACE))
        for driver in list(self._table.drivers.values()):
            driver.stop_draining(SHUTDOWN, within=LONGEST_CLOSE_GRACE)
        await self._close_within(LONGEST_CLOSE_GRACE)

    async def _close_within(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._table.close(SHUTDOWN)

    async def _linger_on(self, channel: Channel) -> None:
        state = channel.state

        def progress() -> tuple[int, int]:
            return state.sent, state.delivered

        while not state.over:
            before = progress()
            try:
                async with asyncio.timeout(self._linger):
                    await channel.until(lambda: state.over or progress() != before)  # noqa: B023
            except TimeoutError:
                channel.abort(Reason.LINGER)


def _never_raised(errors: list[OSError]) -> list[OSError]:
    return [error for error in errors if error.__traceback__ is None]
