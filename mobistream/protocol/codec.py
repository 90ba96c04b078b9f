"""Frames to bytes and back, for any vocabulary of messages.

A frame is one byte of type, three of length (big-endian) and a body. Type 0 is raw data, and
stands in the code as plain `bytes`. Any other body is a msgpack array of a dataclass's fields,
which the parser holds to their annotations, so that no other code meets a value of the wrong type.
"""

import dataclasses
import enum
import functools
import operator
import struct
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

import msgpack

DATA, HELLO = 0, 1
MAX_DATA = 1 << 20
LARGE = 1 << 15  # Data of this size is worth a call of its own to spare a copy.
MAX_CONTROL = 4096
MAX_INT = (1 << 64) - 1
# msgpack sets room aside for the length that an array claims, at each of 1,024 levels of nesting.
MAX_ARRAY = 256


T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def message(cls: type[T]) -> type[T]:
    """Make a dataclass for a frame or another plain value, quickly.

    There are about a hundred. Compiling each one's methods, as `dataclass` does, would take a fifth
    of a command's start. So they share theirs, and only the type checker keeps them frozen.
    """
    cls.__doc__ = cls.__doc__ or cls.__name__  # Otherwise `dataclass` works out a signature.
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


Chunk = bytes | memoryview


HEADER = struct.Struct("!I")


class ProtocolError(Exception):
    """The other end sent something that the protocol rules out."""


class VersionMismatch(ProtocolError):
    """The other end speaks another protocol, or another version of this one."""


@dataclass(frozen=True, slots=True)
class Hello:
    """The first frame in each direction. Its shape is the same in every version."""

    protocol: str
    version: int

    def __str__(self) -> str:
        return f"{self.protocol[:40]!r} version {self.version}"


@message
class Unwrap:
    """The sender's TLS ends with this frame's record. All that follows is data, as it is."""


@dataclass(frozen=True, slots=True)
class Chunks:
    """A buffer in a saved state. It stands for its chunks joined, without a copy of them."""

    chunks: tuple[Any, ...]

    def __len__(self) -> int:
        return sum(map(len, self.chunks))


class Codec:
    """The messages of one protocol, by frame type."""

    def __init__(
        self,
        hello: Hello,
        messages: Mapping[int, type],
        max_control: int = MAX_CONTROL,
        limits: Mapping[type, int] | None = None,
    ) -> None:
        """`limits` has the messages that may be larger than `max_control`."""
        self.hello = hello
        self.messages = {HELLO: Hello, **messages}
        self.limits = {DATA: MAX_DATA} | {
            kind: (limits or {}).get(each, max_control) for kind, each in self.messages.items()
        }
        self._types = {message: kind for kind, message in self.messages.items()}
        self.may_unwrap = Unwrap in self._types

    def pieces(self, frames: Iterable[object]) -> list[Chunk]:
        """Pieces to be sent in order. Large data is a piece of its own, which spares a copy."""
        pieces: list[Chunk] = []
        small = bytearray()
        for frame in frames:
            if not isinstance(frame, Chunk):
                body = pack(frame)
                small += HEADER.pack(self._types[type(frame)] << 24 | len(body)) + body
            elif len(frame) < LARGE:
                small += HEADER.pack(len(frame)) + frame
            else:
                pieces += bytes(small + HEADER.pack(len(frame))), frame
                small.clear()
        return [*pieces, bytes(small)] if small else pieces

    def encode(self, frames: Iterable[object]) -> bytes:
        return b"".join(self.pieces(frames))


# It is given a message, and gives its bytes.
pack: Callable[[object], bytes] = functools.partial(msgpack.packb, default=values_of)


def convert(message: type, unpacked: object) -> Any:
    return _reader(message)(unpacked)


def decode(message: type, body: Chunk) -> Any:
    try:
        return _reader(message)(msgpack.unpackb(body, use_list=False, max_array_len=MAX_ARRAY))
    except (ValueError, TypeError) as error:
        cause = printable(str(error) or type(error).__name__)
        raise ProtocolError(f"malformed {message.__name__} frame: {cause}") from error


@dataclass(slots=True)
class Parser:
    """Cuts one direction of a link into frames. Data is passed on as it comes, never held."""

    codec: Codec
    greeted: bool = False
    _partial: bytes = b""
    _data_left: int = 0

    @property
    def mid_frame(self) -> bool:
        return bool(self._partial or self._data_left)

    def feed(self, received: Chunk) -> list[Any]:
        if self._partial:
            received, self._partial = self._partial + received, b""
        frames: list[Any] = []
        at, end = 0, len(received)
        while at < end:
            if self._data_left:
                data = bytes(received[at : at + self._data_left])
                frames.append(data)
                self._data_left -= len(data)
                at += len(data)
                continue
            body = at + HEADER.size
            if body > end:
                break
            kind, length = divmod(HEADER.unpack_from(received, at)[0], 1 << 24)
            if kind != DATA or length > MAX_DATA or not self.greeted:
                self._check_header(kind, length)
            if kind == DATA:
                at, self._data_left = body, length
                if not length:
                    frames.append(b"")
            elif body + length > end:
                break
            else:
                at = body + length
                message = decode(self.codec.messages[kind], received[body:at])
                if kind == HELLO:
                    self._check_hello(message)
                else:
                    frames.append(message)
        self._partial = bytes(received[at:])
        return frames

    def _check_header(self, kind: int, length: int) -> None:
        if self.greeted == (kind == HELLO):
            raise ProtocolError("hello must be the first frame, and only the first")
        if (limit := self.codec.limits.get(kind)) is None:
            raise ProtocolError(f"unknown frame type {kind}")
        if length > limit:
            raise ProtocolError(f"oversized frame: {length} bytes, and the limit is {limit}")

    def _check_hello(self, hello: object) -> None:
        if hello != self.codec.hello:
            raise VersionMismatch(f"it speaks {hello}, and we speak {self.codec.hello}")
        self.greeted = True


def printable(text: str, limit: int = 200) -> str:
    """Make text from the other end safe for a log line or a terminal."""
    return "".join(char if char.isprintable() else "?" for char in text[:limit])


@functools.cache
def _reader(annotation: Any) -> Callable[[Any], Any]:
    """Build the function that checks an unpacked value and turns it into an `annotation`."""
    if annotation is Chunks:
        return lambda value: Chunks((value,) if _expect(bytes, value) else ())
    if dataclasses.is_dataclass(annotation):
        fields = list(map(_reader, typing.get_type_hints(annotation).values()))
        required = sum(
            each.default is dataclasses.MISSING for each in dataclasses.fields(annotation)
        )
        return functools.partial(_read_message, annotation, fields, required)
    if typing.get_origin(annotation) is tuple:
        item = _reader(annotation.__args__[0])
        return lambda value: tuple(map(item, _expect(tuple, value)))
    if isinstance(annotation, types.UnionType):
        present = _reader(annotation.__args__[0])
        return lambda value: None if value is None else present(value)
    if issubclass(annotation, enum.StrEnum):
        return lambda value: annotation(_expect(str, value))
    return functools.partial(_expect, annotation)


def _read_message(
    message: Any, fields: list[Callable[[Any], Any]], required: int, values: Any
) -> Any:
    if type(values) is not tuple or len(values) < required:
        raise ValueError(f"{len(_expect(tuple, values))} fields instead of {required}")
    # So that releases can add fields, extra ones are ignored, and those with a default may lack.
    return message(*map(operator.call, fields, values))


def _expect(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{type(value).__name__} where {kind.__name__} belongs")
    if isinstance(value, int) and value < 0:
        raise ValueError("a negative number")
    return value
