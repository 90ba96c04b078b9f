"""What a program hands to its successor when it reloads. It is never written to a disk.

Each dataclass, here and in `protocol/saved.py`, is a MessagePack array of its fields. Later
releases must read it, so add a field only at the end, and with a default. For any other change,
raise `FORMAT`, convert the older one in `read`, and add a sample to `tests/data`.
"""

import os
import struct
from typing import BinaryIO

import msgpack

from mobistream.protocol import codec
from mobistream.protocol.addresses import Address, LineAddress
from mobistream.protocol.codec import Chunk, Chunks, message, values_of
from mobistream.protocol.saved import SavedEnding, SavedMux, SavedSession, SavedStream

# Format 2 reads like 1. It keeps out programs that would not take the filter off a `forward`.
FORMAT = 2
_HEADER = struct.Struct("!16sI")
_MAGIC = b"mobistream state"
_BIN32 = struct.Struct("!BI")
_LONGEST_ARRAY = 1 << 24


@message
class SavedCandidates:
    services: tuple[str, ...]
    given: tuple[Address, ...]
    line: LineAddress | None
    reached: Address | None
    reached_name: str | None
    needed_relay: bool
    told: tuple[Address, ...]
    told_moves: int | None


@message
class SavedDriver:
    peer_id: str
    instance: bytes
    session: SavedSession
    mux: SavedMux
    candidates: SavedCandidates | None  # A stranger's session has none.


@message
class SavedLiveStream:
    peer_id: str
    state: SavedStream
    driver: int | None  # While a session carries it, this is that one's place in `drivers`.
    address: Address | None = None  # It is being opened to this address and line.
    line: LineAddress | None = None
    resumes: int = 0
    age: float = 0.0


@message
class SavedRuntime:
    id: str
    instance: bytes
    moves: int
    serial: int
    lines: tuple[LineAddress, ...]
    drivers: tuple[SavedDriver, ...]
    endings: tuple[SavedEnding, ...]
    channels: tuple[SavedLiveStream, ...]
    unconfirmed: tuple[bytes, ...] = ()  # These are as in `Endings`.


@message
class SavedBridge:
    descriptor: int | None  # It has none while it connects to `target`.
    channel: int | None  # This is its place in `channels`, once it has asked `peer` for `service`.
    target: str
    peer: str
    service: str
    unsent: Chunks
    passed: int
    input_over: bool
    peer_ended: bool
    output_over: bool
    confirmed: bool


@message
class SavedUdpBridge:
    descriptor: int | None  # A sender's has none, and nor has one that connects to its target.
    channel: int
    route: str
    sender: Address | None


@message
class SavedBody:
    left: int | None
    line: str | None


@message
class SavedExchange:
    method: str
    wants_upgrade: bool
    keeps_alive: bool
    request: SavedBody
    response: SavedBody | None


@message
class SavedClient:
    """A connection to a gateway that is no tunnel."""

    descriptor: int
    channel: int | None
    phase: str
    is_socks: bool
    input: Chunks
    output: Chunks
    received: Chunks
    exchange: SavedExchange | None


@message
class Descriptor:
    """A listener or a lock that stays open."""

    name: str
    number: int


@message
class SavedState:
    reloads: int  # So many have been tried, with this one.
    runtime: SavedRuntime
    bridges: tuple[SavedBridge, ...]
    descriptors: tuple[Descriptor, ...]
    clients: tuple[SavedClient, ...] = ()
    udp_bridges: tuple[SavedUdpBridge, ...] = ()

    @property
    def locals(self) -> list[SavedBridge | SavedClient | SavedUdpBridge]:
        return [*self.bridges, *self.clients, *self.udp_bridges]

    @property
    def sockets(self) -> list[int]:
        """The descriptors of its local connections."""
        return [each.descriptor for each in self.locals if each.descriptor is not None]

    def outline(self) -> bytes:
        """Encoded with every buffer empty, which is enough to show that a program can read it."""
        return _HEADER.pack(_MAGIC, FORMAT) + msgpack.packb(
            self, default=lambda value: b"" if isinstance(value, Chunks) else values_of(value)
        )

    def pieces(self) -> list[Chunk]:
        """Encoded in pieces. The buffers may be most of our memory, so none is copied."""
        marker, buffers = os.urandom(16), list[Chunks]()

        def mark_buffers(value: object) -> object:
            if not isinstance(value, Chunks):
                return values_of(value)
            if not value:
                return b""
            buffers.append(value)
            return marker

        first, *rest = msgpack.packb(self, default=mark_buffers).split(msgpack.packb(marker))
        pieces: list[Chunk] = [_HEADER.pack(_MAGIC, FORMAT), first]
        for buffer, text in zip(buffers, rest, strict=True):
            pieces += _BIN32.pack(0xC6, len(buffer)), *buffer.chunks, text
        return pieces

    @classmethod
    def read(cls, file: BinaryIO) -> "SavedState":
        magic, version = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
        if magic == _MAGIC and version > FORMAT:
            raise ValueError(
                f"the saved state has format {version}, which needs a newer mobistream"
            )
        try:
            if magic != _MAGIC:
                raise ValueError("it has no header")
            unpacker = msgpack.Unpacker(
                file, use_list=False, max_buffer_size=0, max_array_len=_LONGEST_ARRAY
            )
            state: SavedState = codec.convert(cls, unpacker.unpack())
        except (ValueError, TypeError, msgpack.OutOfData) as error:
            raise ValueError(f"the saved state can't be read: {error}") from None
        return state
