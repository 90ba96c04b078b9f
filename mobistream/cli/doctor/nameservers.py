"""Checking each nameserver, and asking it about the peer."""

import asyncio
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from mobistream.cli.doctor.checks import Check, Report, cure_for_dial
from mobistream.cli.doctor.probe import Probe
from mobistream.cli.doctor.search import Search
from mobistream.discovery import messages as m
from mobistream.ids import Contact, short
from mobistream.links.link import Link
from mobistream.links.routes import Route
from mobistream.protocol.addresses import candidates
from mobistream.protocol.codec import ProtocolError, printable


@dataclass(frozen=True)
class Listing:
    """What one nameserver knows of an id."""

    nameserver_id: str
    route: Route  # the best that led to it
    records: list[m.Record]


class _Denied(ConnectionError):
    pass


async def check_nameservers(
    probe: Probe, nameservers: Sequence[Contact], about: str, report: Report
) -> list[Listing]:
    routes: dict[str, list[Route]] = {}  # by nameserver, of which one address has to work
    for nameserver in nameservers:
        assert nameserver.address
        routes.setdefault(nameserver.id, []).append(Route(nameserver.address))
    results = await asyncio.gather(
        *(_check_nameserver(probe, id, its_routes, about) for id, its_routes in routes.items())
    )
    for search, _ in results:
        search.report(report)
    return [listing for _, listing in results if listing]


async def _check_nameserver(
    probe: Probe, id: str, routes: list[Route], about: str
) -> tuple[Search, Listing | None]:
    listings: dict[Route, Listing] = {}

    async def examine(route: Route, check: Check) -> Link | None:
        if not (link := await _dial(probe, id, route, check)):
            return None
        records = await check.attempt("admission", route, _look_up(link, about), _cure)
        if records is None:
            return None
        check.ok("admission", f"{route} admits our id")
        listings[route] = Listing(id, route, records)
        return link

    search = Search(probe, "nameserver DNS", examine)
    await search.run(routes)
    return search, next((listings[route] for route in search.links), None)


async def _dial(probe: Probe, id: str, route: Route, check: Check) -> Link | None:
    link = await check.run(probe.links.dial(route, id, m.AS_ENDPOINT))
    if check.error and route not in probe.links.connected:
        check.fail("nameserver TCP", route, _cure(check.error))
        return None
    check.ok("nameserver TCP", f"{route} accepts connections")
    if check.error:
        check.fail("nameserver key", route, _cure_for_key(check.error, route))
        return None
    assert link
    check.ok("nameserver key", f"{route} is {short(id)}, {link.round_trip * 1000:.0f} ms away")
    return probe.own(link)


async def _look_up(link: Link, id: str) -> list[m.Record]:
    link.send([m.Lookup(id)])
    match await link.receive():
        case m.Records(records=records):
            return [
                dataclasses.replace(record, addresses=candidates(record.addresses, link.remote))
                for record in records[: m.MAX_INSTANCES]
            ]
        case m.Denied(detail):
            raise _Denied(printable(detail))
        case other:
            raise ProtocolError(f"{type(other).__name__} instead of records")


def _cure(error: Exception) -> str:
    if isinstance(error, _Denied):
        return (
            "join its fleet, or ask whoever runs the nameserver to admit the id on the `key` line"
        )
    return cure_for_dial(error, "mobistream-nameserver")


def _cure_for_key(error: Exception, route: Route) -> str:
    if isinstance(error, TimeoutError):
        return "it accepts and stays silent: check the port, and that the nameserver isn't stopped"
    return cure_for_dial(error, "mobistream-nameserver", route)
