"""Which entries a nameserver or a member takes from whom. docs/spec/fleet-protocol.md says why."""

import contextlib
import time
from collections.abc import Iterator

from mobistream import log
from mobistream.fleet import entries as e
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.roster import Outcome, Roster
from mobistream.ids import short
from mobistream.protocol.frames import Entries

MAX_ENTRIES = 100_000  # Past this, only entries that take access away are taken.
MAX_VOID = 1000  # Past this many void edits, only administrators' edits are taken.
SPARE_JOINS = 8  # An invitation has room for twice its uses, and this many more.
MAX_PENDING = 10_000  # A download without end must not fill the memory.
MAX_FROM_STRANGER = 1000
MAX_REFUSED = 100
# An `AcceptJoins` goes with any edit.
_NARROWING = e.Remove, e.Revoke, e.Cancel, e.Dismiss, e.AcceptJoins


def vouches(roster: Roster, sender: str, state: Outcome | None = None) -> bool:
    """A member passes on entries that were taken once, so we take them whatever they do."""
    member = (state or roster.state).members.by_id.get(sender)
    return bool(member and not member.contested) or sender == roster.recovery_key


def screen(
    roster: Roster,
    entry: Entry,
    sender: str | None,
    now: float,
    state: Outcome | None = None,
    waiting: int = 0,
) -> None:
    """Raise `Rejected` past a limit, or if nobody vouches for a void or contested entry.

    A `sender` of None is one of our nameservers. `state` may be a little old, which spares working
    it out for each edit. `waiting` other entries are yet to be added.
    """
    change, state = entry.change, state or roster.state
    roster.check(entry)
    if sender is not None and (sender in entry.signers or not vouches(roster, sender, state)):
        if isinstance(change, e.Join):
            roster.state.members.check(entry, now)
        elif isinstance(change, e.Appeal):
            _check_appeal(roster, entry)
        elif change.signer in state.former_admins:
            raise Rejected("it is not signed by an administrator")
        elif isinstance(change, e.Remove | e.Dismiss) and change.id in state.admins:
            check_ousting(roster, change.signer, change.id)
    _check_limits(roster, entry, state, waiting)


def check_ousting(roster: Roster, signer: str, id: str) -> None:
    admins, name = roster.admins, roster.name_of(id) or short(id)
    if admins == [id] == [signer]:
        cure = "first name another, with `mobistream fleet admin add`"
        raise Rejected(f"{name} is the only administrator: {cure}")
    if roster.recovery_key and signer in admins and id in admins[: admins.index(signer)]:
        cure = "that takes a senior, or `mobistream fleet recover` with the recovery key"
        raise Rejected(f"{name} is a more senior administrator: {cure}")


def _check_appeal(roster: Roster, appeal: Entry) -> None:
    # With the same join, another nameserver has its appeal, and we must come to agree.
    has_other_join = appeal.change.signer in roster.members and appeal.join not in roster
    if has_other_join or roster.state.members.is_undone(appeal.join):
        raise Rejected("that id is known already")


def _check_limits(roster: Roster, entry: Entry, state: Outcome, waiting: int) -> None:
    by_admin = entry.change.signer in (*state.admins, roster.recovery_key)
    if state.void >= MAX_VOID and entry.is_edit and not by_admin:
        raise Rejected("it is not signed by an administrator")
    narrows = by_admin and isinstance(entry.change, _NARROWING)
    if len(roster.entries) + waiting >= MAX_ENTRIES and not narrows:
        raise Rejected(f"the roster has {MAX_ENTRIES} entries, which is the limit")
    if not entry.is_edit:  # One stolen device must not be able to fill the roster.
        id = entry.join.change.signer
        is_over = roster.joins_by_invitation[id] >= 2 * roster.uses_of[id] + SPARE_JOINS
        if is_over and not state.members.is_accepted(entry.join):
            raise Rejected("the invitation is used up")


class Download:
    """The entries that are arriving from a `sender`, or with none, from one of our nameservers.

    It holds them back until the last has come, so that no state in between grants anything.
    """

    def __init__(self, roster: Roster, sender: str | None = None) -> None:
        self._refused = 0
        self._roster, self._sender = roster, sender
        self._pending: dict[bytes, Entry] = {}
        self._log_limiter = log.LogLimiter(time.monotonic)

    @property
    def is_over_limit(self) -> bool:
        """Whether the sender's further entries are to be ignored."""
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
                report = log.debug if self._sender else log.warning
                report("roster entry ignored", cause=str(error))
