"""Two real `Connection`s, for the decisions that take both a session and its streams.

Those are reopening (rule 11), acknowledging (13), access (17), cancelling (19) and closing.
A world is (client, server, queues, faults left). One end dials, what one step sends arrives
together, and a cut loses what is under way and is seen by both ends. An end acts only while
nothing of its own is under way, and asks for a checkpoint only once all is quiet.
The session's own search covers the rest.
"""

from functools import cache
from math import inf
from types import SimpleNamespace
from typing import NamedTuple

from mobistream.protocol import frames as f
from mobistream.protocol import mux_frames as m
from mobistream.protocol.connection import Connection, Returned
from mobistream.protocol.endings import Endings
from mobistream.protocol.handshake import Parameters
from mobistream.protocol.mux import Requested
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.session import Dropped, Phase
from mobistream.protocol.stream import StreamState
from mobistream.protocol.windows import Budget, Share, Window
from tests.verify.search.moves import (
    CHOICE,
    DUE,
    FAULT,
    NAMES,
    NOW,
    PLENTY,
    Runner,
    Step,
    payload,
    require,
)

LINK, TOKEN = "link", bytes(f.TOKEN_SIZE)
SHUTDOWN = Loss(Reason.SHUTDOWN, by_peer=False)
NO_LINK = None  # in place of the queues
ASKING = "asking"  # It is busy, but asks a question whose answer would make room.
REFUSALS = {"no_service": Reason.NO_SERVICE, "busy": Reason.BUSY, ASKING: ASKING}


class StreamApp(NamedTuple):
    exists: bool = False
    written: int = 0
    got: int = 0
    returned: bool = False  # to be opened on another session
    troubled: bool = False  # this end has given cause for a loss
    revoked: bool = False
    had: tuple = ()  # when a link was made after its peer had given it up: all that had come


class App(NamedTuple):
    streams: tuple
    started: bool
    told: bool = False  # news, since it last opened a stream
    leaving: bool = False


class StreamFacts(NamedTuple):
    loss: Loss | None
    over: bool
    ending: bool
    delivered: int
    received: int
    heard_eof: bool


class Facts(NamedTuple):
    streams: tuple
    closed: bool
    wants_link: bool
    takes_streams: bool
    timers: tuple


class ConnectionRunner(Runner):
    def __init__(self, side, scenario):
        self._side, self._scenario = side, scenario
        share = Share(Budget(0))
        parameters = Parameters(TOKEN, side == 0, f.MAX_WRAP, 3600)
        self._connection = Connection(parameters, Window.create(PLENTY, PLENTY, share, NOW), NOW)
        self._streams = [
            StreamState(bytes([index]) * f.TOKEN_SIZE, "test", side == 0, window)
            for index in range(scenario.streams)
            for window in [Window.create(PLENTY, PLENTY, share, NOW)]
        ]
        streams = {f"stream{index}": stream for index, stream in enumerate(self._streams)}
        app = App((StreamApp(),) * scenario.streams, started=side == 0)
        super().__init__(SimpleNamespace(connection=self._connection, **streams), app)

    # From the application

    def open(self, index):
        self._app = self._app._replace(told=False)
        self._note(index, exists=True)
        self._connection.open(self._streams[index], 0.0)

    def write(self, index):
        stream, start = self._streams[index], self._app.streams[index].written
        stream.write(payload(2 * self._side + index, start, 1))
        self._note(index, written=start + 1)
        self._connection.mux.wrote(stream)

    def write_eof(self, index):
        self._streams[index].write_eof()
        self._connection.changed(self._streams[index], NOW)

    def abort(self, index):
        self._note(index, troubled=True)
        self._streams[index].lose(Loss(Reason.ABORTED, by_peer=False))
        self._connection.changed(self._streams[index], NOW)

    def shut_down(self):
        for index, app in enumerate(self._app.streams):
            if app.exists:
                self.abort(index)
        self._app = self._app._replace(leaving=True)
        self._connection.close(SHUTDOWN, NOW)

    def stop_draining(self):
        self._app = self._app._replace(leaving=False)
        self._connection.stop_draining(SHUTDOWN, PLENTY, NOW)

    def revoke(self, index):
        self._note(index, revoked=True, troubled=True)

    def check(self):
        self._connection.revoke(self._revoked(), NOW)

    def tell(self):
        self._app = self._app._replace(told=True)
        self._connection.notify(f.Dead((TOKEN,)))

    def mark(self, index):
        self._note(index, had=self._has(index))

    # From the network

    def dial(self):
        self._sent.append(self._connection.dialled(LINK, 0.0, self._check_at_handshake(), NOW))

    def receive(self, refusal, frame, *more):
        connection, self._refusal = self._connection, refusal
        if not isinstance(frame, f.Start | f.Resume):
            connection.received(LINK, [frame, *more], NOW)
        elif connection.session.phase is Phase.CLOSED:
            (endings := Endings()).add(key := ("", b"", TOKEN, False), connection, NOW)
            self._sent.append(f.Close(endings.refusal(key, frame)))
            self._hung_up = True
        else:
            self._app = self._app._replace(started=True)
            connection.accepted(LINK, frame, 0.0, self._check_at_handshake(), NOW)

    def lose(self):
        self._connection.broke(LINK, OSError(), NOW)

    # From the clock

    def expire(self, timer):
        part, field = self._timers()[timer]
        setattr(part, field, NOW)
        require(self._connection.deadline <= NOW, f"its {timer} timer would not wake the driver")
        self._connection.expire(NOW)

    def despair(self, excused):
        for index in range(len(self._streams)) if excused else ():
            self._note(index, troubled=True)
        self._connection.give_up(Loss(Reason.PATIENCE, by_peer=False), NOW)

    # The driver

    def _run(self, action):
        connection, session = self._connection, self._connection.session
        self._sent, self._forbidden, self._hung_up = [], [], False
        getattr(self, action[0])(*action[1:])
        while True:
            while connection.events:
                self._on_event(event := connection.events.popleft())
                if event is connection.awaited:
                    connection.proceed(NOW)
            if not (frames := connection.transmit(NOW, PLENTY)):
                break
            self._sent += (bytes(each) if type(each) is memoryview else each for each in frames)
        loss = session.loss
        require(not (loss and loss.reason is Reason.PROTOCOL_ERROR), f"protocol error: {loss}")
        data = b"".join(frame for frame in self._sent if isinstance(frame, bytes))
        require(not any(each in data for each in self._forbidden), "it replays a stream to nobody")
        for index, app in enumerate(self._app.streams):
            why = "after its access ended" if self._side == 0 else "after it was given up"
            require(app.had in ((), self._has(index)), f"stream {'AB'[index]} takes more {why}")
        if session.phase is Phase.CLOSED and session.link:
            session.links.current = session.links.sending = None
            self._hung_up = True
        self._forget_history()
        return tuple(self._sent), self._hung_up

    def _on_event(self, event):
        connection = self._connection
        match event:
            case Requested() if self._refusal == ASKING:
                connection.notify(f.Query((TOKEN,)))
                connection.refuse(event, Loss(Reason.BUSY, by_peer=False), NOW)
            case f.Query():
                self.tell()
            case Requested(_, request) if self._refusal:
                if self._refusal is not Reason.NO_SERVICE:
                    self._note(request.id[0], troubled=True)
                connection.refuse(event, Loss(self._refusal, by_peer=False), NOW)
            case Requested(_, request):
                require(not self._app.streams[request.id[0]].exists, "a stream was opened twice")
                self._note(request.id[0], exists=True)
                connection.accept(event, self._streams[request.id[0]], 0.0)
            case Returned(stream, _) if connection.session.loss:
                self._note(stream.id[0], returned=True)
            case Returned(stream, loss):
                has_cause = loss.reason is Reason.NO_SERVICE or self._app.told
                require(has_cause, "a refused stream is opened again without cause")
                self.open(stream.id[0])
            case StreamState():
                self._read(event.id[0])
            case Dropped():
                self._hung_up = True

    def _read(self, index):
        while data := self._streams[index].read(NOW, 1.0):
            start = self._app.streams[index].got
            expected = payload(2 * (1 - self._side) + index, start, len(data))
            require(data == expected, f"read {data!r} where {expected!r} was written")
            self._note(index, got=start + len(data))

    def _revoked(self):
        return {
            stream: Loss(Reason.NOT_ALLOWED, by_peer=False)
            for stream, app in zip(self._streams, self._app.streams, strict=True)
            if app.revoked and stream in self._connection.streams
        }

    def _check_at_handshake(self):
        revoked = self._revoked()
        if len(revoked) == len(self._connection.streams):
            lacked = (stream for stream in revoked if stream.delivered < stream.written)
            self._forbidden = [m.HEADER.pack(1, stream.number) for stream in lacked]
        return revoked

    def _has(self, index):
        stream = self._streams[index]
        return self._app.streams[index].exists, stream.received, stream.heard_eof

    def _note(self, index, **changes):
        streams = list(self._app.streams)
        streams[index] = streams[index]._replace(**changes)
        self._app = self._app._replace(streams=tuple(streams))

    def _timers(self):
        connection = self._connection
        timers = {"idle": (connection, "_idle_at")}
        if connection.session.current_link:
            timers["request"] = connection.session._checkpoints, "request_at"
        return timers

    def _forget_history(self):
        """These would only tell equal states apart."""
        session, mux = self._connection.session, self._connection.mux
        session.handshakes, mux.overhead = min(session.handshakes, 1), 0
        for bucket in session._notices._received, session._notices._sent, mux._waste:
            bucket._full_at = -inf
        liveness, mux._own_waste._full_at = session._liveness, -inf
        liveness._ping_at = liveness._silent_at = liveness._pong_at = inf
        liveness._flowing, liveness._notices = False, 0

    def _facts(self):
        connection = self._connection
        return Facts(
            tuple(
                StreamFacts(*(getattr(stream, name) for name in StreamFacts._fields))
                for stream in self._streams
            ),
            connection.session.phase is Phase.CLOSED,
            connection.session.wants_link,
            connection.takes_streams,
            tuple(name for name, where in self._timers().items() if getattr(*where) < inf),
        )


class ConnectionWorlds:
    def __init__(self, scenario):
        self._scenario = scenario
        self._runners = ConnectionRunner(0, scenario), ConnectionRunner(1, scenario)
        self._own_moves = cache(self._own_moves)
        self.check_safety = cache(self.check_safety)

    def first(self):
        return self._runners[0].first, self._runners[1].first, NO_LINK, self._scenario.faults

    def moves(self, world):
        """Each is (kind, side, action, step, the next world). One that does nothing is no move."""
        queues = world[2]
        own = [self._own_moves(side, world[side]) for side in (0, 1)]
        if queues == ((), ()) and not any(kind is DUE for kind, _ in own[0] + own[1]):
            for side in [side for side in (0, 1) if "request" in world[side].facts.timers][:1]:
                own[side] = [*own[side], (DUE, ("expire", "request"))]
        for side in 0, 1:
            is_sending = queues is not NO_LINK and queues[1 - side]
            for kind, action in (*(() if is_sending else own[side]), *self._network(side, world)):
                if kind is FAULT and not world[3]:
                    continue
                step, after = self._take(world, side, action)
                if step.error or after != world[:3]:
                    yield kind, side, action, step, (*after, world[3] - (kind is FAULT))

    def _take(self, world, side, action):
        ends, queues = list(world[:2]), world[2]
        if action == ("cut",):
            steps = [self._lose(each, ends[each]) for each in (0, 1)]
            return max(steps, key=lambda step: step.error), (steps[0].end, steps[1].end, NO_LINK)
        step = self._runners[side].step(ends[side], action)
        ends[side], (sent, hung_up) = step.end, step.effects or ((), False)
        is_greeted = action[0] == "receive" and isinstance(action[2], f.Start | f.Resume)
        if action == ("dial",) or is_greeted:
            ends[1 - side] = self._marked(1 - side, ends[1 - side], ends[side])
        if action == ("dial",):
            queues = ((), ())
        if queues is not NO_LINK:
            ours = None if hung_up else queues[side]
            ours = ours and ours[action[0] == "receive" :]
            flights = (sent[:1], sent[1:]) if action == ("dial",) else (sent,)
            if (theirs := queues[1 - side]) is not None:
                theirs += tuple(filter(None, flights))
            queues = (theirs, ours) if side else (ours, theirs)
        return step, (*ends, NO_LINK if queues == (None, None) else queues)

    def _lose(self, side, end):
        return self._runners[side].step(end, ("lose",)) if end.app.started else Step(end)

    def _marked(self, side, end, peer):
        """On a new link, nothing more may arrive of what the peer has given up."""
        for index, (theirs, facts) in enumerate(
            zip(peer.app.streams, peer.facts.streams, strict=True)
        ):
            given_up = theirs.revoked if side == 0 else theirs.troubled and facts.loss
            if given_up and not (facts.over and not facts.loss):
                end = self._runners[side].step(end, ("mark", index)).end
        return end

    def _network(self, side, world):
        """A queue is None once its reader has hung up."""
        end, peer, queues, kinds = world[side], world[1 - side], world[2], self._scenario.kinds
        if queues is NO_LINK:
            server = world[1].facts.wants_link and world[1].app.streams[0].exists
            dialler = int(server and "redial" in self._scenario.may)
            if side == dialler and end.facts.wants_link and end.app.streams[0].exists:
                yield DUE, ("dial",)
                if "patience" in kinds:
                    yield FAULT, ("despair", True)
            elif side == 1 and peer.facts.closed and end.app.started and not end.facts.closed:
                yield DUE, ("despair", False)
        elif queues[side]:
            yield DUE, ("receive", None, *(flight := queues[side][0]))
            if side == 1 and any(isinstance(frame, bytes) and b"test" in frame for frame in flight):
                refusals = (reason for kind, reason in REFUSALS.items() if kind in kinds)
                yield from ((FAULT, ("receive", each, *flight)) for each in refusals)
        elif queues[side] == () and queues[1 - side] is None:
            yield DUE, ("cut",)
        if side == 0 and queues is not NO_LINK and "cut" in kinds:
            yield FAULT, ("cut",)

    def _own_moves(self, side, end):
        if end.facts.closed or not end.app.started:
            return []
        return [*self._application(side, end), *self._clock(end)]

    def _application(self, side, end):
        scenario = self._scenario
        for index, (app, facts) in enumerate(zip(end.app.streams, end.facts.streams, strict=True)):
            if not app.exists:
                if side == 0 and (index == 0 or end.facts.takes_streams):
                    yield CHOICE if index else DUE, ("open", index)
                continue
            if facts.over or app.returned:
                continue
            if app.written < scenario.writes[side]:
                yield DUE, ("write", index)
            elif scenario.eof and not facts.ending:
                yield DUE, ("write_eof", index)
            if side == 0 and "abort" in scenario.may:
                yield CHOICE, ("abort", index)
            if side == 0 and "shut_down" in scenario.may:
                yield CHOICE, ("shut_down",)
            if side == 1 and index == 0 and "revoke" in scenario.kinds:
                yield FAULT, ("revoke", index)
        if end.app.leaving:
            yield CHOICE, ("stop_draining",)
        if side == 1 and "check" in scenario.may:
            yield CHOICE, ("check",)
        if side == 0 and "tell" in scenario.may and not end.app.told:
            yield CHOICE, ("tell",)

    def _clock(self, end):
        has_begun = end.app.streams[0].exists or end.facts.takes_streams
        if "idle" in end.facts.timers and "idle" in self._scenario.may and has_begun:
            yield CHOICE, ("expire", "idle")

    def check_safety(self, *ends):
        for name, app, ours, peer_app, theirs in _views(ends):
            troubled = app.troubled or peer_app.troubled
            require(troubled or not ours.loss, f"{name} is lost: {ours.loss}")
            require(ours.delivered <= theirs.received, f"{name} counts a byte that its peer lacks")
            if app.returned:
                is_unseen = not (theirs.received or theirs.heard_eof)
                require(is_unseen, f"{name} has bytes that would reach a second application")

    def check_rest(self, world):
        for name, app, ours, peer_app, _ in _views(world[:2]):
            if not app.exists or app.returned or ours.loss:
                continue
            require(ours.over or not self._scenario.eof, f"deadlock: {name} never ends")
            require(app.got == peer_app.written, f"deadlock: {name} never gets all the bytes")
            require(ours.delivered == app.written, f"deadlock: {name} never ends its flush")

    def seen(self, worlds):
        """The frames that were under way."""
        flights = {each for world in worlds for queue in world[2] or () for each in queue or ()}
        return {type(frame).__name__ for flight in flights for frame in flight}

    @staticmethod
    def describe(side, action, step):
        sent = ", ".join(map(_show, step.effects[0])) if step.effects else ""
        deed = " ".join(_show(each) for each in action if each is not None)
        return f"the {NAMES[side]}: {deed}" + (f"; sends {sent}" if sent else "")


def _views(ends):
    for side, (end, peer) in enumerate([ends, ends[::-1]]):
        parts = end.app.streams, end.facts.streams, peer.app.streams, peer.facts.streams
        for index, view in enumerate(zip(*parts, strict=True)):
            yield f"the {NAMES[side]}'s stream {'AB'[index]}", *view


def _show(value):
    if isinstance(value, bytes):
        frames = m.MuxParser().feed(value)
        return " ".join(f"{n}:{'Open' if type(each) is m.Open else each}" for n, each in frames)
    return (
        type(value).__name__ if isinstance(value, f.Start | f.Resume | f.ResumeOk) else str(value)
    )
