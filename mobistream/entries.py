"""Reading the files that people edit: `config` and allow files.

They have one entry a line, and `#` starts a comment. As in sshd's `authorized_keys`, each line
stands alone: one that can't be read counts for nothing, and the others count all the same.
"""

import os
import re
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mobistream import log
from mobistream.errors import describe

LONGEST_ENTRY = 1000
MAX_FAULTS = 50  # of one file, so that a wrong one doesn't fill the log
# What bytes that are not UTF-8 are decoded to, and the NULs of UTF-16.
_NOT_TEXT = re.compile(r"[\0\udc80-\udcff]")


@dataclass(frozen=True)
class Fault:
    file: str
    line: int | None
    cause: str
    whole_file: bool = False  # none of it counts

    def __str__(self) -> str:
        where = f"{self.file}, line {self.line}" if self.line else self.file
        return f"{where}: {self.cause}"

    def log(self) -> None:
        event = "file ignored" if self.whole_file else "entry ignored"
        log.warning(event, file=self.file, line=self.line, cause=self.cause)


class EntryFile:
    """A file as it was when last loaded. An `optional` one is empty if it is missing."""

    def __init__(self, path: Path, version: int, *, optional: bool = False) -> None:
        self.path = path.absolute()
        self._version = version
        self._optional = optional
        self._content = b""
        self._error = ""
        self._stamp: tuple[int, ...] | None = None
        self.load()

    def load(self) -> bool:
        """Has it changed?"""
        before, stamp = (self._content, self._error), None
        try:
            status = os.stat(self.path)
            stamp = status.st_ino, status.st_size, status.st_ctime_ns
            if not stat.S_ISREG(status.st_mode):  # a pipe would block, or be empty the next time
                raise OSError("it is not a regular file")
            self._content, self._error, self._stamp = self.path.read_bytes(), "", stamp
        except OSError as error:
            # If the file is as it was, the trouble is ours: we may be out of descriptors.
            if stamp is None or stamp != self._stamp:
                absent = self._optional and isinstance(error, FileNotFoundError)
                self._content, self._error = b"", "" if absent else describe(error)
                self._stamp = None
        return (self._content, self._error) != before

    @property
    def looks_whole(self) -> bool:
        """Halfway through a save, a file is usually missing, empty or cut off within a line."""
        return self._content.endswith(b"\n")

    @property
    def lines(self) -> list[str]:
        """A comment may be in any encoding. `encode` gives its bytes back."""
        text = self._content.decode("utf-8-sig", "surrogateescape")
        # Not `splitlines`, which would also end a comment at characters that editors show in it.
        lines = re.split(r"\r?\n" if "\n" in text else r"\r", text)
        return lines if lines[-1] else lines[:-1]

    def parse(self, take: Callable[[str], object]) -> list[Fault]:
        """Call `take` with each entry. It raises `ValueError` for one that it can't read."""
        name = str(self.path)
        if self._error:
            return [Fault(name, None, self._error, whole_file=True)]
        entries = [(n, entry) for n, line in enumerate(self.lines, 1) if (entry := entry_of(line))]
        for number, entry in entries:
            # In another version, a line that we can read may not mean what we would take it to.
            stated = re.match(r"(?i)version\s+([0-9]{1,9})", entry)
            if stated and int(stated[1]) > self._version:
                cause = f"version {stated[1]} needs a newer mobistream"
                return [Fault(name, number, cause, whole_file=True)]
        faults = []
        for number, entry in entries:
            try:
                self._parse_entry(entry, take)
            except ValueError as error:
                faults.append(Fault(name, number, str(error)))
        if more := faults[MAX_FAULTS + 1 :]:
            cause = f"this line and {len(more)} later ones are broken too"
            faults[MAX_FAULTS:] = [Fault(name, faults[MAX_FAULTS].line, cause)]
        return faults

    def _parse_entry(self, entry: str, take: Callable[[str], object]) -> None:
        if _NOT_TEXT.search(entry):
            raise ValueError("it is not UTF-8 text")
        if len(entry) > LONGEST_ENTRY:
            raise ValueError(f"it has over {LONGEST_ENTRY} characters")
        match entry.lower().split():
            case ["version", version] if "=" not in version:  # which would name a service
                if version != str(self._version):
                    raise ValueError(f"{version!r} is no version: expected {self._version}")
            case _:
                take(entry)


def entry_of(line: str) -> str:
    return line.partition("#")[0].strip()


def encode(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode("utf-8", "surrogateescape")
