"""One end of the line protocol, without I/O.

The caller owns the device and the clock. It calls `receive()` with what the device gives, and
`expire()` at `deadline`, and acts on their events. While `is_up` it may use `channels`. After any
of that, it writes what `transmit()` gives.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import inf
from zlib import crc32

from mobistream.serial.packets import (
    Damaged,
    Estimator,
    Packet,
    PacketKind,
    Receiver,
    Sender,
    Splitter,
    decode,
    encode,
)

VERSION = 1
NAME_SIZE = 16
EPOCH = struct.Struct(">I")
# A SYNC has the version, its sender's run, a checksum of the run it has heard, and if it is up.
SYNC = struct.Struct(f">B{NAME_SIZE + EPOCH.size}sI?")
FIRST_GAP, LONGEST_GAP = 0.25, 2.0

# We write only this many seconds ahead, as nothing can overtake what the device has been given.
LEAD = 0.03
GIVE_UP_AFTER = 60.0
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


@dataclass(frozen=True, slots=True)
class LineReset:
    """Every channel is gone."""

    cause: str


Event = Received | Closed | LineReset


class Line:
    """Owns the handshake, the window and the channels of one end, and paces their packets."""

    def __init__(self, name: bytes, rate: float, epoch: int = 0) -> None:
        """`name` is 16 bytes. It or `epoch` differs on each start. `rate` is in bytes a second."""
        self.rate = rate
        self.estimator = Estimator(rate)
        self._sync = Sync(name, epoch)
        self._splitter = Splitter()
        self._free_at = -inf  # By then the line will have carried all that we gave it.
        self._forget_session()

    @property
    def is_up(self) -> bool:
        return self._sync.is_up

    @property
    def far_name(self) -> bytes | None:
        """The other end's name. It is not authenticated."""
        return self._sync.far_name

    @property
    def is_settled(self) -> bool:
        """Is nothing left to send, or to be acked either way?"""
        return self._sender.is_idle and not self.channels.has_output and self._send_at == inf

    @property
    def deadline(self) -> float:
        give_up_at = self._sender.stuck_since + GIVE_UP_AFTER
        write_at = max(self._send_at, self._free_at - LEAD / 2)
        return min(write_at, self._sender.deadline, self._receiver.deadline, give_up_at)

    def receive(self, data: bytes, now: float) -> Iterator[Event]:
        """Act on each event before taking the next, which may already be another session's."""
        for frame in self._splitter.feed(data):
            match decode(frame, self._sync.receiving_key):
                case Packet(PacketKind.SYNC, data=body):
                    if self._sync.on_sync(body):
                        self._forget_session()
                        yield LineReset("the other end of the line restarted")
                case Packet() as packet if self._sync.has_heard:
                    self._sync.is_up = True  # Only an end that has heard us has the key.
                    yield from self._on_packet(packet, now)
                case Damaged(PacketKind.DATA | PacketKind.CLOSE, seq) if self.is_up:
                    self._receiver.on_damaged(seq, now)

    def expire(self, now: float) -> list[Event]:
        if now >= self._sender.stuck_since + GIVE_UP_AFTER:
            self._sync.start_over()
            self._forget_session()
            return [LineReset("the line went dead")]
        if now >= self._sender.deadline:
            self._sender.time_out()
            self._receiver.request_ack()
        self._receiver.expire(now)
        return []

    def transmit(self, now: float) -> bytes:
        """The bytes to write now. They are paced, as neither a pty nor a radio pushes back."""
        output = b""
        while self._send_at <= now and (start := max(self._free_at, now)) < now + LEAD:
            encoded = encode(self._next_packet(now, start), self._sync.sending_key)
            self._free_at = start + len(encoded) / self.rate
            output += encoded
        return output

    @property
    def _send_at(self) -> float:
        if self._receiver.owes_nak or self._sender.owes_repeat or self._may_send:
            return -inf
        return min(self._sync.due, self._receiver.ack_at)

    @property
    def _may_send(self) -> bool:
        return self.channels.has_output and self._sender.has_room

    def _next_packet(self, now: float, start: float) -> Packet:
        if self._sync.due <= now:
            return Packet(PacketKind.SYNC, data=self._sync.take(start))
        if self._receiver.owes_nak:
            packet = Packet(PacketKind.NAK, seq=self._receiver.take_nak())
        elif self._sender.owes_repeat:
            packet = self._sender.repeat(start)
        elif self._may_send:
            packet = self._sender.send(*self.channels.take(self.estimator.size), start)
        else:
            packet = Packet(PacketKind.ACK)
        return replace(packet, ack=self._receiver.take_ack())

    def _on_packet(self, packet: Packet, now: float) -> Iterator[Event]:
        self._receiver.heard_at = now
        self._sender.on_ack(packet.ack, now)
        if packet.kind is PacketKind.NAK:
            self._sender.on_nak(packet.seq, now)
            self._receiver.on_nak(now)
        elif packet.kind is not PacketKind.ACK:
            for ready in self._receiver.on_packet(packet, now):
                if event := self.channels.on_packet(ready):
                    yield event

    def _forget_session(self) -> None:
        self.channels = Channels()
        self._sender, self._receiver = Sender(self.estimator), Receiver(self.estimator)


class Sync:
    """The handshake, which also notices when the other end restarts.

    A run is a name and an epoch. A session is a pair of runs, and is up once both ends know both.
    """

    def __init__(self, name: bytes, epoch: int) -> None:
        self._name, self._epoch = name, epoch
        self.start_over()

    @property
    def far_name(self) -> bytes | None:
        return self._theirs[:NAME_SIZE] if self.is_up else None

    @property
    def has_heard(self) -> bool:
        return bool(self._theirs)

    @property
    def sending_key(self) -> int:
        return crc32(self._ours + self._theirs)

    @property
    def receiving_key(self) -> int:
        return crc32(self._theirs + self._ours)

    def start_over(self) -> None:
        self._epoch = (self._epoch + 1) % (1 << 8 * EPOCH.size)
        self._ours, self._theirs = self._name + EPOCH.pack(self._epoch), b""
        self.is_up = False
        self.due, self._gap = -inf, FIRST_GAP

    def take(self, now: float) -> bytes:
        self.due = inf if self.is_up else now + self._gap
        self._gap = min(2 * self._gap, LONGEST_GAP)
        return SYNC.pack(VERSION, self._ours, crc32(self._theirs), self.is_up)

    def on_sync(self, data: bytes) -> bool:
        """Return whether this begins a new session."""
        if len(data) < SYNC.size:
            return False
        version, theirs, heard, they_are_up = SYNC.unpack_from(data)
        if version != VERSION or theirs.startswith(self._name):  # A terminal may echo.
            return False
        if is_new := theirs != self._theirs:
            self._theirs, self.is_up, self._gap = theirs, False, FIRST_GAP
        self.is_up |= heard == crc32(self._ours)
        self.due = inf if self.is_up and they_are_up else -inf
        return bool(is_new)


@dataclass(slots=True)
class _Channel:
    queue: bytearray = field(default_factory=bytearray)
    closing: bool = False
    sent_close: bool = False
    received_close: bool = False


class Channels:
    """Owns the queues of several byte streams, which take turns in one sequence of packets.

    A channel opens with its first packet. Each end sends one CLOSE, and then its number is free.
    """

    def __init__(self) -> None:
        self._channels: dict[int, _Channel] = {}
        self._turns: dict[int, None] = {}  # The channels that have output wait here in order.

    @property
    def has_output(self) -> bool:
        return bool(self._turns)

    def open(self) -> int | None:
        """The new channel's number, or None if all of ours are in use."""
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

    def take(self, size: int) -> tuple[PacketKind, int, bytes]:
        """The kind, channel and data of the next packet."""
        del self._turns[number := next(iter(self._turns))]
        channel = self._channels[number]
        if not channel.queue:
            channel.sent_close = True
            self._free_if_done(number)
            return PacketKind.CLOSE, number, b""
        data = bytes(channel.queue[:size])
        del channel.queue[:size]
        if channel.queue or channel.closing:
            self._turns[number] = None
        return PacketKind.DATA, number, data

    def on_packet(self, packet: Packet) -> Received | Closed | None:
        number = packet.channel ^ THEIRS
        if number & THEIRS:
            self._channels.setdefault(number, _Channel())
        if (channel := self._channels.get(number)) is None:
            return None
        was_closing = channel.closing
        if packet.kind is PacketKind.DATA:
            return None if was_closing else Received(number, packet.data)
        channel.received_close = True
        self.close(number, discard=True)
        self._free_if_done(number)
        return None if was_closing else Closed(number)

    def _free_if_done(self, number: int) -> None:
        if self._channels[number].sent_close and self._channels[number].received_close:
            del self._channels[number]
