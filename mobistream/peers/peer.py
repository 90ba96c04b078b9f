"""One identity: our sessions with its instances, and the streams that are being opened to it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from mobistream.ids import short
from mobistream.links.link import Link
from mobistream.links.routes import Route
from mobistream.peers.candidates import Target
from mobistream.peers.channel import Channel
from mobistream.peers.driver import Driver
from mobistream.peers.finder import Network
from mobistream.peers.inquiry import Inquiry
from mobistream.peers.opener import Opener
from mobistream.peers.resumer import Resumer
from mobistream.protocol.addresses import AddressUpdate
from mobistream.protocol.checkpoints import largest_window
from mobistream.protocol.frames import ROSTER, Dead, Notice, Query, RosterNotice
from mobistream.protocol.mux_frames import Open
from mobistream.protocol.parameters import Parameters
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.session import Phase
from mobistream.protocol.windows import Budget, Share, Window
from mobistream.saved import SavedDriver
from mobistream.settings import Settings


class RosterExchange(Protocol):
    def on_links_changed(self, driver: Driver) -> None: ...

    def on_notice(self, driver: Driver, notice: RosterNotice) -> bool:
        """Return whether that has given the peer entries."""


@dataclass(frozen=True)
class Environment:
    """What all of an endpoint's peers share."""

    network: Network
    settings: Settings
    budget: Budget
    on_open: Callable[["Peer", Driver, int, Open], None]
    on_change: Callable[["Peer", Driver | None], None]
    why_refused: Callable[[str, str], str]  # given an id and a service
    name_of: Callable[[str], str]
    exchange: RosterExchange | None


class Peer:
    def __init__(self, id: str, environment: Environment) -> None:
        self.id, self._name = id, short(id)
        self.share = Share(environment.budget)
        self.resumers: dict[Driver, Resumer | None] = {}  # a stranger's session is not resumed
        self.openers: dict[Target, Opener] = {}
        self._environment = environment
        self._network, self._links = environment.network, environment.network.links
        self._inquiry = Inquiry()

    @property
    def name(self) -> str:
        """It follows a rename, and outlasts a removal."""
        if (name := self._environment.name_of(self.id)) != short(self.id):
            self._name = name
        return self._name

    def window(self, size: int, ceiling: int | None = None) -> Window:
        max_window, now = self._environment.settings.max_window, asyncio.get_running_loop().time()
        return Window.create(size, min(ceiling or max_window, max_window), self.share, now)

    def add_session(self, instance: bytes, id: bytes, wrap: int, *, initiator: bool) -> Driver:
        settings = self._environment.settings
        known = (ROSTER,) if self._environment.exchange else ()
        parameters = Parameters(id, initiator, wrap, settings.patience, settings.heartbeat, known)
        # A checkpoint frees bytes a round trip later than a stream's reader can.
        window = self.window(2 * settings.window, largest_window(wrap))
        self.resumers[driver := Driver(self.id, instance, parameters, window, self)] = None
        return driver

    def save(self, driver: Driver) -> SavedDriver:
        resumer = self.resumers[driver]
        candidates = resumer.candidates.save() if resumer else None
        return SavedDriver(self.id, driver.instance, *driver.save(), candidates)

    def add_saved(self, saved: SavedDriver) -> Driver:
        """The caller goes on to give the driver its streams, and then to `carry_on`."""
        session = saved.session
        driver = self.add_session(
            saved.instance, session.id, session.wrap, initiator=session.initiator
        )
        if saved.candidates:
            driver.trusted = True
            self._resumer(driver).candidates.restore(saved.candidates)
        driver.restore(session)
        return driver

    def open(self, target: Target, channel: Channel, on_answer: Callable[[], None]) -> Opener:
        if target not in self.openers:
            self.openers[target] = Opener(target, self.name, self._network, self)
        (opener := self.openers[target]).add(channel, on_answer)
        return opener

    # What openers ask

    def fitting(self, target: Target) -> list[Driver]:
        """Rule 11. If both ends started a session at once, both prefer the lower instance's."""
        fitting = [
            driver
            for driver, resumer in self.resumers.items()
            if resumer and not driver.session.loss and resumer.serves(target)
        ]
        own = self._links.instance
        return sorted(fitting, key=lambda driver: driver.initiator != (own <= driver.instance))

    def connect(self, link: Link, route: Route, opener: Opener) -> None:
        known = (
            driver
            for driver, resumer in self.resumers.items()
            if resumer and driver.instance == link.peer_instance and not driver.session.loss
            if driver.takes_streams or driver.session.wants_link
        )
        wrap, token = self._environment.settings.wrap, self._links.host.token
        driver = next(known, None) or self.add_session(
            link.peer_instance, token(), wrap, initiator=True
        )
        resumer = self._resumer(driver)
        resumer.candidates.add_given(opener.target)
        if driver.takes_streams:
            link.drop()
        else:
            resumer.use(link, route)
        opener.found(route, driver)

    def served(self, driver: Driver, service: str, *, served: bool) -> None:
        if resumer := self.resumers.get(driver):
            resumer.note_service(service, served=served)

    def dismiss(self, opener: Opener) -> None:
        del self.openers[opener.target]
        opener.close()
        self._environment.on_change(self, None)

    # What drivers report

    @property
    def address_update(self) -> AddressUpdate:
        return self._links.monitor.address_update

    def refusal(self, service: str) -> Loss:
        return Loss(Reason.NOT_ALLOWED, False, self._environment.why_refused(self.id, service))

    def review(self, driver: Driver) -> None:
        if driver not in self.resumers:
            return
        if driver.session.phase is Phase.CLOSED:
            self._remove(driver)
        else:
            self._inquiry.review(driver)
            if driver.trusted:
                self._resumer(driver).review()
        if exchange := self._environment.exchange:
            exchange.on_links_changed(driver)
        self._environment.on_change(self, driver)
        for opener in list(self.openers.values()):
            opener.place()

    def on_write_in_outage(self, driver: Driver) -> None:
        if resumer := self.resumers.get(driver):
            resumer.on_write()

    def on_open(self, driver: Driver, number: int, request: Open) -> None:
        self._environment.on_open(self, driver, number, request)

    def on_notice(self, driver: Driver, notice: Notice) -> None:
        match notice:
            case AddressUpdate() if (resumer := self.resumers.get(driver)) and driver.link:
                resumer.candidates.told(notice, driver.link.remote)
                resumer.dialler.update()
            case Query(instances):
                driver.notify(Dead(dead := tuple(filter(self._links.is_dead, instances))))
                if dead:
                    self._on_told_news(driver)
            case Dead(instances):
                self._inquiry.on_dead(driver, set(instances))
            case _ if isinstance(notice, RosterNotice) and self._environment.exchange:
                if self._environment.exchange.on_notice(driver, notice):
                    self._on_told_news(driver)

    def _on_told_news(self, driver: Driver) -> None:
        for opener in self.openers.values():
            opener.on_told_news(driver)

    def _resumer(self, driver: Driver) -> Resumer:
        standby = self._environment.settings.standby
        resumer = self.resumers[driver] or Resumer(
            driver, self.name, self._network, standby=standby
        )
        self.resumers[driver] = resumer
        return resumer

    def _remove(self, driver: Driver) -> None:
        self._inquiry.remove(driver)
        if resumer := self.resumers.pop(driver):
            resumer.close()
