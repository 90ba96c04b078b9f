"""The frames that a group's members exchange, and the application's values inside them.

Members are named by their ids. Messages and states are packed as msgpack.
"""

from dataclasses import dataclass
from typing import Any

import msgpack

from mobistream.protocol.codec import MAX_ARRAY, Codec, Hello, ProtocolError, printable

MIB = 1 << 20
MAX_MEMBERS = MAX_ARRAY
MAX_MESSAGE = MIB
MAX_DEPTH = 100


@dataclass(frozen=True, slots=True)
class Join:
    """The first frame on every stream. `nonce` is new each time a member enters the group."""

    members: tuple[str, ...]
    nonce: bytes


@dataclass(frozen=True, slots=True)
class Chosen:
    """From the lower id of a pair: of the streams between us, we use this one."""


@dataclass(frozen=True, slots=True)
class Ready:
    """The sender has a stream with every member. Only the frames below may follow."""


@dataclass(frozen=True, slots=True)
class Message:
    packed: bytes


@dataclass(frozen=True, slots=True)
class Marker:
    """The sender captured its state here. `running` are the starter's unfinished snapshots."""

    starter: str
    number: int
    running: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Piece:
    """To the starter: some of the sender's report."""

    number: int
    data: bytes
    last: bool


@dataclass(frozen=True, slots=True)
class Failed:
    """To the starter: the sender can't do its part of this snapshot."""

    number: int
    cause: str


@dataclass(frozen=True, slots=True)
class Cancel:
    """From the starter: forget this snapshot."""

    number: int


@dataclass(frozen=True, slots=True)
class Fault:
    """A member's failure. Sent as a frame, it means that no snapshot can succeed any more."""

    member: str
    cause: str


GROUP = Codec(
    Hello("mobistream group", 1),
    {
        2: Join,
        3: Chosen,
        4: Ready,
        5: Message,
        6: Marker,
        7: Piece,
        8: Failed,
        9: Cancel,
        10: Fault,
    },
    max_control=MAX_MESSAGE + 16,
)


def pack(value: object, limit: int) -> bytes:
    """Raises `TypeError` for what msgpack can't hold, and `ValueError` past a limit."""
    _check(value, room=limit, depth=0, limit=limit)
    try:
        packed: bytes = msgpack.packb(value)
    except OverflowError:
        raise ValueError("msgpack holds no integer beyond 64 bits") from None
    except TypeError as error:
        raise TypeError(f"not a msgpack value: {error}") from None
    if len(packed) > limit:
        raise _too_large(limit)
    _unpack(packed)  # a key may have packed as something that can't be one
    return packed


def unpack(packed: bytes) -> Any:
    try:
        # msgpack allocates the length that an array claims, so check that claim first.
        trial = msgpack.Unpacker(max_buffer_size=len(packed))
        trial.feed(packed)
        trial.skip()
        return _unpack(packed)
    except (ValueError, TypeError, OverflowError, RecursionError, msgpack.OutOfData) as error:
        cause = printable(str(error) or type(error).__name__)
        raise ProtocolError(f"malformed value: {cause}") from error


def _check(value: object, room: int, depth: int, limit: int) -> int:
    """Subtract the value's least size from `room`, to refuse a huge one without packing it."""
    room -= 1 + (len(value) if isinstance(value, str | bytes | bytearray) else 0)
    if room < 0:
        raise _too_large(limit)
    if isinstance(value, list | tuple | dict):
        if depth == MAX_DEPTH:
            raise ValueError(f"the value is nested more than {MAX_DEPTH} deep")
        for items in (value, value.values()) if isinstance(value, dict) else (value,):
            for item in items:
                room = _check(item, room, depth + 1, limit)
    return room


def _too_large(limit: int) -> ValueError:
    return ValueError(f"the value is too large: the limit is {limit:,} bytes of msgpack")


def _unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, strict_map_key=False, object_pairs_hook=_dict_of)


def _dict_of(pairs: Any) -> dict[object, object]:
    return {_hashable(key): value for key, value in pairs}


def _hashable(key: object) -> object:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key
