"""Every move that can come next. A world is (client, server, queues, faults left).

A queue holds the frames on their way to one end. It loses and reorders nothing, until that end's
pipe ends. The other's then ends too, at any later time.
"""

from functools import cache, partial

from mobistream.protocol import mux_frames as m
from mobistream.protocol.reasons import Reason
from tests.verify.search.moves import CHOICE, DUE, FAULT
from tests.verify.search.mux import checks, words
from tests.verify.search.mux.end import MuxRunner, decode

REFUSALS = {"no_service": Reason.NO_SERVICE, "busy": Reason.BUSY}


class MuxWorlds:
    describe = staticmethod(words.describe)

    def __init__(self, scenario):
        self._scenario = scenario
        self._runners = MuxRunner(0, scenario), MuxRunner(1, scenario)
        self._own_moves, self._arrivals = cache(self._own_moves), cache(self._arrivals)
        self.check_safety = cache(partial(checks.check_safety, scenario))

    def first(self):
        world = self._runners[0].first, self._runners[1].first, ((), ()), 0
        while not self._scenario.opening:
            opening = ("open", "send", "receive")
            moves = [move for move in self.moves(world) if move[2][0] in opening]
            if not moves or moves[0][3].error:
                break
            world = moves[0][4]
        return *world[:3], self._scenario.faults

    def moves(self, world):
        """Each is (kind, side, action, step, the next world). One that does nothing is no move."""
        client, server, queues, faults = world
        for side, runner in enumerate(self._runners):
            end, peer_ended = world[side], world[1 - side].app.ended
            for kind, action, count in (
                *self._own_moves(side, end, peer_ended),
                *self._arrivals(queues[side][: self._scenario.batch]),
                *self._cancels(end, world[1 - side], queues[side]),
            ):
                if kind is FAULT and not faults:
                    continue
                step = runner.step(end, action)
                if step.end is end and not (count or step.effects or step.error):
                    continue
                ours = () if step.end.app.ended else queues[side][count:]
                theirs = () if peer_ended else queues[1 - side] + step.effects
                after = (
                    (client, step.end, (theirs, ours))
                    if side
                    else (step.end, server, (ours, theirs))
                )
                yield kind, side, action, step, (*after, faults - (kind is FAULT))

    def check_rest(self, world):
        checks.check_rest(self._scenario, world[:2])

    def seen(self, worlds):
        """The frames that were under way."""
        frames = {frame for world in worlds for queue in world[2] for frame in queue}
        return {type(decode(frame)[1]).__name__ for frame in frames}

    def _arrivals(self, frames):
        """Each with the count of frames that it takes."""
        moves = []
        for count in range(1, len(frames) + 1):
            moves.append((DUE, ("receive", None, *frames[:count]), count))
            if any(isinstance(decode(frame)[1], m.Open) for frame in frames[:count]):
                kinds = (kind for kind in REFUSALS if kind in self._scenario.kinds)
                moves += [(FAULT, ("receive", REFUSALS[k], *frames[:count]), count) for k in kinds]
        return moves

    def _cancels(self, end, peer, queue):
        """Rule 19: a resume may come between any two frames, and its `seek` overtakes the rest."""
        if "cancel" in self._scenario.kinds and not end.app.ended:
            for index, theirs in enumerate(peer.app.streams):
                if theirs.cancelled and (queue or peer.facts.has_output):
                    yield FAULT, ("cancel", index, theirs.cancelled), 0

    def _own_moves(self, side, end, peer_ended):
        moves = list(self._driver(end, peer_ended))
        for index, plan in enumerate(self._scenario.plans):
            for kind, deed, *arguments in self._application(side, end, index, plan):
                moves.append((kind, (deed, index, *arguments)))
        return [(kind, action, 0) for kind, action in moves]

    def _driver(self, end, peer_ended):
        if end.app.ended:
            return
        if peer_ended or "end" in self._scenario.kinds:
            yield DUE if peer_ended else FAULT, ("end",)
        if end.facts.has_output:
            yield DUE, ("send",)
        if self._scenario.acknowledges:
            yield DUE, ("acknowledge",)
        for timer in end.facts.timers:
            yield DUE, ("expire", timer)

    def _application(self, side, end, index, plan):
        app, facts, may = end.app.streams[index], end.facts.streams[index], plan.may[side].split()
        if not app.exists:
            if plan.opener == side and not end.app.ended:
                yield DUE, "open"
            return
        if facts.unread and plan.reads[side] == "slowly":
            yield DUE, "read", "fast"
            if self._scenario.max_window:
                yield DUE, "read", "slow"
        if facts.over:
            return
        left = 0 if app.ended else plan.writes[side] - app.written
        for count in range(1, left + 1):
            yield DUE, "write", count
        if "write_eof" in may and not app.ended and not left:
            yield DUE, "write_eof"
        if "abort" in may:
            yield CHOICE, "abort"
        if "close" in may and not app.stopped:
            yield CHOICE, "close"
        if facts.stopped_at is not None:
            return
        if "stop" in may:
            yield CHOICE, "stop"
        if facts.confirms and facts.heard_eof and not facts.unread:
            for taken in {app.got, max(app.got - 1, 0)}:  # its socket may have lost the last byte
                yield DUE, "stop", taken
