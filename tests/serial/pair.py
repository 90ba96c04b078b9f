"""Two ends of the line protocol, with the wires and the clock between them."""

from collections import defaultdict

from mobistream.serial.line import Closed, Line, Received
from tests.serial.noise import both_ways


class End:
    def __init__(self, name, rate):
        self.line = Line(name * 16, rate)
        self.received = defaultdict(bytes)
        self.closed = []
        self.resets = []

    def send(self, data):
        channel = self.line.channels.open()
        self.line.channels.write(channel, data)
        return channel

    def note(self, events):
        for event in events:
            if isinstance(event, Received):
                self.received[event.channel] += event.data
            elif isinstance(event, Closed):
                self.closed.append(event.channel)
            else:
                self.resets.append(event.cause)


class Pair:
    def __init__(self, baud=115_200, **faults):
        self.now, self.rate = 0.0, baud / 10
        self.a, self.b = End(b"a", self.rate), End(b"b", self.rate)
        self.forth, self.back = both_ways(baud, **faults)
        self.until(lambda: self.a.line.is_up and self.b.line.is_up)
        self.a.resets.clear()
        self.b.resets.clear()

    def until(self, condition, within=600):
        """Give how long it took."""
        started = self.now
        while not condition():
            assert self.now < started + within
            self._step(started + within)
        return self.now - started

    def wait(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self._step(end)

    def _step(self, latest):
        self.forth.put(self.a.line.transmit(self.now), self.now)
        self.back.put(self.b.line.transmit(self.now), self.now)
        times = self.a.line.deadline, self.b.line.deadline, self.forth.next_at, self.back.next_at
        self.now = max(self.now, min(latest, *times))
        for end, wire in (self.a, self.back), (self.b, self.forth):
            end.note(end.line.receive(wire.take(self.now), self.now))
            end.note(end.line.expire(self.now))
