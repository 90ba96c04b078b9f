"""`doctor`'s checks of other machines: the nameservers, each route to the peer, and a handshake."""

import asyncio
import contextlib
import errno
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mobistream.cli.access import how_to_grant
from mobistream.cli.doctor.probe import (
    Finding,
    Probe,
    Report,
    Search,
    Verdict,
    fail,
    failure,
    label,
    ok,
    report_alternatives,
    skip,
    time_from_now,
    warn,
)
from mobistream.config import Config
from mobistream.discovery import messages as m
from mobistream.discovery.lan import Lan, LanSearch
from mobistream.discovery.relay import RelayDenied
from mobistream.ids import Contact, short
from mobistream.links.cache import last_addresses
from mobistream.links.link import Link
from mobistream.links.routes import Found, Path, Route
from mobistream.links.tls import ForeignCertificate, WrongKey
from mobistream.peers.finder import MAX_OTHER_INSTANCES, follow
from mobistream.protocol import frames as f
from mobistream.protocol import mux_frames as mux
from mobistream.protocol.addresses import LineAddress, candidates
from mobistream.protocol.checkpoints import START
from mobistream.protocol.codec import ProtocolError, VersionMismatch, printable
from mobistream.protocol.mux_frames import find_service
from mobistream.protocol.reasons import Loss, Reason

HANDSHAKE_TIME, TARGET_TIME, LAN_TIME = 2.5, 0.5, 1.0
PATIENCE_MS = 5000  # The peer soon forgets our stream, even if it misses our `close`.

NO_PLACE = "it has no address, and no nameserver is set"
CURE_FOR_NO_PLACE = "give it as ID@HOST[:PORT], or run `mobistream nameserver add ID@HOST`"
SOURCES = {
    Found.NAMESERVER: ", which the peer publishes",
    Found.LAN: ", which it gave on the LAN",
    Found.CACHE: ", where it was last",
}
CURE_FOR_PUBLISHED = "if a port is forwarded to the peer, check the forward and its `--advertise`"


async def check_peer(
    probe: Probe, own_id: str, config: Config, name: str, service: str | None, report: Report
) -> bool:
    """Return whether the peer was reached, and did not refuse us."""
    try:
        peer = config.contact(name)
    except ValueError as error:
        names = "fleet list" if config.members else "peer list"
        cure = f"give an id from `mobistream id` there, or a name from `mobistream {names}`"
        report(fail("peer", str(error), cure))
        return False
    last = [Route(each, found=Found.CACHE) for each in last_addresses(probe.links.host, peer.id)]
    is_unplaced = not (peer.address or peer.line or config.nameservers or last)
    if is_unplaced and not probe.lan:
        report(fail("peer", NO_PLACE, CURE_FOR_NO_PLACE))
        return False
    report(ok("peer", str(peer)))
    to_allow = how_to_grant(config.members, own_id, peer.id, service or "") or (
        f"on the peer, add `--allow {own_id}` to `mobistream serve`, or use its allow file"
    )
    asking = asyncio.create_task(_ask_lan(probe.lan, peer.id))
    nameservers = await check_nameservers(probe, config.nameservers, peer.id, report)
    routes = _check_records(nameservers, service, report) if nameservers else []
    nearby, finding = await asking
    if finding:
        report(finding)
    if is_unplaced and not nearby:
        report(fail("peer", NO_PLACE, CURE_FOR_NO_PLACE))
        return False
    search = _PeerSearch(probe, peer, [*routes, *nearby, *last], to_allow)
    await search.run()
    search.report(report)
    return await _check_handshake(search, service, report)


async def _ask_lan(lan: Lan | None, id: str) -> tuple[list[Route], Finding | None]:
    if not (lan and lan.interfaces):
        return [], None
    answered = asyncio.Event()
    with contextlib.closing(LanSearch(lan, id, None, answered.set, delay=0.0)) as search:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(answered.wait(), LAN_TIME)
        if not search.found:
            return [], skip("LAN", search.problem)
        finding = ok("LAN", f"the peer answers at {', '.join(map(str, search.found))}")
        return [Route(each, found=Found.LAN) for each in search.found], finding


# The nameservers


class _NotAdmitted(ConnectionError):
    pass


class NameserverSearch(Search):
    """Asks one nameserver, at each of its addresses, for the records of the id `about`."""

    def __init__(self, probe: Probe, id: str, routes: list[Route], about: str) -> None:
        super().__init__(probe, routes, "nameserver DNS")
        self.id, self._about = id, about
        self._round_trips: dict[Route, float] = {}
        self._records: dict[Route, list[m.Record]] = {}

    @property
    def best_route(self) -> Route:
        return next(iter(self.links))

    @property
    def records(self) -> list[m.Record]:
        return self._records[self.best_route]

    async def connect(self, route: Route) -> Link:
        link = self.probe.own(await self.probe.links.dial(route, self.id, m.AS_ENDPOINT))
        self._round_trips[route] = link.round_trip
        link.send([m.Lookup(self._about)])
        match await link.receive():
            case m.Records(records=records):
                self._records[route] = [
                    replace(record, addresses=candidates(record.addresses, link.remote))
                    for record in records[: m.MAX_INSTANCES]
                ]
                return link
            case m.Denied(detail):
                raise _NotAdmitted(printable(detail))
            case other:
                raise ProtocolError(f"{type(other).__name__} instead of records")

    def describe(self, route: Route) -> Iterator[Finding]:
        step = "nameserver TCP"
        if route in self.connected:
            yield ok(step, f"{route} accepts connections")
            step = "nameserver key"
        if route in self._round_trips:
            yield ok(step, f"{route} is {short(self.id)}, {_away(self._round_trips[route])}")
            step = "admission"
        if error := self.errors.get(route):
            yield failure(step, route, error, _cure_for_nameserver(error, step, route))
        else:
            yield ok(step, f"{route} admits our id")


async def check_nameservers(
    probe: Probe, nameservers: Sequence[Contact], about: str, report: Report
) -> list[NameserverSearch]:
    """Give the searches that got an answer. Only one address of each nameserver has to work."""
    routes: dict[str, list[Route]] = {}
    for nameserver in nameservers:
        assert nameserver.address
        routes.setdefault(nameserver.id, []).append(Route(nameserver.address))
    searches = [NameserverSearch(probe, id, routes[id], about) for id in routes]
    await asyncio.gather(*(search.run() for search in searches))
    for search in searches:
        search.report(report)
    return [search for search in searches if search.links]


def _check_records(
    nameservers: list[NameserverSearch], service: str | None, report: Report
) -> list[Route]:
    """Give the routes to the instances that opening a stream would try."""
    known = sorted((r for each in nameservers for r in each.records), key=lambda r: r.serial)
    records = list({record.instance: record for record in known}.values())
    if not records:
        cure = "start the peer, and run `mobistream doctor` there: it needs the same nameserver"
        report(fail("record", "no nameserver has one for the peer", cure))
        return []
    if attached := sum(record.attached for record in records):
        report(ok("record", f"the peer is online (endpoints: {attached})"))
    else:
        cure = "it is offline or between networks: wait, or run `mobistream doctor` there"
        report(warn("record", "the peer has lost its link to the nameserver", cure))
    offered = ", ".join(sorted({name for record in records for name in record.services}))
    servers = [r for r in records if (find_service(service, r.services) if service else r.services)]
    if not servers:
        outcome = f"it serves {offered}, but not {service}" if offered else "it serves nothing"
        cure = f"on the peer, run `mobistream serve {service or 'SERVICE'}=TARGET`"
        report(fail("services", outcome, cure))
        return []
    report(ok("services", offered))
    if twice := m.names_served_twice(records):
        outcome = f"two machines serve {', '.join(sorted(twice))} under this one id"
        report(warn("record", outcome, m.CLONE_CURE))
    servers = sorted(servers, key=lambda record: not record.attached)[:MAX_OTHER_INSTANCES]
    instances = {record.instance for record in servers}
    published = (address for record in servers for address in record.addresses)
    return [Route(address, found=Found.NAMESERVER) for address in published] + [
        replace(nameserver.best_route, relay=nameserver.id, instance=record.instance)
        for nameserver in nameservers
        for record in nameserver.records
        if record.instance in instances and record.attached
    ]


# The routes to the peer


class _DeviceError(ConnectionError):
    """A serial device can't be opened. It has no errno, which would hide the message's cure."""


class _PeerSearch(Search):
    """Dials the peer where we were told to, and by the routes that its records give."""

    def __init__(self, probe: Probe, peer: Contact, routes: list[Route], to_allow: str) -> None:
        given = [Route(place) for place in (peer.address, peer.line) if place]
        super().__init__(probe, given + routes, "peer DNS")
        self.to_allow = to_allow
        self._id = peer.id
        self._published = {route for route in routes if route.found is Found.NAMESERVER}
        self._relays = {route for route in routes if route.relay}

    @property
    def declines_relays(self) -> bool:
        return bool(self._relays) and all(map(_is_declined, map(self.errors.get, self._relays)))

    async def connect(self, route: Route) -> Link:
        if isinstance(route.place, LineAddress):
            try:
                await self.probe.lines.open(route.place)
            except OSError as error:
                raise _DeviceError(error.strerror) from None
        return self.probe.own(await follow(route, self._id, self.probe.links, self.probe.lines))

    def describe(self, route: Route) -> Iterator[Finding]:
        where, source = label(route), "" if route.relay else SOURCES.get(route.found, "")
        if error := self.errors.get(route):
            yield failure(route.path, where + source, error, self._cure(error, route))
        else:
            where += source and f"{source},"
            away = _away(self.links[route].round_trip)
            yield ok(route.path, f"{where} leads to the peer's key, {away}")

    def report(self, report: Report) -> None:
        super().report(report)
        paths = {route.path for route in self.links}
        if self._published and Path.RELAY in paths and Path.DIRECT not in paths:
            outcome = (
                "no address of the peer can be reached from here, so streams start on the relay"
            )
            report(warn("direct", outcome, CURE_FOR_PUBLISHED))
        outer = next((link.outer for link in self.links.values()), None)
        if outer and outer.seen_as and outer.local and not outer.proxy:
            report(_about_punching(keeps_ports=outer.seen_as.port == outer.local.port))

    def _cure(self, error: Exception, route: Route) -> str:
        if route.path is Path.SERIAL:
            return _cure_for_line(error)
        if not route.relay:
            also = f"; {CURE_FOR_PUBLISHED}" if route.plain in self._published else ""
            return _cure_for_direct(error, route) + also
        if _is_declined(error):
            return self.to_allow
        return "change the nameserver's option if one is named, or check that the peer is up"


def _about_punching(*, keeps_ports: bool) -> Finding:
    if keeps_ports:
        outcome = "this side keeps ports: if the peer's does too, streams go direct"
        return ok("hole punching", outcome)
    return skip("hole punching", "a router on this side changes ports, so it is unlikely to work")


def _is_declined(error: Exception | None) -> bool:
    return isinstance(error, RelayDenied) and error.code == m.Code.DECLINED


def _away(round_trip: float) -> str:
    return f"{round_trip * 1000:.0f} ms away"


# The handshake


class _Conversation:
    """A session that is never resumed, and so needs none of the machinery."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._parser = mux.MuxParser()
        self._frames: list[mux.Control | bytes] = []

    async def open(self, token: bytes, service: str | None) -> mux.Control | bytes:
        """Give the answer. Without a service, no application is bothered."""
        state = f.ResumeState(1, START, 0, PATIENCE_MS, None, (f.PACING, f.DATAGRAMS))
        start = f.Start(token, f.MAX_WRAP, state)
        request = [f.Seek(0), mux.encode(1, mux.Open(service, 1, token))] if service else []
        self._link.send([start, *request])
        if not isinstance(answer := await self._link.receive(), f.ResumeOk):
            raise ProtocolError(f"{type(answer).__name__} instead of an answer")
        return await self._next() if service else mux.Accept(0)

    async def hear_reset(self) -> mux.Reset | None:
        """A stream is accepted before its target is tried. Data shows that the target is there."""
        with contextlib.suppress(OSError, ProtocolError):
            async with asyncio.timeout(TARGET_TIME + self._link.round_trip):
                if isinstance(frame := await self._next(), mux.Reset):
                    return frame
        return None

    async def close(self, deadline: float) -> None:
        """Abort, as after a clean end the application could see an empty upload."""
        closed = asyncio.Event()
        self._link.when_closed(lambda _: closed.set())
        if not self._link.error:
            self._link.send([f.Close(Reason.ABORTED, "it was a check by `mobistream doctor`")])
            self._link.finish()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await closed.wait()

    async def _next(self) -> mux.Control | bytes:
        while not self._frames:
            if isinstance(data := await self._link.receive(), bytes):
                self._frames += (frame for _, frame in self._parser.feed(data))
        return self._frames.pop(0)


async def _check_handshake(search: _PeerSearch, service: str | None, report: Report) -> bool:
    links = search.links.values()
    deadline = time_from_now(HANDSHAKE_TIME + max((link.slowness for link in links), default=0))
    findings, answer, reset = [], None, None
    for link in links:
        where = link.remote or ("the relay" if link.path is Path.RELAY else "the line")
        conversation = _Conversation(link)
        try:
            async with asyncio.timeout_at(deadline):
                answer = await conversation.open(search.probe.links.host.token(), service)
        except (OSError, ProtocolError) as error:
            findings.append(failure("handshake", where, error, _cure_for_handshake(error)))
            continue
        findings.append(ok("handshake", f"protocol version {f.VERSION}, by way of {where}"))
        if service and isinstance(answer, mux.Accept):
            reset = await conversation.hear_reset()
        await conversation.close(deadline)
        # Another of the peer's endpoints may serve the name.
        if not (isinstance(answer, mux.Refuse) and answer.reason is Reason.NO_SERVICE):
            break
    report_alternatives(findings, report, one_works=answer is not None)
    if answer is None:
        return False
    report(allowed := _judge(answer, service, search))
    if reset:
        cure = f"on the peer, start the program behind {service}, or correct the service's target"
        report(fail("target", f"{service}: {Loss.told(reset.reason, reset.detail)}", cure))
    return not reset and allowed.verdict is not Verdict.FAIL


def _judge(answer: mux.Control | bytes, service: str | None, search: _PeerSearch) -> Finding:
    if not service:
        # An endpoint takes a relay from whoever may use any of its services.
        if search.declines_relays:
            return fail("allowed", "the peer allows our id none of its services", search.to_allow)
        return skip("allowed", "name a SERVICE to check this")
    if not isinstance(answer, mux.Refuse):
        return ok("allowed", f"the peer accepted a stream to {service}")
    if answer.reason is Reason.WRONG_KIND:  # Only a peer that is allowed is told that.
        return ok("allowed", f"the peer allows us {service}, which carries datagrams")
    cures = {
        Reason.NOT_ALLOWED: search.to_allow,
        Reason.NO_SERVICE: f"check the name, or run `mobistream serve {service}=TARGET` there",
        Reason.BUSY: "end some of the peer's streams: `mobistream status` there lists them",
    }
    cure = cures.get(answer.reason, "see the peer's log")
    return fail("allowed", f"{service}: {Loss.told(answer.reason, answer.detail)}", cure)


# Cures


def _cure_for_nameserver(error: Exception, step: str, route: Route) -> str:
    if isinstance(error, _NotAdmitted):
        return (
            "join its fleet, or ask whoever runs the nameserver to admit the id on the `key` line"
        )
    if isinstance(error, TimeoutError) and step == "nameserver key":
        return "it accepts and stays silent: check the port, and that the nameserver isn't stopped"
    return _cure_for_dial(error, route, "mobistream-nameserver")


def _cure_for_line(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "check the cable or the radios, the baud rate, and that the peer listens on its end"
    return "" if isinstance(error, _DeviceError) else _cure_for_dial(error)


def _cure_for_direct(error: Exception, route: Route) -> str:
    if isinstance(error, TimeoutError):
        return "check that the peer is up and the TCP port open; behind a NAT, it needs a relay"
    return _cure_for_dial(error, route)


def _cure_for_handshake(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "the path is very slow, or drops large packets: try again, and check its MTU"
    return _cure_for_dial(error)


def _cure_for_dial(
    error: Exception, route: Route | None = None, program: str = "mobistream serve"
) -> str:
    """`program` is what should have answered."""
    match error:
        case TimeoutError():
            return "check that the machine is up, and that no firewall or NAT blocks the TCP port"
        case OSError(errno=errno.ECONNREFUSED):
            return f"nothing listens there: start `{program}`, or correct the port"
        case OSError(errno=errno.ENETUNREACH | errno.EHOSTUNREACH | errno.EADDRNOTAVAIL):
            return "there is no route: check the address, and this machine's network or VPN"
        case OSError(errno=errno.EACCES | errno.EPERM):
            return "this machine's firewall or sandbox forbids the connection"
        case ForeignCertificate() if route:
            return f"another TLS server answers: {_cure_for_front(route)}"
        case WrongKey():
            return "check the address, and compare the id with `mobistream id` on that machine"
        case VersionMismatch():
            return f"check that `{program}` is on that port, in the same version as here"
        case _:
            return f"something other than `{program}` answers: check the port, or a captive portal"


def _cure_for_front(route: Route) -> str:
    if route.named.ip:
        return "if a front shares that port, dial the host by the name that it routes, not by IP"
    return f"have its front pass {route.named.host} through, or check for a TLS-inspecting firewall"
