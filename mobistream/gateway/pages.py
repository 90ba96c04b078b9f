"""What the gateway serves itself: the fleet's page, a proxy file, and Prometheus's targets."""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from http import HTTPStatus
from importlib import resources
from math import inf

from mobistream.config import FLEET_SUFFIX
from mobistream.fleet.listing import natural_order
from mobistream.gateway.http import HttpError, HttpRequest
from mobistream.gateway.sightings import LastSightings
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import printable
from mobistream.protocol.session import Phase
from mobistream.reload.endpoint import ReloadableEndpoint
from mobistream.tasks import Tasks

FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
JSON = "application/json"
PROXY_FILE = """\
function FindProxyForURL(url, host) {
  return /\\.fleet\\.?$/i.test(host) ? "PROXY %s" : "DIRECT";
}
"""
# The nameservers are asked only for somebody who looks, and less often about a large fleet.
SHORTEST_GAP, MEMBERS_A_SECOND = 3.0, 200
ANSWER_TIME = 2.0  # A page waits so long for them, and then shows what is known.


@dataclass(frozen=True, slots=True)
class PeerRow:
    """A member or a nickname. What no nameserver has told us is None."""

    id: str
    name: str
    host: str
    group: str | None = None
    online: bool | None = None
    last_seen: int | None = None
    version: str | None = None
    services: tuple[str, ...] = ()  # We may use these.


class Pages:
    """Owns what the nameservers last said of the members. It never asks the members themselves."""

    def __init__(self, endpoint: ReloadableEndpoint, tasks: Tasks) -> None:
        self._config, self._own_id, self._tasks = endpoint.config, endpoint.id, tasks
        self._table, self._membership = endpoint.runtime.table, endpoint.runtime.membership
        self._loop = asyncio.get_running_loop()
        self._online: dict[str, bool] = {}
        self._sightings = LastSightings(endpoint.id)
        self._census: asyncio.Task[None] | None = None
        self._asked_at, self._due_at = -inf, -inf
        self._listed: tuple[list[PeerRow], str] | None = None
        endpoint.on_roster_change(self.forget_list)

    async def get(self, request: HttpRequest) -> tuple[str, bytes]:
        """Give the page's media type and its content."""
        path = request.path.partition("?")[0]
        if request.method not in ("GET", "HEAD"):
            raise HttpError(HTTPStatus.METHOD_NOT_ALLOWED, "these pages can only be read")
        if path in FILES:
            name, kind = FILES[path]
            return kind, (resources.files(__package__) / "static" / name).read_bytes()
        if path == "/proxy.pac":
            text = PROXY_FILE % Address.parse(request.authority, 80)
            return "application/x-ns-proxy-autoconfig", text.encode()
        if path == "/members":
            return JSON, (await self._members()).encode()
        if path.startswith("/targets/"):
            return JSON, json.dumps(await self._targets(path.split("/")[2].lower())).encode()
        pages = "/, /proxy.pac and /targets/SERVICE"
        raise HttpError(HTTPStatus.NOT_FOUND, f"there is no page {path[:80]!r}, only {pages}")

    async def _members(self) -> str:
        _, members = await self._list()
        links = {
            driver.peer_id: {"path": link.path, "round_trip": driver.session.round_trip.smoothed}
            for driver in self._table.drivers.values()
            if driver.session.phase is Phase.CONNECTED and (link := driver.link)
        }
        about = {"id": self._own_id, "problem": self._problem, "links": links}
        return f'{json.dumps(about)[:-1]}, "members": {members}}}'

    async def _targets(self, service: str) -> list[object]:
        """An offline member stays listed, so that Prometheus shows it as down."""
        rows, _ = await self._list()
        # Prometheus keeps its targets after an error, but would drop them for an empty list.
        if not self._sightings.by_id and self._problem:
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, self._problem)
        return [
            {
                "targets": [f"{service}.{row.host}"],
                "labels": {"instance": row.name, "group": row.group},
            }
            for row in rows
            if service in map(str.lower, row.services)
        ]

    @property
    def _problem(self) -> str:
        if not self._membership:
            return "this machine is in no fleet, so only its nicknames are known"
        if self._membership.roster.was_removed(self._own_id):
            return "this machine was removed from the fleet"
        return "" if self._online else "no nameserver answers, so who is online is not known"

    async def _list(self) -> tuple[list[PeerRow], str]:
        """The rows, and the same as JSON, as a large fleet's takes too long to make each time."""
        self._ask_if_due()
        if self._census and (left := self._asked_at + ANSWER_TIME - self._loop.time()) > 0:
            await asyncio.wait([self._census], timeout=left)
        if not self._listed:
            rows = sorted(self._rows(), key=lambda row: natural_order(row.name))
            self._listed = rows, json.dumps(list(map(asdict, rows)))
        return self._listed

    def _rows(self) -> Iterator[PeerRow]:
        config, roster = self._config, self._membership.roster if self._membership else None
        members = roster.members if roster else {}
        for name in config.peers:
            if (peer := config.nickname(name)) and peer.id not in members:
                yield PeerRow(peer.id, name, name + FLEET_SUFFIX)
        for id, member in members.items():
            is_taken = (peer := config.nickname(member.name)) and peer.id != id
            host = (id if is_taken else member.name) + FLEET_SUFFIX
            row = PeerRow(id, member.name, host, member.group, self._online.get(id))
            if roster and (seen := self._sightings.by_id.get(id)):
                services = (each for each in seen.services if roster.allows(self._own_id, id, each))
                version = printable(seen.version, 40) or None
                row = replace(row, last_seen=seen.at, version=version, services=tuple(services))
            yield row

    def forget_list(self) -> None:
        self._listed = None

    def _ask_if_due(self) -> None:
        if self._membership and not self._census and self._loop.time() >= self._due_at:
            self._asked_at, self._census = self._loop.time(), self._tasks.start(self._ask())

    async def _ask(self) -> None:
        assert self._membership
        presences = {}
        with contextlib.suppress(OSError):
            presences = await self._membership.census()
        self._online = {id: any(each.online for each in said) for id, said in presences.items()}
        self._sightings.update(presences)
        self._due_at = self._loop.time() + max(SHORTEST_GAP, len(presences) / MEMBERS_A_SECOND)
        self._census = self._listed = None
