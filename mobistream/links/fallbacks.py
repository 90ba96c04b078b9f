"""The other ways to a destination, through a proxy or on a backup uplink, and coming back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

from mobistream.links.manager import LinkManager
from mobistream.links.routes import Route

PROXY_DELAY = 0.25
UNKNOWN_ROUND_TRIP = 0.3
FIRST_HOLD, LONGEST_HOLD = 2.0, 60.0

Routes = Mapping[Route, float]  # each with how long the others get to go first


def variants(
    routes: Routes,
    links: LinkManager,
    resolved: Mapping[str, Sequence[str]],
    backup_delay: float | None,
    answered: Collection[Route],
) -> dict[Route, float]:
    """Each route as it is, through the proxy, at its name's IP addresses, and on backup uplinks.

    A `backup_delay` of None leaves the backup uplinks alone.
    """
    every = {**routes, **through_proxy(routes, links)}
    every |= {
        route.at(ip): delay
        for route, delay in every.items()
        for ip in resolved.get(route.name or "", ())
    }
    if backup_delay is not None:
        every |= on_backups(every, links, backup_delay, answered)
    return every


def through_proxy(routes: Routes, links: LinkManager) -> dict[Route, float]:
    lag = 0.0 if links.needs_proxy else PROXY_DELAY
    return {
        replace(route, place=route.named, looked_up=None, proxy=proxy): delay + lag
        for route, delay in (routes.items() if links.proxies.proxy else ())
        if not route.path.is_narrow and (proxy := links.proxies.proxy_for(route.named))
    }


def on_backups(
    routes: Routes, links: LinkManager, lag: float, answered: Collection[Route] = ()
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
