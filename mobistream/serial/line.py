"""One end of the line protocol, without I/O.

The caller owns the device and the clock. It calls `receive()` with what the device gives, and
`expire()` at `deadline`, and acts on their events. While `is_up` it may use `channels`. After any
of that, it writes what `transmit()` gives.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf
from zlib import crc32

from mobistream.serial.channels import Channels, Closed, Received
from mobistream.serial.packets import Damaged, Kind, Packet, Splitter, decode, encode
from mobistream.serial.window import Estimator, Receiver, Sender

VERSION = 1
NAME_SIZE = 16
EPOCH = struct.Struct(">I")
# The version, the sender's run, the checksum of the run that it has heard, and whether it is up.
SYNC = struct.Struct(f">B{NAME_SIZE + EPOCH.size}sI?")
FIRST_GAP, LONGEST_GAP = 0.25, 2.0

# How many seconds ahead of the line we write. Nothing can overtake what the device has been given.
LEAD = 0.03
GIVE_UP_AFTER = 60.0


@dataclass(frozen=True, slots=True)
class Reset:
    """Every channel is gone."""

    cause: str


Event = Received | Closed | Reset


class Line:
    def __init__(self, name: bytes, rate: float, epoch: int = 0) -> None:
        """`name` is 16 bytes. It or `epoch` differs on each start. `rate` is in bytes a second."""
        self.rate = rate
        self.estimator = Estimator(rate)
        self._sync = Sync(name, epoch)
        self._splitter = Splitter()
        self._free_at = -inf  # when the line will have carried all that we gave it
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

    def open_channel(self) -> int | None:
        """The new channel's number, or None if all are in use."""
        return self.channels.open()

    def refuse_channel(self, number: int) -> None:
        self.channels.close(number)

    def receive(self, data: bytes, now: float) -> Iterator[Event]:
        """Act on each event before taking the next, which may already be another session's."""
        for frame in self._splitter.feed(data):
            match decode(frame, self._sync.receiving_key):
                case Packet(Kind.SYNC, data=body):
                    if self._sync.on_sync(body):
                        self._forget_session()
                        yield Reset("the other end of the line restarted")
                case Packet() as packet if self._sync.has_heard:
                    self._sync.is_up = True  # or it would not have had the key
                    yield from self._on_packet(packet, now)
                case Damaged(Kind.DATA | Kind.CLOSE, seq) if self.is_up:
                    self._receiver.on_damaged(seq, now)

    def expire(self, now: float) -> list[Event]:
        if now >= self._sender.stuck_since + GIVE_UP_AFTER:
            self._sync.start_over()
            self._forget_session()
            return [Reset("the line went dead")]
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
            return Packet(Kind.SYNC, data=self._sync.take(start))
        if self._receiver.owes_nak:
            packet = Packet(Kind.NAK, seq=self._receiver.take_nak())
        elif self._sender.owes_repeat:
            packet = self._sender.repeat(start)
        elif self._may_send:
            packet = self._sender.send(*self.channels.take(self.estimator.size), start)
        else:
            packet = Packet(Kind.ACK)
        return replace(packet, ack=self._receiver.take_ack())

    def _on_packet(self, packet: Packet, now: float) -> Iterator[Event]:
        self._receiver.heard_at = now
        self._sender.on_ack(packet.ack, now)
        if packet.kind is Kind.NAK:
            self._sender.on_nak(packet.seq, now)
            self._receiver.on_nak(now)
        elif packet.kind is not Kind.ACK:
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
        if version != VERSION or theirs.startswith(self._name):  # a terminal may echo
            return False
        if is_new := theirs != self._theirs:
            self._theirs, self.is_up, self._gap = theirs, False, FIRST_GAP
        self.is_up |= heard == crc32(self._ours)
        self.due = inf if self.is_up and they_are_up else -inf
        return bool(is_new)
