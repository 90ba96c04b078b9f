"""Packets as bytes on the line, and finding them again among noise.

A packet holds no zero byte and has one on either side, so damage never reaches past the next zero.
"""

import enum
import struct
from dataclasses import dataclass
from zlib import crc32

NUMBERS = 256  # sequence numbers count modulo this
WINDOW = NUMBERS // 2
MAX_DATA = 1024
HEADER = struct.Struct("BBBB")  # kind, channel, seq, ack
CHECKSUM = struct.Struct("<I")
PART = struct.Struct(">HH")  # where this part starts, and the size of the whole
OVERHEAD = 2 + 1 + HEADER.size + 1 + CHECKSUM.size  # with the zeros, and the least stuffing
LONGEST_RUN = 254
MAX_FRAME = MAX_DATA + OVERHEAD + MAX_DATA // LONGEST_RUN


class Kind(enum.IntEnum):
    SYNC = 1
    ACK = 2
    NAK = 3
    DATA = 4
    PART = 5
    CLOSE = 6


@dataclass(frozen=True, slots=True)
class Packet:
    kind: Kind
    channel: int = 0
    seq: int = 0
    ack: int = 0
    data: bytes = b""


@dataclass(frozen=True, slots=True)
class Damaged:
    """Only the header passed its check. That is enough to ask for the packet again, and no more."""

    kind: Kind
    seq: int


def encode(packet: Packet, key: int) -> bytes:
    """Both checks start from `key`, so echoes and an earlier session's packets are just noise."""
    header = HEADER.pack(packet.kind, packet.channel, packet.seq, packet.ack)
    start = _start(packet.kind, key)
    body = header + bytes([crc32(header, start) & 0xFF]) + packet.data
    return b"\0" + _stuff(body + CHECKSUM.pack(crc32(body, start))) + b"\0"


def decode(frame: bytes, key: int) -> Packet | Damaged | None:
    raw = _unstuff(frame)
    if len(raw) <= HEADER.size or not Kind.SYNC <= raw[0] <= Kind.CLOSE:
        return None
    kind, channel, seq, ack = HEADER.unpack_from(raw)
    start = _start(kind, key)
    if raw[HEADER.size] != crc32(raw[: HEADER.size], start) & 0xFF:
        return None
    body, checksum = raw[: -CHECKSUM.size], raw[-CHECKSUM.size :]
    data = body[HEADER.size + 1 :]
    fits = len(body) > HEADER.size and len(data) <= MAX_DATA
    if not fits or checksum != CHECKSUM.pack(crc32(body, start)):
        return Damaged(Kind(kind), seq)
    return Packet(Kind(kind), channel, seq, ack, data)


class Splitter:
    """Splits the input at each zero, and cuts a frame that is longer than any packet."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> list[bytes]:
        *frames, rest = (self._unfinished + data).split(b"\0")
        self._unfinished = rest[:MAX_FRAME]
        return [frame[:MAX_FRAME] for frame in frames if frame]


def _start(kind: int, key: int) -> int:
    return 0 if kind == Kind.SYNC else key  # SYNC packets come before there is a key


def _stuff(raw: bytes) -> bytes:
    """COBS: each run of other bytes is led by its length plus one, in place of the zero after."""
    stuffed = bytearray()
    for run in raw.split(b"\0"):
        for at in range(0, len(run) + 1, LONGEST_RUN):
            piece = run[at : at + LONGEST_RUN]
            stuffed += bytes([len(piece) + 1]) + piece
    return bytes(stuffed)


def _unstuff(frame: bytes) -> bytes:
    raw, at = bytearray(), 0
    while at < len(frame):
        step = frame[at]
        raw += frame[at + 1 : at + step]
        at += step
        if step <= LONGEST_RUN and at < len(frame):
            raw.append(0)
    return bytes(raw)
