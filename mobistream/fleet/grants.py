"""Who may use what, and until when (rules 10 and 11 of docs/spec/fleet-protocol.md)."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import inf

from mobistream.fleet import entries as e
from mobistream.fleet.entries import Entry
from mobistream.fleet.history import History
from mobistream.fleet.members import Member
from mobistream.protocol.message import message

CLOCK_TOLERANCE = 3600  # by which a clock may be behind an edit's date, and still be believed


@message
class Permission:
    source: str  # a group, or a member's id
    target: str
    service: str | None  # in lower case. None means every service
    until: int | None
    entry: Entry


class Clock:
    """The latest time that a device knows, and the grants that it has seen end."""

    def __init__(self) -> None:
        self.ended: set[bytes] = set()  # so that a clock that is reset revives none
        self._told: Callable[[], float] = lambda: 0.0

    def tell(self, now: int) -> None:
        """That is a nameserver's time."""
        elapsed = asyncio.get_running_loop().time
        offset = now - elapsed()
        self._told = lambda: elapsed() + offset

    def now(self, not_before: int = 0) -> float:
        """A clock that is behind a date that has passed is no guide, so then it is infinity."""
        now = max(time.time(), self._told())
        return now if now >= not_before - CLOCK_TOLERANCE else inf

    def allows(self, permission: Permission) -> bool:
        if permission.until is None:
            return True
        entry = permission.entry
        return entry.hash not in self.ended and self.now(entry.date) < permission.until


class Grants:
    def __init__(
        self, edits: Sequence[Entry], removals: Mapping[str, list[Entry]], history: History
    ) -> None:
        """`edits` are those that count, in order."""
        self._between: dict[tuple[str, str], list[Permission]] = defaultdict(list)
        revocations: dict[tuple[str, str, str | None], list[Entry]] = defaultdict(list)
        for edit in edits:
            if isinstance(edit.change, e.Revoke):
                key = _key(edit.change)
                revocations[key] = history.latest([*revocations[key], edit])
        newest_first = sorted(edits, key=lambda edit: -edit.date)
        for edit in edits:
            if not isinstance(change := edit.change, e.Grant):
                continue
            source, target, _ = key = _key(change)
            undoing = [*revocations.get(key, ()), *revocations.get((source, target, None), ())]
            undoing += [*removals.get(source, ()), *removals.get(target, ())]
            until = change.until if isinstance(change, e.NarrowGrant) else None
            if history.follows_all(edit, undoing) and not (
                until is not None and _is_outlived(edit, until, newest_first, history)
            ):
                self._between[source, target].append(Permission(*key, until, edit))
        self.timed = [each for each in self if each.until is not None]

    def __iter__(self) -> Iterator[Permission]:
        return (each for permissions in self._between.values() for each in permissions)

    def allow(self, source: Member, target: Member, service: str, clock: Clock) -> bool:
        return not source.contested and any(
            each.service in (None, service.lower()) and clock.allows(each)
            for one in (source.group, source.id)
            for other in (target.group, target.id)
            for each in self._between.get((one, other), ())
        )


def _key(change: e.AboutAccess) -> tuple[str, str, str | None]:
    return change.source, change.target, change.service and change.service.lower()


def _is_outlived(grant: Entry, until: int, newest_first: list[Entry], history: History) -> bool:
    """Only later edits count, or one wrong date would end all the grants that are yet to come."""
    for edit in newest_first:
        if edit.date < until:
            break
        if history.follows(edit, grant):
            return True
    return False
