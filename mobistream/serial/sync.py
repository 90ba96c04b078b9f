"""Agreeing on a session with whoever is at the other end, and noticing when that changes."""

import struct
from math import inf
from zlib import crc32

VERSION = 1
NAME_SIZE = 16
EPOCH = struct.Struct(">I")
# The version, the sender's run, the checksum of the run that it has heard, and whether it is up.
SYNC = struct.Struct(f">B{NAME_SIZE + EPOCH.size}sI?")
FIRST_GAP, LONGEST_GAP = 0.25, 2.0


class Sync:
    """A run is a name and an epoch. A session is a pair of runs, and is up once both are known."""

    def __init__(self, name: bytes) -> None:
        self._name, self._epoch = name, 0
        self.start_over()

    @property
    def far_name(self) -> bytes | None:
        return self._theirs[:NAME_SIZE] if self.is_up else None

    @property
    def has_heard(self) -> bool:
        return bool(self._theirs)

    @property
    def sending_key(self) -> int:
        return crc32(self._ours + self._theirs)

    @property
    def receiving_key(self) -> int:
        return crc32(self._theirs + self._ours)

    def start_over(self) -> None:
        self._epoch += 1
        self._ours, self._theirs = self._name + EPOCH.pack(self._epoch), b""
        self.is_up = False
        self.due, self._gap = -inf, FIRST_GAP

    def take(self, now: float) -> bytes:
        self.due = inf if self.is_up else now + self._gap
        self._gap = min(2 * self._gap, LONGEST_GAP)
        return SYNC.pack(VERSION, self._ours, crc32(self._theirs), self.is_up)

    def on_sync(self, data: bytes) -> bool:
        """Does this begin a new session?"""
        if len(data) < SYNC.size:
            return False
        version, theirs, heard, they_are_up = SYNC.unpack_from(data)
        if version != VERSION or theirs.startswith(self._name):  # a terminal may echo
            return False
        if is_new := theirs != self._theirs:
            self._theirs, self.is_up, self._gap = theirs, False, FIRST_GAP
        self.is_up |= heard == crc32(self._ours)
        self.due = inf if self.is_up and they_are_up else -inf
        return bool(is_new)
