"""Every move that can come next. A world is (client, server, links, faults left).

A link is cut by one end losing it. The other goes on sending into the void, reads any prefix of
what was under way, and notices when it likes. On a muted link, only timers tell either end.
"""

from functools import cache

from mobistream.protocol.session import Lifecycle
from tests.verify.search.moves import CHOICE, DUE, FAULT, NAMES, Step
from tests.verify.search.session import checks, words
from tests.verify.search.session import links as wires
from tests.verify.search.session.end import SessionRunner
from tests.verify.search.session.links import CURRENT, DIALLED, DROPPED, NEW, SHUT, WAITING, Port

MAX_LINKS = 4  # at once, with the stale ones


class SessionWorlds:
    describe = staticmethod(words.describe)

    def __init__(self, scenario):
        self._scenario = scenario
        self._runners = SessionRunner(0, scenario), SessionRunner(1, scenario)
        self._own_moves, self._link_moves = cache(self._own_moves), cache(self._link_moves)
        self.check_safety = cache(checks.check_safety)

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

    def check_rest(self, world):
        checks.check_rest(world[:2], world[2])

    def seen(self, worlds):
        """The states that either session was in, and the frames that were under way."""
        states = {end.facts.state.name for world in worlds for end in world[:2]}
        ports = {port for world in worlds for link in world[2] for port in link}
        return states | {type(wires.decode(f)).__name__ for port in ports for f in port.arriving}

    def _renumbered(self, client, server, links):
        counters = client.facts.counters, server.facts.counters
        links, for_client, for_server = wires.renumber(links, *counters)
        if for_client != counters[0]:
            client = self._runners[0].step(client, ("renumber", for_client)).end
        if for_server != counters[1]:
            server = self._runners[1].step(server, ("renumber", for_server)).end
        return client, server, links

    def _offers(self, side, end, peer, links):
        """What might happen at one end, each with the links as that leaves them to the end."""
        arrivals, dial, muted = self._link_moves(side, links)
        offers = [(kind, action, links) for kind, action in self._own_moves(side, end, muted)]
        first_link = not end.facts.answered
        if end.facts.wants_link and (first_link or self._scenario.undiallable != NAMES[1 - side]):
            offers += dial
        elif (
            end.facts.wants_link
            and not end.facts.connected
            and peer.facts.state is Lifecycle.CLOSED
        ):
            offers.append((DUE, ("despair",), links))  # nobody is left to dial us
        return offers + arrivals

    def _own_moves(self, side, end, muted):
        if not end.app.exists:
            return []
        return [*self._application(side, end), *self._clock(end, muted)]

    def _application(self, side, end):
        may, state = self._scenario.may[side], end.facts.state
        if "close" in may and state < Lifecycle.CLOSING:
            yield CHOICE, ("close",)
        if state is not Lifecycle.OPEN:
            return
        for count in range(1, self._scenario.writes[side] - end.app.written + 1):
            yield DUE, ("write", count, False)
            if "lazy" in may:
                yield DUE, ("write", count, True)
        for deed in "flush", "drain":
            if deed in may:
                yield CHOICE, (deed,)

    def _clock(self, end, muted):
        """On a working link, no timer of its liveness is due: progress can't rest on them."""
        kinds = self._scenario.kinds
        for timer in end.facts.timers:
            link = DIALLED if timer == "answer" else CURRENT
            if timer in ("request", "trim") or link in muted:
                yield DUE, ("expire", timer)
            elif "timer" in kinds:
                yield FAULT, ("expire", timer)
        if end.facts.connected and "probe" in kinds:
            yield FAULT, ("probe",)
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
