"""Which edits follow which."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from mobistream.fleet.entries import Entry


class _Node(NamedTuple):
    chain: int
    clock: tuple[int, ...]  # how many edits of each chain it is or follows
    depth: int


class History:
    """The edits are split into a few chains, so that a vector clock answers any question."""

    def __init__(self) -> None:
        self._nodes: dict[bytes, _Node] = {}
        self._lengths: list[int] = []  # of the chains

    def __contains__(self, hash: bytes) -> bool:
        return hash in self._nodes

    def add(self, edit: Entry) -> None:
        parents = [self._nodes[parent] for parent in edit.change.parents]
        clocks = [0] * len(self._lengths), *(parent.clock for parent in parents)
        clock = [max(column) for column in itertools.zip_longest(*clocks, fillvalue=0)]
        followed = (chain for chain, length in enumerate(self._lengths) if clock[chain] == length)
        if (chain := next(followed, len(clock))) == len(clock):
            self._lengths.append(0)
            clock.append(0)
        clock[chain] = self._lengths[chain] = self._lengths[chain] + 1
        while not clock[-1]:
            clock.pop()
        depth = 1 + max((parent.depth for parent in parents), default=0)
        self._nodes[edit.hash] = _Node(chain, tuple(clock), depth)

    def follows(self, entry: Entry, edit: Entry) -> bool:
        """Did the signer of `entry` know of `edit`?"""
        chain, clock, _ = self._nodes[edit.hash]
        for parent in entry.change.parents:
            known = self._nodes[parent].clock
            if chain < len(known) and known[chain] >= clock[chain]:
                return True
        return False

    def follows_all(self, entry: Entry, edits: Iterable[Entry]) -> bool:
        return all(self.follows(entry, edit) for edit in edits)

    def order(self, edit: Entry) -> tuple[int, bytes]:
        """A key that sorts edits the same way everywhere, each after all that it follows."""
        return self._nodes[edit.hash].depth, edit.hash

    def latest(self, edits: Iterable[Entry]) -> list[Entry]:
        """Of `edits`, which are in order, those that none of the others follows."""
        latest: list[Entry] = []
        for edit in edits:
            latest = [each for each in latest if not self.follows(edit, each)]
            latest.append(edit)
        return latest
