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
from mobistream.protocol.handshake import milliseconds
from mobistream.protocol.saved import FlowCounts

# Each direction of a flow holds up to this many bytes, counting each datagram's Python objects.
MAX_QUEUED, QUEUED_OVERHEAD = 256 << 10, 128
# A datagram gives way to a newer one after this share of `max_age`. If a burst has had to, the path
# is too slow, and waiting only adds delay.
BURST_SHARE, OVERLOADED_SHARE = 0.5, 0.1


class Queued(NamedTuple):
    data: bytes
    sent_ms: int  # This is by its sender's clock.


@dataclass(slots=True)
class Queue:
    """It makes room by dropping the oldest, but always holds the newest."""

    items: deque[Queued] = field(default_factory=deque)
    size: int = 0

    def add(self, item: Queued, limit: int) -> int:
        """Give how many it has dropped."""
        self.items.append(item)
        self.size += len(item.data) + QUEUED_OVERHEAD
        before = len(self.items)
        while self.size > limit and len(self.items) > 1:
            self.pop()
        return before - len(self.items)

    def pop(self) -> Queued:
        self.size -= len((item := self.items.popleft()).data) + QUEUED_OVERHEAD
        return item


@dataclass(slots=True, eq=False)
class Flow:
    """Owns one end's datagrams that wait to leave or to be delivered, and its counts."""

    counts: FlowCounts
    outgoing: Queue = field(default_factory=Queue)
    incoming: Queue = field(default_factory=Queue)
    _is_overloaded: bool = False
    _dropped_at: float = 0.0

    @property
    def max_age_ms(self) -> int:
        return milliseconds(self.counts.max_age)

    def limit_age(self, peers_ms: int) -> None:
        """A sender that queued for longer than its receiver allows would deliver nothing."""
        self.counts.max_age = min(self.counts.max_age, max(peers_ms, 1) / 1000)

    def send(self, data: bytes, clock: float) -> None:
        counts, outgoing = self.counts, self.outgoing
        if not outgoing.items and clock > self._dropped_at + counts.max_age:
            self._is_overloaded = False
        while outgoing.items and clock - outgoing.items[0].sent_ms / 1000 > counts.max_age:
            outgoing.pop()
            counts.dropped_unsent += 1
        counts.dropped_unsent += outgoing.add(Queued(data, stamp(clock)), MAX_QUEUED)
        counts.sent += 1

    def next_to_leave(self, clock: float, largest: float) -> Queued | None:
        """Old ones give way to newer, or on a slow path all would leave just in time to be late."""
        counts = self.counts
        while waiting := len(self.outgoing.items):
            item = self.outgoing.pop()
            share = OVERLOADED_SHARE if self._is_overloaded else BURST_SHARE
            is_fresh = clock - item.sent_ms / 1000 <= counts.max_age * (share if waiting > 1 else 1)
            if is_fresh and len(item.data) <= largest:
                counts.transmitted += 1
                counts.bytes_sent += len(item.data)
                return item
            counts.dropped_unsent += 1
            self._is_overloaded, self._dropped_at = True, clock
        return None

    def on_datagram(self, frame: f.Datagram, window: int) -> None:
        """A peer with many flows gets small windows, as with many streams."""
        counts, item = self.counts, Queued(frame.data, frame.sent_ms)
        counts.dropped_on_arrival += self.incoming.add(item, min(2 * window, MAX_QUEUED))
        counts.arrived += 1
        counts.bytes_received += len(frame.data)

    def next_to_deliver(self, peer: PeerClock, clock: float) -> bytes | None:
        counts = self.counts
        while self.incoming.items and peer.is_known:
            item = self.incoming.pop()
            lateness = peer.lateness(item.sent_ms, clock)
            peer.note_lateness(lateness / counts.max_age, clock)
            if lateness <= counts.max_age:
                counts.received += 1
                return item.data
            counts.dropped_on_arrival += 1
        return None

    def on_count(self, frame: m.Tally | m.Receipt) -> None:
        counts = self.counts
        if isinstance(frame, m.Tally):
            if frame.transmitted > MAX_INT // 2:
                raise ProtocolError(f"a tally of {frame.transmitted} datagrams")
            # Later datagrams may have overtaken it. Then the next tally tells the rest.
            counts.lost_in_transit = max(counts.lost_in_transit, frame.transmitted - counts.arrived)
        elif frame.delivered + frame.dropped > counts.transmitted:
            raise ProtocolError(f"a receipt for more than {counts.transmitted} datagrams")
        else:
            counts.delivered, counts.dropped_there = frame.delivered, frame.dropped

    def receipt(self) -> m.Receipt:
        counts = self.counts
        return m.Receipt(counts.received, counts.dropped_on_arrival + counts.lost_in_transit)

    def save(self) -> FlowCounts:
        """What waits would be stale by the time that the next program has a link."""
        counts = replace(self.counts)
        counts.dropped_unsent += len(self.outgoing.items)
        counts.dropped_on_arrival += len(self.incoming.items)
        return counts

    def end(self) -> None:
        self.counts.dropped_unsent += len(self.outgoing.items)
        self.outgoing = Queue()
