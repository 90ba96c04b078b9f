"""Every move that can come next. A world is (client, server, links, faults left).

A move is DUE if it is bound to happen unless something else does, and a CHOICE if it need never
happen. A FAULT is a choice too, and uses up one of the scenario's faults.

A link is cut by one end losing it. The other goes on sending into the void, reads any prefix of
what was under way, and notices when it likes. On a muted link, only timers tell either end.
"""

from functools import cache

from mobistream.protocol.lifecycle import OVER, State
from tests.verify.search import links as wires
from tests.verify.search.checks import NAMES
from tests.verify.search.end import Runner, Step
from tests.verify.search.links import CURRENT, DIALLED, DROPPED, NEW, SHUT, WAITING, Port

DUE, CHOICE, FAULT = "due", "choice", "fault"
MAX_LINKS = 4  # at once, with the stale ones


class Worlds:
    def __init__(self, scenario):
        self._scenario = scenario
        self._runners = Runner(0, scenario), Runner(1, scenario)
        self._own_moves, self._link_moves = cache(self._own_moves), cache(self._link_moves)

    def first(self):
        world = self._runners[0].first, self._runners[1].first, (), 0
        while not self._scenario.opening:
            opening = ("dial", "accept", "receive", "send")
            moves = [move for move in self.moves(world) if move[2][0] in opening]
            if not moves or moves[0][3].error:
                break
            world = moves[0][4]
        return *world[:3], self._scenario.faults

    def moves(self, world):
        """Each is (kind, side, action, step, the next world). One that does nothing is no move."""
        client, server, links, faults = world
        for side, runner in enumerate(self._runners):
            end = world[side]
            for kind, action, before in self._offers(side, end, world[1 - side], links):
                if kind is FAULT and not faults:
                    continue
                step = Step(end) if action[0] in ("mute", "miss") else runner.step(end, action)
                ends = (client, step.end) if side else (step.end, server)
                after = self._renumbered(*ends, wires.carry(before, side, step.effects))
                if step.error or after != world[:3]:
                    yield kind, side, action, step, (*after, faults - (kind is FAULT))

    def _renumbered(self, client, server, links):
        links, for_client, for_server = wires.renumber(links, client.counters, server.counters)
        if for_client != client.counters:
            client = self._runners[0].step(client, ("renumber", for_client)).end
        if for_server != server.counters:
            server = self._runners[1].step(server, ("renumber", for_server)).end
        return client, server, links

    def _offers(self, side, end, peer, links):
        """What might happen at one end, each with the links as that leaves them to the end."""
        arrivals, dial, muted = self._link_moves(side, links)
        offers = [(kind, action, links) for kind, action in self._own_moves(side, end, muted)]
        first_link = end.facts.state is State.OPENING
        if end.facts.wants_link and (first_link or self._scenario.undiallable != NAMES[1 - side]):
            offers += dial
        elif end.facts.wants_link and not end.facts.connected and peer.facts.state is State.CLOSED:
            offers.append((DUE, ("despair",), links))  # nobody is left to dial us
        return offers + arrivals

    def _own_moves(self, side, end, muted):
        if not end.app.exists:
            return []
        return [*self._application(side, end), *self._clock(end, muted)]

    def _application(self, side, end):
        scenario, app, state = self._scenario, end.app, end.facts.state
        may = scenario.may[side]
        if scenario.reads[side] == "slowly":
            yield DUE, ("read",)
        if state in OVER:
            return
        if "abort" in may:
            yield CHOICE, ("abort",)
        if state is State.OPENING:
            return
        left = 0 if app.ended else scenario.writes[side] - app.written
        for count in range(1, left + 1):
            yield DUE, ("write", count)
        if "flush" in may:
            yield CHOICE, ("flush",)
        if "write_eof" in may and not app.ended and not left:
            yield DUE, ("write_eof",)
        if "close" in may and not app.closed:
            yield CHOICE, ("close",)

    def _clock(self, end, muted):
        """On a working link, no timer but the request's is due: progress can't rest on them."""
        kinds = self._scenario.kinds
        for timer in end.timers:
            if timer == "request" or (DIALLED if timer == "answer" else CURRENT) in muted:
                yield DUE, ("expire", timer)
            elif "timer" in kinds:
                yield FAULT, ("expire", timer)
        if end.facts.connected and "doubt" in kinds:
            yield FAULT, ("doubt",)
        if end.facts.wants_link and not end.facts.connected and "patience" in kinds:
            yield FAULT, ("despair",)
        if self._scenario.congested:
            yield DUE, ("send",)

    def _link_moves(self, side, links):
        arrivals = [
            (kind, action, wires.with_link(links, index, wires.joined(side, port, link[1 - side])))
            for index, link in enumerate(links)
            for kind, action, port in self._port_moves(link[side], link[1 - side])
        ]
        if "mute" in self._scenario.kinds and side == 0:
            for index, (ours, theirs) in enumerate(links):
                if not ours.muted and not theirs.muted:
                    action = "mute", ours.role, theirs.role
                    arrivals.append((FAULT, action, wires.mute(links, index)))
        dialled = (*links, wires.joined(side, Port(NEW), Port(WAITING)))
        dial = [(DUE, ("dial",), dialled)] if len(links) < MAX_LINKS else []
        return arrivals, dial, tuple(link[side].role for link in links if link[side].muted)

    def _port_moves(self, port, far):
        role, arriving = port.role, port.arriving
        if role in SHUT or port.muted:
            return
        if role == WAITING:
            yield DUE, ("accept", arriving[0]), Port(NEW, arriving[1:])
        else:
            for count in range(1, min(len(arriving), self._scenario.batch) + 1):
                yield DUE, ("receive", role, *arriving[:count]), Port(role, arriving[count:])
            if arriving and "timer" in self._scenario.kinds:
                yield FAULT, ("receive", role), port  # part of a frame
        # A link that was dropped may take what is in flight with it. A refusal is flushed first.
        noticed = far.role == DROPPED or (far.role in SHUT and not arriving)
        if noticed or "cut" in self._scenario.kinds:
            action, after = (
                (("miss",), Port(DROPPED)) if role == WAITING else (("lose", role), port)
            )
            yield DUE if noticed else FAULT, action, after
