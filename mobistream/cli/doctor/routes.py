"""Checking what the nameservers know of the peer, and every route that may lead to it."""

from dataclasses import dataclass, replace

from mobistream.cli.doctor.checks import Check, Finding, Report, Verdict, cure_for_dial, label
from mobistream.cli.doctor.nameservers import Listing
from mobistream.cli.doctor.probe import Probe
from mobistream.cli.doctor.search import Search
from mobistream.discovery import messages as m
from mobistream.discovery.relay import RelayDenied
from mobistream.ids import Contact
from mobistream.links.link import Link
from mobistream.links.routes import Path, Route
from mobistream.peers.candidates import MAX_OTHER_INSTANCES
from mobistream.peers.finder import follow
from mobistream.protocol.addresses import LineAddress

CURE_FOR_PUBLISHED = "if a port is forwarded to the peer, check the forward and its `--advertise`"
CURE_FOR_RELAY = "change the nameserver's option if one is named, or check that the peer is up"


@dataclass(frozen=True)
class PeerLinks:
    """The links that reached the peer's key, with the best paths first."""

    links: list[Link]
    declined: bool  # every request for a relay was declined by the peer itself


class _DeviceError(ConnectionError):
    """A serial device can't be opened. It has no errno, which would hide the message's cure."""


def check_records(listings: list[Listing], service: str | None, report: Report) -> list[Route]:
    """Give the routes to the instances that opening a stream would try."""
    known = sorted((r for each in listings for r in each.records), key=lambda r: r.serial)
    records = list({record.instance: record for record in known}.values())
    if not records:
        cure = "start the peer, and run `mobistream doctor` there: it needs the same nameserver"
        report(Finding(Verdict.FAIL, "record", "no nameserver has one for the peer", cure))
        return []
    if attached := sum(record.attached for record in records):
        report(Finding(Verdict.OK, "record", f"the peer is online (endpoints: {attached})"))
    else:
        cure = "it is offline or between networks: wait, or run `mobistream doctor` there"
        report(
            Finding(Verdict.WARN, "record", "the peer has lost its link to the nameserver", cure)
        )
    offered = ", ".join(sorted({name for record in records for name in record.services}))
    servers = [r for r in records if (service in r.services if service else r.services)]
    if not servers:
        outcome = f"it serves {offered}, but not {service}" if offered else "it serves nothing"
        cure = f"on the peer, run `mobistream serve {service or 'SERVICE'}=TARGET`"
        report(Finding(Verdict.FAIL, "services", outcome, cure))
        return []
    report(Finding(Verdict.OK, "services", offered))
    if twice := m.names_served_twice(records):
        outcome = f"two machines serve {', '.join(sorted(twice))} under this one id"
        report(Finding(Verdict.WARN, "record", outcome, m.CLONE_CURE))
    servers = sorted(servers, key=lambda record: not record.attached)[:MAX_OTHER_INSTANCES]
    instances = {record.instance for record in servers}
    return [Route(address) for record in servers for address in record.addresses] + [
        replace(listing.route, relay=listing.nameserver_id, instance=record.instance)
        for listing in listings
        for record in listing.records
        if record.instance in instances and record.attached
    ]


async def check_routes(
    probe: Probe, peer: Contact, routes: list[Route], report: Report
) -> PeerLinks:
    given = [Route(place) for place in (peer.address, peer.line) if place]
    published = {route for route in routes if not route.relay}
    declined: set[Route] = set()

    async def examine(route: Route, check: Check) -> Link | None:
        def cure(error: Exception) -> str:
            if route.path is Path.SERIAL:
                return _cure_for_line(error)
            if not route.relay:
                also = f"; {CURE_FOR_PUBLISHED}" if route.plain in published else ""
                return _cure_for_direct(error, route) + also
            if isinstance(error, RelayDenied) and error.code == m.Code.DECLINED:
                declined.add(route)
                return probe.cure_for_refusal
            return CURE_FOR_RELAY

        where = f"{route}, which the peer publishes" if route in published else label(route)
        if not (
            link := await check.attempt(route.path, where, _connect(probe, peer.id, route), cure)
        ):
            return None
        away = f"{link.round_trip * 1000:.0f} ms away"
        check.ok(route.path, f"{label(route)} leads to the peer's key, {away}")
        return probe.own(link)

    search = Search(probe, "peer DNS", examine)
    await search.run(given + routes)
    search.report(report)
    paths = {route.path for route in search.links}
    if published and Path.RELAY in paths and Path.DIRECT not in paths:
        outcome = "no address of the peer can be reached from here, so streams start on the relay"
        report(Finding(Verdict.WARN, "direct", outcome, CURE_FOR_PUBLISHED))
    relays = {route for route in routes if route.relay}
    return PeerLinks(list(search.links.values()), bool(relays) and declined == relays)


async def _connect(probe: Probe, peer_id: str, route: Route) -> Link:
    if isinstance(route.place, LineAddress):
        try:
            await probe.lines.open(route.place)
        except OSError as error:
            raise _DeviceError(error.strerror) from None
    return await follow(route, peer_id, probe.links, probe.lines)


def _cure_for_line(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "check the cable or the radios, the baud rate, and that the peer listens on its end"
    return "" if isinstance(error, _DeviceError) else cure_for_dial(error, "mobistream serve")


def _cure_for_direct(error: Exception, route: Route) -> str:
    if isinstance(error, TimeoutError):
        return "check that the peer is up and the TCP port open; behind a NAT, it needs a relay"
    return cure_for_dial(error, "mobistream serve", route)
