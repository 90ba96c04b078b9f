"""The simulated pair's links: real encoded bytes, on their way for a while."""

from collections import deque
from math import inf

from mobistream.protocol.codec import Parser
from mobistream.protocol.frames import SESSION

PACKET = 1000
RESET = None  # in place of a packet: the sender closed the link


class Wire:
    """One direction of a link."""

    def __init__(self, link, sender, receiver):
        self.link, self.sender, self.receiver = link, sender, receiver
        self.parser = Parser(SESSION)
        self.held = False
        self._pair = sender.pair
        self._packets = deque()
        self._greeted = False
        self._idle_at = self._last_arrival = -inf

    @property
    def room(self):
        return self._pair.room if self._idle_at <= self._pair.now else 0

    def send(self, frames):
        self.sender.sent += frames
        if not self._greeted:
            self._greeted, frames = True, [self.sender.hello, *frames]
        self._pair.transcript += [(self.sender, frame) for frame in frames]
        self.send_raw(SESSION.encode(frames))

    def send_raw(self, data):
        pair = self._pair
        for start in range(0, len(data), PACKET):
            packet = data[start : start + PACKET]
            self._idle_at = max(self._idle_at, pair.now) + len(packet) / pair.rate
            self._post(packet, self._idle_at)
        if self._idle_at > pair.now:
            pair.at(self._idle_at, self.sender.pump)

    def close(self):
        self._post(RESET, self._pair.now)

    def hold(self):
        """Deliver nothing, not even a reset, until released."""
        self.held = True

    def release(self):
        self.held = False
        self._pair.at(self._pair.now, self._deliver)

    def _post(self, packet, leaves_at):
        self._last_arrival = max(self._last_arrival, leaves_at + self._pair.delay)
        self._packets.append((self._last_arrival, packet))
        self._pair.at(self._last_arrival, self._deliver)

    def _deliver(self):
        sender, packets = self.sender, self._packets
        while packets and packets[0][0] <= self._pair.now and not self.held:
            packet = packets.popleft()[1]
            if packet is RESET:
                self.receiver.on_broken(self.link)
                return
            packet = packet[: min(len(packet), sender.cut_at - sender.carried)]
            sender.carried += len(packet)
            if packet:
                self.receiver.on_bytes(self.link, self.parser, packet)
            if sender.carried == sender.cut_at:
                sender.cut_at = inf
                self.link.cut(noticed_by=sender.cut_noticed_by)


class Link:
    def __init__(self, dialler, listener):
        self.dialler, self.listener = dialler, listener
        self.open_at = {dialler: None, listener: None}  # the ends that have not closed it
        self.greeted = False
        self._wires = {
            dialler: Wire(self, dialler, listener),
            listener: Wire(self, listener, dialler),
        }

    def out_of(self, end):
        return self._wires[end]

    def close(self, end):
        if end in self.open_at:
            del self.open_at[end]
            self.out_of(end).close()

    def hold(self):
        """A black hole, or if released, a delay spike."""
        for wire in self._wires.values():
            wire.hold()

    def release(self):
        for wire in self._wires.values():
            wire.release()

    def cut(self, noticed_by=None):
        """Lose all that is in flight. By default both ends get an error."""
        self.hold()
        for end in self._wires if noticed_by is None else noticed_by:
            end.on_broken(self)
