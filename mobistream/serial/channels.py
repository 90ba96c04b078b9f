"""Channels: several byte streams that take turns in one sequence of packets.

A channel opens with its first packet. Each end sends one CLOSE on it, and then its number is free.
"""

from dataclasses import dataclass, field

from mobistream.serial.packets import Kind, Packet

# Each end numbers the channels that it opens from 0, and knows the other's with this bit set.
THEIRS = 0x80


@dataclass(frozen=True, slots=True)
class Received:
    channel: int
    data: bytes


@dataclass(frozen=True, slots=True)
class Closed:
    """The other end closed the channel."""

    channel: int


@dataclass(slots=True)
class _Channel:
    queue: bytearray = field(default_factory=bytearray)
    closing: bool = False
    sent_close: bool = False
    received_close: bool = False


class Channels:
    def __init__(self) -> None:
        self._channels: dict[int, _Channel] = {}
        self._turns: dict[int, None] = {}  # those with something to send, the next one first

    @property
    def has_output(self) -> bool:
        return bool(self._turns)

    def open(self) -> int | None:
        """None if all of our numbers are in use."""
        number = next((n for n in range(THEIRS) if n not in self._channels), None)
        if number is not None:
            self._channels[number] = _Channel()
        return number

    def write(self, number: int, data: bytes) -> None:
        if data:
            self._channels[number].queue += data
            self._turns.setdefault(number)

    def queued(self, number: int) -> int:
        return len(self._channels[number].queue)

    def close(self, number: int, *, discard: bool = False) -> None:
        channel = self._channels[number]
        channel.closing = True
        if discard:
            channel.queue.clear()
        if not channel.sent_close:
            self._turns.setdefault(number)

    def take(self, size: int) -> tuple[Kind, int, bytes]:
        """The kind, channel and data of the next packet."""
        del self._turns[number := next(iter(self._turns))]
        channel = self._channels[number]
        if not channel.queue:
            channel.sent_close = True
            self._free_if_done(number)
            return Kind.CLOSE, number, b""
        data = bytes(channel.queue[:size])
        del channel.queue[:size]
        if channel.queue or channel.closing:
            self._turns[number] = None
        return Kind.DATA, number, data

    def on_packet(self, packet: Packet) -> Received | Closed | None:
        number = packet.channel ^ THEIRS
        if number & THEIRS:
            self._channels.setdefault(number, _Channel())
        if (channel := self._channels.get(number)) is None:
            return None
        was_closing = channel.closing
        if packet.kind is Kind.DATA:
            return None if was_closing else Received(number, packet.data)
        channel.received_close = True
        self.close(number, discard=True)
        self._free_if_done(number)
        return None if was_closing else Closed(number)

    def _free_if_done(self, number: int) -> None:
        if self._channels[number].sent_close and self._channels[number].received_close:
            del self._channels[number]
