"""Where a peer may be, from all that we have heard, and which routes to it go first."""

from typing import NamedTuple

from mobistream.discovery.directory import Directory
from mobistream.discovery.messages import Record
from mobistream.links.routes import Path, Route
from mobistream.protocol.addresses import MAX_CANDIDATES, Address, AddressUpdate, LineAddress
from mobistream.saved import SavedCandidates
from mobistream.serial.lines import Lines

RELAY_DELAY = 0.25
# A handshake takes a line for seconds, so any other way goes first. The end that was given the
# line for this peer goes before the one that only finds the peer on it.
LINE_DELAY, FOUND_LINE_DELAY = 1.0, 2.0
# A successor can only tell us that the session is lost, so the instance itself goes first.
SUCCESSOR_DELAY = 1.0
MAX_OTHER_INSTANCES = 4


class Target(NamedTuple):
    """An instance or, for opening a stream, whichever instance serves a name."""

    id: str
    instance: bytes | None = None
    service: str | None = None
    address: Address | None = None
    line: LineAddress | None = None


class Candidates:
    """Owns all that we have heard of where one target is."""

    def __init__(self, target: Target, lines: Lines, directory: Directory) -> None:
        self.services = {target.service} if target.service else set()  # that we have opened there
        self.listed: Record | None = None  # by the nameservers
        self.others: list[Record] = []  # other instances that serve those names
        self._target = target
        self._lines = lines
        self._directory = directory
        self._given = [target.address] if target.address else []  # by the application
        self._line = target.line
        self._reached: Route | None = None  # by our last direct link
        self._needed_relay = False  # for our last link
        self._told: tuple[Address, ...] = ()  # by the peer itself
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
        self._reached = (
            Route(saved.reached, looked_up=saved.reached_name) if saved.reached else None
        )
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
        return is_there and (target.service in self.services or target.service in listed)

    def note_service(self, service: str, *, served: bool) -> None:
        if served != (service in self.services):
            self.services ^= {service}
            self.reread()

    def reached(self, path: Path, route: Route | None) -> None:
        self._needed_relay = path is Path.RELAY
        if route and path is Path.DIRECT:
            self._reached = route.plain

    def told(self, update: AddressUpdate, source: Address | None) -> None:
        if update.moves >= self._told_moves:
            self._told, self._told_moves = update.seen_from(source), update.moves

    def reread(self) -> None:
        records, instance = self._directory.records(self._target.id), self._target.instance
        self.listed = records.get(instance) if instance else None
        others = [
            record
            for record in (records.values() if self.services else ())
            if record.instance != instance and not self.services.isdisjoint(record.services)
        ]
        self.others = sorted(others, key=lambda record: not record.attached)[:MAX_OTHER_INSTANCES]

    def has_moved_since(self, before: Record | None) -> bool:
        """Does its record show a move that neither `before` nor the peer itself told us of?"""
        known = max(self._told_moves, before.moves if before else -1)
        return self.listed is not None and self.listed.moves > known

    # What to try

    def routes(self, *, with_others: bool = True) -> dict[Route, float]:
        """Each route, with how long the others get to go first."""
        routes: dict[Route, float] = {}
        for record in self.others if with_others else ():
            routes |= self._routes_to(record, SUCCESSOR_DELAY if self._target.instance else 0.0)
        if self.listed:
            routes |= self._routes_to(self.listed, 0.0)
        known = [*map(Route, self._given), self._reached, *map(Route, self._told)]
        routes |= dict.fromkeys(filter(None, known), 0.0)
        return routes | self._line_routes(alone=not routes and not self._directory.clients)

    def _routes_to(self, record: Record, delay: float) -> dict[Route, float]:
        direct = {Route(address): delay for address in record.addresses}
        relays = self._directory.relays(self._target.id, record.instance)
        may_go_direct = (direct or self._given or self._told) and not self._needed_relay
        head_start = RELAY_DELAY if may_go_direct else 0.0
        return direct | dict.fromkeys(relays, delay + head_start)

    def _line_routes(self, *, alone: bool) -> dict[Route, float]:
        instance = self._target.instance
        found = self._lines.leading_to(instance) if instance else []
        given = {Route(self._line): 0.0 if alone else LINE_DELAY} if self._line else {}
        return {Route(line): FOUND_LINE_DELAY for line in found} | given
