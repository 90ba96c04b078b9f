"""Taking entries from a nameserver or a peer."""

import contextlib
import time
from collections.abc import Iterator

from mobistream import log
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.roster import Roster
from mobistream.fleet.screening import screen, vouches
from mobistream.protocol.frames import Entries

MAX_PENDING = 10_000  # entries, so that a download without end can't fill the memory
MAX_FROM_STRANGER = 1000
MAX_REFUSED = 100


class Download:
    """Holds entries back until the last has come, so that no state in between grants anything.

    With a `sender`, they come from that id, and not from one of our nameservers.
    """

    def __init__(self, roster: Roster, sender: str | None = None) -> None:
        self._refused = 0
        self._roster, self._sender = roster, sender
        self._pending: dict[bytes, Entry] = {}
        self._log_limiter = log.LogLimiter(time.monotonic)

    @property
    def is_over_limit(self) -> bool:
        """If so, the sender's further entries are not looked at."""
        if self._sender is None:
            return False
        is_long = len(self._pending) > MAX_FROM_STRANGER and not vouches(self._roster, self._sender)
        return is_long or self._refused > MAX_REFUSED

    def take(self, frame: Entries) -> None:
        roster = self._roster
        if frame.time and not self._sender:
            roster.clock.tell(frame.time)
        for raw in frame.entries:
            with self._ignoring_bad_ones():
                entry = Entry.parse(raw)
                if entry not in roster and entry.hash not in self._pending:
                    self._pending[entry.hash] = entry.verify(roster.fleet)
        if self._pending and (not frame.more or len(self._pending) > MAX_PENDING):
            pending, self._pending = list(self._pending.values()), {}
            self._add(pending)

    def _add(self, entries: list[Entry]) -> None:
        roster, sender, state = self._roster, self._sender, self._roster.state
        if sender and not vouches(roster, sender):  # An edit may accept a join that came before it.
            entries.sort(key=lambda entry: not entry.is_edit)
        for entry in entries:
            with self._ignoring_bad_ones():
                screen(roster, entry, sender, roster.clock.now(roster.newest_date), state)
                roster.add(entry)

    @contextlib.contextmanager
    def _ignoring_bad_ones(self) -> Iterator[None]:
        try:
            yield
        except Rejected as error:
            self._refused += 1
            if self._log_limiter.allows(""):
                (log.debug if self._sender else log.warning)(
                    "roster entry ignored", cause=str(error)
                )
