"""Checking each nameserver, and asking it about the peer."""

import asyncio
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from mobistream.cli.doctor.findings import Say, Trail, cure_for_dial, tell
from mobistream.cli.doctor.probe import Probe
from mobistream.discovery import messages as m
from mobistream.ids import Contact, short
from mobistream.links.link import Link
from mobistream.protocol.addresses import Address, candidates
from mobistream.protocol.codec import ProtocolError, printable

TIME_LIMIT = 3.5


@dataclass(frozen=True)
class Listing:
    """What one nameserver knows of an id."""

    nameserver_id: str
    address: Address
    records: list[m.Record]


class _Denied(ConnectionError):
    pass


async def check_nameservers(
    probe: Probe, nameservers: Sequence[Contact], about: str, say: Say
) -> list[Listing]:
    deadline = probe.deadline(TIME_LIMIT)
    results = await asyncio.gather(*(_check(probe, each, about, deadline) for each in nameservers))
    ways: dict[str, list[Trail]] = {}  # to each nameserver, of which one has to work
    for nameserver, (look_up, trails, _) in zip(nameservers, results, strict=True):
        if trails:
            tell([look_up], say)
        ways.setdefault(nameserver.id, []).extend(trails or [look_up])
    for trails in ways.values():
        tell(trails, say)
    return [listing for *_, listing in results if listing]


async def _check(
    probe: Probe, nameserver: Contact, about: str, deadline: float
) -> tuple[Trail, list[Trail], Listing | None]:
    assert nameserver.address
    look_up = Trail(deadline)
    addresses = await probe.resolve(nameserver.address, look_up, "nameserver DNS")
    trails = {address: Trail(deadline) for address in addresses}
    listings = await asyncio.gather(
        *(_visit(probe, nameserver.id, address, about, trail) for address, trail in trails.items())
    )
    return look_up, list(trails.values()), next(filter(None, listings), None)


async def _visit(
    probe: Probe, id: str, address: Address, about: str, trail: Trail
) -> Listing | None:
    link = await trail.attempt("nameserver TCP", address, _connect(probe, id, address), _cure)
    if not link:
        return None
    trail.ok("nameserver TCP", f"{address} accepts connections")
    await trail.attempt("nameserver key", address, link.secured(), _cure_for_key)
    if trail.failed:
        return None
    trail.ok("nameserver key", f"{address} is {short(id)}, {link.round_trip * 1000:.0f} ms away")
    records = await trail.attempt("admission", address, _look_up(link, about), _cure)
    if records is None:
        return None
    trail.ok("admission", f"{address} admits our id")
    return Listing(id, address, records)


async def _connect(probe: Probe, id: str, address: Address) -> Link:
    """The first half of `Presence.dial`, so that TCP's failures can be told from TLS's."""
    link = Link(probe.links.tls_context, m.AS_ENDPOINT, expect=id)
    with link.dropped_on_error():
        await probe.links.host.connect(address, link)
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
        return "ask whoever runs the nameserver to admit the id on the `key` line"
    return cure_for_dial(error, "mobistream-nameserver")


def _cure_for_key(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it accepts and stays silent: check the port, and that the nameserver isn't stopped"
    return _cure(error)
