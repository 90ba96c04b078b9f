"""One remote instance: the dialling that all our streams to it share, and when to step it up."""

import asyncio
from collections.abc import Mapping

from mobistream import log
from mobistream.discovery.directory import Directory
from mobistream.links.dialler import Dialler
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.routes import Path, Route
from mobistream.links.tasks import Timer
from mobistream.peers.candidates import Candidates, Target
from mobistream.peers.driver import Driver
from mobistream.peers.finder import follow
from mobistream.peers.needs import Needs, is_on_detour
from mobistream.protocol.addresses import Address, AddressUpdate
from mobistream.protocol.lifecycle import State
from mobistream.protocol.reasons import Loss
from mobistream.protocol.resume import Phase
from mobistream.serial.lines import Lines

EXPLAIN_AFTER = 1.0  # seconds of waiting, within which most causes pass by themselves


class Peer:
    def __init__(
        self, target: Target, name: str, links: LinkManager, lines: Lines, directory: Directory
    ) -> None:
        self.target = target
        self.id = target.id
        self.name = name
        self.links = links
        self.leads = Candidates(target, lines, directory)
        self._lines = lines
        self.dialler = Dialler(links, self)
        self.drivers: dict[Driver, Phase | None] = {}  # each with its phase when last reviewed
        self._directory = directory
        self._needs = Needs()
        self._explanation = Timer(self._explain)
        self._refusal = ""  # the latest, of those that are tried again
        self._explained: set[str] = set()  # during this wait
        directory.watch(self.id, self._on_records)
        self.leads.reread_record()

    def join(self, driver: Driver) -> None:
        self.drivers[driver] = None
        if driver.session.terms.initiator:
            self.leads.opened(driver.session.terms.service)

    def leave(self, driver: Driver) -> None:
        self.drivers.pop(driver, None)
        self._needs.forget(driver)
        self.dialler.update()
        if not self.drivers:
            self._explanation.cancel()
            self._directory.unwatch(self.id, self._on_records)

    def review(self, driver: Driver) -> None:
        """A stream's state or links have changed."""
        if driver not in self.drivers:
            return
        session = driver.session
        was, was_detoured = self.drivers[driver], driver in self._needs.detoured
        self.drivers[driver] = session.phase
        self._needs.review(driver)
        if session.wants_link and was in (None, Phase.ACTIVE):
            self.dialler.restart()
            self._explain_soon()
        elif was is not Phase.ACTIVE or was_detoured or is_on_detour(driver):
            self.dialler.update()
        if session.liveness.silent and session.links.current:
            self._directory.probe()
        elif session.wants_link and was is Phase.ACTIVE and session.state is not State.TIME_WAIT:
            self._directory.check()

    def reached(self, route: Route) -> None:
        self.leads.reached(route)
        self.dialler.succeeded(route)
        self._refusal = ""
        self._explained.clear()

    def refused(self, route: Route, loss: Loss) -> None:
        self._refusal = self.dialler.failures[route] = str(loss)
        log.debug("attempt refused", peer=self.name, cause=self._refusal)
        if self._refusal not in self._explained:
            self._explain_soon()

    def told(self, address_update: AddressUpdate, source: Address | None) -> None:
        if self.leads.told(address_update, source) and self._needs:
            self.dialler.update()

    def report(self) -> list[str]:
        """What was tried, and what happened."""
        return self.dialler.report(self._lines.problem) + self._directory.report(
            self.id, self.target.service
        )

    def _explain_soon(self) -> None:
        self._explanation.set(asyncio.get_running_loop().time() + EXPLAIN_AFTER)

    def _explain(self) -> None:
        """Log, once each, the answers that keep a stream waiting. Mere silence is no news."""
        if not self._needs.unsettled:
            return
        causes = self._directory.report(self.id, self.target.service, only_answers=True)
        for cause in filter(None, [self._refusal, *causes]):
            if cause not in self._explained:
                self._explained.add(cause)
                log.warning("waiting for peer", peer=self.name, cause=cause)

    def _on_records(self) -> None:
        if self._needs.unsettled:
            self._explain_soon()
        if self.leads.serves_us():
            self._directory.note_clones(self.id, self.name)
        before = self.leads.listed
        self.leads.reread_record()
        record = self.leads.listed
        if self.leads.has_moved_since(before):
            for driver in list(self.drivers):
                driver.probe()  # even if its link looks alive
        if record and record.attached and (before is None or record.serial != before.serial):
            self.dialler.hurry()
        elif self.leads.other_servers():
            self.dialler.restart()
        else:
            self.dialler.update()

    # The dialler's goal

    def routes(self) -> Mapping[Route, float] | None:
        return self.leads.routes(self._needs) if self._needs else None

    def demand(self, route: Route | None = None) -> int:
        return len(self._needs.takers[route.path if route else Path.DIRECT])

    def is_urgent(self) -> bool:
        return self._needs.are_urgent()

    async def connect(self, route: Route) -> Link:
        return await follow(route, self.id, self.links, self._lines)

    def use(self, link: Link, route: Route) -> None:
        self._needs.neediest(route.path).dialled(link, route)
