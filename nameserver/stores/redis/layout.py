"""What is kept in Redis, and under which keys.

Each replica writes only its own hash, and announces each write on a channel. So writes never
conflict, and no script has to compare serials, which are too large for Lua's numbers. Only a
fleet's keys are written by every replica.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mobistream.protocol.codec import Codec, Hello, Parser, ProtocolError
from nameserver.store import Replica
from nameserver.stores.memory import Changes, Key, Row

FORMAT = 1
PREFIX = f"mobistream:{FORMAT}:"
REPLICAS = f"{PREFIX}replicas"
HEAD = b"head"

Command = tuple[str | bytes | int, ...]


@dataclass(frozen=True, slots=True)
class Head:
    """The start of every write: which replica wrote, and when."""

    replica: Replica
    sequence: int  # rises by one with each write, so that a reader can tell what it has missed
    clock: float  # the writer's own, in seconds, to compare only with its rows' `written`
    keep: float  # how long the hash outlives this write
    last: bool  # the replica has stopped


@dataclass(frozen=True, slots=True)
class Gone:
    """A row was removed."""

    id: str
    instance: bytes


_CODEC = Codec(Hello("mobistream-replica", FORMAT), {2: Head, 3: Row, 4: Gone}, 1 << 14)


def hash_of(token: bytes) -> str:
    return f"{PREFIX}replica:{token.hex()}"


def roster_of(fleet: str) -> str:
    return f"{PREFIX}roster:{fleet}"


def sightings_of(fleet: str) -> str:
    return f"{PREFIX}sightings:{fleet}"


def channel_of(database: int) -> str:
    return f"{PREFIX}news:{database}"  # channels belong to the server, and not to a database


def encode_head(head: Head) -> bytes:
    return _CODEC.encode([_CODEC.hello, head])


def write_commands(head: Head, changes: Changes, channel: str, whole: bool) -> list[Command]:
    """One transaction, whose first answer is the head that was there before."""
    name, start = hash_of(head.replica.token), encode_head(head)
    kept = {_field(key): _CODEC.encode([row]) for key, row in changes.items() if row}
    gone = [key for key, row in changes.items() if row is None]
    commands: list[Command] = [("HGET", name, HEAD)]
    if whole:
        commands.append(("UNLINK", name))
    elif gone:
        commands.append(("HDEL", name, *map(_field, gone)))
    update = [] if whole else [*kept.values(), _CODEC.encode(Gone(*key) for key in gone)]
    return [
        *commands,
        ("HSET", name, HEAD, start, *(part for pair in kept.items() for part in pair)),
        ("PEXPIRE", name, int(head.keep * 1000)),
        ("SADD", REPLICAS, head.replica.token),
        ("PUBLISH", channel, b"".join([start, *update])),
    ]


def decode_update(message: bytes) -> tuple[Head, list[Row | Gone]]:
    match Parser(_CODEC).feed(message):
        case [Head() as head, *changes]:
            return head, _checked(changes)
    raise ProtocolError("news without a head")


def decode_rows(values: Iterable[bytes]) -> list[Row | Gone]:
    return _checked(Parser(_CODEC, greeted=True).feed(b"".join(values)))


def _checked(frames: list[Any]) -> list[Row | Gone]:
    if not all(type(frame) in (Row, Gone) for frame in frames):
        raise ProtocolError("a frame that is no change")
    return frames


def _field(key: Key) -> bytes:
    return f"{key[0]}:{key[1].hex()}".encode()
