"""The frames of a group, and Chandy and Lamport's algorithm as one member runs it, without I/O.

Every ordered pair of members has a channel that neither loses nor reorders, and each has one to
itself. A member captures its state when it starts a snapshot or first sees its marker, and at
once puts a marker on all of its own channels. Whatever then comes in ahead of a channel's marker
was sent before the sender's capture and received after ours, so it was in flight. With every
marker in, the member reports to the starter.

A starter numbers its snapshots, and members pass markers on in the order that they saw them. So
a marker that is not above the starter's highest, and has no recording, is of a finished snapshot.

Frames name members by their ids, and hold messages and states as msgpack.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgpack

from mobistream.protocol.codec import MAX_ARRAY, Codec, Hello, ProtocolError, printable

MIB = 1 << 20
MAX_MEMBERS = MAX_ARRAY
MAX_MESSAGE = MIB
MAX_DEPTH = 100
MAX_RUNNING = 32  # One starter may have this many snapshots running.
MAX_STATE = 16 * MIB
MAX_RECORDED = 16 * MIB
MAX_REPORT = MAX_STATE + MAX_RECORDED + MIB  # The last MiB is for the senders' ids.
PIECE = 1 << 15


@dataclass(frozen=True, slots=True)
class Enter:
    """The first frame on every stream. `nonce` is new each time a member enters the group."""

    members: tuple[str, ...]
    nonce: bytes


@dataclass(frozen=True, slots=True)
class Chosen:
    """The lower id of a pair says that, of the streams between them, they use this one."""


@dataclass(frozen=True, slots=True)
class Ready:
    """The sender has a stream with every member. Only the frames below may follow."""


@dataclass(frozen=True, slots=True)
class Message:
    packed: bytes


@dataclass(frozen=True, slots=True)
class Marker:
    """The sender captured its state here. `running` are the starter's unfinished snapshots."""

    starter: str
    number: int
    running: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Piece:
    """Some of the sender's report, on its way to the starter."""

    number: int
    data: bytes
    last: bool


@dataclass(frozen=True, slots=True)
class Failed:
    """The sender tells the starter that it can't do its part of this snapshot."""

    number: int
    cause: str


@dataclass(frozen=True, slots=True)
class Forget:
    """The starter has cancelled this snapshot."""

    number: int


@dataclass(frozen=True, slots=True)
class MemberFault:
    """A member's failure. Sent as a frame, it means that no snapshot can succeed any more."""

    member: str
    cause: str


GROUP = Codec(
    Hello("mobistream group", 1),
    {
        2: Enter,
        3: Chosen,
        4: Ready,
        5: Message,
        6: Marker,
        7: Piece,
        8: Failed,
        9: Forget,
        10: MemberFault,
    },
    max_control=MAX_MESSAGE + 16,
)


@dataclass(frozen=True)
class Snapshot:
    """Every member's state by id, and the messages in flight by `(sender, receiver)`."""

    states: dict[str, Any]
    in_flight: dict[tuple[str, str], list[Any]]


@dataclass
class _Collection:
    partial_reports: dict[str, bytearray]
    snapshot: Snapshot = field(default_factory=lambda: Snapshot({}, {}))


class _Recording:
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
        """One msgpack value for the starter: `[state, {sender: [message, ...]}]`."""
        packer = msgpack.Packer()
        report = bytearray(packer.pack_array_header(2))
        report += self._state + packer.pack_map_header(len(self._messages))
        for sender, messages in self._messages.items():
            report += packer.pack(sender) + packer.pack_array_header(self._counts[sender])
            report += messages
        return report


class Participant:
    """Owns one member's recordings, its unsent reports, and the snapshots that it collects.

    `send(to, frame)` must put the frame on its channel at once, and not call back.
    `finish(number, outcome)` is called once for each snapshot started here and not cancelled.
    The application's own messages go straight on the channels, as `Message`s.
    """

    def __init__(
        self,
        id: str,
        members: Sequence[str],
        state: Callable[[], object],
        send: Callable[[str, object], None],
        finish: Callable[[int, Snapshot | MemberFault], None],
    ) -> None:
        self.id = id
        self.fault: MemberFault | None = None  # Once there is one, no snapshot can succeed.
        self._members = members
        self._state = state
        self._send = send
        self._finish = finish
        self._collections: dict[int, _Collection] = {}
        # These are keyed by starter, and the last two then by the snapshot's number.
        self._highest = dict.fromkeys(members, 0)
        self._recordings: defaultdict[str, dict[int, _Recording]] = defaultdict(dict)
        self._reports: defaultdict[str, dict[int, bytearray]] = defaultdict(dict)

    @property
    def held(self) -> int:
        """How many recordings, unsent reports and collections it holds."""
        recordings, unsent = self._recordings.values(), self._reports.values()
        return sum(map(len, recordings)) + sum(map(len, unsent)) + len(self._collections)

    def start(self) -> int:
        """Begin a snapshot. There must be no `fault`, and fewer than `MAX_RUNNING` running."""
        number = self._highest[self.id] + 1
        self._collections[number] = _Collection({each: bytearray() for each in self._members})
        self._capture(Marker(self.id, number, tuple(self._collections)))
        return number

    def cancel(self, number: int) -> None:
        if self._collections.pop(number, None):
            self._forget(self.id, number)
            self._broadcast(Forget(number))

    def give_up(self, fault: MemberFault) -> None:
        """A member is gone. Tell the others, because perhaps only we can see that."""
        if self.fault is None:
            self.fault = fault
            self._recordings.clear()
            self._reports.clear()
            self._broadcast(fault)
            while self._collections:
                self._finish(self._collections.popitem()[0], fault)

    def receive(self, sender: str, frame: object) -> None:
        """Take the next frame of a channel. The caller then hands on a `Message`."""
        match frame:
            case Message(packed):
                self._record(sender, packed)
            case Marker() if frame.starter in self._highest and len(frame.running) <= MAX_RUNNING:
                self._on_marker(sender, frame)
            case Piece():
                self._on_piece(sender, frame)
            case Failed(number, cause):
                if number in self._collections:
                    self.cancel(number)
                    self._finish(number, MemberFault(sender, printable(cause)))
            case Forget(number):
                self._forget(sender, number)
            case MemberFault(member, cause) if member in self._highest:
                self.give_up(MemberFault(member, printable(cause)))
            case _:
                raise ProtocolError(f"unexpected {type(frame).__name__} frame")

    def next_piece(self, starter: str) -> Piece | None:
        """Call this only while the channel has room, so that messages can overtake a report."""
        for number, report in self._reports[starter].items():
            data = bytes(report[:PIECE])
            del report[:PIECE]
            if not report:
                self._forget(starter, number)
            return Piece(number, data, last=not report)
        return None

    # Every member's part

    def _on_marker(self, sender: str, marker: Marker) -> None:
        starter, number = marker.starter, marker.number
        if number > self._highest[starter] and not self.fault:
            self._capture(marker)
        if recording := self._recordings[starter].get(number):
            recording.awaited.discard(sender)
            if not recording.awaited:
                self._reports[starter][number] = self._recordings[starter].pop(number).report()

    def _capture(self, marker: Marker) -> None:
        starter = marker.starter
        self._highest[starter] = marker.number
        # An outage may hold up the starter's cancellations while its markers come by way of others.
        for number in {*self._recordings[starter], *self._reports[starter]} - {*marker.running}:
            self._forget(starter, number)
        try:
            state = pack(self._state(), MAX_STATE)
        except Exception as error:
            self._send(starter, Failed(marker.number, f"could not give its state: {quote(error)}"))
        else:
            self._recordings[starter][marker.number] = _Recording(state, self._members)
            self._broadcast(marker)

    def _record(self, sender: str, packed: bytes) -> None:
        for starter, recordings in self._recordings.items():
            for number, recording in list(recordings.items()):
                recording.add(sender, packed)
                if recording.size > MAX_RECORDED:
                    del recordings[number]
                    cause = f"had more than the limit of {MAX_RECORDED:,} bytes in flight to it"
                    self._send(starter, Failed(number, cause))

    def _forget(self, starter: str, number: int) -> None:
        self._recordings[starter].pop(number, None)
        self._reports[starter].pop(number, None)

    def _broadcast(self, frame: object) -> None:
        for member in self._members:
            self._send(member, frame)

    # The starter's part

    def _on_piece(self, sender: str, piece: Piece) -> None:
        if (collection := self._collections.get(piece.number)) is None:
            return
        report = collection.partial_reports.get(sender)
        if report is None or len(report) + len(piece.data) > MAX_REPORT:
            raise ProtocolError("oversized report")
        report += piece.data
        if not piece.last:
            return
        snapshot = collection.snapshot
        snapshot.states[sender], channels = _read_report(bytes(report), self._members)
        snapshot.in_flight.update({(origin, sender): channels[origin] for origin in channels})
        del collection.partial_reports[sender]
        if not collection.partial_reports:
            del self._collections[piece.number]
            self._finish(piece.number, snapshot)


def _read_report(report: bytes, members: Iterable[str]) -> tuple[Any, dict[str, list[Any]]]:
    match unpack(report):
        case [state, dict(channels)] if channels.keys() <= set(members):
            if all(isinstance(messages, list) for messages in channels.values()):
                return state, channels
    raise ProtocolError("malformed report")


def quote(error: BaseException) -> str:
    """An exception in one short line, for the other members."""
    return printable(repr(error), 150)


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
    _unpack(packed)  # A key may have packed as something that can't be one.
    return packed


def unpack(packed: bytes) -> Any:
    try:
        # msgpack allocates the length that an array claims, so check that claim first.
        trial = msgpack.Unpacker(max_buffer_size=len(packed))
        trial.feed(packed)
        trial.skip()
        return _unpack(packed)
    except (ValueError, TypeError, OverflowError, RecursionError, msgpack.OutOfData) as error:
        cause = printable(str(error) or type(error).__name__)
        raise ProtocolError(f"malformed value: {cause}") from error


def _check(value: object, room: int, depth: int, limit: int) -> int:
    """Subtract the value's least size from `room`, to refuse a huge one without packing it."""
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
