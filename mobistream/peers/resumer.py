"""Keeping one session on a link, and on the best path to its instance."""

from collections.abc import Mapping

from mobistream.links.link import Link
from mobistream.links.routes import BEST, Route
from mobistream.peers.candidates import Target
from mobistream.peers.driver import Driver
from mobistream.peers.finder import Finder, Network
from mobistream.peers.standby import Standby
from mobistream.protocol.frames import Dead, Ping, Query
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.session import Phase
from mobistream.system.instances import Origin


class Resumer(Finder):
    def __init__(self, driver: Driver, name: str, network: Network, *, standby: bool) -> None:
        target = Target(driver.peer_id, driver.instance)
        # Our clients dial us too, so dialling those that have vanished may take its time.
        super().__init__(target, name, network, background=not driver.initiator)
        self._driver = driver
        self._session = driver.session
        self._was_connected = True
        self._link: Link | None = None  # the last that had its handshake
        self._stalled: Link | None = None  # the last that went silent
        self._dialled: tuple[Link, Route] | None = None
        self.standby = Standby(driver, self, network.links, self._on_silence) if standby else None
        self._from_standby: Link | None = None  # the last that we resumed on
        self._peers_standby: Link | None = None

    def review(self) -> None:
        """The session's links have changed."""
        session, link = self._session, self._driver.link
        was_connected, self._was_connected = self._was_connected, not self.is_waiting
        if link and link is not self._link:
            self._on_new_link(link)
        if self._dialled and not session.is_dialling:
            if not link and isinstance(self._dialled[0].error, ConnectionAbortedError):
                self._links.segments.note_stall(self._dialled[0])  # we gave up on its answer
            self.dialler.failures[self._dialled[1]] = self._driver.problem
            self._dialled = None
        if was_connected and session.wants_link:
            self.dialler.restart()
            self._explain_soon()
        else:
            self.dialler.update()
        if session.phase is Phase.SILENT:
            if link and link is not self._stalled:
                self._links.segments.note_stall(link)
                self._stalled = link
            self._directory.probe()
        elif was_connected and session.wants_link and self._driver.streams:
            self._directory.retry_now()
            self._directory.check()
        if was_connected and self._peers_standby and session.wants_link:
            self._peers_standby.send([Ping()])
        if self.standby:
            if session.wants_link and session.phase is not Phase.PROBING:
                self._resume_on_standby()
            self.standby.review()

    def hold(self, link: Link) -> None:
        """The peer has a new standby link."""
        if self._peers_standby:
            self._peers_standby.drop()
        self._peers_standby = link

    def unhold(self, link: Link) -> None:
        if link is self._peers_standby:
            self._peers_standby = None

    def hurry(self) -> None:
        super().hurry()
        if self.standby:
            self.standby.dialler.hurry()

    def close(self) -> None:
        if self._peers_standby:
            self._peers_standby.drop()
        if self.standby:
            self.standby.close()
        super().close()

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
        if not link or link.rank == BEST or self._session.loss:
            return None
        return self.candidates.routes(with_others=False)

    @property
    def working_link(self) -> Link | None:
        return None if self.is_waiting else self._driver.link

    @property
    def round_trip(self) -> float:
        return self._session.round_trip.smoothed

    def wants(self, route: Route) -> bool:
        link = self._driver.link
        if self._session.wants_link or self._awaits_standby:
            return not (link and link.path is route.path and route.path.is_narrow)
        return bool(link and route.rank < link.rank and not self._session.is_dialling)

    def is_urgent(self) -> bool:
        if link := self.working_link:
            # A nameserver's link would tell us when the preferred uplink is back.
            alone = not self._directory.proven_links
            return link.path.is_narrow or (link.rank.dialled_on_backup and alone)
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

    @property
    def _awaits_standby(self) -> bool:
        """The standby link may have died with the other, so a fresh link takes its place."""
        return self._session.phase is Phase.RESUMING and self._session.link is self._from_standby

    def _on_silence(self) -> None:
        self._driver.cause = "silence"
        self._directory.probe()
        self._resume_on_standby()

    def _resume_on_standby(self) -> None:
        if link := self.standby and self.standby.take():
            self._from_standby = link
            self._driver.dialled(link)
            self.dialler.restart()

    async def _ask_other_instance(self, link: Link) -> None:
        """Many processes may share an identity. Only one on the same machine knows of a death."""
        instance = self._driver.instance
        link.send([Query((instance,))])
        if await link.receive() == Dead((instance,)):
            self._driver.give_up(Loss(Reason.RESTARTED, by_peer=True))
        elif not Origin.of(instance).shares_machine_with(Origin.of(link.peer_instance)):
            self.refusal = str(Loss(Reason.WRONG_INSTANCE, True, "two machines hold one id"))
            if self.is_waiting:  # the session may have ended while we asked
                self._explain_soon()
        raise ConnectionRefusedError(str(Loss(Reason.WRONG_INSTANCE, by_peer=True)))

    def _on_new_link(self, link: Link) -> None:
        route = self._dialled[1] if self._dialled and self._dialled[0] is link else None
        self._link, self._dialled = link, None if route else self._dialled
        self._driver.cause = ""
        self.candidates.reached(link.path, route)
        self.dialler.renew_budget()  # a better route may have come back too
        self.dialler.succeeded(link)
        self._end_wait()
        if self.standby:
            self.standby.dialler.restart()

    def _on_records(self) -> None:
        candidates = self.candidates
        before, others_before = candidates.listed, candidates.others
        candidates.reread()
        record = candidates.listed
        super()._on_records()
        if self.standby:
            self.standby.dialler.update()
        if candidates.others:
            self._directory.note_clones(self.target.id, self._name)
        if candidates.has_moved_since(before):
            self._driver.probe()  # even if its link looks alive
        if (link := self.working_link) and link.carrier.on_backup:
            self.dialler.restart()  # the nameserver's link may have found the way back
        if record and record.attached and (before is None or record.serial != before.serial):
            self.dialler.restart()
            self.dialler.hurry()
        elif candidates.others != others_before:
            self.dialler.restart()
        else:
            self.dialler.update()
