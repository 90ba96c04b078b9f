"""The roster on disk, so that it holds with no nameserver, and across restarts.

In the file `roster`, each line after the header is one entry and its CRC-32, in base64. Lines are
only appended, by whichever of the user's programs hears of an entry first. The file `membership`
beside it has what a member must know even if `roster` is lost.
"""

import binascii
import codecs
import contextlib
import os
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from mobistream import log
from mobistream.config import Config, Home
from mobistream.errors import ConfigError, describe
from mobistream.files import EntryFile, Fault, encode, write_private
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.roster import Roster
from mobistream.ids import Contact, parse_id
from mobistream.system.locks import open_locked

FORMAT = 1
_TAIL = 64  # This many bytes include the last line's checksum.
_HEADER = re.compile(rb"mobistream roster ([0-9]{1,9})(?: +(\w+))?")


@dataclass
class _Essentials:
    """What the file `membership` holds. `ended` has the grants that were seen to end."""

    fleet: str = ""
    recovery_hash: bytes = b""
    nameservers: dict[Contact, bool] = field(default_factory=dict)
    ended: set[bytes] = field(default_factory=set)

    @classmethod
    def read(cls, roster_file: Path) -> "_Essentials":
        EntryFile(membership_file(roster_file), FORMAT, optional=True).parse((found := cls())._take)
        return found

    def write(self, roster_file: Path) -> None:
        lines = [f"version {FORMAT}", f"fleet {self.fleet}"]
        lines += [f"recovery {self.recovery_hash.hex()}"] * bool(self.recovery_hash)
        for contact, is_added in self.nameservers.items():
            lines.append(f"nameserver {'added' if is_added else 'removed'} {contact}")
        lines += [f"ended {each.hex()}" for each in sorted(self.ended)]
        write_private(membership_file(roster_file), encode(lines), replace=True)

    def _take(self, line: str) -> None:
        match line.lower().split():
            case ["fleet", id]:
                self.fleet = parse_id(id)
            case ["recovery", hash]:
                self.recovery_hash = bytes.fromhex(hash)
            case ["nameserver", change, contact]:
                self.nameservers[Contact.parse_nameserver(contact)] = change == "added"
            case ["ended", hash]:
                self.ended.add(bytes.fromhex(hash))


class StoredRoster(Roster):
    """A roster that keeps its two files up to date, and takes what other programs add to them."""

    def __init__(self, fleet: str, path: Path, recovery_hash: bytes = b"") -> None:
        super().__init__(fleet, recovery_hash)
        self.path = path
        self._essentials = _Essentials()
        # A save reads only what others have added since we last saw the file's end.
        self._saved_count, self._size, self._tail = 0, 0, b""

    @classmethod
    def load(cls, path: Path) -> "StoredRoster | None":
        """Return None if this machine is in no fleet."""
        if not (fleet := fleet_at(path)):
            return None
        roster = cls(fleet, path)
        if (essentials := _Essentials.read(path)).fleet == fleet:
            roster._essentials, roster.recovery_hash = essentials, essentials.recovery_hash
            roster.clock.ended |= essentials.ended
        # A bad line may have been a removal, so then none of the others can be trusted.
        with contextlib.suppress(FileNotFoundError, ValueError):
            header, _, lines = (content := path.read_bytes()).partition(b"\n")
            if _fleet_of(header, path) and roster._add_lines(lines):
                roster._note_saved(size := content.rfind(b"\n") + 1, content[:size])
        return roster

    @property
    def damaged(self) -> bool:
        """Whether the file is damaged or lost, and no nameserver has sent the roster again."""
        return not self._saved_count

    @property
    def is_saved(self) -> bool:
        return self._saved_count == len(self.entries)

    @property
    def nameserver_changes(self) -> dict[Contact, bool]:
        return self.state.nameservers if self.entries else self._essentials.nameservers

    def create(self) -> None:
        """Write the file afresh."""
        header = b"mobistream roster %d %s\n" % (FORMAT, self.fleet.encode())
        write_private(self.path, content := header + _encode(self.entries), replace=True)
        self._note_saved(len(content), content)
        self._save_essentials()

    def save(self) -> None:
        """Take what the file has gained, and add what it lacks. That is then on the disk."""
        if not (self.is_saved and self._is_as_we_left_it()):
            if fleet_at(self.path) != self.fleet:
                raise ConfigError(f"{self.path} is no longer this fleet's")
            if not self._merge() and self.entries:
                self.create()
        if self.entries:
            self._save_essentials()

    def _is_as_we_left_it(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self.path.stat().st_size == self._size
        return False

    def _merge(self) -> bool:
        """Return False if the file is lost or damaged."""
        with contextlib.suppress(FileNotFoundError, ValueError), open_locked(self.path) as file:
            header = file.readline()
            if _fleet_of(header, self.path) != self.fleet or not header.endswith(b"\n"):
                return False
            file.seek(self._size - len(self._tail))
            is_same = self._size and file.read(len(self._tail)) == self._tail
            start = file.seek(self._size if is_same else len(header))
            found = self._add_lines(unseen := file.read())
            last = unseen.rpartition(b"\n")[2]
            if _decode_last(last):
                file.write(b"\n")
            else:
                file.truncate(file.seek(start + len(unseen) - len(last)))
            unsaved = self.entries[self._saved_count if is_same else 0 :]
            if lacking := [entry for entry in unsaved if entry.hash not in found]:
                file.write(_encode(lacking))
                file.flush()
                os.fsync(file.fileno())
            size = file.tell()
            file.seek(max(size - _TAIL, 0))
            self._note_saved(size, file.read())
            return True
        return False

    def _add_lines(self, lines: bytes) -> set[bytes]:
        """Return their entries' hashes. If one is damaged, raise `ValueError` and add none."""
        *whole, last = lines.split(b"\n")
        entries = [_decode(line) for line in whole if line.strip()] + _decode_last(last)
        for entry in entries:
            with contextlib.suppress(Rejected):  # Two programs may have judged a join differently.
                self.add(entry)
        return {entry.hash for entry in entries}

    def _note_saved(self, size: int, end: bytes) -> None:
        self._saved_count, self._size, self._tail = len(self.entries), size, end[-_TAIL:]

    def _save_essentials(self) -> None:
        ended = set(self.clock.ended)
        essentials = _Essentials(self.fleet, self.recovery_hash, self.nameserver_changes, ended)
        if essentials != self._essentials:
            essentials.write(self.path)
            self._essentials = essentials


def membership_file(roster_file: Path) -> Path:
    return roster_file.with_name("membership")


def fleet_at(path: Path) -> str | None:
    """The fleet that the machine with this roster file is in, even if that file is lost."""
    header = b""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        header = file.readline(200)
    if fleet := _fleet_of(header, path) or _Essentials.read(path).fleet:
        return fleet
    if path.exists():
        raise ConfigError(f"{path} is no roster: run `mobistream fleet leave`, and join")
    return None


def own_fleet() -> str | None:
    with contextlib.suppress(OSError, ConfigError):
        return fleet_at(Home().roster_file)
    return None


def leave(path: Path) -> None:
    """The file `membership` goes first, or a running program would write the roster again."""
    if not (path.exists() or membership_file(path).exists()):
        raise ValueError("this machine is in no fleet")
    membership_file(path).unlink(missing_ok=True)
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


def _fleet_of(header: bytes, path: Path) -> str | None:
    match = _HEADER.match(header.removeprefix(codecs.BOM_UTF8).strip())
    if match and int(match[1]) > FORMAT:
        raise ConfigError(f"{path} has format {int(match[1])}, which needs a newer mobistream")
    try:
        return parse_id(((match and match[2]) or b"").decode())
    except ValueError:
        return None


def _encode(entries: Iterable[Entry]) -> bytes:
    return b"".join(binascii.b2a_base64(each.raw + _checksum(each.raw)) for each in entries)


def _checksum(raw: bytes) -> bytes:
    return zlib.crc32(raw).to_bytes(4)


def _decode_last(line: bytes) -> list[Entry]:
    """A power cut may have left a part of it, or an editor may have dropped only its line break."""
    try:
        return [_decode(line)]
    except ValueError:
        return []


def _decode(line: bytes) -> Entry:
    data = binascii.a2b_base64(line.strip(), strict_mode=True)
    if _checksum(data[:-4]) != data[-4:]:
        raise ValueError("a wrong checksum")
    return Entry.parse(data[:-4])
