"""Where a peer may be, from all that we have heard, and which routes to it go first."""

from dataclasses import dataclass

from mobistream.discovery.directory import Directory
from mobistream.discovery.messages import Record
from mobistream.links.routes import Path, Route
from mobistream.peers.needs import Needs
from mobistream.protocol.addresses import MAX_CANDIDATES, Address, AddressUpdate, LineAddress
from mobistream.serial.lines import Lines

RELAY_DELAY = 0.25
# A handshake takes a line for seconds, so any other way goes first. The end that was given the
# line for this peer goes before the one that only finds the peer on it.
LINE_DELAY, FOUND_LINE_DELAY = 1.0, 2.0
# A successor can only tell us that the stream is lost, so the instance itself goes first.
SUCCESSOR_DELAY = 1.0
MAX_OTHER_INSTANCES = 4


@dataclass(frozen=True, slots=True)
class Target:
    """An instance or, while opening, whichever instance serves a name."""

    id: str
    instance: bytes | None = None
    service: str | None = None
    address: Address | None = None
    line: LineAddress | None = None


class Candidates:
    def __init__(self, target: Target, lines: Lines, directory: Directory) -> None:
        self._target = target
        self._open_lines = lines
        self._directory = directory
        self._services: set[str] = set()  # that we opened, which a successor would serve
        self._given = [target.address] if target.address else []  # by the application
        self._line = target.line
        self._reached: Address | None = None  # by our last direct link
        self._told: tuple[Address, ...] = ()  # by the peer itself
        self._told_moves = -1
        self.listed: Record | None = None  # by the nameservers

    # What we hear

    def opened(self, service: str) -> None:
        self._services.add(service)

    def inherit(self, opener: "Candidates") -> None:
        """Keep what was learned while the stream was opening."""
        self._given = list(dict.fromkeys(opener._given + self._given))[:MAX_CANDIDATES]
        self._line = opener._line or self._line
        if opener._told_moves > self._told_moves:
            self._told, self._told_moves = opener._told, opener._told_moves

    def reached(self, route: Route) -> None:
        if route.path is Path.DIRECT:
            self._reached = route.address

    def told(self, address_update: AddressUpdate, source: Address | None) -> bool:
        """False if that is older than what it has told us already."""
        if address_update.moves < self._told_moves:
            return False
        self._told, self._told_moves = address_update.seen_from(source), address_update.moves
        return True

    def reread_record(self) -> None:
        records, instance = self._directory.records(self._target.id), self._target.instance
        self.listed = next((record for record in records if record.instance == instance), None)

    def has_moved_since(self, before: Record | None) -> bool:
        """Does its record show a move that neither `before` nor the peer itself told us of?"""
        known = max(self._told_moves, before.moves if before else -1)
        return self.listed is not None and self.listed.moves > known

    def serves_us(self) -> bool:
        return bool(self._services)

    def other_servers(self) -> list[Record]:
        """The other instances that serve what we opened, those that are attached first."""
        others = [
            record
            for record in self._directory.records(self._target.id)
            if record.instance != self._target.instance
            if any(service in self._services for service in record.services)
        ]
        return sorted(others, key=lambda record: not record.attached)[:MAX_OTHER_INSTANCES]

    # What to try

    def routes(self, needs: Needs) -> dict[Route, float]:
        """Each route that could meet these needs, with how long the others get to go first."""
        routes: dict[Route, float] = {}
        if needs.unsettled:
            lag = SUCCESSOR_DELAY if self._target.instance else 0.0
            for record in self.other_servers():
                routes |= self._routes_to(record, needs, lag)
        if self.listed:
            routes |= self._routes_to(self.listed, needs, 0.0)
        known = [*self._given, *filter(None, [self._reached]), *self._told]
        routes |= {Route(address): 0.0 for address in known}
        if needs.takers[Path.SERIAL]:
            routes |= self._lines(alone=not routes and not self._directory.clients)
        return routes

    def _routes_to(self, record: Record, needs: Needs, delay: float) -> dict[Route, float]:
        direct = {Route(address): delay for address in record.addresses}
        may_relay = needs.unsettled or needs.takers[Path.RELAY]
        relays = self._directory.relays(self._target.id, record.instance) if may_relay else []
        may_go_direct = (direct or self._given or self._told) and not needs.needed_relay
        head_start = RELAY_DELAY if may_go_direct else 0.0
        return direct | dict.fromkeys(relays, delay + head_start)

    def _lines(self, *, alone: bool) -> dict[Route, float]:
        instance = self._target.instance
        found = self._open_lines.leading_to(instance) if instance else []
        given = {Route(self._line): 0.0 if alone else LINE_DELAY} if self._line else {}
        return {Route(line): FOUND_LINE_DELAY for line in found} | given
