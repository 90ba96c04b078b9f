"""What `doctor`'s checks work with: findings, and a search of every route to one id.

An endpoint races the variants of its routes, and stops at the first link. A search takes the same
variants, but tries each of them once and to the end, so that it can say what became of each.
"""

import abc
import asyncio
import contextlib
import enum
import errno
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from mobistream.discovery.lan import Lan
from mobistream.errors import describe
from mobistream.links.cache import last_ips
from mobistream.links.dialler import Routes, variants
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.routes import Path, Route
from mobistream.protocol.addresses import MAX_CANDIDATES, LineAddress
from mobistream.protocol.codec import ProtocolError
from mobistream.serial.lines import Lines
from mobistream.system.proxy import ProxyError, ProxyLoginError

TIME_LIMIT = 3.5
TIME_FOR_LAST_IPS = 2.0  # A look-up that hangs must leave time to dial them.
BACKUP_DELAY = 1.0  # A backup uplink may be metered, so the preferred one goes first.
HANDSHAKE_BYTES = 12_000  # This leaves room for noise on a serial line.


class Verdict(enum.StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"
    SKIP = "skip"


@dataclass(frozen=True)
class Finding:
    """One line of the report. Its outcome may contain text from another machine."""

    verdict: Verdict
    step: str
    outcome: str
    cure: str = ""


Report = Callable[[Finding], None]

ok = functools.partial(Finding, Verdict.OK)
warn = functools.partial(Finding, Verdict.WARN)
fail = functools.partial(Finding, Verdict.FAIL)
skip = functools.partial(Finding, Verdict.SKIP)


def failure(step: str, where: object, error: Exception, cure: str) -> Finding:
    cause = "no answer" if isinstance(error, TimeoutError) else describe(error)
    return fail(step, f"{where}: {cause}", cure)


def report_alternatives(findings: Iterable[Finding], report: Report, *, one_works: bool) -> None:
    """If one of the alternatives works, the others' failures are only warnings."""
    for finding in dict.fromkeys(findings):
        if one_works and finding.verdict is Verdict.FAIL:
            # Most routes are expected to fail, but a proxy was set in order to work.
            cure = finding.cure if finding.step == "proxy" else ""
            finding = warn(finding.step, finding.outcome, cure)
        report(finding)


def label(route: Route) -> str:
    """Name a route for a finding whose step already says whether it is a relay."""
    return str(replace(route, relay=None))


def time_from_now(seconds: float) -> float:
    return asyncio.get_running_loop().time() + seconds


async def look_up(
    links: LinkManager, name: str, step: str, deadline: float
) -> tuple[list[str], Finding]:
    try:
        async with asyncio.timeout_at(deadline):
            ips = (await links.host.resolve(name))[:MAX_CANDIDATES]
    except OSError as error:
        return [], failure(step, name, error, "check the name's spelling, and this machine's DNS")
    return ips, ok(step, f"{name} is {', '.join(ips)}")


class Probe:
    """Owns the links of all searches. It neither listens nor publishes, so it leaves no trace."""

    def __init__(self, links: LinkManager) -> None:
        self.links = links
        self.lines = Lines(links)
        self.lan: Lan | None = None
        self.reported_conditions: set[str] = set()
        self._cleanup = contextlib.ExitStack()

    def own(self, link: Link) -> Link:
        """Drop `link` when the probe closes."""
        self._cleanup.callback(link.drop)
        return link

    async def aclose(self) -> None:
        self._cleanup.close()
        if self.lan:
            self.lan.close()
        await self.links.aclose()
        await self.lines.aclose()


class Search(abc.ABC):
    """Owns the attempts to reach one id. A subclass makes each link, and words its outcome."""

    def __init__(self, probe: Probe, routes: list[Route], dns_step: str) -> None:
        self.probe = probe
        self.errors: dict[Route, Exception] = {}
        # On these routes TCP got through, so any error came later.
        self.connected: set[Route] = set()
        self._given, self._dns_step = routes, dns_step
        self._deadline = time_from_now(TIME_LIMIT)
        self._started: set[Route] = set()
        self._findings: dict[Route, list[Finding]] = {}
        self._links: dict[Route, Link] = {}
        self._resolved: dict[str, list[str]] = {}
        self._smaller_segments: dict[Route, int] = {}
        self._reached_on_preferred = asyncio.Event()

    @abc.abstractmethod
    async def connect(self, route: Route) -> Link:
        """Dial a route that needs no look-up."""

    @abc.abstractmethod
    def describe(self, route: Route) -> Iterator[Finding]:
        """Say what became of `connect`."""

    @property
    def links(self) -> dict[Route, Link]:
        """The links that were made, with the best first."""
        return {route: self._links[route] for route in self._tried if route in self._links}

    async def run(self) -> None:
        """Try each variant that is new. A look-up gives more of them, and so calls this again."""
        new = [route for route in self._variants() if route not in self._started]
        self._started.update(new)
        await asyncio.gather(*map(self._try, new))

    def report(self, report: Report) -> None:
        routes = filter(self._matters, self._tried)
        findings = (finding for route in routes for finding in self._findings[route])
        report_alternatives(findings, report, one_works=bool(self._links))
        for condition, finding in self._conditions():
            if condition not in self.probe.reported_conditions:
                self.probe.reported_conditions.add(condition)
                report(finding)

    def _variants(self) -> Routes:
        """A relay's route is the one that has reached its nameserver, and needs no variants."""
        direct = {route: 0.0 for route in self._given if not route.relay}
        lag = None if self._reached_on_preferred.is_set() else BACKUP_DELAY
        refused = [route for route, error in self.errors.items() if _is_refusal(error)]
        return dict.fromkeys(self._given, 0.0) | variants(
            direct, self.probe.links, self._resolved, lag, refused
        )

    async def _try(self, route: Route) -> None:
        if route.interface and not route.relay:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._reached_on_preferred.wait(), BACKUP_DELAY)
            if route not in self._variants():
                return
        self._findings[route] = findings = []
        if name := route.name:
            step = "NAT64" if route.nat64 else "proxy" if route.proxy else self._dns_step
            last = last_ips(self.probe.links.host, name)
            deadline = self._deadline - (TIME_FOR_LAST_IPS if last else 0)
            ips, finding = await look_up(self.probe.links, name, step, deadline)
            findings.append(finding)
            self._resolved[name] = ips or last
            if last and not ips:
                findings.append(ok(step, f"{name} was last at {', '.join(last)}"))
            await self.run()
            return
        try:
            await self._dial(route)
        except (OSError, ProtocolError) as error:
            self.errors[route] = error
        is_proxy_at_fault = route.proxy and route not in self.connected
        findings += [self._proxy_failure(route)] if is_proxy_at_fault else self.describe(route)

    async def _dial(self, route: Route) -> None:
        if isinstance(route.place, LineAddress):
            async with asyncio.timeout_at(self._deadline + HANDSHAKE_BYTES / route.place.rate):
                self._links[route] = await self.connect(route)
            return
        links = self.probe.links
        size_before = links.segments.size_for(hop := links.hop_of(route))
        with links.observing(route, lambda: self.connected.add(route)):
            async with asyncio.timeout_at(self._deadline):
                self._links[route] = await self.connect(route)
        if not route.interface:
            self._reached_on_preferred.set()
        if (size := links.segments.size_for(hop)) and size != size_before:
            self._smaller_segments[route] = size

    @property
    def _tried(self) -> list[Route]:
        return sorted(self._findings, key=lambda route: (route.rank, _detours(route)))

    def _matters(self, route: Route) -> bool:
        """A variant is no news if a simpler way leads to the same place."""
        if route.proxy and self._resolved.get(route.name or ""):
            return False
        return not any(
            _detours(other) < _detours(route) and _destination(other) == _destination(route)
            for other in self._links
        )

    def _conditions(self) -> Iterator[tuple[str, Finding]]:
        """Say what made the best route differ from a plain dial, with a name for each cause."""
        if (best := next(iter(self.links), None)) is None or best.path is Path.SERIAL:
            return
        if best.interface and not best.relay and not self._reached_on_preferred.is_set():
            preferred = self.probe.links.monitor.interface_for(best.next_hop.host)
            error = self.errors.get(replace(best, interface=None))
            fails = "is silent towards" if isinstance(error, TimeoutError) else "does not lead to"
            outcome = f"{preferred} (preferred) {fails} {best.named}, and {best.interface} works"
            cure = f"endpoints use {best.interface} by themselves: check {preferred}'s network"
            yield "uplink", warn("uplinks", outcome, cure)
        if all(route.proxy for route in self._links):
            yield "proxy needed", ok("proxy", f"only the proxy leads to {best.named}")
        elif needless := self._needless_proxy_failure():
            outcome = f"{needless.outcome}; this is harmless, as a dial without it works"
            yield "proxy stale", warn("proxy", outcome, needless.cure)
        for route, size in self._smaller_segments.items():
            outcome = (
                f"the path to {label(route)} drops large packets, "
                f"so TCP segments of {size} bytes are used"
            )
            cure = "endpoints do that by themselves; a lower MTU on the interface saves them a wait"
            yield f"segments of {size}", warn("packet size", outcome, cure)

    def _needless_proxy_failure(self) -> Finding | None:
        if any(route.proxy for route in self.connected):
            return None
        hidden = (self._findings[r][-1] for r in self._tried if r.proxy and not self._matters(r))
        return next((finding for finding in hidden if finding.verdict is Verdict.FAIL), None)

    def _proxy_failure(self, route: Route) -> Finding:
        setting = self.probe.links.proxies.variable or "--proxy"
        match error := self.errors[route]:
            case ProxyLoginError():
                cure = f"give the right login in {setting}, as SCHEME://USER:PASSWORD@HOST:PORT"
            case ProxyError():
                cure = (
                    f"check that the proxy speaks that scheme, reaches that host and allows port "
                    f"{route.address.port}; if it allows only 443, put a nameserver there to relay"
                )
            case TimeoutError():
                cure = f"the proxy or the host behind it is silent: check both, and {setting}"
            case _:
                cure = f"correct the proxy's scheme, host and port in {setting}, or remove it"
        where = route if isinstance(error, ProxyError | TimeoutError) else route.proxy
        return failure("proxy", where, error, cure)


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno == errno.ECONNREFUSED


def _detours(route: Route) -> tuple[bool, bool]:
    return route.interface is not None, route.proxy is not None


def _destination(route: Route) -> object:
    return route.place if route.path.is_narrow else (route.named, route.instance)
