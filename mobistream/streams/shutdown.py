"""Leaving. No kernel sends our leftovers after exit, so we stay until the peers hold them."""

import asyncio
import contextlib

from mobistream.peers.driver import Driver
from mobistream.protocol.lifecycle import State
from mobistream.protocol.reasons import Reason
from mobistream.streams.protocols import HandlerProtocol
from mobistream.streams.stream import Stream
from mobistream.streams.table import Table
from mobistream.streams.unseen import UnseenLosses

# How long to stay only so that peers hear our last word, beyond a few round trips.
FAREWELL = 1.0
LONGEST_FAREWELL = 15.0


class Shutdown:
    def __init__(self, table: Table, unseen: UnseenLosses, linger: float) -> None:
        self._table = table
        self._unseen = unseen
        self._linger = linger

    async def deliver(self) -> None:
        """Wait for what was written. Raise if some of it, or of an earlier stream's, is lost."""
        drivers = self._close_whole_streams()
        self._abort(sparing=set(drivers))
        await asyncio.gather(*map(self._linger_on, drivers))
        lost = [driver.error for driver in drivers if driver.undelivered and driver.error]
        self._unseen.raise_first(lost)

    async def say_farewell(self) -> None:
        """Abort whatever is left, and give our last words a moment to arrive."""
        self._abort(sparing=set())
        drivers = list(self._table.drivers.values())
        slowest = max((d.session.liveness.round_trip.lowest for d in drivers), default=0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(FAREWELL + 4 * slowest, LONGEST_FAREWELL)):
                for driver in drivers:
                    await _closed(driver)

    def _close_whole_streams(self) -> list[Driver]:
        """Close what the application opened or is done with, and fail the rest."""
        closing = []
        for driver, stream in list(self._table.streams.items()):
            if _is_whole(stream):
                stream.transport.close_with_endpoint()
                closing.append(driver)
            else:
                stream.transport.fail(Reason.SHUTDOWN)
        return closing

    async def _linger_on(self, driver: Driver) -> None:
        session = driver.session

        def progress() -> tuple[int, int]:
            return session.outbox.furthest, session.outbox.freed

        while not session.over:
            before = progress()
            try:
                async with asyncio.timeout(self._linger):
                    await driver.until(lambda: session.over or progress() != before)  # noqa: B023
            except TimeoutError:
                driver.abort(Reason.LINGER)

    def _abort(self, sparing: set[Driver]) -> None:
        for driver in list(self._table.drivers.values()):
            if driver in sparing:
                continue
            if stream := self._table.streams.get(driver):
                stream.transport.fail(Reason.SHUTDOWN)
            else:
                driver.abort(Reason.SHUTDOWN)


def _is_whole(stream: Stream) -> bool:
    """Would an end of file now tell the peer the truth?"""
    session, protocol = stream.transport.driver.session, stream.transport.get_protocol()
    handled = isinstance(protocol, HandlerProtocol) and protocol.finished
    return session.terms.initiator or session.outbox.ended or handled


async def _closed(driver: Driver) -> None:
    await driver.until(lambda: driver.session.state is State.CLOSED)
