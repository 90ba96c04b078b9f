"""Keeping one session on a link, and on the best path to its instance."""

from collections.abc import Mapping

from mobistream.links.instances import Origin
from mobistream.links.link import Link
from mobistream.links.routes import Path, Route
from mobistream.peers.candidates import Target
from mobistream.peers.driver import Driver
from mobistream.peers.finder import Finder, Network
from mobistream.protocol.frames import Dead, Query
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.session import Phase


class Resumer(Finder):
    def __init__(self, driver: Driver, name: str, network: Network) -> None:
        target = Target(driver.peer_id, driver.instance)
        # Our clients dial us too, so dialling those that have vanished may take its time.
        super().__init__(target, name, network, background=not driver.initiator)
        self._driver = driver
        self._session = driver.session
        self._was_connected = True
        self._link: Link | None = None  # the last that had its handshake
        self._dialled: tuple[Link, Route] | None = None

    def review(self) -> None:
        """The session's links have changed."""
        session, link = self._session, self._driver.link
        was_connected, self._was_connected = self._was_connected, not self.is_waiting
        if link and link is not self._link:
            self._on_new_link(link)
        if self._dialled and not session.is_dialling:
            self.dialler.failures[self._dialled[1]] = self._driver.problem
            self._dialled = None
        if was_connected and session.wants_link:
            self.dialler.restart()
            self._explain_soon()
        else:
            self.dialler.update()
        if session.phase is Phase.SILENT:
            self._directory.probe()
        elif was_connected and session.wants_link and self._driver.streams:
            self._directory.check()

    def serves(self, target: Target) -> bool:
        """Is its instance known to serve that name, at any address that is given?"""
        candidates = self.candidates
        listed = candidates.listed.services if candidates.listed else ()
        return candidates.fits(target) and target.service in (*candidates.services, *listed)

    def note_service(self, service: str, *, served: bool) -> None:
        services = self.candidates.services
        if served != (service in services):
            services.symmetric_difference_update([service])
            self.candidates.reread()

    @property
    def is_waiting(self) -> bool:
        return self._session.phase not in (Phase.CONNECTED, Phase.CLOSED)

    def routes(self) -> Mapping[Route, float] | None:
        if self.is_waiting:
            return self.candidates.routes()
        link = self._driver.link
        if not link or link.path is Path.DIRECT or self._session.loss:
            return None
        routes = self.candidates.routes(with_others=False)
        return {route: delay for route, delay in routes.items() if route.path.beats(link.path)}

    def wants(self, route: Route) -> bool:
        link = self._driver.link
        if self._session.wants_link:
            return not (link and link.path is route.path and route.path.is_narrow)
        return bool(link and route.path.beats(link.path) and not self._session.is_dialling)

    def is_urgent(self) -> bool:
        if (link := self._driver.link) and not self.is_waiting:
            return link.path.is_narrow
        streams = self._driver.streams
        return any(stream.written > stream.delivered or not stream.accepted for stream in streams)

    async def connect(self, route: Route) -> Link:
        link = await super().connect(route)
        if link.peer_instance != self._driver.instance:
            with link.dropped_on_error():
                await self._ask_other_instance(link)
        return link

    def use(self, link: Link, route: Route) -> None:
        self._dialled = link, route
        self._driver.dialled(link)

    async def _ask_other_instance(self, link: Link) -> None:
        """Many processes may share an identity. Only one on the same machine knows of a death."""
        instance = self._driver.instance
        link.send([Query((instance,))])
        if await link.receive() == Dead((instance,)):
            self._driver.give_up(Loss(Reason.RESTARTED, by_peer=True))
        elif not Origin.of(instance).shares_machine_with(Origin.of(link.peer_instance)):
            self.refusal = str(Loss(Reason.WRONG_INSTANCE, True, "two machines hold one id"))
            self._explain_soon()
        raise ConnectionRefusedError(str(Loss(Reason.WRONG_INSTANCE, by_peer=True)))

    def _on_new_link(self, link: Link) -> None:
        route = self._dialled[1] if self._dialled and self._dialled[0] is link else None
        self._link, self._dialled = link, None if route else self._dialled
        self._driver.cause = ""
        self.candidates.reached(link.path, route)
        self.dialler.succeeded()
        self._end_wait()

    def _on_records(self) -> None:
        candidates = self.candidates
        before, others_before = candidates.listed, candidates.others
        candidates.reread()
        record = candidates.listed
        super()._on_records()
        if candidates.others:
            self._directory.note_clones(self.target.id, self._name)
        if candidates.has_moved_since(before):
            self._driver.probe()  # even if its link looks alive
        if record and record.attached and (before is None or record.serial != before.serial):
            self.dialler.restart()
            self.dialler.hurry()
        elif candidates.others != others_before:
            self.dialler.restart()
        elif record != before:
            self.dialler.update()
