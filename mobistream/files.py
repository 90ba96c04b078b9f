"""The files that users keep: reading `config` and allow files, and saving any file safely.

`config` and allow files have one entry a line, and `#` starts a comment. As in sshd's
`authorized_keys`, a line that can't be read is ignored, and the other lines still apply.
"""

import errno
import os
import re
import stat
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mobistream import log
from mobistream.errors import describe

LONGEST_ENTRY = 1000
MAX_FAULTS = 50  # One file reports no more, so that a wrong one doesn't fill the log.
# Bytes that are not UTF-8 are decoded to surrogates, and UTF-16 is full of NULs.
_NOT_TEXT = re.compile(r"[\0\udc80-\udcff]")


@dataclass(frozen=True)
class Fault:
    """Why a line, or a whole file, is ignored."""

    file: str
    line: int | None
    cause: str
    whole_file: bool = False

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
        """Read the file again, and return whether it has changed."""
        before, stamp = (self._content, self._error), None
        try:
            status = os.stat(self.path)
            stamp = status.st_ino, status.st_size, status.st_ctime_ns
            if not stat.S_ISREG(status.st_mode):  # A pipe would block, or be empty the next time.
                raise OSError("it is not a regular file")
            self._content, self._error, self._stamp = self.path.read_bytes(), "", stamp
        except OSError as error:
            # Keep the content of an unchanged file: we may only be out of descriptors.
            if stamp is None or stamp != self._stamp:
                absent = self._optional and isinstance(error, FileNotFoundError)
                self._content, self._error = b"", "" if absent else describe(error)
                self._stamp = None
        return (self._content, self._error) != before

    @property
    def looks_complete(self) -> bool:
        """Halfway through a save, a file is usually missing, empty or cut off within a line."""
        return self._content.endswith(b"\n")

    @property
    def lines(self) -> list[str]:
        """A comment may be in any encoding, and `encode` restores its bytes."""
        text = self._content.decode("utf-8-sig", "surrogateescape")
        # `splitlines` would also end a comment at characters that editors show in it.
        lines = re.split(r"\r?\n" if "\n" in text else r"\r", text)
        return lines if lines[-1] else lines[:-1]

    def parse(self, take: Callable[[str], object]) -> list[Fault]:
        """Call `take` with each entry. It raises `ValueError` for one that it can't read."""
        name = str(self.path)
        if self._error:
            return [Fault(name, None, self._error, whole_file=True)]
        entries = [(n, entry) for n, line in enumerate(self.lines, 1) if (entry := entry_of(line))]
        for number, entry in entries:
            # In a newer version, a line that looks familiar may mean something else.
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
            case ["version", version] if "=" not in version:  # `version = PEER` is a grant.
                if version != str(self._version):
                    raise ValueError(f"{version!r} is no version: expected {self._version}")
            case _:
                take(entry)


def entry_of(line: str) -> str:
    return line.partition("#")[0].strip()


def encode(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode("utf-8", "surrogateescape")


def write_private(path: Path, content: bytes, *, replace: bool, durable: bool = True) -> None:
    """Write atomically, with mode 0600. A `durable` file is on the disk when this returns."""
    path = path.resolve()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            if durable:
                os.fsync(descriptor)
        (os.replace if replace else os.link)(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    # A name is stored in its folder, and any of the folders may have been made a moment ago.
    for folder in path.parents if durable else ():
        _sync(folder)
        if folder.is_mount():
            break


def _sync(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # We may not read every folder above ours, and some file systems can't sync one.
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EINVAL):
            raise OSError(error.errno, error.strerror, str(folder)) from None
