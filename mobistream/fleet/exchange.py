"""Members give each other the entries that either lacks, so that an edit needs no nameserver.

Each end sends a `Summary`. The one with more entries sends what the other may lack, a frame for
each `Next`, and then the other does the same. docs/spec/fleet-protocol.md has the details.
"""

import asyncio
from collections.abc import Callable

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


class Exchange:
    """Owns a `_Partner` for each peer that shares rosters, and tells them all of an edit."""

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
                self._partner(driver).on_resumed()
            case Phase.CLOSED:
                self._partners.pop(driver, None)
                if not self._partners:
                    self._announcement.cancel()
            # A roster that was lost must come from a nameserver, as a peer's may lack its removal.
            case f.Summary() if self._roster.entries:
                self._partner(driver).on_summary(event)
            case f.Entries() if self._roster.entries:
                self._partner(driver).on_entries(event)
            case f.Next(cursor) if self._roster.entries:
                self._partner(driver).send_entries(cursor)
        self._waiters.check()

    def _partner(self, driver: Driver) -> "_Partner":
        if driver not in self._partners:
            self._partners[driver] = _Partner(driver, self._roster, self._on_gain)
        return self._partners[driver]

    def _announce(self) -> None:
        for partner in self._partners.values():
            partner.tell_if_apart()


class _Partner:
    """Owns what we know of one peer's roster, and the entries that are arriving from it."""

    def __init__(self, driver: Driver, roster: Roster, on_gain: Callable[[], None]) -> None:
        self.is_sending = False
        self._driver, self._roster, self._on_gain = driver, roster, on_gain
        self._download = Download(roster, driver.peer_id)
        self._theirs: f.Summary | None = None
        # These hold both ends' cursors, so that a difference that stays is not worked on again.
        self._answered: tuple[f.Cursor, f.Cursor] | None = None
        self._offered: tuple[f.Cursor, f.Cursor] | None = None

    def on_resumed(self) -> None:
        self._answered = self._offered = None
        self.tell_if_apart()

    def on_summary(self, theirs: f.Summary) -> None:
        self._theirs, ours = theirs, self._roster.cursor
        if ours == theirs.cursor or (ours, theirs.cursor) == self._answered:
            return
        self._answered = ours, theirs.cursor
        if ours.count <= theirs.cursor.count:
            self._tell()
        if ours.count >= theirs.cursor.count:
            self._offer()

    def on_entries(self, frame: f.Entries) -> None:
        if self._download.is_over_limit:
            return
        before = self._roster.cursor
        self._download.take(frame)
        if self._roster.cursor != before:
            self._on_gain()
            self._tell()
        if frame.more:
            self._driver.notify(f.Next(frame.cursor))
        else:
            self._offer()

    def tell_if_apart(self) -> None:
        is_in_step = self._theirs and self._theirs.cursor == self._roster.cursor
        if self._roster.entries and not is_in_step:
            self._tell()

    def send_entries(self, *cursors: f.Cursor) -> None:
        frame = self._roster.entries_for(self._driver.peer_id, cursors, FRAME_ROOM)
        self._driver.notify(frame)
        self.is_sending = frame.more

    def _tell(self) -> None:
        self._driver.notify(f.Summary(self._roster.cursor, self._roster.earlier_cursors))

    def _offer(self) -> None:
        ours, theirs = self._roster.cursor, self._theirs
        if not theirs or ours == theirs.cursor or (ours, theirs.cursor) == self._offered:
            return
        self._offered = ours, theirs.cursor
        self.send_entries(theirs.cursor, *theirs.earlier)
