"""The multiplexer: many streams through one reliable pipe of bytes (rules 11 to 16, and 19).

The caller owns the pipe and the clock. It gives any of these inputs:

    from the application   open, accept, refuse, wrote, changed, tally
    from the pipe          receive and then next_request, cancel, acknowledge, close
    from the clock         expire

and then writes `transmit()` to the pipe while that has room, takes `news` and `cancels`, and
calls `expire()` at `open_at` and `release_at`. Streams keep their bytes until it is their turn.
"""

from collections import deque
from collections.abc import Iterable
from math import inf

from mobistream.protocol import mux_frames as m
from mobistream.protocol.codec import LARGE, MAX_DATA, Chunk, ProtocolError, message
from mobistream.protocol.rates import TokenBucket
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.saved import SavedMux
from mobistream.protocol.stream import FIRST_CREDIT, StreamState
from mobistream.protocol.windows import idle_time

MAX_UNANSWERED = 2048  # Each end may have this many opens unanswered.
# Opens that were refused, or reset before their answer left: how many a second, and at once.
WASTE_RATE, WASTE_BURST = 2000, 4 * MAX_UNANSWERED
DATA_COST, CONTROL_COST = 4, 12
SHORT = 1024  # A stream with no more than this to send goes before the others.

Streams = dict[StreamState, None]  # This is a set that keeps its order.


@message
class Requested:
    """The peer asks for a stream. Nothing that follows is read until this is answered."""

    number: int
    open: m.Open


class Mux:
    """Owns the streams of one session, and the order in which they send."""

    def __init__(self, initiator: bool) -> None:
        self.overhead = 0  # The frames received have cost this many bytes. The caller resets it.
        # Rule 19: the streams that we have cancelled, each with how much of what is yet to be
        # transmitted may belong to it. The caller takes them.
        self.cancels: dict[int, int] = {}
        # The peer or the pipe has changed these streams. The caller takes them.
        self.news: Streams = {}
        self.backlog: deque[tuple[int, m.Control | bytes]] = deque()
        self._streams: dict[int, StreamState] = {}
        # The peer has cancelled these, and their `reset` is to come.
        self._cancelled: set[int] = set()
        self._next_number = 1 if initiator else 2
        self._their_highest = 0
        self._parser = m.MuxParser()
        # Opening
        self._waiting: Streams = {}  # These wait for one of the unanswered to be answered.
        self._unanswered: set[int] = set()
        self._answered: set[int] = set()  # The answers to these are still in `_control`.
        self._waste = TokenBucket(WASTE_RATE, WASTE_BURST)
        # We stay well within the peer's limit, even if all that are unanswered come to nothing.
        self._own_waste = TokenBucket(WASTE_RATE / 2, MAX_UNANSWERED)
        self.open_at = inf  # While opening is paused, it may go on at this time.
        # Sending, in this order
        self._control = bytearray()
        self._releases: Streams = {}
        self._updates: Streams = {}
        self._short: Streams = {}
        self._long: Streams = {}
        self._unacknowledged: Streams = {}
        # These have much credit, and had sent that much.
        self._surplus: dict[StreamState, int] = {}
        self.release_at = inf

    # Inputs from the application

    @property
    def can_open(self) -> bool:
        """Rule 11: numbers are never used again."""
        return self._next_number <= m.MAX_NUMBER

    def open(self, stream: StreamState) -> None:
        stream.number, self._next_number = self._next_number, self._next_number + 2
        self._waiting[stream] = None
        self._send_opens()

    def accept(self, request: Requested, stream: StreamState) -> None:
        number = request.number
        stream.number, stream.accepted, stream.granted = number, True, FIRST_CREDIT
        stream.credit = stream.first_credit = request.open.credit
        self._streams[number] = stream
        answer = m.Accept(stream.grant())
        if stream.flow and isinstance(request.open, m.OpenFlow):
            stream.flow.limit_age(request.open.max_age_ms)
            answer = m.AcceptFlow(answer.credit, stream.flow.max_age_ms)
        self._control += m.encode(number, answer)

    def refuse(self, number: int, loss: Loss, now: float) -> None:
        self._control += m.encode(number, m.Refuse(loss.reason, loss.detail))
        self._count_waste(now)

    def wrote(self, stream: StreamState) -> None:
        """Rule 16: the stream takes its place in a queue."""
        if stream.has_output and stream not in self._long and stream.number in self._streams:
            queue = self._short if stream.written - stream.sent <= SHORT else self._long
            self._short.pop(stream, None)
            queue[stream] = None

    def changed(self, stream: StreamState) -> None:
        """The stream has been read or ended, and may have something to say."""
        number, loss = stream.number, stream.loss
        if number not in self._streams:
            if loss and stream in self._waiting:
                del self._waiting[stream]
                self.news[stream] = None
            return
        if stream.stopped_at is not None and not stream.said_stop and not loss:
            if stream.flow and stream.accepted:
                self._control += m.encode(number, stream.flow.receipt())
            self._control += m.encode(number, m.Stop(stream.say_stop()))
        if loss and not loss.by_peer:
            if stream.is_under_way:
                self.cancels[number] = 0 if stream.accepted else len(self._control)
            self._control += m.encode(number, m.Reset(loss.reason, loss.detail, stream.received))
        if stream.over:
            self._forget(stream)
            return
        if stream.owes_credit and stream.stopped_at is None and not stream.heard_eof:
            self._updates[stream] = None
        self.wrote(stream)

    def tally(self, stream: StreamState, transmitted: int) -> None:
        self._control += m.encode(stream.number, m.Tally(transmitted))

    # Inputs from the pipe

    def receive(self, data: bytes) -> None:
        frames = self._parser.feed(data)
        self.overhead += DATA_COST * len(frames)
        self.backlog += frames

    def next_request(self, now: float, round_trip: float) -> Requested | None:
        """Work through the backlog, up to the next request for a stream."""
        while self.backlog:
            number, frame = self.backlog.popleft()
            if number in self._cancelled and self._skip(number, frame, now):
                continue
            stream = self._streams.get(number)
            if stream and isinstance(frame, bytes):
                stream.on_data(frame)
                self.news[stream] = self._unacknowledged[stream] = None
                continue
            self.overhead += CONTROL_COST
            if isinstance(frame, m.Open):
                self._on_open(number)
                return Requested(number, frame)
            if stream and not isinstance(frame, bytes):
                self._on_control(stream, frame, now, round_trip)
            if not stream or isinstance(frame, m.Accept | m.Refuse):
                self._on_any(number, frame, now)
        return None

    def cancel(self, numbers: Iterable[int]) -> None:
        """Rule 19: the peer has reset these streams, further on in the pipe."""
        for number in numbers:
            is_yet_to_open = number > self._their_highest and not self._is_ours(number)
            if number in self._streams or is_yet_to_open:
                self._cancelled.add(number)
        if len(self._cancelled) > len(self._streams) + MAX_UNANSWERED:
            raise ProtocolError(f"more than {MAX_UNANSWERED} cancelled opens")

    def acknowledge(self) -> None:
        """Rule 13: tell the peer how much each stream has taken."""
        self._updates |= self._unacknowledged

    def close(self, loss: Loss) -> None:
        """The pipe has ended."""
        for stream in [*self._streams.values(), *self._waiting]:
            stream.lose(loss)
            self._forget(stream)
        self._control.clear()
        self.open_at = self.release_at = inf

    # Input from the clock

    def expire(self, now: float, round_trip: float) -> None:
        if now >= self.open_at:
            self.open_at = inf
            self._send_opens()
        if now >= self.release_at:
            self._release_idle()
            self.release_at = now + idle_time(round_trip) if self._surplus else inf

    def _release_idle(self) -> None:
        """Rule 12: streams that have sent little since last time give back their surplus."""
        for stream, sent in list(self._surplus.items()):
            self._surplus[stream] = stream.sent
            if stream.sent - sent < stream.first_credit and not stream.unsent:
                del self._surplus[stream]
                self._releases[stream] = None

    # Outputs

    def stream(self, number: int) -> StreamState | None:
        """It is None once either end has given the stream up."""
        return None if number in self._cancelled else self._streams.get(number)

    @property
    def has_data(self) -> bool:
        return bool(self._short or self._long)

    @property
    def has_output(self) -> bool:
        return bool(self._short or self._long or self._control or self._updates or self._releases)

    def transmit(self, room: int) -> list[Chunk]:
        """Rule 16: all control frames, and about `room` bytes of data from the streams in turn."""
        if self._releases:
            self._encode_releases()
        if self._updates:
            self._encode_updates()
        small = self._control
        chunks: list[Chunk] = []
        self._answered.clear()
        if self._short:
            # Short writes can't starve the others, which keep half of the room.
            reserved = room // 2 if self._long else 0
            room = self._take_turns(self._short, room - reserved, small, chunks) + reserved
        if self._long:
            self._take_turns(self._long, room, small, chunks)
        if small:
            chunks.append(bytes(small))
            small.clear()
        return chunks

    # Reloading

    def save(self) -> SavedMux:
        waiting = tuple(stream.number for stream in self._waiting)
        numbers = self._next_number, self._their_highest, waiting, tuple(self._unanswered)
        return SavedMux(*numbers, bytes(self._control), *self._parser.save())

    def restore(self, saved: SavedMux, streams: Iterable[StreamState], now: float) -> None:
        """What each stream has to say follows from its state, so the queues are not saved."""
        self._next_number, self._their_highest = saved.next_number, saved.their_highest
        self._unanswered = set(saved.unanswered)
        self._control += saved.control
        self._parser = m.MuxParser(saved.partial, saved.partial_number, saved.partial_left)
        self._streams = {stream.number: stream for stream in streams}
        self._waiting = dict.fromkeys(map(self._streams.pop, saved.waiting))
        for stream in list(self._streams.values()):
            if stream.received or (stream.flow and stream.accepted):
                self._unacknowledged[stream] = self._updates[stream] = None
            self._note_surplus(stream, now, 0.0)
            self.changed(stream)
        self._send_opens()

    # Sending

    def _take_turns(self, queue: Streams, room: int, small: bytearray, chunks: list[Chunk]) -> int:
        """Large data is a chunk of its own, and the rest is joined. Give the room that is left."""
        while queue and room > 0:
            del queue[stream := next(iter(queue))]
            before = stream.sent
            if taken := stream.take(min(room, MAX_DATA)):
                small += m.HEADER.pack(stream.sent - before, stream.number)
                room -= stream.sent - before
            for data in taken:
                if len(data) < LARGE:
                    small += data
                else:
                    chunks += (bytes(small), data) if small else (data,)
                    small.clear()
            room -= m.HEADER.size
            if stream.ending and stream.sent == stream.written and stream.has_output:
                stream.said_eof = True
                small += m.encode(stream.number, m.Eof())
            if stream.sent < stream.written:
                self.wrote(stream)
            if stream.watched:
                self.news[stream] = None
        return room

    def _encode_releases(self) -> None:
        for stream in self._releases:
            if credit := stream.release():
                self._control += m.encode(stream.number, m.Release(credit))
        self._releases.clear()

    def _encode_updates(self) -> None:
        for stream in self._updates:
            self._unacknowledged.pop(stream, None)
            if stream.flow:
                self._control += m.encode(stream.number, stream.flow.receipt())
            elif not stream.said_stop:
                credit = 0 if stream.heard_eof else stream.grant()
                self._control += m.encode(stream.number, m.WindowUpdate(stream.received, credit))
        self._updates.clear()

    def _send_opens(self) -> None:
        while self._waiting and len(self._unanswered) < MAX_UNANSWERED and self.open_at == inf:
            del self._waiting[stream := next(iter(self._waiting))]
            self._streams[stream.number] = stream
            self._unanswered.add(stream.number)
            stream.credit = stream.first_credit = FIRST_CREDIT
            fields, flow = (stream.service, stream.grant(), stream.id), stream.flow
            request = m.OpenFlow(*fields, flow.max_age_ms) if flow else m.Open(*fields)
            self._control += m.encode(stream.number, request)
            self.changed(stream)

    # Receiving

    def _is_ours(self, number: int) -> bool:
        return number % 2 == self._next_number % 2

    def _on_open(self, number: int) -> None:
        if self._is_ours(number) or number <= self._their_highest:
            raise ProtocolError(f"an open with the number {number}, which is not its turn")
        self._their_highest = number
        self._answered.add(number)
        if len(self._answered) > MAX_UNANSWERED:
            raise ProtocolError(f"more than {MAX_UNANSWERED} opens without an answer")

    def _skip(self, number: int, frame: m.Control | bytes, now: float) -> bool:
        """Rule 19: keep what remains of a cancelled stream from the application."""
        if isinstance(frame, m.Open):
            self._cancelled.remove(number)
            self._on_open(number)
            self.refuse(number, Loss(Reason.ABORTED, by_peer=False), now)
        return isinstance(frame, m.Open | bytes | m.Eof)

    def _on_control(
        self, stream: StreamState, frame: m.Control, now: float, round_trip: float
    ) -> None:
        stream.on_control(frame)
        self.news[stream] = None
        if isinstance(frame, m.WindowUpdate):
            self._note_surplus(stream, now, round_trip)
        if isinstance(frame, m.Tally):
            self._unacknowledged[stream] = None
        if isinstance(frame, m.Reset) and stream.number in self._answered:
            self._count_waste(now)
        self.changed(stream)

    def _note_surplus(self, stream: StreamState, now: float, round_trip: float) -> None:
        if stream.credit > stream.first_credit and stream not in self._surplus:
            self._surplus[stream] = stream.sent
            self.release_at = min(self.release_at, now + idle_time(round_trip))

    def _on_any(self, number: int, frame: m.Control | bytes, now: float) -> None:
        """Rule 15: this holds even if the stream has ended here, as frames may have crossed."""
        highest = self._next_number - 2 if self._is_ours(number) else self._their_highest
        if not 0 < number <= highest:
            raise ProtocolError(f"a frame for stream {number}, which was never opened")
        if isinstance(frame, m.Accept | m.Refuse):
            if number not in self._unanswered:
                raise ProtocolError(f"an answer for stream {number}, which awaits none")
            self._unanswered.remove(number)
            if number not in self._streams and (wait := self._own_waste.take(1, now)):
                self.open_at = now + wait
            self._send_opens()

    def _count_waste(self, now: float) -> None:
        if self._waste.take(1, now):
            raise ProtocolError(f"more than {WASTE_RATE} opens a second that come to nothing")

    def _forget(self, stream: StreamState) -> None:
        self._streams.pop(stream.number, None)
        self._cancelled.discard(stream.number)
        for group in self._waiting, self._updates, self._short, self._long, self._unacknowledged:
            group.pop(stream, None)
        self._releases.pop(stream, None)
        self._surplus.pop(stream, None)
        self.news[stream] = None
        if stream.accepted:
            stream.window.close()
