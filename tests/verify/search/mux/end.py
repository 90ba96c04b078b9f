"""One end: a real multiplexer, with stand-ins for its application, its driver and its clock."""

from functools import cache
from math import inf
from types import SimpleNamespace

from mobistream.protocol import mux as mux_module
from mobistream.protocol import mux_frames as m
from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.connection import Connection
from mobistream.protocol.frames import TOKEN_SIZE
from mobistream.protocol.handshake import Parameters
from mobistream.protocol.mux import Mux
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.stream import StreamState
from mobistream.protocol.windows import Budget, Share, Window
from tests.verify.search.moves import BUDGET, NOW, Runner, Violation, payload, require
from tests.verify.search.mux.checks import App, Facts, StreamApp, StreamFacts

LATER = NOW + 1
TIMERS = {"release": "release_at", "open": "open_at"}
# Each lap of a window takes a second, so the round trip says whether it grows or shrinks.
ROUND_TRIPS = {"fast": 1.0, "slow": 0.01}


class MuxRunner(Runner):
    def __init__(self, side, scenario):
        mux_module.FIRST_CREDIT, mux_module.SHORT = scenario.first_credit, 1
        mux_module.MAX_UNANSWERED = scenario.max_unanswered
        self._side, self._scenario, self._plans = side, scenario, scenario.plans
        self._mux, self._share = Mux(initiator=side == 0), Share(Budget(BUDGET))
        if scenario.paced:
            self._mux._own_waste.burst = 0
        self._streams = [self._new_stream(index) for index in range(len(self._plans))]
        streams = {f"stream{index}": stream for index, stream in enumerate(self._streams)}
        app = App(tuple(StreamApp() for _ in self._plans))
        super().__init__(SimpleNamespace(mux=self._mux, **streams), app)

    def _new_stream(self, index):
        scenario, plan = self._scenario, self._plans[index]
        ceiling = scenario.max_window or scenario.window
        window = Window.create(scenario.window, ceiling, self._share, NOW - 1)
        stream = StreamState(bytes([index]) * TOKEN_SIZE, "test", plan.opener == self._side, window)
        stream.confirms = "confirm" in plan.may[self._side]
        return stream

    # From the application

    def open(self, index):
        self._note(index, exists=True)
        self._mux.open(self._streams[index])

    def write(self, index, count):
        stream, start = self._streams[index], self._app.streams[index].written
        stream.write(payload(2 * self._side + index, start, count))
        self._note(index, written=start + count)
        self._mux.wrote(stream)

    def read(self, index, pace):
        stream, start = self._streams[index], self._app.streams[index].got
        data = stream.read(NOW, ROUND_TRIPS[pace])
        stream.window._lap_time = NOW - 1
        expected = payload(2 * (1 - self._side) + index, start, len(data))
        require(data == expected, f"read {data!r} where {expected!r} was written")
        self._note(index, got=start + len(data))
        if data and stream.owes_credit:
            self._mux.changed(stream)
        return data

    def write_eof(self, index):
        self._streams[index].write_eof()
        self._note(index, ended=True)
        self._mux.changed(self._streams[index])

    def stop(self, index, taken=None):
        stream = self._streams[index]
        self._note(index, kept=stream.received, stopped=True)
        stream.stop(taken)
        self._mux.changed(stream)

    def close(self, index):
        self._streams[index].write_eof()
        self._note(index, ended=True)
        self.stop(index)

    def abort(self, index):
        self._streams[index].lose(Loss(Reason.ABORTED, by_peer=False))
        self._note(index, aborted=True)
        self._mux.changed(self._streams[index])

    # From the pipe

    def receive(self, refusal, *encoded):
        self._mux.receive(b"".join(encoded))
        while request := self._mux.next_request(NOW, ROUND_TRIPS["fast"]):
            index = request.open.id[0]
            require(not self._app.streams[index].exists, "a stream was opened a second time")
            if refusal:
                self._mux.refuse(request.number, Loss(refusal, by_peer=False), NOW)
                self._note(index, aborted=refusal is not Reason.NO_SERVICE)
            else:
                self._mux.accept(request, self._streams[index])
                self._note(index, exists=True)

    def send(self):
        for number, frame in m.MuxParser().feed(b"".join(self._mux.transmit(self._scenario.room))):
            self._sent += _pieces(number, frame)

    def cancel(self, index, number):
        self._mux.cancel([number])
        stream, app = self._streams[index], self._app.streams[index]
        self._note(index, had=app.had or (app.exists, stream.received, stream.heard_eof))

    def acknowledge(self):
        self._mux.acknowledge()

    def end(self):
        self._mux.close(Loss(Reason.PATIENCE, by_peer=False))
        self._app = self._app._replace(ended=True)

    # From the clock

    def expire(self, timer):
        setattr(self._mux, TIMERS[timer], NOW)
        connection = Connection(Parameters(b"", True, 3, inf), None, NOW)
        connection.mux = self._mux
        require(connection.deadline <= NOW, f"its {timer} timer would not wake the driver")
        self._mux.expire(NOW, ROUND_TRIPS["fast"])

    # The driver

    def _run(self, action):
        mux, self._sent = self._mux, []
        try:
            getattr(self, action[0])(*action[1:])
        except ProtocolError as error:
            raise Violation(f"protocol error: {error}") from None
        self._tell_streams()
        while self._scenario.sends == "at once" and mux.has_output:
            self.send()
            self._tell_streams()
        for index, stream in enumerate(self._streams):
            if stream.number in mux.cancels:
                self._note(index, cancelled=stream.number)
        mux.cancels.clear()
        # These would only tell equal states apart. No honest peer floods us.
        mux.overhead, mux._waste._full_at, mux._own_waste._full_at = 0, -inf, -inf
        for field in TIMERS.values():
            if getattr(mux, field) < inf:
                setattr(mux, field, LATER)
        return tuple(self._sent)

    def _tell_streams(self):
        """An application acts only on what `news` tells it."""
        while news := self._mux.news:
            self._mux.news = {}
            for stream in news:
                index = stream.id[0]
                if stream.loss and stream.loss.reason is Reason.NO_SERVICE:
                    stream.rewind()
                    self._mux.open(stream)
                while self._plans[index].reads[self._side] == "at once" and self.read(
                    index, "fast"
                ):
                    pass
                self._note(index, knows_over=stream.over)

    def _note(self, index, **changes):
        streams = list(self._app.streams)
        streams[index] = streams[index]._replace(**changes)
        self._app = self._app._replace(streams=tuple(streams))

    def _facts(self):
        mux = self._mux
        containers = [each for each in vars(mux).values() if isinstance(each, dict)]
        remembered = {item for each in containers for item in (*each, *each.values())}
        remembered |= {each for each in self._streams if each.number in mux._cancelled}
        return Facts(
            tuple(StreamFacts.of(each, each in remembered) for each in self._streams),
            mux.has_output,
            len(mux._unanswered),
            [timer for timer, field in TIMERS.items() if getattr(mux, field) < inf],
        )


@cache
def _pieces(number, frame):
    """Data travels one byte to a frame, since a read may end between any two."""
    if isinstance(frame, bytes):
        return [m.HEADER.pack(1, number) + bytes([byte]) for byte in frame]
    return [m.encode(number, frame)]


@cache
def decode(encoded):
    return m.MuxParser().feed(encoded)[0]
