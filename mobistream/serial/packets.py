"""A line's packets: their bytes, and the sliding window that makes them reliable.

A packet holds no zero byte and has one on either side, so damage never reaches past the next zero.
"""

import enum
import struct
from dataclasses import dataclass
from math import exp, inf, sqrt
from zlib import crc32

from mobistream.protocol.liveness import RoundTrip

NUMBERS = 256  # Sequence numbers count modulo this.
WINDOW = NUMBERS // 2
MAX_DATA = 1024
HEADER = struct.Struct("BBBB")  # It holds the kind, channel, seq and ack.
CHECKSUM = struct.Struct("<I")
PART = struct.Struct(">HH")  # It holds where the part starts, and the size of the whole.
# A packet costs two zeros, at least one byte of stuffing, its header and both checks.
OVERHEAD = 2 + 1 + HEADER.size + 1 + CHECKSUM.size
LONGEST_RUN = 254
MAX_FRAME = MAX_DATA + OVERHEAD + MAX_DATA // LONGEST_RUN

MIN_DATA = 24
LONGEST_PACKET = 0.25  # A keystroke may have to wait this many seconds behind a packet.
LOSS_HORIZON = 8192  # Losses are averaged over this many bytes.
ACK_DELAY = 0.04
FIRST_ROUND_TRIP = 1.0
LONGEST_BACKOFF = 4.0
# This many seconds of data may be in flight beyond the line's own delay. That keeps the line busy
# during a repair, and bounds the queue in a radio that is slower than its port.
SLACK = 1.0
UNANSWERED_NAKS = 3  # After this many naks to a silent line, we leave it to the sender's timeout.


class PacketKind(enum.IntEnum):
    SYNC = 1
    ACK = 2
    NAK = 3
    DATA = 4
    PART = 5
    CLOSE = 6


@dataclass(frozen=True, slots=True)
class Packet:
    kind: PacketKind
    channel: int = 0
    seq: int = 0
    ack: int = 0
    data: bytes = b""


@dataclass(frozen=True, slots=True)
class Damaged:
    """Only the header passed its check. That is enough to ask for the packet again, and no more."""

    kind: PacketKind
    seq: int


def encode(packet: Packet, key: int) -> bytes:
    """Both checks start from `key`, so echoes and an earlier session's packets are just noise."""
    header = HEADER.pack(packet.kind, packet.channel, packet.seq, packet.ack)
    start = _start(packet.kind, key)
    body = header + bytes([crc32(header, start) & 0xFF]) + packet.data
    return b"\0" + _stuff(body + CHECKSUM.pack(crc32(body, start))) + b"\0"


def decode(frame: bytes, key: int) -> Packet | Damaged | None:
    raw = _unstuff(frame)
    if len(raw) <= HEADER.size or not PacketKind.SYNC <= raw[0] <= PacketKind.CLOSE:
        return None
    kind, channel, seq, ack = HEADER.unpack_from(raw)
    start = _start(kind, key)
    if raw[HEADER.size] != crc32(raw[: HEADER.size], start) & 0xFF:
        return None
    body, checksum = raw[: -CHECKSUM.size], raw[-CHECKSUM.size :]
    data = body[HEADER.size + 1 :]
    fits = len(body) > HEADER.size and len(data) <= MAX_DATA
    if not fits or checksum != CHECKSUM.pack(crc32(body, start)):
        return Damaged(PacketKind(kind), seq)
    return Packet(PacketKind(kind), channel, seq, ack, data)


class Splitter:
    """Splits the input at each zero, and cuts a frame that is longer than any packet."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> list[bytes]:
        *frames, rest = (self._unfinished + data).split(b"\0")
        self._unfinished = rest[:MAX_FRAME]
        return [frame[:MAX_FRAME] for frame in frames if frame]


def _start(kind: int, key: int) -> int:
    return 0 if kind == PacketKind.SYNC else key  # SYNC packets come before there is a key.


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


# The sliding window


class Estimator:
    """Owns the line's loss rate and round trip, which set the packet size and the timeouts."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.largest = min(int(rate * LONGEST_PACKET), MAX_DATA)
        # We guess a noisy line, with so little weight that a few packets overrule it.
        self._bytes, self._losses = 256.0, 0.25
        self._round_trip = RoundTrip.first(FIRST_ROUND_TRIP)
        self._lowest = inf
        self._backoff = 0.0

    @property
    def size(self) -> int:
        """The size that minimises the waste: OVERHEAD / size in headers, plus size * loss."""
        loss = max(self._losses / self._bytes, 1e-9)
        return max(min(int(sqrt(OVERHEAD / loss)) - OVERHEAD // 2, self.largest), MIN_DATA)

    @property
    def answer_time(self) -> float:
        return self._round_trip.smoothed + 4 * self._round_trip.variation + ACK_DELAY

    @property
    def timeout(self) -> float:
        """An ack may also have to wait behind one of the other end's packets."""
        return max(self.answer_time + self.airtime(self.largest), self._backoff)

    @property
    def capacity(self) -> float:
        """How many bytes may await their ack."""
        return self.rate * (SLACK + 2 * min(self._lowest, self._round_trip.smoothed))

    def is_too_soon(self, wait: float) -> bool:
        """Is `wait` too short to be a round trip?"""
        return wait < self._lowest / 2 < inf

    def airtime(self, size: int) -> float:
        return (size + OVERHEAD) / self.rate

    def sent(self, size: int) -> None:
        kept = exp(-(size + OVERHEAD) / LOSS_HORIZON)
        self._bytes = self._bytes * kept + size + OVERHEAD
        self._losses *= kept

    def lost(self) -> None:
        self._losses += 1
        self._backoff = 0.0  # The other end is there, and the trouble is noise.

    def answered(self, after: float) -> None:
        if self._lowest == inf:
            self._round_trip = RoundTrip.first(after)
        self._round_trip.add(after)
        self._lowest = min(self._lowest, after)
        self._backoff = 0.0

    def timed_out(self) -> None:
        self._backoff = min(2 * self.timeout, LONGEST_BACKOFF)


@dataclass(slots=True)
class _Unacked:
    packet: Packet
    left_at: float = 0.0  # This is when the last byte of its latest copy left.
    repeats: int = 0
    timed_out: bool = False  # After a timeout, an ack could be for either copy.


class Sender:
    """Numbers packets, owns them until they are acked, and repeats the lost ones."""

    def __init__(self, estimator: Estimator) -> None:
        self.stuck_since = inf  # Packets have been in flight without any ack since then.
        self._estimator = estimator
        self._acked = 0  # The other end has every packet up to this one.
        self._unacked: dict[int, _Unacked] = {}
        self._bytes = 0
        self._to_repeat: dict[int, int] = {}  # Each number maps to the bytes repeated so far.

    @property
    def is_idle(self) -> bool:
        return not self._unacked

    @property
    def has_room(self) -> bool:
        return len(self._unacked) < WINDOW and self._bytes < self._estimator.capacity

    @property
    def owes_repeat(self) -> bool:
        return bool(self._to_repeat)

    @property
    def deadline(self) -> float:
        oldest = self._acked + 1
        if self.is_idle or oldest in self._to_repeat:
            return inf
        return self._unacked[oldest].left_at + self._estimator.timeout

    def send(self, kind: PacketKind, channel: int, data: bytes, now: float) -> Packet:
        number = self._acked + len(self._unacked) + 1
        self._unacked[number] = unacked = _Unacked(Packet(kind, channel, number % NUMBERS, 0, data))
        self._bytes += len(data) + OVERHEAD
        self.stuck_since = min(self.stuck_since, now)
        return self._note_sent(unacked, unacked.packet, now)

    def repeat(self, now: float) -> Packet:
        """A packet sized for a cleaner line may never pass whole, so it is repeated in parts."""
        number = min(self._to_repeat)
        unacked, start = self._unacked[number], self._to_repeat.pop(number)
        packet, whole = unacked.packet, len(unacked.packet.data)
        size = max(min(whole >> (unacked.repeats - 1), 2 * self._estimator.size), MIN_DATA)
        if start or 2 * size <= whole:
            part = PART.pack(start, whole) + packet.data[start : start + size]
            packet = Packet(PacketKind.PART, packet.channel, packet.seq, 0, part)
            if start + size < whole:
                self._to_repeat[number] = start + size
        return self._note_sent(unacked, packet, now)

    def on_ack(self, ack: int, now: float) -> None:
        newest = self._number(ack)
        if newest not in self._unacked:
            return
        done = []
        while self._acked < newest:
            self._acked += 1
            done.append(self._unacked.pop(self._acked))
            self._to_repeat.pop(self._acked, None)
        self._bytes -= sum(len(each.packet.data) + OVERHEAD for each in done)
        self.stuck_since = inf if self.is_idle else now
        last = max(done, key=lambda each: each.left_at)
        if not last.timed_out and not self._crossed_repeat(last, now):
            self._estimator.answered(max(now - last.left_at, 0))

    def on_nak(self, seq: int, now: float) -> None:
        number = self._number(seq)
        if (unacked := self._unacked.get(number)) is None or number in self._to_repeat:
            return
        if not self._crossed_repeat(unacked, now):
            self._estimator.lost()
            self._queue(number, timed_out=False)

    def time_out(self) -> None:
        self._estimator.timed_out()
        self._queue(self._acked + 1, timed_out=True)

    def _crossed_repeat(self, unacked: _Unacked, now: float) -> bool:
        """Did this ack or nak come too soon to be about the latest repeat?"""
        return unacked.repeats > 0 and self._estimator.is_too_soon(now - unacked.left_at)

    def _number(self, seq: int) -> int:
        return self._acked + (seq - self._acked) % NUMBERS

    def _queue(self, number: int, *, timed_out: bool) -> None:
        self._to_repeat[number] = 0
        self._unacked[number].repeats += 1
        self._unacked[number].timed_out = timed_out

    def _note_sent(self, unacked: _Unacked, packet: Packet, now: float) -> Packet:
        unacked.left_at = now + self._estimator.airtime(len(packet.data))
        self._estimator.sent(len(packet.data))
        return packet


@dataclass(slots=True)
class _Reassembly:
    """The parts of one packet, which may come from several repeats, and overlap."""

    data: bytearray
    missing: int  # There is a bit for each byte.


class Receiver:
    """Owns the packets that came early, puts them in order, and asks for the missing ones."""

    def __init__(self, estimator: Estimator) -> None:
        self.ack_at = inf
        self.heard_at = -inf
        self._estimator = estimator
        self._received = 0  # Every packet up to this one has been passed on.
        self._acked = self._newest = 0
        self._early: dict[int, Packet] = {}
        self._reassemblies: dict[int, _Reassembly] = {}
        self._requested_at: dict[int, float] = {}
        self._requested_again: set[int] = set()
        self._to_nak: set[int] = set()

    @property
    def owes_nak(self) -> bool:
        return bool(self._to_nak)

    @property
    def deadline(self) -> float:
        wait, oldest = self._estimator.answer_time, min(self._holes().values(), default=inf)
        return oldest + wait if oldest < self.heard_at + UNANSWERED_NAKS * wait else inf

    def on_packet(self, packet: Packet, now: float) -> list[Packet]:
        """Return the packets that are now in order."""
        if (number := self._awaited(packet.seq)) is None:
            return []
        self._newest = max(self._newest, number)
        if packet.kind is PacketKind.PART:
            self._on_part(number, packet, now)
        else:
            self._time_repeat(number, now)
            self._keep(number, packet)
        for missing in range(self._received + 1, number):
            if missing not in self._early and missing not in self._requested_at:
                self._nak(missing, now)
        ready = []
        while self._received + 1 in self._early:
            self._received += 1
            ready.append(self._early.pop(self._received))
        if ready:
            urgent = len(ready) > 1 or self._received - self._acked >= WINDOW // 4
            self.ack_at = min(self.ack_at, now if urgent else now + ACK_DELAY)
        return ready

    def on_damaged(self, seq: int, now: float) -> None:
        if (number := self._awaited(seq)) is not None:
            self._nak(number, now)

    def on_nak(self, now: float) -> None:
        """Ack at once, because the other end may have timed out on a lost ack.

        Its repeats are then behind our window, and we ignore them. Without this ack it would
        repeat for ever, as UUCP's i-protocol does.
        """
        self.ack_at = now

    def expire(self, now: float) -> None:
        """Ask again for what should have come by now."""
        if now >= self.deadline:
            wait = self._estimator.answer_time
            for number, requested_at in self._holes().items():
                if requested_at + wait <= now:
                    self._nak(number, now)

    def request_ack(self) -> None:
        """Send a nak, because the other end answers every nak with an ack."""
        self._to_nak.add(self._received + 1)

    def take_nak(self) -> int:
        self._to_nak.remove(number := min(self._to_nak))
        return number % NUMBERS

    def take_ack(self) -> int:
        """The ack for the next packet to carry."""
        self._acked, self.ack_at = self._received, inf
        return self._received % NUMBERS

    def _awaited(self, seq: int) -> int | None:
        ahead = (seq - self._received) % NUMBERS
        number = self._received + ahead
        return number if 0 < ahead <= WINDOW and number not in self._early else None

    def _holes(self) -> dict[int, float]:
        """The requested packets that surely exist. Noise can look like a later one's header."""
        return {number: at for number, at in self._requested_at.items() if number <= self._newest}

    def _time_repeat(self, number: int, now: float) -> None:
        """Measure the round trip from nak to repeat, unless a radio fade may have delayed it."""
        wait = now - self._requested_at.get(number, -inf)
        if wait <= self._estimator.answer_time and number not in self._requested_again:
            self._estimator.answered(wait)

    def _keep(self, number: int, packet: Packet) -> None:
        self._early[number] = packet
        self._reassemblies.pop(number, None)
        self._requested_at.pop(number, None)
        self._requested_again.discard(number)
        self._to_nak.discard(number)

    def _nak(self, number: int, now: float) -> None:
        if number in self._requested_at:
            self._requested_again.add(number)
        self._requested_at[number] = now
        self._to_nak.add(number)

    def _on_part(self, number: int, part: Packet, now: float) -> None:
        if len(part.data) <= PART.size:
            return
        (start, size), data = PART.unpack_from(part.data), part.data[PART.size :]
        end = start + len(data)
        if not end <= size <= MAX_DATA:
            return
        parts = self._reassemblies.setdefault(number, _Reassembly(bytearray(size), (1 << size) - 1))
        if size != len(parts.data):
            return
        parts.data[start:end] = data
        parts.missing &= ~((1 << end) - (1 << start))
        if not parts.missing:
            whole = Packet(PacketKind.DATA, part.channel, part.seq, 0, bytes(parts.data))
            self._keep(number, whole)
        elif end == size:
            self._nak(number, now)
