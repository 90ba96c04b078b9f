"""All the checks, in the order in which opening a stream depends on them."""

import contextlib

from mobistream.cli.doctor import machine
from mobistream.cli.doctor.findings import Finding, Say, Verdict
from mobistream.cli.doctor.handshake import check_handshake
from mobistream.cli.doctor.nameservers import check_nameservers
from mobistream.cli.doctor.probe import Probe
from mobistream.cli.doctor.routes import check_records, check_routes
from mobistream.config import Config, Home
from mobistream.links.host import Host


async def examine(host: Host, peer: str | None, service: str | None, say: Say) -> bool:
    """Can `peer` be reached? Without a peer: did no check fail?"""
    verdicts = set()

    def note(finding: Finding) -> None:
        verdicts.add(finding.verdict)
        say(finding)

    home = Home()
    if not machine.check_folder(home, note):
        return False
    identity, config = machine.check_key(home, note), machine.check_config(home, note)
    machine.check_runtime_folder(note)
    if peer is None:
        machine.check_allow_lists(home, note)
    machine.check_addresses(host, note)
    if not identity or not config:
        return False
    async with contextlib.aclosing(Probe(host, identity)) as probe:
        if peer is not None:
            return await _examine_peer(probe, config, peer, service, note)
        if not config.nameservers:
            note(Finding(Verdict.SKIP, "nameserver", "none is set, so peers need an address"))
        await check_nameservers(probe, config.nameservers, identity.id, note)
        return Verdict.FAIL not in verdicts


async def _examine_peer(
    probe: Probe, config: Config, peer: str, service: str | None, say: Say
) -> bool:
    try:
        contact = config.contact(peer)
    except ValueError as error:
        cure = "give an id from `mobistream id` there, or a name from `mobistream peer list`"
        say(Finding(Verdict.FAIL, "peer", str(error), cure))
        return False
    if not (contact.address or contact.line or config.nameservers):
        cure = "give it as ID@HOST[:PORT], or run `mobistream nameserver add ID@HOST`"
        say(Finding(Verdict.FAIL, "peer", "it has no address, and no nameserver is set", cure))
        return False
    say(Finding(Verdict.OK, "peer", str(contact)))
    listings = await check_nameservers(probe, config.nameservers, contact.id, say)
    routes = check_records(listings, service, say) if listings else []
    ways = await check_routes(probe, contact, routes, say)
    return await check_handshake(probe, ways, service, say)
