"""Objects as a hashable value. Fields are discovered, so a new one can't be left out."""

from collections import deque
from dataclasses import fields, is_dataclass
from enum import Enum
from operator import attrgetter

from mobistream.protocol.frames import Checkpoint


def _chunks(queue):
    return tuple(bytes(item) if type(item) is memoryview else item for item in queue)


# How to make a value of each container. Its own type makes a container of that again.
FREEZE = {
    deque: _chunks,
    list: _chunks,
    set: frozenset,
    bytearray: bytes,
    dict: lambda items: tuple(items.items()),
}


class Snapshots:
    """Saves all that `root` leads to, and puts any saved state back into it."""

    def __init__(self, root):
        self._root = root
        self._parts = []  # how to reach each mutable object, its plain fields, and its containers
        self._discover(root, lambda root: root, "", set())

    def save(self):
        saved = []
        for reach, _, read_plain, containers in self._parts:
            part = reach(self._root)
            saved.append(read_plain(part))
            for name, kind in containers:
                saved.append(FREEZE[kind](getattr(part, name)))
        return tuple(saved)

    def restore(self, saved):
        saved = iter(saved)
        for reach, plain, _, containers in self._parts:
            part, values = reach(self._root), next(saved)
            for name, value in zip(plain, [values] if len(plain) == 1 else values, strict=True):
                setattr(part, name, value)
            for name, kind in containers:
                setattr(part, name, kind(next(saved)))

    def _discover(self, part, reach, path, seen):
        seen.add(id(part))
        plain, containers = [], []
        for name in _names(part):
            value = getattr(part, name)
            if type(value) in FREEZE:
                containers.append((name, type(value)))
            elif not _is_mutable(value):
                plain.append(name)
            elif id(value) not in seen:
                self._discover(value, attrgetter(path + name), f"{path}{name}.", seen)
        self._parts.append(
            (reach, plain, attrgetter(*plain) if plain else lambda _: (), containers)
        )


def _names(part):
    """A field that equality ignores is only there for speed."""
    if is_dataclass(part):
        return [field.name for field in fields(part) if field.compare]
    return list(vars(part))


def _is_mutable(value):
    if is_dataclass(value):
        is_message = type(value).__eq__ is Checkpoint.__eq__  # all share that, and none changes
        return not (is_message or value.__dataclass_params__.frozen)
    return hasattr(value, "__dict__") and not isinstance(value, Enum)
