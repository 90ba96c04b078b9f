"""Racing every route to one destination, round after round, for as long as a link is wanted."""

import abc
import asyncio
import contextlib
import errno
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

from mobistream import log
from mobistream.errors import describe
from mobistream.ids import Contact
from mobistream.links.budget import DataBudget, cost_of
from mobistream.links.cache import last_ips, remember_ips
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.nat64 import IPV4_ONLY
from mobistream.links.routes import Found, Route
from mobistream.protocol.addresses import MAX_CANDIDATES, Address
from mobistream.protocol.codec import Codec, ProtocolError
from mobistream.protocol.rates import Backoff, TokenBucket
from mobistream.system.proxy import ProxyLoginError
from mobistream.tasks import Timer

STALLED_AFTER = 0.5
LONGEST_REST = 60.0  # This limits the rest between fruitless handshakes on a narrow path.
# Writes and network events can go on for ever, so only so many of each get past the budget.
HINT_BURST, HINT_RATE = 10, 1 / 600
PROXY_DELAY = 0.25
UNKNOWN_ROUND_TRIP = 0.3
LOOK_UP_HEAD_START = 0.15  # A name's last addresses wait this long, in case it has new ones.
FIRST_HOLD, LONGEST_HOLD = 2.0, 60.0

Routes = Mapping[Route, float]  # The others get to go first for that many seconds.


def variants(
    routes: Routes,
    links: LinkManager,
    resolved: Mapping[str, Sequence[str]],
    backup_delay: float | None,
    answered: Collection[Route],
) -> dict[Route, float]:
    """Each route as it is, through the proxy, at its name's addresses, by NAT64 and on backups.

    A `backup_delay` of None leaves the backup uplinks alone.
    """
    nearby = {route: delay for route, delay in routes.items() if route.found is Found.LAN}
    every = {route: delay for route, delay in routes.items() if route not in nearby}
    every |= through_proxy(every, links)
    every |= {
        route.at(ip): delay
        for route, delay in every.items()
        for ip in resolved.get(route.name or "", ())
    }
    every |= through_nat64(every, links, resolved.get(IPV4_ONLY, ()))
    if backup_delay is not None:
        every |= on_backups(every, links, backup_delay, answered)
    return nearby | every


def through_proxy(routes: Routes, links: LinkManager) -> dict[Route, float]:
    lag = 0.0 if links.needs_proxy else PROXY_DELAY
    return {
        replace(route, place=route.named, looked_up=None, proxy=proxy): delay + lag
        for route, delay in (routes.items() if links.proxies.proxy else ())
        if not route.path.is_narrow and (proxy := links.proxies.proxy_for(route.named))
    }


def through_nat64(routes: Routes, links: LinkManager, answers: Sequence[str]) -> dict[Route, float]:
    """If we have only IPv6, one route looks the prefix up, and its `answers` serve them all."""
    stranded = [route for route in routes if links.needs_nat64(route)]
    look_up = {replace(route, nat64=IPV4_ONLY): 0.0 for route in stranded[:1]}
    translated = ((route.translated(each), routes[route]) for route in stranded for each in answers)
    return look_up | {route: delay for route, delay in translated if route}


def on_backups(
    routes: Routes, links: LinkManager, lag: float, answered: Collection[Route]
) -> dict[Route, float]:
    """A route that has `answered`, if only with a refusal, needs no backup."""
    return {
        replace(route, interface=interface): delay + lag
        for route, delay in routes.items()
        if route not in answered
        for interface in links.backups_for(route)
    }


def head_start(round_trip: float) -> float:
    """Time for TCP to connect on the preferred uplink. If it does, TLS gets as long again."""
    return 0.03 + 1.5 * (round_trip or UNKNOWN_ROUND_TRIP)


@dataclass(slots=True)
class HoldDown:
    """Keeps us on a backup uplink for longer each time that the preferred one soon fails again."""

    until: float = -inf
    _hold: float = FIRST_HOLD
    _on_backup: bool = False
    _returned_at: float = -inf

    def note(self, now: float, *, on_backup: bool) -> None:
        """A new link is in use."""
        if on_backup and not self._on_backup:
            is_flapping = now - self._returned_at < LONGEST_HOLD
            self._hold = min(2 * self._hold, LONGEST_HOLD) if is_flapping else FIRST_HOLD
            self.until = now + self._hold
        elif self._on_backup and not on_backup:
            self.until, self._returned_at = -inf, now
        self._on_backup = on_backup


class Goal(abc.ABC):
    """Whoever wants a link: which routes may lead to it, and what becomes of it."""

    @abc.abstractmethod
    def routes(self) -> Routes | None:
        """Each route to try, with how long the others get to go first. None if all is well."""

    @abc.abstractmethod
    async def connect(self, route: Route) -> Link: ...

    @abc.abstractmethod
    def use(self, link: Link, route: Route) -> None: ...

    @abc.abstractmethod
    def wants(self, route: Route) -> bool:
        """Could a link on this route be used right now?"""

    @property
    def working_link(self) -> Link | None:
        """If there is one, only routes that outrank it are tried."""
        return None

    def backup_delay(self) -> float | None:
        """How long the preferred uplink gets to go first. None leaves the others alone."""
        return head_start(0.0)

    def is_urgent(self) -> bool:
        """Does somebody wait, so that rounds must stay frequent?"""
        return True

    def on_failure(self) -> None:  # noqa: B027
        """Every route has failed, and none is being tried just now."""


@dataclass(slots=True)
class _Attempt:
    task: "asyncio.Task[None]"
    starts_at: float


class Dialler:
    """Owns the attempts to reach one goal, and their backoff.

    A round starts an attempt on each route, and leaves earlier ones running. So a slow path gets
    all the time that it needs, and a path that has just healed does not wait for TCP's own
    retransmission timer. A narrow path gets one attempt at a time, and rests ever longer between
    those that come to nothing. Other paths take turns within a `DataBudget`.
    """

    def __init__(
        self,
        links: LinkManager,
        goal: Goal,
        *,
        background: bool = False,
        budget: DataBudget | None = None,
    ) -> None:
        """All `background` diallers share their limits, and can't hold up the others.

        Give a `budget` to go on where an earlier dialler stopped.
        """
        self.failures: dict[Route, str] = {}
        self.has_connected = False  # TCP has got through on some route, if no further.
        self._loop = asyncio.get_running_loop()
        self._links = links
        self._limit = links.background_dials if background else links.dials
        self._goal = goal
        self._background = background
        self._budget = budget or DataBudget(links.dial_slots)
        self._writes, self._events = (TokenBucket(HINT_RATE, HINT_BURST - 1) for _ in range(2))
        self._moves = links.monitor.address_update.moves  # The budget knows of these.
        self._backoff = Backoff()
        self._turn_at: float | None = 0.0  # The limit has given the next round this turn.
        self._timer = Timer(self._step)
        self._attempts: dict[Route, list[_Attempt]] = {}  # The oldest comes first.
        self._answers: dict[str, list[str]] = {}
        self._resolved: dict[str, list[str]] = {}  # These may add a name's last addresses.
        self._refused: set[Route] = set()  # Their last attempt was refused.
        self._proven: Route | None = None  # The right key last answered on this route.
        self._hold_down = HoldDown()
        self._fruitless: Counter[Route] = Counter()  # This counts narrow attempts since a success.
        self._spare: deque[tuple[Link, Route]] = deque()
        self._step_pending = False
        self._distrust_attempts = False

    def update(self) -> None:
        """The goal's routes or wants may have changed."""
        if not self._step_pending:
            self._step_pending = True
            self._loop.call_soon(self._step)

    def restart(self) -> None:
        """There is a new need, or news of the destination: start a round, and be quick again."""
        self.renew_budget()
        self.carry_on()

    def carry_on(self) -> None:
        """Like `restart`, but within the same budget, as after a link that did not last."""
        self._backoff, self._turn_at = Backoff(), 0.0
        self.update()

    def renew_budget(self) -> None:
        self._budget.renew()

    def retry_now(self) -> bool:
        """Say whether dials have slowed down. If so, try each route once, for a user who waits."""
        if is_slow := self._budget.is_limiting(now := self._loop.time()):
            self._budget.waive(now)
            self._backoff.due = now
            self.update()
        return is_slow

    def take_news(self) -> None:
        """Try each route once, and then carry on."""
        self._budget.waive(self._loop.time())
        self.carry_on()

    def hurry(self) -> None:
        """The network has changed, so even an attempt that has only just begun may be stale."""
        self._backoff, self._distrust_attempts = Backoff(), True
        if self._moves != (moves := self._links.monitor.address_update.moves):
            self._moves = moves
            self._budget.note_move(self._loop.time())
        self._take_hint(self._events)
        self.update()

    def reset_backoff(self) -> bool:
        """There has been a write. Return whether that has got a round past the budget."""
        self._backoff.reset(self._loop.time())
        self.update()
        return self._take_hint(self._writes)

    def succeeded(self, link: Link) -> None:
        """`link` is in use, whoever dialled it."""
        self._hold_down.note(self._loop.time(), on_backup=link.carrier.on_backup)
        if route := link.carrier.route:
            self._links.needs_proxy = route.proxy is not None
            self._budget.note_link(route)
        self.failures.clear()
        self._refused.clear()
        self._fruitless.clear()
        self._backoff.due = self._loop.time() + STALLED_AFTER

    def report(self, obstacle: Callable[[Route], str] = lambda route: "") -> list[str]:
        """What happened on each route. The caller may know the `obstacle` on a silent one."""
        silent = [route for route, attempts in self._attempts.items() if attempts]
        outcomes = {route: obstacle(route) or "no answer" for route in silent} | self.failures
        return [f"{route}: {outcome}" for route, outcome in outcomes.items()]

    def _take_hint(self, hints: TokenBucket) -> bool:
        now = self._loop.time()
        is_held = self._budget.is_limiting(now) and not self._budget.is_waived(now)
        if not (is_held and hints.try_take(now)):
            return False
        self._budget.waive(now)
        return True

    def _step(self) -> None:
        self._step_pending = False
        self._use_spares()
        routes = self._routes()
        for route in [route for route in self._attempts if route not in (routes or ())]:
            self.failures.pop(route, None)
            self._refused.discard(route)
            for attempt in self._attempts.pop(route):
                attempt.task.cancel()
        if routes is None:
            self._timer.cancel()
            while self._spare:
                self._spare.pop()[0].drop()
        elif wanted := {route: delay for route, delay in routes.items() if self._goal.wants(route)}:
            self._race(wanted)
            if self.failures and not any(self._attempts.values()):
                self._goal.on_failure()

    def _race(self, routes: Routes) -> None:
        now = self._loop.time()
        if now >= self._backoff.due and self._turn_at is None:
            self._turn_at = self._limit.next_round()
        new_round = now >= self._round_at
        for route in self._budget.in_turn(routes, now, self._proven):
            if route not in self._attempts or new_round:
                self._renew(route, routes[route], now)
        if new_round:
            self._distrust_attempts, self._turn_at = False, None
            jitter = self._links.host.jitter()
            self._backoff.schedule(now, urgent=self._goal.is_urgent(), jitter=jitter)
            self._backoff.due = min(self._backoff.due, self._budget.next_handshake(now))
        self._timer.set(self._round_at)

    @property
    def _round_at(self) -> float:
        return max(self._backoff.due, self._turn_at or 0.0)

    def _routes(self) -> dict[Route, float] | None:
        if (routes := self._goal.routes()) is None:
            return None
        lag = self._goal.backup_delay()
        routes = variants(routes, self._links, self._resolved, lag, self._refused)
        return {route: delay for route, delay in routes.items() if self._improves(route)}

    def _improves(self, route: Route) -> bool:
        if (link := self._goal.working_link) is None:
            return True
        if link.carrier.on_backup and self._loop.time() < self._hold_down.until:
            self._timer.set(self._hold_down.until)
            return False
        return route.rank < link.rank

    def _wants(self, route: Route) -> bool:
        return route in (self._routes() or ()) and self._goal.wants(route)

    def _renew(self, route: Route, delay: float, now: float) -> None:
        attempts = self._attempts.setdefault(route, [])
        if attempts:
            patience = 0 if self._distrust_attempts else STALLED_AFTER
            # A look-up runs in a thread, where cancelling it would free nothing.
            if now < attempts[-1].starts_at + patience or route.name or route.path.is_narrow:
                return
        absent_client = self._background and not self._goal.working_link
        if route.path.is_narrow or self._budget.take(route, now, absent_client=absent_client):
            if len(attempts) > 1:
                attempts.pop().task.cancel()
            self._start(route, delay, attempts)

    def _start(self, route: Route, delay: float, attempts: list[_Attempt]) -> None:
        self._refused.discard(route)
        if misses := self._fruitless[route]:
            delay += min(2 ** (misses - 1), LONGEST_REST)
        task = self._links.tasks.start(self._attempt(route, delay, attempts))
        attempts.append(_Attempt(task, self._loop.time() + delay))

    async def _attempt(self, route: Route, delay: float, attempts: list[_Attempt]) -> None:
        try:
            if delay:
                connections = self._links.connections
                await asyncio.sleep(delay)
                if route.interface and self._links.connections > connections:
                    await asyncio.sleep(delay)
                if route.interface and not self._wants(route):
                    return
            await self._follow(route)
        except (OSError, ProtocolError) as error:
            cause = describe(error)
            if isinstance(error, ProxyLoginError) and self.failures.get(route) != cause:
                log.warning("proxy refused the login", proxy=str(route.proxy), cause=cause)
            self.failures[route] = cause
            if getattr(error, "errno", None) == errno.ECONNREFUSED:
                self._refused.add(route)
            self._count_attempt(route)
            self.update()
        else:
            self.failures.pop(route, None)
            self._count_attempt(route)  # The peer may yet refuse.
            self._use_spares()
            self.update()
        finally:
            attempts[:] = [other for other in attempts if other.task is not asyncio.current_task()]

    async def _follow(self, route: Route) -> None:
        if route.path.is_narrow:  # It takes no descriptor, and keeps its own time.
            self._spare.append((await self._goal.connect(route), route))
            return
        with self._metered(route):
            async with self._limit.attempt():
                if route.name:
                    await self._look_up(route.name)
                else:
                    self._spare.append((await self._goal.connect(route), route))
                    self._proven = route
                    self._remember(route)

    @contextlib.contextmanager
    def _metered(self, route: Route) -> Iterator[None]:
        """Tell the budget what an attempt costs. Even one that gives a link may lead to nothing."""
        connections = 0

        def on_connection() -> None:
            nonlocal connections
            connections += 1
            self.has_connected = True
            self._budget.note(route, cost_of(route, connections))

        try:
            with self._links.observing(route, on_connection):
                yield
        except OSError as error:
            self._budget.note(route, cost_of(route, connections, error))
            raise

    async def _look_up(self, name: str) -> None:
        """If DNS is slow or broken, or its uplink is dead, the name's last addresses serve."""
        timer = self._loop.call_later(LOOK_UP_HEAD_START, self._add_last_ips, name)
        try:
            ips = (await self._links.host.resolve(name))[:MAX_CANDIDATES]
        except OSError:
            self._add_last_ips(name)
            raise
        finally:
            timer.cancel()
        self._resolved[name] = self._answers[name] = ips
        failed = {route.next_hop.host for route in self.failures if not route.path.is_narrow}
        if failed.issuperset(ips):  # A captive portal's DNS lies, and so do some routers'.
            self._add_last_ips(name)

    def _add_last_ips(self, name: str) -> None:
        ips = [*self._resolved.get(name, ()), *last_ips(self._links.host, name)]
        self._resolved[name] = list(dict.fromkeys(ips))
        self.update()

    def _remember(self, route: Route) -> None:
        """Only an answer that has led to the right key is kept."""
        used = replace(route, nat64=None).next_hop.host
        for name, ips in self._answers.items():
            if route.nat64 if name == IPV4_ONLY else used in ips:
                remember_ips(self._links.host, name, ips)

    def _count_attempt(self, route: Route) -> None:
        if route.path.is_narrow:
            self._fruitless[route] += 1

    def _use_spares(self) -> None:
        """A link that lost the race is kept until the winner's handshake has been answered."""
        for _ in range(len(self._spare)):
            link, route = self._spare.popleft()
            if link.error:
                continue
            if self._goal.wants(route) and self._improves(route):
                self._goal.use(link, route)
            elif route.path.is_narrow:
                link.drop()  # An unfinished handshake would keep the other end from dialling.
            else:
                self._spare.append((link, route))


async def dial_any(
    links: LinkManager,
    contacts: Sequence[Contact],
    codec: Codec,
    timeout: float,
    budget: DataBudget | None = None,
    *,
    once: bool = False,
) -> Link:
    """Give a link to whichever answers first, or raise `ConnectionError` with what was tried."""
    ids = {each.address: each.id for each in contacts if each.address}
    goal = _SingleLink(links, ids, codec, once=once)
    dialler = Dialler(links, goal, budget=budget)
    dialler.update()
    try:
        await asyncio.wait([goal.link], timeout=timeout)
        if not goal.link.done() or goal.link.cancelled():
            raise ConnectionError("; ".join(dialler.report()))
        return goal.link.result()
    finally:
        goal.link.cancel()
        dialler.update()


class _SingleLink(Goal):
    def __init__(
        self, links: LinkManager, ids: Mapping[Address, str], codec: Codec, *, once: bool
    ) -> None:
        self.link: asyncio.Future[Link] = asyncio.get_running_loop().create_future()
        self._links, self._ids, self._codec, self._once = links, ids, codec, once

    def routes(self) -> Routes | None:
        return None if self.link.done() else dict.fromkeys(map(Route, self._ids), 0.0)

    def wants(self, route: Route) -> bool:
        return not self.link.done()

    async def connect(self, route: Route) -> Link:
        return await self._links.dial(route, self._ids[route.named], self._codec)

    def use(self, link: Link, route: Route) -> None:
        self.link.set_result(link)

    def on_failure(self) -> None:
        if self._once:
            self.link.cancel()
