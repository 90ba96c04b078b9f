"""Which of a peer's streams could use a new link, and on what path."""

from mobistream.links.routes import Path
from mobistream.peers.driver import Driver
from mobistream.protocol.lifecycle import State
from mobistream.protocol.resume import Phase

Drivers = dict[Driver, None]  # a set that keeps its order, so the longest waiting is first


class Needs:
    """Kept up stream by stream, as a peer may have thousands and the dialler asks often."""

    def __init__(self) -> None:
        self.unsettled: Drivers = {}  # without a trusted link
        self.lacking: Drivers = {}  # of those, with no handshake under way
        self.detoured: Drivers = {}  # with a trusted link, on less than the best path
        # Of the lacking and the detoured, the ones that a link on each path would help.
        self.takers: dict[Path, Drivers] = {path: {} for path in Path}
        self.needed_relay = False  # for the latest link that was trusted

    def __bool__(self) -> bool:
        return bool(self.unsettled or self.detoured)

    def review(self, driver: Driver) -> None:
        session = driver.session
        active = session.phase is Phase.ACTIVE
        if active:
            self.needed_relay = driver.path is Path.RELAY
        _keep(self.unsettled, driver, not active)
        _keep(self.lacking, driver, session.wants_link)
        _keep(self.detoured, driver, is_on_detour(driver) and not session.over)
        for path, takers in self.takers.items():
            _keep(takers, driver, self._would_help(driver, path))

    def forget(self, driver: Driver) -> None:
        for group in (self.unsettled, self.lacking, self.detoured, *self.takers.values()):
            group.pop(driver, None)

    def are_urgent(self) -> bool:
        cramped = any(driver.path and driver.path.is_narrow for driver in self.detoured)
        return cramped or any(
            driver.session.state is State.OPENING or (driver.undelivered and not driver.error)
            for driver in self.lacking
        )

    def neediest(self, path: Path) -> Driver:
        """Who gets a new link: a stream that has none goes before one that is on a detour."""
        takers = self.takers[path]
        return next((driver for driver in self.lacking if driver in takers), next(iter(takers)))

    def _would_help(self, driver: Driver, path: Path) -> bool:
        present = driver.path
        if driver in self.lacking:
            return not (path is present and path.is_narrow)
        return driver in self.detoured and present is not None and path.beats(present)


def is_on_detour(driver: Driver) -> bool:
    """Is its link trusted but not direct, with no handshake under way for a better one?"""
    session = driver.session
    active = session.phase is Phase.ACTIVE
    return active and driver.path is not Path.DIRECT and session.links.dialled is None


def _keep(group: Drivers, driver: Driver, belongs: bool) -> None:
    if belongs:
        group.setdefault(driver)
    else:
        group.pop(driver, None)
