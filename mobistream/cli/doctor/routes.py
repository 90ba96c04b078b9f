"""Checking what the nameservers know of the peer, and every route that may lead to it."""

import asyncio
from dataclasses import dataclass

from mobistream.cli.doctor.findings import Finding, Say, Trail, Verdict, cure_for_dial, tell
from mobistream.cli.doctor.line import connect_line, cure_for_line, line_time
from mobistream.cli.doctor.nameservers import Listing
from mobistream.cli.doctor.probe import Probe
from mobistream.discovery import messages as m
from mobistream.ids import Contact
from mobistream.links.link import Link
from mobistream.links.routes import Path, Route
from mobistream.peers.candidates import MAX_OTHER_INSTANCES
from mobistream.peers.finder import follow
from mobistream.protocol.addresses import Address, LineAddress

TIME_LIMIT = 3.5
CURE_FOR_RELAY = "change the nameserver's option if one is named, or check that the peer is up"


@dataclass(frozen=True)
class Ways:
    links: list[Link]  # to the peer's key, the best paths first
    declined: bool  # every request for a relay was turned down by the peer itself


def cure_for_refusal(own_id: str) -> str:
    return f"on the peer, add `--allow {own_id}` to `mobistream serve`, or use its allow file"


def check_records(listings: list[Listing], service: str | None, say: Say) -> list[Route]:
    """Give the routes to the instances that opening a stream would try."""
    known = sorted((r for each in listings for r in each.records), key=lambda r: r.serial)
    records = list({record.instance: record for record in known}.values())
    if not records:
        cure = "start the peer, and run `mobistream doctor` there: it needs the same nameserver"
        say(Finding(Verdict.FAIL, "record", "no nameserver has one for the peer", cure))
        return []
    if attached := sum(record.attached for record in records):
        say(Finding(Verdict.OK, "record", f"the peer is online (endpoints: {attached})"))
    else:
        cure = "it is offline or between networks: wait, or run `mobistream doctor` there"
        say(Finding(Verdict.WARN, "record", "the peer has lost its link to the nameserver", cure))
    offered = ", ".join(sorted({name for record in records for name in record.services}))
    servers = [r for r in records if (service in r.services if service else r.services)]
    if not servers:
        outcome = f"it serves {offered}, but not {service}" if offered else "it serves nothing"
        cure = f"on the peer, run `mobistream serve {service or 'SERVICE'}=TARGET`"
        say(Finding(Verdict.FAIL, "services", outcome, cure))
        return []
    say(Finding(Verdict.OK, "services", offered))
    if twice := m.names_served_twice(records):
        outcome = f"two machines serve {', '.join(sorted(twice))} under this one id"
        say(Finding(Verdict.WARN, "record", outcome, m.CLONE_CURE))
    servers = sorted(servers, key=lambda record: not record.attached)[:MAX_OTHER_INSTANCES]
    instances = {record.instance for record in servers}
    return [Route(address) for record in servers for address in record.addresses] + [
        Route(listing.address, listing.nameserver_id, record.instance)
        for listing in listings
        for record in listing.records
        if record.instance in instances and record.attached
    ]


async def check_routes(probe: Probe, peer: Contact, routes: list[Route], say: Say) -> Ways:
    deadline = probe.deadline(TIME_LIMIT)
    look_up = Trail(deadline)
    trails: dict[Route, Trail] = {}
    links: dict[Route, Link] = {}
    declined: set[Route] = set()

    async def try_route(route: Route) -> None:
        if route in trails:
            return
        trails[route] = trail = Trail(deadline + line_time(route.place))

        def cure(error: Exception) -> str:
            if route.path is Path.SERIAL:
                return cure_for_line(error)
            if not route.relay:
                return _cure_for_direct(error)
            if str(error) == m.DECLINED:
                declined.add(route)
                return cure_for_refusal(probe.id)
            return CURE_FOR_RELAY

        dial = _connect(probe, peer.id, route)
        if link := await trail.attempt(route.path, route.place, dial, cure):
            links[route] = probe.own(link)
            away = f"{link.round_trip * 1000:.0f} ms away"
            trail.ok(route.path, f"{route.place} leads to the peer's key, {away}")

    async def follow_given(address: Address) -> None:
        addresses = await probe.resolve(address, look_up, "peer DNS")
        await asyncio.gather(*(try_route(Route(each)) for each in addresses))

    given = [follow_given(peer.address)] if peer.address else []
    lines = [Route(peer.line)] if peer.line else []
    await asyncio.gather(*given, *map(try_route, routes + lines))
    order = sorted(trails, key=lambda route: list(Path).index(route.path))
    tell([look_up], say)
    tell([trails[route] for route in order], say)
    relays = {route for route in trails if route.relay}
    return Ways([links[r] for r in order if r in links], bool(relays) and declined == relays)


async def _connect(probe: Probe, peer_id: str, route: Route) -> Link:
    if isinstance(route.place, LineAddress):
        return await connect_line(probe, route.place, peer_id)
    return await follow(route, peer_id, probe.links, probe.lines)


def _cure_for_direct(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "check that the peer is up and the TCP port open; behind a NAT, it needs a relay"
    return cure_for_dial(error, "mobistream serve")
