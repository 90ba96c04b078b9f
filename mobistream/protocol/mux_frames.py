"""What the multiplexer says inside a session.

A frame is as on a link, with four more bytes of header: the number of its stream.
"""

import re
import struct
from collections.abc import Collection
from dataclasses import dataclass

from mobistream.protocol.codec import (
    DATA,
    MAX_CONTROL,
    MAX_DATA,
    ProtocolError,
    decode,
    message,
    pack,
)
from mobistream.protocol.frames import check_token
from mobistream.protocol.reasons import Reason

HEADER = struct.Struct("!II")
MAX_SERVICES = 32  # One endpoint may serve this many names.
MAX_NUMBER = (1 << 32) - 1
_SERVICE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")


def check_service(name: str) -> str:
    if not _SERVICE.fullmatch(name):
        raise ValueError(
            f"{name[:80]!r} is no service name: use up to 63 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit"
        )
    return name


def find_service(name: str, services: Collection[str]) -> str | None:
    """Failing an exact match, letter case is ignored, as a gateway's host names have none."""
    if name in services:
        return name
    return next((each for each in services if each.lower() == name.lower()), None)


@message
class Open:
    service: str
    credit: int
    id: bytes  # People and programs call the stream by this, at both ends.

    def __post_init__(self) -> None:
        check_token(self.id)
        check_service(self.service)


@message
class OpenFlow(Open):
    """Opens a stream that carries datagrams, and no bytes."""

    max_age_ms: int


@message
class Accept:
    credit: int  # It adds to what every opener starts with.


@message
class AcceptFlow(Accept):
    max_age_ms: int  # This is the shorter of the two ends'.


@message
class Refuse:
    """No application has seen the stream, or any byte of it."""

    reason: Reason
    detail: str = ""


@message
class WindowUpdate:
    received: int  # It counts from the start of the stream.
    credit: int  # It adds to what the hearer has.


@message
class Release:
    """An idle sender gives back credit."""

    credit: int


@message
class Eof:
    pass


@message
class Stop:
    """The sender took this many bytes, and takes no more. It is also the answer to `eof`."""

    received: int


@message
class Reset:
    reason: Reason
    detail: str
    received: int


@message
class Tally:
    """So many of a flow's datagrams have left. The answer is a `Receipt`."""

    transmitted: int


@message
class Receipt:
    delivered: int
    dropped: int


Control = Open | Accept | Refuse | WindowUpdate | Release | Eof | Stop | Reset | Tally | Receipt

MESSAGES: dict[int, type] = {
    1: Open,
    2: Accept,
    3: Refuse,
    4: WindowUpdate,
    5: Release,
    6: Eof,
    7: Stop,
    8: Reset,
    9: Tally,
    10: Receipt,
    11: OpenFlow,
    12: AcceptFlow,
}
_TYPES = {message: kind for kind, message in MESSAGES.items()}


def encode(number: int, frame: Control) -> bytes:
    body = pack(frame)
    return HEADER.pack(_TYPES[type(frame)] << 24 | len(body), number) + body


@dataclass(slots=True)
class MuxParser:
    """Gives each frame with its stream's number. Data is passed on as it comes, never held."""

    _partial: bytes = b""
    _number: int = 0
    _data_left: int = 0

    def save(self) -> tuple[bytes, int, int]:
        """The arguments for another."""
        return self._partial, self._number, self._data_left

    def feed(self, received: bytes) -> list[tuple[int, Control | bytes]]:
        if self._partial:
            received = self._partial + received
        frames: list[tuple[int, Control | bytes]] = []
        at, end = 0, len(received)
        while at < end:
            if self._data_left:
                frames.append((self._number, data := received[at : at + self._data_left]))
                self._data_left -= len(data)
                at += len(data)
                continue
            if (body := at + HEADER.size) > end:
                break
            word, self._number = HEADER.unpack_from(received, at)
            if 0 < word <= MAX_DATA:
                at, self._data_left = body, word
                continue
            kind, length = divmod(word, 1 << 24)
            if kind not in MESSAGES or length > MAX_CONTROL:
                what = "data frame" if kind == DATA else f"frame of type {kind}"
                raise ProtocolError(f"a stream's {what} with {length} bytes")
            if body + length > end:
                break
            at = body + length
            frames.append((self._number, decode(MESSAGES[kind], received[body:at])))
        self._partial = received[at:]
        return frames
