"""Members give each other the entries that either lacks, so that an edit needs no nameserver.

Each end sends a `Summary`. The one with more entries sends what the other may lack, a frame for
each `Next`, and then the other does the same. docs/spec/fleet-protocol.md has the details.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from mobistream.driver import Driver, DriverEvent
from mobistream.fleet.roster import Roster
from mobistream.fleet.screening import Download
from mobistream.protocol import frames as f
from mobistream.protocol.codec import MAX_CONTROL
from mobistream.protocol.session import Phase, Resumed
from mobistream.tasks import Timer, Waiters

FRAME_ROOM = MAX_CONTROL - 100
ANNOUNCE_AFTER = 3.0  # Within these seconds, most peers hear of an edit from a nameserver.
FINISH_TIMEOUT = 3.0


@dataclass
class _Partner:
    download: Download
    theirs: f.Summary | None = None
    # Our cursor and theirs at the time, so that a difference that stays is not worked on again.
    answered: tuple[f.Cursor, f.Cursor] | None = None
    offered: tuple[f.Cursor, f.Cursor] | None = None
    is_sending: bool = False


class Exchange:
    """Owns what we know of each peer's roster."""

    def __init__(self, roster: Roster, on_gain: Callable[[], None]) -> None:
        self._roster, self._on_gain = roster, on_gain
        self._partners: dict[Driver, _Partner] = {}
        self._announcement = Timer(self._announce)
        self._waiters = Waiters()

    def announce_soon(self) -> None:
        """The roster has gained an edit."""
        if self._partners:
            self._announcement.set(asyncio.get_running_loop().time() + ANNOUNCE_AFTER)

    async def finish(self) -> None:
        """A command may end before a long transfer has."""
        partners = self._partners.items()
        await self._waiters.within(
            FINISH_TIMEOUT,
            lambda: not any(each.is_sending and driver.link for driver, each in partners),
        )

    def on_event(self, driver: Driver, event: DriverEvent) -> None:
        match event:
            case Resumed() if f.ROSTER in driver.connection.parameters.agreed:
                partner = self._partner(driver)
                partner.answered = partner.offered = None
                self._tell_if_apart(driver, partner)
            case Phase.CLOSED:
                self._partners.pop(driver, None)
                if not self._partners:
                    self._announcement.cancel()
            # A roster that was lost must come from a nameserver, as a peer's may lack its removal.
            case f.Summary() if self._roster.entries:
                self._on_summary(driver, self._partner(driver), event)
            case f.Entries() if self._roster.entries:
                self._on_entries(driver, self._partner(driver), event)
            case f.Next(cursor) if self._roster.entries:
                self._send_entries(driver, self._partner(driver), cursor)
        self._waiters.check()

    def _partner(self, driver: Driver) -> _Partner:
        if driver not in self._partners:
            self._partners[driver] = _Partner(Download(self._roster, driver.peer_id))
        return self._partners[driver]

    def _announce(self) -> None:
        for driver, partner in self._partners.items():
            self._tell_if_apart(driver, partner)

    def _tell_if_apart(self, driver: Driver, partner: _Partner) -> None:
        if self._roster.entries and not (
            partner.theirs and partner.theirs.cursor == self._roster.cursor
        ):
            self._tell(driver)

    def _tell(self, driver: Driver) -> None:
        driver.notify(f.Summary(self._roster.cursor, self._roster.earlier_cursors))

    def _on_summary(self, driver: Driver, partner: _Partner, theirs: f.Summary) -> None:
        partner.theirs, ours = theirs, self._roster.cursor
        if ours == theirs.cursor or (ours, theirs.cursor) == partner.answered:
            return
        partner.answered = ours, theirs.cursor
        if ours.count <= theirs.cursor.count:
            self._tell(driver)
        if ours.count >= theirs.cursor.count:
            self._offer(driver, partner)

    def _on_entries(self, driver: Driver, partner: _Partner, frame: f.Entries) -> None:
        roster, download, before = self._roster, partner.download, self._roster.cursor
        if download.is_over_limit:
            return
        download.take(frame)
        if roster.cursor != before:
            self._on_gain()
            self._tell(driver)
        if frame.more:
            driver.notify(f.Next(frame.cursor))
        else:
            self._offer(driver, partner)

    def _offer(self, driver: Driver, partner: _Partner) -> None:
        ours, theirs = self._roster.cursor, partner.theirs
        if not theirs or ours == theirs.cursor or (ours, theirs.cursor) == partner.offered:
            return
        partner.offered = ours, theirs.cursor
        self._send_entries(driver, partner, theirs.cursor, *theirs.earlier)

    def _send_entries(self, driver: Driver, partner: _Partner, *cursors: f.Cursor) -> None:
        frame = self._roster.entries_for(driver.peer_id, cursors, FRAME_ROOM)
        driver.notify(frame)
        partner.is_sending = frame.more
