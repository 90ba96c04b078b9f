"""Trying each way to one id that an endpoint would race, and naming what the network needed."""

import asyncio
import contextlib
import dataclasses
import errno
from collections.abc import Awaitable, Callable, Iterable, Iterator

from mobistream.cli.doctor.checks import Check, Finding, Report, Verdict, label, report_checks
from mobistream.cli.doctor.probe import Probe
from mobistream.links.fallbacks import on_backups, through_proxy
from mobistream.links.link import Link
from mobistream.links.routes import Path, Route
from mobistream.protocol.addresses import LineAddress
from mobistream.system.proxy import ProxyError, ProxyLoginError

TIME_LIMIT = 3.5
BACKUP_DELAY = 1.0  # a backup uplink may be metered
HANDSHAKE_BYTES = 12_000  # on a serial line, with room for noise

Examine = Callable[[Route, Check], Awaitable[Link | None]]


class Search:
    """`examine` dials a route that needs no look-up, and gives the link if all is well."""

    def __init__(self, probe: Probe, dns_step: str, examine: Examine) -> None:
        self._probe, self._dns_step, self._examine = probe, dns_step, examine
        self._deadline = probe.deadline(TIME_LIMIT)
        self._checks: dict[Route, Check] = {}
        self._links: dict[Route, Link] = {}
        self._segment_sizes: dict[Route, int] = {}  # that a dial on the route has had to find
        self._reached = asyncio.Event()  # on the preferred uplink

    @property
    def links(self) -> dict[Route, Link]:
        """The best first."""
        return {route: self._links[route] for route in self._routes if route in self._links}

    async def run(self, routes: list[Route]) -> None:
        """A relay's route is the one that has reached its nameserver, and needs no fallback."""
        direct = {route: 0.0 for route in routes if not route.relay}
        await self._try_all([*routes, *through_proxy(direct, self._probe.links)])

    def report(self, report: Report) -> None:
        checks = [self._checks[route] for route in self._routes if self._matters(route)]
        report_checks(checks, report, one_works=bool(self._links))
        for condition, finding in self._conditions():
            if condition not in self._probe.named:
                self._probe.named.add(condition)
                report(finding)

    # Dialling

    async def _try_all(self, routes: Iterable[Route]) -> None:
        await asyncio.gather(*map(self._try, routes))

    async def _try(self, route: Route) -> None:
        if route in self._checks:
            return
        self._checks[route] = check = Check(self._deadline + _extra_time(route))
        if route.name:
            step = "proxy" if route.proxy else self._dns_step
            await self._try_all(map(route.at, await self._probe.resolve(route.name, check, step)))
        elif route.path.is_narrow:
            await self._dial(route, check)
        else:
            await asyncio.gather(self._dial_over_tcp(route, check), self._try_backups(route))

    async def _dial(self, route: Route, check: Check) -> None:
        if link := await self._examine(route, check):
            self._links[route] = link

    async def _dial_over_tcp(self, route: Route, check: Check) -> None:
        links = self._probe.links
        hop = links.hop_of(route)
        size_before = links.segments.size_for(hop)
        await self._dial(route, check)
        if route in self._links:
            if not route.interface:
                self._reached.set()
            if (size := links.segments.size_for(hop)) and size != size_before:
                self._segment_sizes[route] = size
        elif route.proxy and route not in links.connected:
            check.findings.clear()  # they blame the destination
            where = route if isinstance(check.error, ProxyError | TimeoutError) else route.proxy
            check.fail("proxy", where, self._cure_for_proxy(route, check.error))

    async def _try_backups(self, route: Route) -> None:
        backups = on_backups({route: 0.0}, self._probe.links, 0.0)
        if route.relay or route.interface or not backups:
            return
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._reached.wait(), BACKUP_DELAY)
        is_refused = getattr(self._checks[route].error, "errno", None) == errno.ECONNREFUSED
        if not (self._reached.is_set() or is_refused):
            await self._try_all(backups)

    # Reporting

    @property
    def _routes(self) -> list[Route]:
        return sorted(self._checks, key=lambda route: (route.rank, _detours(route)))

    def _matters(self, route: Route) -> bool:
        """A fallback is no news if a simpler way leads to the same place."""
        if route.proxy and route.name and not self._checks[route].error:
            return False
        return not any(
            _detours(other) < _detours(route) and _destination(other) == _destination(route)
            for other in self._links
        )

    def _conditions(self) -> Iterator[tuple[str, Finding]]:
        """What made the best route differ from a plain dial, each with a name for it."""
        if (best := next(iter(self.links), None)) is None or best.path is Path.SERIAL:
            return
        if best.interface and not best.relay and not self._reached.is_set():
            preferred = self._probe.links.monitor.interface_for(best.next_hop.host)
            error = self._checks[dataclasses.replace(best, interface=None)].error
            fails = "is silent towards" if isinstance(error, TimeoutError) else "does not lead to"
            outcome = f"{preferred} (preferred) {fails} {best.named}, and {best.interface} works"
            cure = f"endpoints use {best.interface} by themselves: check {preferred}'s network"
            yield "uplink", Finding(Verdict.WARN, "uplinks", outcome, cure)
        if all(route.proxy for route in self._links):
            outcome = f"only the proxy leads to {best.named}"
            yield "proxy needed", Finding(Verdict.OK, "proxy", outcome)
        elif failure := self._needless_proxy_failure():
            outcome = f"{failure.outcome}; this is harmless, as a dial without it works"
            yield "proxy stale", dataclasses.replace(failure, verdict=Verdict.WARN, outcome=outcome)
        for route, size in self._segment_sizes.items():
            outcome = (
                f"the path to {label(route)} drops large packets, "
                f"so TCP segments of {size} bytes are used"
            )
            cure = "endpoints do that by themselves; a lower MTU on the interface saves them a wait"
            yield f"segments of {size}", Finding(Verdict.WARN, "packet size", outcome, cure)

    def _needless_proxy_failure(self) -> Finding | None:
        proxied = [route for route in self._routes if route.proxy]
        if any(route in self._probe.links.connected for route in proxied):
            return None
        hidden = (self._checks[route] for route in proxied if not self._matters(route))
        return next((check.findings[-1] for check in hidden if check.error), None)

    def _cure_for_proxy(self, route: Route, error: Exception | None) -> str:
        setting = self._probe.links.proxies.variable or "--proxy"
        match error:
            case ProxyLoginError():
                return f"give the right login in {setting}, as SCHEME://USER:PASSWORD@HOST:PORT"
            case ProxyError():
                return (
                    f"check that the proxy speaks that scheme, reaches that host and allows port "
                    f"{route.address.port}; if it allows only 443, put a nameserver there to relay"
                )
            case TimeoutError():
                return f"the proxy or the host behind it is silent: check both, and {setting}"
            case _:
                return f"correct the proxy's scheme, host and port in {setting}, or remove it"


def _detours(route: Route) -> tuple[bool, bool]:
    return route.interface is not None, route.proxy is not None


def _destination(route: Route) -> object:
    return route.place if route.path.is_narrow else (route.named, route.instance)


def _extra_time(route: Route) -> float:
    """How much longer than elsewhere a handshake may take."""
    return HANDSHAKE_BYTES / route.place.rate if isinstance(route.place, LineAddress) else 0.0
