"""Finding a link to a peer: where it may be, which routes go first, and why the wait goes on."""

import abc
import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

from mobistream import log
from mobistream.discovery.directory import Directory
from mobistream.discovery.lan import Lan, LanSearch
from mobistream.discovery.messages import ONLY_SERVER, Code, Record, Relay
from mobistream.discovery.relay import RelayDenied, splice
from mobistream.links.budget import Budgets, DataBudget
from mobistream.links.cache import last_addresses, needed_relay, remember_peer
from mobistream.links.dialler import Dialler, Goal, head_start
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.monitor import NetworkEvent
from mobistream.links.routes import Found, Path, Route
from mobistream.peers.punch import PunchHistory
from mobistream.protocol.addresses import (
    MAX_CANDIDATES,
    Address,
    AddressUpdate,
    LineAddress,
    candidates,
)
from mobistream.protocol.frames import SESSION
from mobistream.protocol.mux_frames import find_service
from mobistream.protocol.rates import TokenBucket
from mobistream.saved import SavedCandidates
from mobistream.serial.lines import Lines
from mobistream.tasks import Timer

EXPLAIN_AFTER = 1.0  # Within these seconds of waiting, most causes pass by themselves.
RELAY_DELAY = 0.25
# A handshake takes a line for seconds, so any other way goes first. The end that was given the
# line for this peer goes before the one that only finds the peer on it.
LINE_DELAY, FOUND_LINE_DELAY = 1.0, 2.0
# A successor can only tell us that the session is lost, so the instance itself goes first.
SUCCESSOR_DELAY = 1.0
MAX_OTHER_INSTANCES = 4
LAN_DELAY = 0.4  # We ask the LAN once the routes that we know have had this long.
NOTE_RATE, NOTE_BURST = 1 / 60, 10  # A peer's news wears our disk no more often than this.
CACHE_DELAY = 0.25  # An address that was given goes first by this much.


class Target(NamedTuple):
    """An instance or, for opening a stream, whichever instance serves a name."""

    id: str
    instance: bytes | None = None
    service: str | None = None
    address: Address | None = None
    line: LineAddress | None = None


class Candidates:
    """Owns all that we have heard of where one target is."""

    def __init__(self, target: Target, ways: "Ways") -> None:
        self.services = {target.service} if target.service else set()  # We have opened these there.
        self.listed: Record | None = None  # This is what the nameservers say of our instance.
        self.others: list[Record] = []  # These other instances serve the same names.
        self.lan: LanSearch | None = None  # There is one while we wait for a link.
        self._target = target
        self._host, self._lines, self._directory = ways.links.host, ways.lines, ways.directory
        # An opening tries where earlier sessions found the peer, and a session notes that.
        self._cached = () if target.instance else last_addresses(self._host, target.id)
        self._noted: tuple[tuple[Address, ...], bool] = (), False
        self._notes = TokenBucket(NOTE_RATE, NOTE_BURST)
        self._given = [target.address] if target.address else []  # The application gave these.
        self._line = target.line
        self._reached: Route | None = None  # Our last direct link took this route.
        # This says that our last link was relayed.
        self._needed_relay = not target.instance and needed_relay(self._host, target.id)
        # A new program need not wait for its nameservers to ask them for a relay.
        is_unknown = not (target.instance or target.address or target.line or self._cached)
        is_likely = is_unknown or self._needed_relay
        self._early_relays = self._directory.early_relays() if is_likely else []
        self._told: tuple[Address, ...] = ()  # The peer itself told us these.
        self._told_moves = -1

    def save(self) -> SavedCandidates:
        reached = self._reached
        return SavedCandidates(
            tuple(sorted(self.services)),
            tuple(self._given),
            self._line,
            reached.address if reached else None,
            reached.looked_up if reached else None,
            self._needed_relay,
            self._told,
            self._told_moves if self._told_moves >= 0 else None,
        )

    def restore(self, saved: SavedCandidates) -> None:
        self.services, self._given, self._line = set(saved.services), list(saved.given), saved.line
        self._reached = None
        if saved.reached:
            self._reached = Route(saved.reached, looked_up=saved.reached_name, found=Found.CACHE)
        self._needed_relay, self._told = saved.needed_relay, saved.told
        self._told_moves = -1 if saved.told_moves is None else saved.told_moves

    # What we hear

    def add_given(self, target: Target) -> None:
        """An opening with this target has led to our instance."""
        if target.address and target.address not in self._given:
            self._given = [target.address, *self._given][:MAX_CANDIDATES]
        self._line = target.line or self._line

    def serves(self, target: Target) -> bool:
        """Is our instance known to serve that name, at any address that is given?"""
        listed = self.listed.services if self.listed else ()
        is_there = target.address in (*self._given, None) and target.line in (None, self._line)
        service = target.service or ""
        return is_there and (service in self.services or bool(find_service(service, listed)))

    def note_service(self, service: str, *, served: bool) -> None:
        if served != (service in self.services):
            self.services ^= {service}
            self._remember()
            self.reread()

    def reached(self, link: Link, route: Route | None) -> None:
        self._needed_relay = link.path is Path.RELAY or link.found is Found.PUNCH
        if route and link.path is Path.DIRECT and not self._needed_relay:
            self._reached = route.plain
        self._remember()

    def end_early_relays(self) -> None:
        """One has been denied, or a link has come, so relays now go by the records."""
        self._early_relays = []

    def told(self, update: AddressUpdate, source: Address | None) -> None:
        if update.moves >= self._told_moves:
            self._told, self._told_moves = update.seen_from(source), update.moves
            self._remember()

    def reread(self) -> None:
        records, instance = self._directory.records(self._target.id), self._target.instance
        self.listed = records.get(instance) if instance else None
        others = [
            record
            for record in (records.values() if self.services else ())
            if record.instance != instance
            if any(find_service(service, record.services) for service in self.services)
        ]
        self.others = sorted(others, key=lambda record: not record.attached)[:MAX_OTHER_INSTANCES]

    def has_moved_since(self, before: Record | None) -> bool:
        """Does its record show a move that neither `before` nor the peer itself told us of?"""
        known = max(self._told_moves, before.moves if before else -1)
        return self.listed is not None and self.listed.moves > known

    def _remember(self) -> None:
        """Only the peers that we open streams to are worth it."""
        reached = [self._reached.address] if self._reached else []
        addresses = candidates([*reached, *self._told], source=next(iter(reached), None))
        is_news = self.services and self._told and (addresses, self._needed_relay) != self._noted
        if is_news and self._notes.try_take(asyncio.get_running_loop().time()):
            remember_peer(self._host, self._target.id, addresses, needed_relay=self._needed_relay)
            self._noted = addresses, self._needed_relay

    # What to try

    def routes(self, *, with_others: bool = True) -> dict[Route, float]:
        """Each route, with how long the others get to go first."""
        instance = self._target.instance
        other_delay = SUCCESSOR_DELAY if instance else 0.0
        lag = CACHE_DELAY if self._given else 0.0
        routes = {Route(each, found=Found.CACHE): lag for each in self._cached}
        routes |= dict.fromkeys(self._early_relays, lag)
        for record in self.others if with_others else ():
            routes |= self._routes_to(record, other_delay)
        for address, answerer in self.lan.found.items() if self.lan else ():
            if answerer == instance:
                routes[Route(address, found=Found.LAN)] = 0.0
            elif with_others and self.services:
                routes[Route(address, found=Found.LAN)] = other_delay
        if self.listed:
            routes |= self._routes_to(self.listed, 0.0)
        told = (Route(address, found=Found.PEER) for address in self._told)
        known = dict.fromkeys(filter(None, [*map(Route, self._given), self._reached, *told]), 0.0)
        routes = known | routes | known
        return routes | self._line_routes(alone=not routes and not self._directory.clients)

    def _routes_to(self, record: Record, delay: float) -> dict[Route, float]:
        direct = {Route(address, found=Found.NAMESERVER): delay for address in record.addresses}
        early = [route.named for route in self._early_relays]
        every = self._directory.relays(self._target.id, record.instance)
        relays = [route for route in every if route.named not in early]
        may_go_direct = (direct or self._given or self._told) and not self._needed_relay
        lag = RELAY_DELAY if may_go_direct else 0.0
        return direct | dict.fromkeys(relays, delay + lag)

    def _line_routes(self, *, alone: bool) -> dict[Route, float]:
        instance = self._target.instance
        found = self._lines.leading_to(instance) if instance else []
        given = {Route(self._line): 0.0 if alone else LINE_DELAY} if self._line else {}
        return {Route(line): FOUND_LINE_DELAY for line in found} | given


@dataclass(frozen=True)
class Ways:
    """An endpoint's ways to its peers."""

    links: LinkManager
    lines: Lines
    directory: Directory
    lan: Lan | None
    budgets_by_target: Budgets = field(default_factory=Budgets)
    punches: PunchHistory = field(default_factory=PunchHistory)


async def follow(route: Route, peer_id: str, links: LinkManager, lines: Lines) -> Link:
    """A link to the holder of `peer_id`, by any kind of route."""
    if isinstance(route.place, LineAddress):
        return await lines.dial(route.place, peer_id)
    if route.relay and route.instance is not None:
        return await splice(links, route, Relay(peer_id, route.instance))
    return await links.dial(route, peer_id, SESSION)


class Finder(Goal):
    """Owns the search for one target: its candidates, its dialler, and what is logged of a wait.

    A subclass says when links are wanted, and what becomes of them.
    """

    def __init__(
        self,
        target: Target,
        name: str,
        ways: Ways,
        *,
        background: bool = False,
        budget: DataBudget | None = None,
    ) -> None:
        self.target = target
        self.candidates = Candidates(target, ways)
        self.dialler = Dialler(ways.links, self, background=background, budget=budget)
        self.refusal = ""  # This is the peer's latest refusal, of those that are tried again.
        self._name = name
        self._links, self._lines, self._directory = ways.links, ways.lines, ways.directory
        self._lan, self._background = ways.lan, background
        self._explanation = Timer(self._explain)
        self._explained: set[str] = set()  # These have been logged during this wait.
        self._overdue = False  # This wait has lasted for EXPLAIN_AFTER.
        self._relay_is_off = False  # A nameserver has said so during this wait.
        self._directory.watch(target.id, self._on_records)
        self.candidates.reread()

    def close(self) -> None:
        self._directory.unwatch(self.target.id, self._on_records)
        self._explanation.cancel()
        self._leave_lan()
        self.dialler.update()

    def on_network_event(self, event: NetworkEvent) -> None:
        if event is NetworkEvent.CHANGED:
            self.dialler.hurry()
            if self.candidates.lan:
                self.candidates.lan.hurry(LAN_DELAY)
        elif event is NetworkEvent.LINE_ANSWERED:
            self.dialler.update()

    def report(self) -> str:
        """What was tried, and what happened."""
        listings = self._directory.report(self.target.id, self.target.service)
        dials, lan = self.dialler.report(self._lines.problem), self.candidates.lan
        parts = self.refusal, *listings, *dials, lan.problem if lan else ""
        return "; ".join(filter(None, parts))

    @property
    @abc.abstractmethod
    def is_waiting(self) -> bool: ...

    @property
    def round_trip(self) -> float:
        """To the peer, or 0 if it is not known."""
        return 0.0

    def backup_delay(self) -> float | None:
        """A peer's silence is no reason to use a backup while a nameserver answers without one.

        The exception is a peer that is online and stays out of reach, with no relay to turn to.
        """
        proofs = self._directory.proven_links
        if proofs and all(link.on_backup for link in proofs):
            return 0.0
        if proofs and not (self._overdue and self._relay_is_off):
            return None
        return head_start(self.round_trip)

    async def connect(self, route: Route) -> Link:
        try:
            return await follow(route, self.target.id, self._links, self._lines)
        except RelayDenied as error:
            if route.instance == ONLY_SERVER:
                self.candidates.end_early_relays()
            self._relay_is_off |= error.code == Code.NOT_RELAYING
            raise

    def _on_records(self) -> None:
        self.candidates.reread()
        if self.is_waiting:
            self._explain_soon()

    def _ask_lan(self) -> None:
        if self._lan and not self.candidates.lan:
            has_other_ways = self._directory.clients or self.candidates.routes()
            self.candidates.lan = LanSearch(
                self._lan,
                self.target.id,
                self.target.instance,
                self.dialler.update,
                delay=LAN_DELAY if has_other_ways else 0.0,
                background=self._background,
                is_needed=lambda: self.routes() is not None,
            )

    def _leave_lan(self) -> None:
        if self.candidates.lan:
            self.candidates.lan.close()
            self.candidates.lan = None

    def _explain_soon(self) -> None:
        self._explanation.set(asyncio.get_running_loop().time() + EXPLAIN_AFTER)

    def _end_wait(self) -> None:
        self.refusal, self._overdue, self._relay_is_off = "", False, False
        self._explained.clear()

    def _explain(self) -> None:
        """Log, once each, the answers that keep a stream waiting. Mere silence is no news."""
        if not self.is_waiting:
            return
        if not self._overdue:
            self._overdue = True
            self._directory.check()
            self.dialler.update()
        causes = self._directory.report(self.target.id, self.target.service, only_answers=True)
        for cause in filter(None, [self.refusal, *causes]):
            if cause not in self._explained:
                self._explained.add(cause)
                log.warning("waiting for peer", peer=self._name, cause=cause)
