"""The listeners and locks that stay open when the process replaces its program.

Whoever opens one first asks whether it has been inherited, and then names it for the next time.
"""

import os
import weakref
from collections.abc import Iterable
from typing import Protocol, TypeVar

from mobistream.saved import Descriptor


class Holder(Protocol):
    def fileno(self) -> int:
        """Negative once it is closed."""


T = TypeVar("T", bound=Holder)

_names: weakref.WeakKeyDictionary[Holder, str] = weakref.WeakKeyDictionary()
_inherited: list[Descriptor] = []


def keep(name: str, holder: T) -> T:
    _names[holder] = name
    return holder


def kept() -> tuple[Descriptor, ...]:
    every = (Descriptor(name, holder.fileno()) for holder, name in _names.items())
    return tuple(each for each in every if each.number >= 0)


def inherit(descriptors: Iterable[Descriptor]) -> None:
    _inherited.extend(descriptors)


def take(name: str) -> int | None:
    """Several may have one name, such as listeners on port 0. They come in their first order."""
    found = next((each for each in _inherited if each.name == name), None)
    if found:
        _inherited.remove(found)
    return found.number if found else None


def close_untaken() -> None:
    while _inherited:
        os.close(_inherited.pop().number)
