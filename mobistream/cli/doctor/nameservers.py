"""Checking each nameserver, and asking it about the peer."""

import asyncio
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from mobistream.cli.doctor.checks import Check, Probe, Report, cure_for_dial, report_checks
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
    probe: Probe, nameservers: Sequence[Contact], about: str, report: Report
) -> list[Listing]:
    deadline = probe.deadline(TIME_LIMIT)
    results = await asyncio.gather(
        *(_check_nameserver(probe, each, about, deadline) for each in nameservers)
    )
    by_id: dict[str, list[Check]] = {}  # by nameserver, of which one address has to work
    for nameserver, (look_up, checks, _) in zip(nameservers, results, strict=True):
        if checks:
            report_checks([look_up], report)
        by_id.setdefault(nameserver.id, []).extend(checks or [look_up])
    for checks in by_id.values():
        report_checks(checks, report)
    return [listing for *_, listing in results if listing]


async def _check_nameserver(
    probe: Probe, nameserver: Contact, about: str, deadline: float
) -> tuple[Check, list[Check], Listing | None]:
    assert nameserver.address
    look_up = Check(deadline)
    addresses = await probe.resolve(nameserver.address, look_up, "nameserver DNS")
    checks = {address: Check(deadline) for address in addresses}
    listings = await asyncio.gather(
        *(
            _check_address(probe, nameserver.id, address, about, check)
            for address, check in checks.items()
        )
    )
    return look_up, list(checks.values()), next(filter(None, listings), None)


async def _check_address(
    probe: Probe, id: str, address: Address, about: str, check: Check
) -> Listing | None:
    link = await check.attempt("nameserver TCP", address, _connect(probe, id, address), _cure)
    if not link:
        return None
    check.ok("nameserver TCP", f"{address} accepts connections")
    await check.attempt("nameserver key", address, link.secured(), _cure_for_key)
    if check.failed:
        return None
    check.ok("nameserver key", f"{address} is {short(id)}, {link.round_trip * 1000:.0f} ms away")
    records = await check.attempt("admission", address, _look_up(link, about), _cure)
    if records is None:
        return None
    check.ok("admission", f"{address} admits our id")
    return Listing(id, address, records)


async def _connect(probe: Probe, id: str, address: Address) -> Link:
    """Connect without waiting for TLS, so that the two kinds of failure can be told apart."""
    link = Link(probe.links.tls_context, m.AS_ENDPOINT, expect=id)
    with link.dropped_on_error():
        await probe.host.connect(address, link)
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
