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
from mobistream.fleet.record import Record, record_file
from mobistream.fleet.roster import Roster
from mobistream.ids import Contact, parse_id

FORMAT = 1
_TAIL = 64  # bytes, which end in a line's checksum
_HEADER = re.compile(rb"mobistream roster ([0-9]{1,9})(?: +(\w+))?")


class StoredRoster(Roster):
    def __init__(self, fleet: str, path: Path, recovery_hash: bytes = b"") -> None:
        super().__init__(fleet, recovery_hash)
        self.path = path
        self.damaged = False  # or lost, so it is empty until a nameserver has sent it again
        self._record = Record(fleet)  # as it was last read or written
        # What we have seen of the file, so that a save reads only what others have added since.
        self._held: set[bytes] = set()
        self._size, self._tail = 0, b""

    @classmethod
    def load(cls, path: Path) -> "StoredRoster | None":
        """None if this machine is in no fleet."""
        if not (fleet := fleet_at(path)):
            return None
        roster = cls(fleet, path)
        if (record := Record.read(path)) and record.fleet == fleet:
            roster._record, roster.recovery_hash = record, record.recovery_hash
            roster.clock.ended |= record.ended
        try:
            content = path.read_bytes()
            header, _, lines = content.partition(b"\n")
            entries = _decode_all(lines) if _fleet_of(header, path) else []
        except (FileNotFoundError, ValueError):
            entries = []  # The lost line may be a removal, so none of the others can be trusted.
        roster.damaged = not entries
        if entries:
            roster._add_saved(entries)
            whole = content[: content.rfind(b"\n") + 1]
            roster._note_file(_hashes(entries), len(whole), whole)
        return roster

    @property
    def is_saved(self) -> bool:
        return self._counts.keys() <= self._held

    @property
    def nameserver_changes(self) -> dict[Contact, bool]:
        return self.state.nameservers if self.entries else self._record.nameservers

    def create(self) -> None:
        """Write the file afresh."""
        content = _header(self.fleet) + _encode(self.entries)
        write_private(self.path, content, replace=True)
        self._note_file(_hashes(self.entries), len(content), content)
        self._save_record()

    def save(self) -> None:
        """Take what the file has gained, and add what it lacks. That is then on the disk."""
        if self._is_as_we_left_it() and self.is_saved:
            pass
        elif fleet_at(self.path) != self.fleet:
            raise ConfigError(f"{self.path} is no longer this fleet's")
        elif not self._merge() and self.entries:
            self.create()
        if self.entries:
            self._save_record()

    def _is_as_we_left_it(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self.path.stat().st_size == self._size
        return False

    def _merge(self) -> bool:
        """Return False if the file is lost or damaged."""
        with contextlib.suppress(FileNotFoundError, ValueError), _locked(self.path) as file:
            header = file.readline()
            if _fleet_of(header, self.path) != self.fleet or not header.endswith(b"\n"):
                return False
            file.seek(self._size - len(self._tail))
            is_same = self._size and file.read(len(self._tail)) == self._tail
            start = file.seek(self._size if is_same else len(header))
            self._add_saved(found := _decode_all(unseen := file.read()))
            held = _hashes(found) | (self._held if is_same else set())
            last = unseen.rpartition(b"\n")[2]
            if _decode_last(last):
                file.write(b"\n")
            else:
                file.truncate(file.seek(start + len(unseen) - len(last)))
            if lacking := [entry for entry in self.entries if entry.hash not in held]:
                file.write(_encode(lacking))
                file.flush()
                os.fsync(file.fileno())
            size = file.tell()
            file.seek(max(size - _TAIL, 0))
            self._note_file(held | _hashes(lacking), size, file.read())
            return True
        return False

    def _add_saved(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            with contextlib.suppress(Rejected):  # Two programs may have judged a join differently.
                self.add(entry)

    def _note_file(self, held: set[bytes], size: int, end: bytes) -> None:
        self._held, self.damaged = held, not held
        self._size, self._tail = size, end[-_TAIL:]

    def _save_record(self) -> None:
        ended = frozenset(self.clock.ended)
        record = Record(self.fleet, self.recovery_hash, self.nameserver_changes, ended)
        if record != self._record or not self._record.is_written:
            self._record = record.write(self.path)


def fleet_at(path: Path) -> str | None:
    """The fleet that the machine with this roster file is in, even if that file is lost."""
    header = b""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        header = file.readline(200)
    if fleet := _fleet_of(header, path):
        return fleet
    if record := Record.read(path):
        return record.fleet
    if path.exists():
        raise ConfigError(f"{path} is no roster: run `mobistream fleet leave`, and join")
    return None


def leave(path: Path) -> None:
    """The record goes first, or a running program would write the roster again."""
    if not (path.exists() or record_file(path).exists()):
        raise ValueError("this machine is in no fleet")
    record_file(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def add_members(config: Config, home: Home) -> Config:
    """Give `config` the fleet's names and nameservers. An unusable roster is only logged."""
    try:
        config.use_fleet(roster := StoredRoster.load(home.roster_file))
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


def _fleet_of(header: bytes, path: Path) -> str | None:
    match = _HEADER.match(header.removeprefix(codecs.BOM_UTF8).strip())
    if match and int(match[1]) > FORMAT:
        raise ConfigError(f"{path} has format {int(match[1])}, which needs a newer mobistream")
    try:
        return parse_id(((match and match[2]) or b"").decode())
    except ValueError:
        return None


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
