"""The roster on disk, so that it holds with no nameserver, and across restarts.

After a header, each line is one entry and its CRC-32, in base64. Lines are only appended, by
whichever of the user's programs hears of an entry first.
"""

import binascii
import codecs
import contextlib
import fcntl
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from mobistream import log
from mobistream.config import Config, Home
from mobistream.errors import ConfigError, describe
from mobistream.files import Fault, write_private
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.roster import Roster
from mobistream.ids import parse_id

FORMAT = 1
_TAIL = 64  # bytes, which end in a line's checksum
_HEADER = re.compile(rb"mobistream roster ([0-9]{1,9})(?: +(\w+))?")


class StoredRoster(Roster):
    def __init__(self, fleet: str, path: Path) -> None:
        super().__init__(fleet)
        self.path = path
        self.damaged = False  # so it is empty, until a nameserver has sent it again
        # What we have seen of the file, so that a save reads only what others have added since.
        self._held: set[bytes] = set()
        self._size, self._tail = 0, b""

    @classmethod
    def load(cls, path: Path) -> "StoredRoster | None":
        """None if this machine is in no fleet."""
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return None
        header, _, lines = content.partition(b"\n")
        roster = cls(_fleet_of(header, path), path)
        try:
            entries = _decode_all(lines)
        except ValueError:  # the lost line may be a removal, so none of the others can be trusted
            roster.damaged = True
            return roster
        for entry in entries:
            with contextlib.suppress(Rejected):  # two programs saved joins that conflict
                roster.add(entry)
        whole = content[: content.rfind(b"\n") + 1]
        roster._note_file(_hashes(entries), len(whole), whole)
        return roster

    def create(self) -> None:
        """Write the file afresh."""
        content = _header(self.fleet) + _encode(self.entries)
        write_private(self.path, content, replace=True)
        self._note_file(_hashes(self.entries), len(content), content)

    def save(self) -> None:
        """Add to the file what it lacks. That is on the disk when this returns."""
        if self._hashes <= self._held:
            return
        with _locked(self.path) as file:
            if _fleet_of(header := file.readline(), self.path) != self.fleet:
                raise ConfigError(f"{self.path} is now another fleet's")
            file.seek(self._size - len(self._tail))
            is_same = self._size and file.read(len(self._tail)) == self._tail
            start = file.seek(self._size if is_same else len(header))
            unseen = file.read()
            try:
                held = _hashes(_decode_all(unseen)) | (self._held if is_same else set())
            except ValueError:
                held = None
            if held is None or not header.endswith(b"\n"):
                self.create()
                return
            last = unseen.rpartition(b"\n")[2]
            if _decode_last(last):
                file.write(b"\n")
            else:
                file.truncate(file.seek(start + len(unseen) - len(last)))
            file.write(_encode(entry for entry in self.entries if entry.hash not in held))
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
            file.seek(max(size - _TAIL, 0))
            self._note_file(held | self._hashes, size, file.read())

    def _note_file(self, held: set[bytes], size: int, end: bytes) -> None:
        self._held, self.damaged = held, False
        self._size, self._tail = size, end[-_TAIL:]


def add_members(config: Config, home: Home) -> Config:
    """Give `config` the fleet's names. An unusable roster is logged, and grants nothing."""
    try:
        config.members = roster = StoredRoster.load(home.roster_file)
        if roster and roster.damaged:
            log.warning("roster damaged, fetching it again", file=str(roster.path))
    except (OSError, ConfigError) as error:
        config.faults.append(fault := Fault(str(home.roster_file), None, describe(error)))
        fault.log()
    return config


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    while True:
        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or it has been replaced
                yield file
                return


def _header(fleet: str) -> bytes:
    return b"mobistream roster %d %s\n" % (FORMAT, fleet.encode())


def _fleet_of(header: bytes, path: Path) -> str:
    match = _HEADER.match(header.removeprefix(codecs.BOM_UTF8).strip())
    if match and int(match[1]) > FORMAT:
        raise ConfigError(f"{path} has format {int(match[1])}, which needs a newer mobistream")
    try:
        return parse_id(((match and match[2]) or b"").decode())
    except ValueError:
        raise ConfigError(f"{path} is no roster: run `mobistream fleet leave`, and join") from None


def _hashes(entries: Iterable[Entry]) -> set[bytes]:
    return {entry.hash for entry in entries}


def _line(entry: Entry) -> bytes:
    return binascii.b2a_base64(entry.raw + zlib.crc32(entry.raw).to_bytes(4), newline=False)


def _encode(entries: Iterable[Entry]) -> bytes:
    return b"".join(_line(entry) + b"\n" for entry in entries)


def _decode_all(lines: bytes) -> list[Entry]:
    *whole, last = lines.split(b"\n")
    return [_decode(line) for line in whole if line.strip()] + _decode_last(last)


def _decode_last(line: bytes) -> list[Entry]:
    """A power cut may have left a part of it, or an editor may have dropped only its line break."""
    try:
        return [_decode(line)]
    except ValueError:
        return []


def _decode(line: bytes) -> Entry:
    data = binascii.a2b_base64(line.strip(), strict_mode=True)
    if zlib.crc32(data[:-4]).to_bytes(4) != data[-4:]:
        raise ValueError("a wrong checksum")
    return Entry.parse(data[:-4])
