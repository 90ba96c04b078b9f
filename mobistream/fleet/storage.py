"""The roster on disk, so that it holds with no nameserver, and across restarts.

After a header, each line is one entry and its CRC-32, in base64. Lines are only appended, by
whichever of the user's programs hears of an entry first.
"""

import binascii
import contextlib
import fcntl
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

from mobistream import log
from mobistream.config import Config, Home
from mobistream.errors import ConfigError, describe
from mobistream.files import Fault, write_private
from mobistream.fleet.entries import Entry, Join, Rejected
from mobistream.fleet.roster import Roster
from mobistream.ids import parse_id

FORMAT = 1
_HEADER = re.compile(rb"mobistream roster ([0-9]{1,9})(?: +(\w+))?")


class StoredRoster(Roster):
    def __init__(self, fleet: str, path: Path) -> None:
        super().__init__(fleet)
        self.path = path
        self.damaged = False  # so it is empty, until a nameserver has sent it again
        self._saved = 0  # how many of `entries` are

    @classmethod
    def load(cls, path: Path) -> "StoredRoster | None":
        """None if this machine is in no fleet."""
        try:
            header, *lines = _lines(path.read_bytes()) or [b""]
        except FileNotFoundError:
            return None
        roster = cls(_fleet_of(header, path), path)
        try:
            for line in lines:
                entry = _decode(line)
                with contextlib.suppress(Rejected):  # two programs saved joins that conflict
                    roster.add(entry)
        except ValueError:  # the lost line may be a removal, so none of the others can be trusted
            roster = cls(roster.fleet, path)
            roster.damaged = True
        roster._saved = len(roster.entries)
        return roster

    def create(self) -> None:
        """Write the file afresh."""
        write_private(self.path, _header(self.fleet) + _encode(self.entries), replace=True)
        self._saved, self.damaged = len(self.entries), False

    def save(self) -> None:
        """Add the new entries to the file. Joins can be fetched again, and the rest are synced."""
        if not (new := self.entries[self._saved :]):
            return
        with open(self.path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            content = file.read()
            header, *lines = _lines(content) or [b""]
            if _fleet_of(header, self.path) != self.fleet:
                raise ConfigError(f"{self.path} is now another fleet's")
            if self.damaged:
                self.create()
                return
            held = set(lines)
            file.truncate(file.seek(content.rfind(b"\n") + 1))  # a power cut may have left a part
            file.write(_encode(entry for entry in new if _line(entry) not in held))
            file.flush()
            if not all(isinstance(entry.change, Join) for entry in new):
                os.fsync(file.fileno())
        self._saved = len(self.entries)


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


def _header(fleet: str) -> bytes:
    return b"mobistream roster %d %s\n" % (FORMAT, fleet.encode())


def _fleet_of(header: bytes, path: Path) -> str:
    match = _HEADER.match(header)
    if match and int(match[1]) > FORMAT:
        raise ConfigError(f"{path} has format {int(match[1])}, which needs a newer mobistream")
    try:
        return parse_id(((match and match[2]) or b"").decode())
    except ValueError:
        raise ConfigError(f"{path} is no roster: run `mobistream fleet leave`, and join") from None


def _lines(content: bytes) -> list[bytes]:
    """The whole ones."""
    return [line for each in content.split(b"\n")[:-1] if (line := each.strip())]


def _line(entry: Entry) -> bytes:
    return binascii.b2a_base64(entry.raw + zlib.crc32(entry.raw).to_bytes(4), newline=False)


def _encode(entries: Iterable[Entry]) -> bytes:
    return b"".join(_line(entry) + b"\n" for entry in entries)


def _decode(line: bytes) -> Entry:
    data = binascii.a2b_base64(line, strict_mode=True)
    if zlib.crc32(data[:-4]).to_bytes(4) != data[-4:]:
        raise ValueError("a wrong checksum")
    return Entry.parse(data[:-4])
