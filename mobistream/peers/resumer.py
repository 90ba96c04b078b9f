"""Keeping one session on a link, and on the best path to its instance."""

from mobistream.driver import Activity, Driver, DriverEvent
from mobistream.links.dialler import Routes
from mobistream.links.link import Link
from mobistream.links.monitor import NetworkEvent
from mobistream.links.routes import BEST, Route
from mobistream.peers.finder import Finder, Target, Ways
from mobistream.peers.punch import Puncher
from mobistream.peers.standby import StandbyHolder, StandbyKeeper
from mobistream.peers.watchdog import Watchdog
from mobistream.protocol.addresses import AddressUpdate
from mobistream.protocol.connection import Use
from mobistream.protocol.frames import Dead, Punch, Query
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.session import ABSENT, Dropped, Interrupted, Phase, Resumed
from mobistream.system.instances import Origin


class Resumer(Finder):
    """Owns the dialling for one session, its watchdog, and both ends' standby links."""

    def __init__(self, driver: Driver, name: str, ways: Ways, *, standby: bool) -> None:
        target = Target(driver.peer_id, driver.instance)
        # Our clients dial us too, so dialling those that have vanished may take its time.
        super().__init__(target, name, ways, background=not driver.initiator)
        self._driver, self._session = driver, driver.session
        self._dialled: tuple[Link, Route] | None = None
        self._watchdog = Watchdog(driver, self._on_silence)
        self._standby = StandbyKeeper(driver, self, ways.links, self._watchdog) if standby else None
        self._puncher = Puncher(driver, ways.links, ways.punches, self._on_punched)
        self._last_from_standby: Link | None = None
        self.peers_standby = StandbyHolder(driver, ways.links.tasks)
        if driver.link:
            self._on_new_link(driver.link)

    def on_event(self, event: DriverEvent) -> None:
        match event:
            case Activity.TRAFFIC:
                self._watchdog.on_traffic()
            case Phase.CONNECTED:
                self._watchdog.on_connected()
            case Resumed(link):
                self._on_new_link(link)
            case Dropped(link) if self._dialled and link is self._dialled[0]:
                self._on_dial_failed(*self._dialled)
            case Interrupted():
                self._on_interrupted()
            case Phase.SILENT if self._driver.link:
                self._links.segments.note_stall(self._driver.link)
                self._directory.probe()
            case Activity.WROTE if not self._driver.period.connected:
                if self.dialler.reset_backoff():
                    self._directory.retry_now()
            case AddressUpdate() if self._driver.link:
                self.candidates.told(event, self._driver.link.remote)
        if isinstance(event, Phase) and self._session.wants_link:
            self._ask_lan()
        elif event is Phase.CONNECTED:
            self._leave_lan()
        if isinstance(event, Resumed | Dropped | Phase | AddressUpdate):
            self.dialler.update()
        if isinstance(event, Resumed | Dropped | Use | Punch):
            self._puncher.on_event(event)
        if self._standby:
            self._standby.on_event(event)
            if event in ABSENT:
                self._driver.loop.call_soon(self._resume_if_absent)

    def on_network_event(self, event: NetworkEvent) -> None:
        super().on_network_event(event)
        if self._standby and event is NetworkEvent.CHANGED:
            self._standby.dialler.hurry()

    def close(self) -> None:
        self.peers_standby.close()
        if self._standby:
            self._standby.close()
        self._watchdog.stop()
        self._puncher.close()
        super().close()

    @property
    def is_waiting(self) -> bool:
        return self._session.phase not in (Phase.CONNECTED, Phase.CLOSED)

    def routes(self) -> Routes | None:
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
        streams = self._driver.connection.streams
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
        session = self._session
        return session.phase is Phase.RESUMING and session.link is self._last_from_standby

    def _on_punched(self, link: Link, route: Route) -> None:
        if link.peer_instance == self._driver.instance and self.wants(route):
            self.use(link, route)
        else:
            link.drop()

    def _on_silence(self) -> None:
        driver = self._driver
        driver.link_error = "silence"
        if driver.standby:
            self._directory.probe()
            self._resume_on_standby()
        elif driver.link:
            self._links.segments.note_stall(driver.link)
            driver.probe()

    def _resume_if_absent(self) -> None:
        if self._session.wants_link and self._session.phase in ABSENT:
            self._resume_on_standby()

    def _resume_on_standby(self) -> None:
        if link := self._standby and self._standby.take():
            self._last_from_standby = link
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
            if self.is_waiting:  # The session may have ended while we asked.
                self._explain_soon()
        raise ConnectionRefusedError(str(Loss(Reason.WRONG_INSTANCE, by_peer=True)))

    def _on_new_link(self, link: Link) -> None:
        route = None
        if self._dialled and self._dialled[0] is link:
            route, self._dialled = self._dialled[1], None
        self.candidates.reached(link, route)
        # A better route may have come back too.
        self.dialler.renew_budget()
        self.dialler.succeeded(link)
        self.dialler.update()
        self._end_wait()

    def _on_dial_failed(self, link: Link, route: Route) -> None:
        we_gave_up = isinstance(link.error, ConnectionAbortedError)
        if we_gave_up and not self._driver.link:
            self._links.segments.note_stall(link)
        self.dialler.failures[route], self._dialled = self._driver.problem, None

    def _on_interrupted(self) -> None:
        self.dialler.restart()
        self._explain_soon()
        if self._session.phase is not Phase.SILENT and self._driver.connection.streams:
            self._directory.retry_now()
            self._directory.check()
        self.peers_standby.ping()

    def _on_records(self) -> None:
        candidates = self.candidates
        before, others_before = candidates.listed, candidates.others
        super()._on_records()
        record = candidates.listed
        if self._standby:
            self._standby.dialler.update()
        if candidates.others:
            self._directory.note_clones(self.target.id, self._name)
        if candidates.has_moved_since(before):
            self._driver.probe()  # Its link may still look alive.
        if (link := self.working_link) and link.carrier.on_backup:
            self.dialler.restart()  # The nameserver's link may have found the way back.
        if record and record.attached and (before is None or record.serial != before.serial):
            self.dialler.restart()
            self.dialler.hurry()
        elif candidates.others != others_before:
            self.dialler.restart()
        else:
            self.dialler.update()
