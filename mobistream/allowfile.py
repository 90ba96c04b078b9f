"""Allow lists that follow their files, so that an edit needs no restart."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

from mobistream import log
from mobistream.files import EntryFile, Fault
from mobistream.system import control
from mobistream.system.control import Message

Entry = TypeVar("Entry")

FORMAT = 1
POLL_INTERVAL = 0.25
# We may read a file in the middle of a save. So a missing entry is removed only once the files
# have not changed for SETTLE_TIME, or after LONGEST_SAVE if they keep changing or look incomplete.
SETTLE_TIME, LONGEST_SAVE = 1.0, 4.0
TOPIC = "allow"
ANSWER_TIMEOUT = 3.0


def allow_file(path: Path) -> EntryFile:
    return EntryFile(path, FORMAT)


class AllowList(Generic[Entry]):
    """Owns the entries that are in force, and brings them in line with the files.

    `parse` gives the entries and the faults of `files`, as they were last loaded. Set `is_stale`
    when it would give something else for the same files.
    """

    def __init__(
        self, files: Sequence[EntryFile], parse: Callable[[], tuple[set[Entry], list[Fault]]]
    ) -> None:
        self._files = files
        self._parse = parse
        self.entries, self.faults = parse()
        self._missing_since: dict[Entry, float] = {}
        self._settles_at: dict[EntryFile, float] = {}
        self.is_stale = False

    def __contains__(self, entry: Entry) -> bool:
        return entry in self.entries

    async def follow(self, on_change: Callable[[], None]) -> NoReturn:
        """Reload for ever, and report the faults to the log and to `running_lists`."""
        for fault in self.faults:
            fault.log()
        listed, faults = self.entries, self.faults
        with control.answering(TOPIC, self._answer):
            while True:
                await asyncio.sleep(POLL_INTERVAL)
                now = asyncio.get_running_loop().time()
                listed_before, faults_before = listed, faults
                if self._load(now) or self.is_stale:
                    (listed, faults), self.is_stale = self._parse(), False
                # A new line must be seen twice, because half of a nickname may be another nickname.
                self._report([fault for fault in faults if fault in faults_before])
                added = (listed - self.entries) & listed_before
                removed = self._overdue(self.entries - listed, now)
                if added or removed:
                    self.entries = (self.entries | added) - removed
                    edited = next(reversed(self._settles_at), self._files[-1]).path
                    log.info("allow file reloaded", path=str(edited), entries=len(self.entries))
                    on_change()

    def _load(self, now: float) -> bool:
        changed = [file for file in self._files if file.load()]
        for file in changed:
            self._settles_at.pop(file, None)  # The latest edit must stand last.
            self._settles_at[file] = now + (SETTLE_TIME if file.looks_complete else LONGEST_SAVE)
        return bool(changed)

    def _overdue(self, missing: set[Entry], now: float) -> set[Entry]:
        """Those of the missing entries that should now be removed."""
        self._missing_since = {entry: self._missing_since.get(entry, now) for entry in missing}
        if all(now >= time for time in self._settles_at.values()):
            return missing
        return {entry for entry in missing if now >= self._missing_since[entry] + LONGEST_SAVE}

    def _report(self, faults: list[Fault]) -> None:
        for fault in faults:
            if fault not in self.faults:
                fault.log()
        self.faults = faults

    async def _answer(self, request: Message) -> Message:
        return {"entries": len(self.entries), "faults": list(map(dataclasses.asdict, self.faults))}


@dataclasses.dataclass(frozen=True)
class RunningList:
    pid: int
    entries: int
    faults: list[Fault]


def running_lists() -> list[RunningList]:
    """Ask this user's `serve`s and nameservers. One that does not answer is left out."""
    return [
        RunningList(pid, answer["entries"], [Fault(**fault) for fault in answer["faults"]])
        for pid, answer in control.survey(TOPIC, ANSWER_TIMEOUT).items()
    ]
