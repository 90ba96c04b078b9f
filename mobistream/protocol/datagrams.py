"""Datagrams, which are fresh or dropped. docs/spec/datagram-protocol.md has the rules.

A *flow* is a stream that carries no bytes, so it is opened, allowed, resumed and ended like any.
Its datagrams travel beside the checkpointed pipe, and are never sent twice. Only their counts go
through the pipe.
"""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mobistream.protocol import frames as f
from mobistream.protocol import mux_frames as m
from mobistream.protocol.clock import PeerClock, stamp
from mobistream.protocol.codec import MAX_INT, ProtocolError
from mobistream.protocol.saved import FlowCounts

# Each direction of a flow holds this many bytes. A datagram counts for its frame's header too.
MAX_QUEUED, OVERHEAD = 256 << 10, 24


class Queued(NamedTuple):
    data: bytes
    sent_ms: int  # This is by its sender's clock.
    max_age: float


@dataclass(slots=True)
class Queue:
    """It makes room by dropping the oldest."""

    items: deque[Queued] = field(default_factory=deque)
    size: int = 0

    def add(self, item: Queued) -> int:
        """Give how many it has dropped."""
        self.items.append(item)
        self.size += len(item.data) + OVERHEAD
        before = len(self.items)
        while self.size > MAX_QUEUED:
            self.pop()
        return before - len(self.items)

    def pop(self) -> Queued:
        self.size -= len((item := self.items.popleft()).data) + OVERHEAD
        return item


@dataclass(slots=True, eq=False)
class Flow:
    """Owns one end's datagrams that wait to leave or to be delivered, and its counts."""

    counts: FlowCounts
    outgoing: Queue = field(default_factory=Queue)
    incoming: Queue = field(default_factory=Queue)
    _is_overloaded: bool = False
    _dropped_at: float = 0.0

    def send(self, data: bytes, clock: float) -> None:
        counts, outgoing = self.counts, self.outgoing
        if not outgoing.items and clock > self._dropped_at + counts.max_age:
            self._is_overloaded = False
        while outgoing.items and clock - outgoing.items[0].sent_ms / 1000 > counts.max_age:
            outgoing.pop()
            counts.discarded += 1
        counts.discarded += outgoing.add(Queued(data, stamp(clock), counts.max_age))
        counts.sent += 1

    def next_to_leave(self, clock: float) -> Queued | None:
        """Old ones give way to newer, or on a slow path all would leave just in time to be late.

        A burst may wait for half of `max_age`. If that is not enough, the path is too slow, and
        waiting only adds delay.
        """
        while waiting := len(self.outgoing.items):
            item = self.outgoing.pop()
            share = 1.0 if waiting == 1 else 0.1 if self._is_overloaded else 0.5
            if clock - item.sent_ms / 1000 <= share * item.max_age:
                self.counts.left += 1
                self.counts.bytes_sent += len(item.data)
                return item
            self.counts.discarded += 1
            self._is_overloaded, self._dropped_at = True, clock
        return None

    def on_datagram(self, frame: f.Datagram) -> None:
        counts, max_age = self.counts, min(self.counts.max_age, frame.max_age_ms / 1000)
        counts.missed += self.incoming.add(Queued(frame.data, frame.sent_ms, max_age))
        counts.arrived += 1
        counts.bytes_received += len(frame.data)

    def next_to_deliver(self, peer: PeerClock, clock: float) -> bytes | None:
        while self.incoming.items and peer.is_known:
            item = self.incoming.pop()
            if (lateness := peer.lateness(item.sent_ms, clock)) > item.max_age / 2:
                peer.doubt()
            if lateness <= item.max_age:
                self.counts.received += 1
                return item.data
            self.counts.missed += 1
        return None

    def on_count(self, frame: m.Tally | m.Receipt) -> None:
        counts = self.counts
        if isinstance(frame, m.Tally) and frame.left > MAX_INT // 2:
            raise ProtocolError(f"a tally of {frame.left} datagrams")
        if isinstance(frame, m.Tally):
            # Later datagrams may have overtaken it. Then the next tally tells the rest.
            counts.lost = max(counts.lost, frame.left - counts.arrived)
        elif frame.delivered + frame.dropped > counts.left:
            raise ProtocolError(f"a receipt for more than the {counts.left} datagrams that left")
        else:
            counts.delivered, counts.dropped_there = frame.delivered, frame.dropped

    def receipt(self) -> m.Receipt:
        return m.Receipt(self.counts.received, self.counts.missed + self.counts.lost)

    def save(self) -> FlowCounts:
        """What waits would be stale by the time that the next program has a link."""
        counts = self.counts
        discarded = counts.discarded + len(self.outgoing.items)
        return replace(counts, discarded=discarded, missed=counts.missed + len(self.incoming.items))

    def end(self) -> None:
        self.counts.discarded += len(self.outgoing.items)
        self.outgoing = Queue()
