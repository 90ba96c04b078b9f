"""Breadth first through every world, so that the first failure has the shortest trace.

Faults only run out, so a cycle has none in it. If there is no cycle, and all is done wherever no
move is due, then every run finishes once its faults stop. That assumes no fairness.
"""

from array import array
from itertools import pairwise
from time import process_time
from typing import NamedTuple

from tests.verify.search.connection import ConnectionWorlds
from tests.verify.search.moves import DUE, NAMES, Violation
from tests.verify.search.mux.world import MuxWorlds
from tests.verify.search.scenarios import Connections, Sessions, Streams
from tests.verify.search.session.world import SessionWorlds

MAX_STATES = 1_000_000
WORLDS = {Sessions: SessionWorlds, Streams: MuxWorlds, Connections: ConnectionWorlds}


class Failure(Exception):
    def __init__(self, complaint, trace=()):
        lines = [f"{number:3}. {line}" for number, line in enumerate(trace, 1)]
        super().__init__("\n".join([complaint, *lines]))


class Result(NamedTuple):
    states: int
    moves: int
    seconds: float
    seen: set  # the names of states and frames that it met


def search(scenario, max_states=MAX_STATES):
    return Search(scenario, max_states).run()


class Search:
    def __init__(self, scenario, max_states):
        self._max_states = max_states
        self._worlds = WORLDS[type(scenario)](scenario)
        self._found = [self._worlds.first()]
        self._parents = array("i", [0])
        # World n leads to targets[starts[n] : starts[n + 1]].
        self._targets, self._starts = array("i"), array("i", [0])

    def run(self):
        began = process_time()
        self._visit_all()
        if cycle := self._cycle():
            way_in = self._path_to(cycle[0])
            complaint = f"livelock: the steps from {len(way_in)} on can repeat for ever"
            raise Failure(complaint, self._trace(way_in + cycle[1:]))
        seen = self._worlds.seen(self._found)
        return Result(len(self._found), len(self._targets), process_time() - began, seen)

    def _visit_all(self):
        found, worlds = self._found, self._worlds
        numbers = {found[0]: 0}
        for number, world in enumerate(found):
            if len(found) > self._max_states:
                raise Failure(f"unfinished: more than {self._max_states:,} states")
            at_rest = True
            for kind, side, action, step, after in worlds.moves(world):
                if step.error:
                    trace = self._trace(self._path_to(number))
                    trace.append(worlds.describe(side, action, step))
                    raise Failure(f"at the {NAMES[side]}, {step.error}", trace)
                at_rest &= kind is not DUE
                target = numbers.setdefault(after, len(found))
                self._targets.append(target)
                if target == len(found):
                    found.append(after)
                    self._parents.append(number)
            self._starts.append(len(self._targets))
            try:
                worlds.check_safety(*world[:2])
                if at_rest:
                    worlds.check_rest(world)
            except Violation as violation:
                raise Failure(str(violation), self._trace(self._path_to(number))) from None

    def _cycle(self):
        """Depth first, for a move back to a world on the path."""
        path, finished = {0: self._next(0)}, bytearray(len(self._found))
        while path:
            number = next(reversed(path))
            target = next(path[number], None)
            if target is None:
                finished[number] = True
                path.popitem()
            elif target in path:
                numbers = list(path)
                return [*numbers[numbers.index(target) :], target]
            elif not finished[target]:
                path[target] = self._next(target)
        return None

    def _next(self, number):
        return iter(self._targets[self._starts[number] : self._starts[number + 1]])

    def _path_to(self, number):
        return [*self._path_to(self._parents[number]), number] if number else [0]

    def _trace(self, path):
        return [
            next(
                self._worlds.describe(side, action, step)
                for _, side, action, step, after in self._worlds.moves(self._found[source])
                if after == self._found[target]
            )
            for source, target in pairwise(path)
        ]
