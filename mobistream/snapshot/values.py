"""Messages and states as msgpack. Whatever `pack` accepts, `unpack` can read."""

from typing import Any

import msgpack

from mobistream.protocol.codec import ProtocolError, printable

MAX_DEPTH = 100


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
        # msgpack sets room aside for the length that an array claims, so see first that it is true.
        trial = msgpack.Unpacker(max_buffer_size=len(packed))
        trial.feed(packed)
        trial.skip()
        return _unpack(packed)
    except (ValueError, TypeError, OverflowError, RecursionError, msgpack.OutOfData) as error:
        cause = printable(str(error) or type(error).__name__)
        raise ProtocolError(f"malformed value: {cause}") from error


def _check(value: object, room: int, depth: int, limit: int) -> int:
    """Give the most room that can be left, so that a huge value is refused without packing it."""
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
