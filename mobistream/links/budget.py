"""Limiting the data that goes on dials which lead to nothing, since an uplink may be metered.

After an attempt comes a pause, in proportion to what the last attempt on that route cost. There
is none in the first minute, and it is full by the third. Attempts of one kind share their pauses,
so more routes cost no more, and a dear route does not hold up a cheap one.
"""

import enum
import errno
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from mobistream.links.proxy import ProxyError
from mobistream.links.routes import Route
from mobistream.protocol.rates import QUICK_DELAY, QUICK_PERIOD

FULL_AFTER = 165.0  # three minutes, less the heartbeat that it may take to notice a fault
DOUBLING_TIME = 15.0
BACKGROUND_DOUBLINGS = 2  # more, as those peers dial us too
WAIVER_LASTS = 2 * QUICK_DELAY
MAX_ROUTES = 256  # to remember
_NO_ROUTE = errno.ENETUNREACH, errno.ENETDOWN, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT


class Kind(enum.Enum):
    LOOK_UP = enum.auto()
    UNCONNECTED = enum.auto()
    CONNECTED = enum.auto()


class Cost(NamedTuple):
    kind: Kind
    pause: float  # when full, in seconds: about one for each 20 bytes


UNSENT = Cost(Kind.UNCONNECTED, 0.0)
REFUSAL = Cost(Kind.UNCONNECTED, 5.0)
SILENCE = Cost(Kind.UNCONNECTED, 20.0)  # TCP repeats its SYN for as long
LOOK_UP = Cost(Kind.LOOK_UP, 30.0)
HALF_HANDSHAKE = Cost(Kind.CONNECTED, 150.0)
HANDSHAKE = Cost(Kind.CONNECTED, 300.0)

FreeAt = dict[Kind, float]  # when the pauses of each kind end


def cost_of(route: Route, connections: int, error: OSError | None = None) -> Cost:
    """Of an attempt that made so many TCP connections."""
    if route.name:
        return LOOK_UP
    if connections > 1:
        return Cost(Kind.CONNECTED, connections * HALF_HANDSHAKE.pause)
    if connections and isinstance(error, ConnectionResetError):
        return HALF_HANDSHAKE
    if connections or isinstance(error, ProxyError):
        return HANDSHAKE
    code = getattr(error, "errno", None)
    return REFUSAL if code == errno.ECONNREFUSED else UNSENT if code in _NO_ROUTE else SILENCE


@dataclass(slots=True)
class _Tried:
    cost: Cost
    at: float


class DataBudget:
    """For one need of a link. Those in the background share their pauses, in `shared`."""

    def __init__(self, shared: FreeAt | None = None) -> None:
        self._free_at = {} if shared is None else shared
        self._is_shared = shared is not None
        self._since: dict[Kind, float] = {}
        self._tried: dict[Route, _Tried] = {}
        self._waived_at = -inf

    @property
    def free_at(self) -> float:
        """When every pause has ended."""
        return max(self._free_at.values(), default=-inf)

    def is_limiting(self, now: float) -> bool:
        return any(now - since >= QUICK_PERIOD for since in self._since.values())

    def is_waived(self, now: float) -> bool:
        return now < self._waived_at + WAIVER_LASTS

    def next_handshake(self, now: float) -> float:
        """When to have a round at the latest, so that the longest pause and a backoff don't add up.

        Those who share a pause keep their random times, or the same one could win each turn.
        """
        free_at = self._free_at.get(Kind.CONNECTED, now)
        return free_at if free_at > now and not self._is_shared else inf

    def in_turn(self, routes: Iterable[Route], now: float, proven: Route | None) -> Iterable[Route]:
        """Once there are pauses, the one that has waited longest goes first.

        But of those that connect, the `proven` one gets every other turn.
        """
        if not self.is_limiting(now):
            return routes
        tried = self._tried
        order = sorted(routes, key=lambda route: tried[route].at if route in tried else -inf)
        connecting = [r for r in order if r in tried and tried[r].cost.kind is Kind.CONNECTED]
        if proven in connecting[:-1]:
            order.sort(key=lambda route: route != proven)
        return order

    def take(self, route: Route, now: float, last_round: float) -> bool:
        """Pay for an attempt, if there may be one. A new route's first is free."""
        if not (tried := self._tried.get(route)):
            if len(self._tried) >= MAX_ROUTES:
                del self._tried[next(iter(self._tried))]
            self._tried[route] = _Tried(LOOK_UP if route.name else SILENCE, now)
            return True
        kind, pause = tried.cost
        waited = now - self._since.setdefault(kind, now)
        is_waived = tried.at < self._waived_at and self.is_waived(now)
        if pause and waited >= QUICK_PERIOD and not is_waived:
            if (free_at := self._free_at.get(kind, now)) > now:
                return False
            doublings = BACKGROUND_DOUBLINGS if self._is_shared else 0
            pause *= 2 ** min((waited - FULL_AFTER) / DOUBLING_TIME, doublings)
            # The time since the last round counts, so a rare round can try several cheap routes.
            saved = now - last_round if kind is not Kind.CONNECTED else 0.0
            self._free_at[kind] = max(free_at, now - saved) + pause
        tried.at = now
        return True

    def note(self, route: Route, cost: Cost) -> None:
        if tried := self._tried.get(route):
            tried.cost = cost

    def waive(self, now: float) -> None:
        """Let each route have one attempt for free, in the next round."""
        self._waived_at = now
