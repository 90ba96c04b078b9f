"""The file `membership`, which has what a member must know even if its roster file is lost.

version 1
fleet FOUNDER_ID
recovery HASH
nameserver added ID@HOST:PORT
nameserver removed ID@HOST:PORT
ended HASH
"""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from mobistream.files import EntryFile, encode, write_private
from mobistream.ids import Contact, parse_id

FORMAT = 1


def record_file(roster_file: Path) -> Path:
    return roster_file.with_name("membership")


@dataclass(frozen=True)
class Record:
    fleet: str
    recovery_hash: bytes = b""
    nameservers: dict[Contact, bool] = field(default_factory=dict)  # added, or else removed
    ended: frozenset[bytes] = frozenset()  # the grants that were seen to end
    is_written: bool = field(default=False, compare=False)

    @classmethod
    def read(cls, roster_file: Path) -> "Record | None":
        fleet, recovery_hash, nameservers, ended = "", b"", {}, set()

        def take(entry: str) -> None:
            nonlocal fleet, recovery_hash
            match entry.lower().split():
                case ["fleet", id]:
                    fleet = parse_id(id)
                case ["recovery", hash]:
                    recovery_hash = bytes.fromhex(hash)
                case ["nameserver", change, contact]:
                    nameservers[Contact.parse_nameserver(contact)] = change == "added"
                case ["ended", hash]:
                    ended.add(bytes.fromhex(hash))

        EntryFile(record_file(roster_file), FORMAT, optional=True).parse(take)
        record = cls(fleet, recovery_hash, nameservers, frozenset(ended), is_written=True)
        return record if fleet else None

    def write(self, roster_file: Path) -> "Record":
        lines = [f"version {FORMAT}", f"fleet {self.fleet}"]
        lines += [f"recovery {self.recovery_hash.hex()}"] * bool(self.recovery_hash)
        for contact, is_added in self.nameservers.items():
            lines.append(f"nameserver {'added' if is_added else 'removed'} {contact}")
        lines += [f"ended {each.hex()}" for each in sorted(self.ended)]
        write_private(record_file(roster_file), encode(lines), replace=True)
        return dataclasses.replace(self, is_written=True)
