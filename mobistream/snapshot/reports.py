"""One member's part of a snapshot: recorded there, sent in pieces, and read by the starter.

A report is one msgpack value, `[state, {sender: [message, ...]}]`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import msgpack

from mobistream.protocol.codec import ProtocolError
from mobistream.snapshot import values
from mobistream.snapshot.frames import MIB

MAX_STATE = 16 * MIB
MAX_RECORDED = 16 * MIB
MAX_REPORT = MAX_STATE + MAX_RECORDED + MIB  # the last for the senders' ids
PIECE = 1 << 15


class Recording:
    """A state, and the messages that came after it and before their channel's marker."""

    def __init__(self, state: bytes, senders: Iterable[str]) -> None:
        self.awaited = set(senders)
        self.size = 0
        self._state = state
        self._messages: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._counts: Counter[str] = Counter()

    def add(self, sender: str, packed: bytes) -> None:
        if sender in self.awaited:
            self._messages[sender] += packed
            self._counts[sender] += 1
            self.size += len(packed)

    def report(self) -> bytearray:
        packer = msgpack.Packer()
        report = bytearray(packer.pack_array_header(2))
        report += self._state + packer.pack_map_header(len(self._messages))
        for sender, messages in self._messages.items():
            report += packer.pack(sender) + packer.pack_array_header(self._counts[sender])
            report += messages
        return report


def read(report: bytes, members: Iterable[str]) -> tuple[Any, dict[str, list[Any]]]:
    match values.unpack(report):
        case [state, dict(channels)] if channels.keys() <= set(members):
            if all(isinstance(messages, list) for messages in channels.values()):
                return state, channels
    raise ProtocolError("malformed report")
