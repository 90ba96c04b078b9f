"""One end of one stream: its buffers, its credit and how it ends (rules 12 to 15).

Each direction ends by itself, as in TCP. Its sender may say `eof`, and its receiver says `stop`:
in answer to that, or sooner if it closes. An end has finished once it has both said and heard a
`stop`. A `reset` ends both directions at once.
"""

from collections import deque
from dataclasses import dataclass, field, fields, replace
from typing import Any

from mobistream.protocol import mux_frames as m
from mobistream.protocol.buffers import append, pop
from mobistream.protocol.codec import LARGE, MAX_INT, Chunk, Chunks, ProtocolError
from mobistream.protocol.datagrams import Flow
from mobistream.protocol.reasons import Loss
from mobistream.protocol.saved import SavedStream
from mobistream.protocol.windows import Window

FIRST_CREDIT = 1 << 14  # An opener may send this much before it is accepted.
_SAVED_AS_THEY_ARE = [each.name for each in fields(SavedStream)[5:-1]]


@dataclass(slots=True, eq=False)
class StreamState:
    """Owns one end's buffers and counters. Tell its `Mux` of any input from the application."""

    id: bytes
    service: str
    opener: bool
    window: Window
    flow: Flow | None = None  # One that has this carries datagrams, and no bytes.
    number: int = 0
    accepted: bool = False
    loss: Loss | None = None
    # It is abandoned once it sends no more, and over once it receives no more either.
    abandoned: bool = False
    over: bool = False
    # If it is watched, then it is news whenever any of its bytes leave.
    watched: bool = False
    # Sending
    written: int = 0
    sent: int = 0
    delivered: int = 0  # The peer's stream is known to have taken this many bytes.
    credit: int = 0
    first_credit: int = 0
    ending: bool = False  # The application has written its end of file.
    said_eof: bool = False
    heard_stop: bool = False
    # Receiving
    received: int = 0
    consumed: int = 0
    granted: int = 0  # The peer may send this many bytes in all.
    heard_eof: bool = False
    confirms: bool = False  # The application answers `eof` itself, with `stop`.
    stopped_at: int | None = None
    said_stop: bool = False
    _unsent: deque[Chunk] = field(default_factory=deque)
    unread: deque[Chunk] = field(default_factory=deque)
    # These were sent before the answer, and are kept in case of a refusal.
    _early: tuple[Chunk, ...] = ()

    @property
    def is_under_way(self) -> bool:
        """May the peer still lack its opening, its end of file or any byte that was sent?"""
        sending = self.delivered < self.sent or self.said_eof
        return not self.accepted or (sending and not self.heard_stop)

    @property
    def unsent(self) -> int:
        return 0 if self.abandoned else self.written - self.sent

    @property
    def has_output(self) -> bool:
        if self.abandoned:
            return False
        return self.credit > 0 if self._unsent else self.ending and not self.said_eof

    def save(self) -> SavedStream:
        buffers = (Chunks(tuple(chunks)) for chunks in (self._unsent, self.unread, self._early))
        values: tuple[Any, ...] = (self.window.floor, self.window.size, *buffers)
        saved = SavedStream(*values, *(getattr(self, name) for name in _SAVED_AS_THEY_ARE))
        saved = replace(saved, flow=self.flow.save()) if self.flow else saved
        if max(self.credit, self.first_credit) <= MAX_INT:
            return saved
        # A peer's grants can add up to more than the format holds, or than we could ever use.
        credit, first_credit = min(self.credit, MAX_INT), min(self.first_credit, MAX_INT)
        return replace(saved, credit=credit, first_credit=first_credit)

    @classmethod
    def restore(cls, saved: SavedStream, window: Window) -> "StreamState":
        stream = cls(window=window, **{name: getattr(saved, name) for name in _SAVED_AS_THEY_ARE})
        stream.flow = Flow(saved.flow) if saved.flow else None
        stream._unsent += saved.unsent.chunks
        # In pieces, or a stalled reader would take it all at once and the peer get new credit.
        # They are views, as the allocator would keep the memory that a copy left behind.
        unread = memoryview(b"".join(saved.unread.chunks))
        stream.unread += (unread[at : at + LARGE] for at in range(0, len(unread), LARGE))
        stream._early = saved.early.chunks
        window.restore(saved.window_size, saved.consumed)
        stream._note_ending()
        if stream.over:
            window.close()
        return stream

    # From the application

    def write(self, data: bytes) -> None:
        self.written += len(data)
        if data and not self.abandoned:
            append(self._unsent, data)

    def write_eof(self) -> None:
        self.ending = True

    def read(self, now: float, round_trip: float) -> bytes:
        """The next piece, or nothing if none is waiting."""
        if not self.unread:
            return b""
        data = bytes(self.unread.popleft())
        self.consumed += len(data)
        if self.heard_eof:
            self._shrink_to_unread()
        else:
            self.window.slide(self.consumed, now, round_trip)
        return data

    def stop(self, taken: int | None = None) -> None:
        """Throw away what is unread or still to come. The peer hears that `taken` were taken."""
        self.unread.clear()
        self.window.close()
        self._stop_at(self.received if taken is None else taken)

    def lose(self, loss: Loss) -> None:
        """What has arrived can still be read, since the peer may have been told of it."""
        if not self.over:
            self.loss = loss
            self._note_ending()

    # To the peer

    def take(self, room: int) -> list[Chunk]:
        """Rule 12: as much data as `room` and credit allow."""
        count = 0 if self.abandoned else min(self.written - self.sent, self.credit, room)
        self.sent += count
        self.credit -= count
        chunks = pop(self._unsent, count)
        if not self.accepted:
            self._early += tuple(chunks)
        return chunks

    @property
    def owes_credit(self) -> bool:
        return self.consumed + self.window.size - self.granted >= self.window.step

    def grant(self) -> int:
        """Rule 12: the credit that reading has made room for."""
        credit = max(self.consumed + self.window.size - self.granted, 0)
        self.granted += credit
        return credit

    def release(self) -> int:
        """Rule 12: give up the credit that a grown window gave."""
        surplus = min(max(self.credit - self.first_credit, 0), MAX_INT)
        self.credit -= surplus
        return surplus

    def say_stop(self) -> int:
        """Rule 14: give the count of bytes that were taken."""
        assert self.stopped_at is not None
        self.said_stop = True
        self._note_ending()
        return self.stopped_at

    def rewind(self) -> None:
        """Rule 11: no application has seen it, so it may be opened again."""
        self._unsent.extendleft(reversed(self._early))
        self._early, self.loss = (), None
        self.sent = self.granted = 0
        self.said_eof = self.said_stop = False
        self._note_ending()

    # From the peer

    def on_data(self, data: bytes) -> None:
        if self.heard_eof or self.flow or not self.accepted:
            raise ProtocolError("data after end of file, before accept, or on a flow")
        self.received += len(data)
        if self.received > self.granted:
            raise ProtocolError("data beyond the credit given")
        if self.stopped_at is None:
            append(self.unread, data)

    def on_control(self, frame: m.Control) -> None:
        match frame:
            case m.Accept(credit) if not self.accepted:
                self.accepted, self._early = True, ()
                self.credit += credit
                self.first_credit += credit
                if self.flow and isinstance(frame, m.AcceptFlow):
                    self.flow.limit_age(frame.max_age_ms)
            case m.Refuse(reason, detail) if not self.accepted:
                self.lose(Loss.told(reason, detail))
            case _ if not self.accepted:
                raise ProtocolError(f"{type(frame).__name__} instead of an answer to open")
            case m.WindowUpdate(received, credit) if not self.heard_stop:
                self._on_count(received, at_least=self.delivered)
                self.credit += credit
            case m.Release(credit) if credit <= self.granted - self.received:
                self.granted -= credit
                if not self.heard_eof:
                    self.window.shrink(min(self.granted - self.consumed, self.window.size))
            case m.Eof() if not self.heard_eof:
                self.heard_eof = True
                self._shrink_to_unread()
            case m.Stop(received) if not self.heard_stop:
                self._on_count(received, at_least=0)  # A bridge may have failed to pass some on.
                self.heard_stop = True
                self._note_ending()
            case m.Reset(reason, detail, received):
                if not self.heard_stop:
                    self._on_count(received, at_least=self.delivered)
                self.lose(Loss.told(reason, detail))
            case m.Tally() | m.Receipt() if self.flow:
                self.flow.on_count(frame)
            case _:
                raise ProtocolError(f"{type(frame).__name__} out of turn")
        # A peer that closed before our end of file has left, and waits for no confirmation.
        is_awaited = self.confirms and (self.said_eof or not self.heard_stop)
        # A flow first delivers its last datagrams, so that its last receipt counts them.
        if self.heard_eof and not (is_awaited or self.flow):
            self._stop_at(self.received)

    def _note_ending(self) -> None:
        """A stream that was never accepted keeps its bytes, as it may be opened elsewhere."""
        self.abandoned = self.heard_stop or self.loss is not None
        self.over = self.loss is not None or (self.said_stop and self.heard_stop)
        if self.abandoned and self.accepted:
            self._unsent.clear()

    def _on_count(self, received: int, *, at_least: int) -> None:
        if not at_least <= received <= self.sent:
            raise ProtocolError(f"a count of {received} bytes, of {self.sent} that were sent")
        self.delivered = received

    def _shrink_to_unread(self) -> None:
        """No more can come, and the other direction may stay open for days."""
        self.window.shrink(min(self.received - self.consumed, self.window.size))

    def _stop_at(self, count: int) -> None:
        if self.stopped_at is None:
            self.stopped_at = count
