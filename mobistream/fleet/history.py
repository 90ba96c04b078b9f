"""Which of the administrators' entries follow which."""

from collections.abc import Sequence
from typing import NamedTuple

from mobistream.fleet.entries import MAX_PARENTS


class _Node(NamedTuple):
    parents: tuple[bytes, ...]
    number: int  # in the order of arrival
    covers: int  # it is, or follows, every entry that counts up to this number


class History:
    """Entries go by their hashes. One *counts* if its signer was an administrator when it came."""

    def __init__(self) -> None:
        self._nodes: dict[bytes, _Node] = {}
        self._heads: dict[bytes, None] = {}  # oldest first

    def __contains__(self, hash: bytes) -> bool:
        return hash in self._nodes

    @property
    def heads(self) -> tuple[bytes, ...]:
        """The parents for a new entry."""
        return tuple(self._heads)[-MAX_PARENTS:]

    def add(self, hash: bytes, parents: tuple[bytes, ...], *, counts: bool) -> None:
        number = len(self._nodes)
        covers = max((self._nodes[parent].covers for parent in parents), default=-1)
        if counts:  # or a former administrator could crowd the others out of `heads`
            for parent in parents:
                self._heads.pop(parent, None)
            covers = covers if self._heads else number
            self._heads[hash] = None
        self._nodes[hash] = _Node(parents, number, covers)

    def follows(self, parents: Sequence[bytes], earlier: bytes) -> bool:
        """Did whoever named `parents` know of `earlier`, an entry that counts?"""
        wanted = self._nodes[earlier].number
        unvisited, seen = list(parents), set(parents)
        while unvisited:
            node = self._nodes[unvisited.pop()]
            if wanted == node.number or wanted <= node.covers:
                return True
            if wanted < node.number:
                unvisited += set(node.parents) - seen
                seen.update(node.parents)
        return False
