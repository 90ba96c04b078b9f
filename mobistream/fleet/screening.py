"""Which entries a nameserver or a member takes from whom. docs/spec/fleet-protocol.md says why."""

from mobistream.fleet import entries as e
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.roster import Roster, State
from mobistream.ids import short

MAX_ENTRIES = 100_000  # after which only those that take access away are taken
MAX_VOID = 1000  # edits that don't count
SPARE_JOINS = 8  # of an invitation, beyond twice its uses
_NARROWING = e.Remove, e.Revoke, e.Cancel, e.Dismiss, e.Accept  # the last goes with any edit


def vouches(roster: Roster, sender: str, state: State | None = None) -> bool:
    """A member passes on entries that were taken once, so we take them whatever they do."""
    member = (state or roster.state).members.by_id.get(sender)
    return bool(member and not member.contested) or sender == roster.recovery_key


def screen(
    roster: Roster,
    entry: Entry,
    sender: str | None,
    now: float,
    state: State | None = None,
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


def _check_limits(roster: Roster, entry: Entry, state: State, waiting: int) -> None:
    by_admin = entry.change.signer in (*state.admins, roster.recovery_key)
    if state.void >= MAX_VOID and entry.is_edit and not by_admin:
        raise Rejected("it is not signed by an administrator")
    narrows = by_admin and isinstance(entry.change, _NARROWING)
    if len(roster.entries) + waiting >= MAX_ENTRIES and not narrows:
        raise Rejected(f"the roster has {MAX_ENTRIES} entries, which is the limit")
    if not entry.is_edit:  # Or one stolen device could fill the roster.
        id = entry.join.change.signer
        is_over = roster.joins_by_invitation[id] >= 2 * roster.uses_of[id] + SPARE_JOINS
        if is_over and not state.members.is_accepted(entry.join):
            raise Rejected("the invitation is used up")
