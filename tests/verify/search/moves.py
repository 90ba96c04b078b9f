"""What both searches share: the kinds of move, and how an end runs one.

A move is DUE if it is bound to happen unless something else does, and a CHOICE if it need never
happen. A FAULT is a choice too, and uses up one of the scenario's faults.

An end meets the same input in the same state again and again, whatever its peer is doing. So each
state is kept once, as an `End`, and the real code runs once for each input to it.

The clock stands still. A timer fires by having its deadline moved to now, so in any order.
"""

from functools import cache
from string import ascii_letters
from typing import Any, NamedTuple

from tests.verify.search.snapshot import Snapshots

DUE, CHOICE, FAULT = "due", "choice", "fault"
NAMES = "client", "server"
NOW = 0.0
BUDGET, PLENTY = 100, 1000


class Violation(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)


def payload(source, start, count):
    """No two bytes of up to four sources are alike, so none can stand in for another."""
    return ascii_letters[13 * source :][start : start + count].encode()


class End:
    """`app` is what its application has done, and `facts` what moves and checks need to know."""

    __slots__ = ("app", "facts", "saved")

    def __init__(self, saved, app, facts):
        self.saved, self.app, self.facts = saved, app, facts


class Step(NamedTuple):
    end: End
    effects: Any = ()  # what it sent
    error: str = ""


class Runner:
    """Runs one side. A subclass's public methods are the inputs that `step` takes by name."""

    def __init__(self, root, app):
        self._snapshots, self._app, self._ends = Snapshots(root), app, {}
        self.first = self._end()
        self.step = cache(self._step)

    def _run(self, action):
        """Give the input, and return its effects."""
        raise NotImplementedError

    def _facts(self):
        raise NotImplementedError

    def _step(self, end, action):
        self._snapshots.restore(end.saved)
        self._app = end.app
        try:
            effects = self._run(action)
            return Step(self._end(), effects)
        except Violation as violation:
            return Step(end, error=str(violation))
        except Exception as error:
            return Step(end, error=f"the code raised {error!r}")

    def _end(self):
        key = self._snapshots.save(), self._app
        if (end := self._ends.get(key)) is None:
            end = self._ends[key] = End(*key, self._facts())
        return end
