"""One remote instance: the dialling that all our streams to it share, and when to step it up."""

import asyncio
from collections.abc import Mapping

from mobistream import log
from mobistream.core.addresses import Address, Whereabouts
from mobistream.core.frames import STREAM
from mobistream.core.lifecycle import State
from mobistream.core.line.address import LineAddress
from mobistream.core.reasons import Loss
from mobistream.core.resume import Phase
from mobistream.naming.directory import Directory
from mobistream.naming.messages import Relay
from mobistream.naming.relay import splice
from mobistream.net.alarm import Alarm
from mobistream.net.dialler import Dialler
from mobistream.net.link import Link
from mobistream.net.path import Path
from mobistream.net.presence import Presence
from mobistream.net.route import Route
from mobistream.streams.driver import Driver
from mobistream.streams.leads import Leads, Target
from mobistream.streams.needs import Needs, is_on_detour

EXPLAIN_AFTER = 1.0  # seconds of waiting, within which most causes pass by themselves


class Peer:
    def __init__(self, target: Target, name: str, presence: Presence, directory: Directory) -> None:
        self.target = target
        self.id = target.id
        self.name = name
        self.presence = presence
        self.leads = Leads(target, presence, directory)
        self.dialler = Dialler(presence, self)
        self.drivers: dict[Driver, Phase | None] = {}  # each with its phase when last reviewed
        self._directory = directory
        self._needs = Needs()
        self._explanation = Alarm(self._explain)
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
            self._directory.doubt()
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

    def told(self, whereabouts: Whereabouts, source: Address | None) -> None:
        if self.leads.told(whereabouts, source) and self._needs:
            self.dialler.update()

    def report(self) -> list[str]:
        """What was tried, and what happened."""
        return self.dialler.report() + self._directory.report(self.id, self.target.service)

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
                driver.doubt()  # even if its link looks alive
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
        if isinstance(route.place, LineAddress):
            return await self.presence.dial_line(route.place, self.id)
        if route.relay and route.instance:
            request = Relay(self.id, route.instance)
            return await splice(self.presence, route.relay, route.address, request)
        return await self.presence.dial(route.address, self.id, STREAM)

    def use(self, link: Link, route: Route) -> None:
        self._needs.neediest(route.path).dialled(link, route)
