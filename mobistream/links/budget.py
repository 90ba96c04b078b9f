"""Limiting the data that goes on dials which lead to nothing, since an uplink may be metered.

After an attempt comes a pause, in proportion to what the last attempt on that route cost. There
is none in the first minute, and it is full by the third. Attempts of one kind share their pauses,
so more routes cost no more, and a dear route does not hold up a cheap one.

Many destinations can fail together. So some attempts also take a slot in a schedule that the whole
endpoint shares, and pause until it ends. Slots are given in order, so every destination gets one.
"""

import enum
import errno
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from mobistream.links.routes import Route
from mobistream.links.tls import TlsError, WrongKey
from mobistream.protocol.rates import QUICK_DELAY, QUICK_PERIOD, SLOW_DELAY
from mobistream.system.proxy import ProxyError

FULL_AFTER = 165.0  # This is three minutes, less the heartbeat that noticing a fault may take.
DOUBLING_TIME = 15.0
WAIVER_LASTS = 2 * QUICK_DELAY
MAX_REMEMBERED = 256  # This limits both the destinations and the routes of each.
FORGET_AFTER = 3600.0  # A destination that nobody asks for is forgotten.
_NO_ROUTE = errno.ENETUNREACH, errno.ENETDOWN, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT


class Kind(enum.Enum):
    LOOK_UP = enum.auto()
    UNCONNECTED = enum.auto()
    CONNECTED = enum.auto()


class Cost(NamedTuple):
    """The seconds that an attempt costs, once the pauses are full."""

    kind: Kind
    pause: float
    slot: float


UNSENT = Cost(Kind.UNCONNECTED, 0.0, 0.0)
REFUSAL = Cost(Kind.UNCONNECTED, 5.0, 10.0)  # A refusal costs 100 bytes.
SILENCE = Cost(Kind.UNCONNECTED, 30.0, 18.0)  # TCP repeats its SYN for 20 s, in 600 bytes.
LOOK_UP = Cost(Kind.LOOK_UP, 30.0, 30.0)  # A look-up costs 400 bytes.
HELLO = Cost(Kind.CONNECTED, 40.0, 40.0)  # A hello that gets no TLS answer costs 2 kB.
LINK = Cost(Kind.CONNECTED, 120.0, 120.0)  # A link that worked until it broke cost 5 kB.
HANDSHAKE = Cost(Kind.CONNECTED, 300.0, 300.0)  # It costs 5 kB, and its answer will seldom change.

FreeAt = dict[Kind, float]  # The pauses, or the slots, of each kind end at these times.


def cost_of(route: Route, connections: int, error: OSError | None = None) -> Cost:
    """The cost of an attempt that made so many TCP connections."""
    if route.name:
        return LOOK_UP
    was_reset = isinstance(error, ConnectionResetError)
    if connections > 1 or (connections and was_reset and route.relay):
        pause = connections * HANDSHAKE.pause / 2  # Any of them may have got further than a hello.
        return Cost(Kind.CONNECTED, pause, pause)
    was_not_tls = isinstance(error, TlsError) and not isinstance(error, WrongKey)
    if connections and (was_reset or was_not_tls):
        return HELLO
    if connections or isinstance(error, ProxyError):
        return HANDSHAKE
    code = getattr(error, "errno", None)
    return REFUSAL if code == errno.ECONNREFUSED else UNSENT if code in _NO_ROUTE else SILENCE


@dataclass(slots=True)
class _Tried:
    cost: Cost
    at: float


class DataBudget:
    """Owns the pauses of one destination. `slots` is the endpoint's schedule."""

    def __init__(self, slots: FreeAt | None = None) -> None:
        self._slots = {} if slots is None else slots
        self._free_at: FreeAt = {}
        self._paid_at: dict[Kind, float] = {}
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
        """When to have a round at the latest, so that a pause and a backoff don't add up."""
        free_at = self._free_at.get(Kind.CONNECTED, now)
        return free_at if free_at > now else inf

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

    def take(self, route: Route, now: float, *, absent_client: bool) -> bool:
        """Pay for an attempt, if there may be one. A new route's first is free."""
        if not (tried := self._tried.get(route)):
            if len(self._tried) >= MAX_REMEMBERED:
                del self._tried[next(iter(self._tried))]
            self._tried[route] = _Tried(LOOK_UP if route.name else SILENCE, now)
            return True
        kind = tried.cost.kind
        waited = now - self._since.setdefault(kind, now)
        if tried.cost.pause and waited >= QUICK_PERIOD:
            part = 2 ** min((waited - FULL_AFTER) / DOUBLING_TIME, 0)
            free_at = self._free_at.get(kind, now)
            # Cheap routes go together and add up their pauses, as rounds may be rare.
            is_same_round = kind is not Kind.CONNECTED and self._paid_at.get(kind) == now
            if free_at <= now or is_same_round:
                own = max(free_at, now) + part * tried.cost.pause
                slot_ends = self._take_slot(tried.cost, part, now, absent_client=absent_client)
                self._free_at[kind] = max(own, slot_ends)
                self._paid_at[kind] = now
            elif tried.at < self._waived_at and self.is_waived(now):
                self._free_at[kind] = max(free_at, now + part * tried.cost.pause)
            else:
                return False
        tried.at = now
        return True

    def note(self, route: Route, cost: Cost) -> None:
        if tried := self._tried.get(route):
            tried.cost = cost

    def note_link(self, route: Route) -> None:
        """The attempt on `route` has given a link that works, so the failures are past."""
        if tried := self._tried.get(route):
            for each in self._tried.values():
                if each is tried or each.cost.kind is Kind.CONNECTED:
                    each.cost = LINK
            if Kind.CONNECTED in self._free_at:
                ends = min(self._free_at[Kind.CONNECTED], tried.at + LINK.pause)
                self._free_at[Kind.CONNECTED] = ends

    def waive(self, now: float) -> None:
        """Let each route have one attempt in the next round, whatever the pauses."""
        self._waived_at = now

    def renew(self) -> None:
        """Begin again, with a first minute."""
        self._since, self._free_at, self._tried = {}, {}, {}

    def note_move(self, now: float) -> None:
        """Begin again, unless a handshake has failed: one more shows whether that still holds."""
        costs = (each.cost for each in self._tried.values())
        if any(cost.kind is Kind.CONNECTED and cost is not LINK for cost in costs):
            self.waive(now)
        else:
            self.renew()

    def _take_slot(self, cost: Cost, part: float, now: float, *, absent_client: bool) -> float:
        """Give its end. Absent clients pile up, and a portal answers every route's hello.

        Finding a live peer matters more than the saving, so a full schedule holds up only the
        dear attempts at absent clients for more than five minutes.
        """
        if not (absent_client or cost is HELLO):
            return now
        ends = max(self._slots.get(cost.kind, now), now) + part * cost.slot
        if ends > now + SLOW_DELAY and not (absent_client and cost.kind is Kind.CONNECTED):
            return now + SLOW_DELAY
        self._slots[cost.kind] = ends
        return ends


class Budgets:
    """Keeps the budget of a destination that is asked for again and again."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[DataBudget, float]] = {}  # The oldest comes first.

    def forget(self, destination: Hashable) -> None:
        if self._kept and (kept := self._kept.pop(destination, None)):
            kept[0].renew()

    def get(self, destination: Hashable, slots: FreeAt, now: float) -> DataBudget:
        budget, asked_at = self._kept.pop(destination, (None, now))
        if not budget or now - asked_at > FORGET_AFTER:
            budget = DataBudget(slots)
        self._kept[destination] = budget, now
        if len(self._kept) > MAX_REMEMBERED:
            del self._kept[next(iter(self._kept))]
        return budget
