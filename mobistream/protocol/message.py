"""A dataclass for frames and other plain values, which is quick to define.

There are about a hundred. Compiling each one's methods, as `dataclass` does, would take a fifth
of a command's start. So they share theirs, and only the type checker holds them to being frozen.
"""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def message(cls: type[T]) -> type[T]:
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` works out a signature for it
    for name, method in ("__eq__", _equals), ("__hash__", _hash), ("__repr__", _repr):
        setattr(cls, name, method)
    return dataclasses.dataclass(cls, slots=True, eq=False, repr=False)


def values_of(instance: Any) -> list[object]:
    return list(map(instance.__getattribute__, instance.__match_args__))


def _equals(one: object, other: object) -> bool:
    return type(one) is type(other) and values_of(one) == values_of(other)


def _hash(instance: object) -> int:
    return hash(tuple(values_of(instance)))


def _repr(instance: Any) -> str:
    fields = (f"{name}={getattr(instance, name)!r}" for name in instance.__match_args__)
    return f"{type(instance).__name__}({', '.join(fields)})"
