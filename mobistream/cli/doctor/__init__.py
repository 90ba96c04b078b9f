"""`mobistream doctor`: the order of its checks, and how their findings are shown."""

import contextlib

import click

from mobistream.cli.doctor import machine
from mobistream.cli.doctor.peer import check_nameservers, check_peer
from mobistream.cli.doctor.probe import Finding, Probe, Report, Verdict, skip
from mobistream.cli.options import no_lan_option, proxy_option
from mobistream.config import Home
from mobistream.links.manager import LinkManager
from mobistream.process import run
from mobistream.protocol.codec import printable
from mobistream.protocol.mux_frames import check_service
from mobistream.system.host import Host
from mobistream.system.proxy import ProxySettings

COLOURS = {Verdict.OK: "green", Verdict.WARN: "yellow", Verdict.FAIL: "red"}
STEP_WIDTH, LONGEST_TEXT = 14, 2000

EXAMPLES = """\b
Examples:
  mobistream doctor               check this machine and its nameservers
  mobistream doctor robot         and every route to robot
  mobistream doctor robot ssh     and whether robot lets us use ssh
"""


@click.command("doctor", epilog=EXAMPLES)
@click.argument("peer", required=False)
@click.argument("service", required=False)
@proxy_option
@no_lan_option
def command(peer: str | None, service: str | None, proxy: str | None, no_lan: bool) -> None:
    """Find out why a peer can't be reached.

    It checks each step from the config to a handshake with PEER, and suggests a cure for any that
    fails. It takes ten seconds at most, twelve in a fleet, or longer on a slow serial line.

    The peer's application sees nothing unless you name a SERVICE. Then a real stream is opened to
    it, and aborted at once.

    The exit status is 0 only if PEER was reached or, without PEER, if no check failed.
    """
    if service is not None:
        check_service(service)
    healthy = run(examine(Host(), peer, service, show, proxy, lan=not no_lan))
    if peer is not None:
        click.echo("The peer can be reached." if healthy else "The peer can't be used from here.")
    raise SystemExit(0 if healthy else 1)


async def examine(
    host: Host,
    peer: str | None,
    service: str | None,
    report: Report,
    proxy: str | None = None,
    *,
    lan: bool = True,
) -> bool:
    """Run the checks in the order in which opening a stream needs them.

    Return whether `peer` was reached or, without a peer, whether every check passed.
    """
    proxies = ProxySettings.read(proxy, host.environment)
    verdicts = set()

    def note(finding: Finding) -> None:
        verdicts.add(finding.verdict)
        report(finding)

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
    # The roster is fetched on other links, so that the probe meets the network's faults afresh.
    config.use_fleet(await machine.check_fleet(home, LinkManager(host, identity, proxies), note))
    links = LinkManager(host, identity, proxies)
    async with contextlib.aclosing(Probe(links)) as probe:
        await links.start([])
        machine.check_uplinks(links.monitor, note)
        machine.check_proxy(links, note)
        probe.lan = machine.check_lan(links, identity.id, note, wanted=lan)
        # With a peer, the time that a look-up may take is needed for the peer.
        await machine.check_advertised(links, note, with_dns=peer is None)
        if peer is not None:
            return await check_peer(probe, identity.id, config, peer, service, note)
        if not config.nameservers:
            note(skip("nameserver", "none is set, so peers beyond the LAN need an address"))
        await check_nameservers(probe, config.nameservers, identity.id, note)
        return Verdict.FAIL not in verdicts


def show(finding: Finding) -> None:
    verdict = click.style(f"{finding.verdict:4}", fg=COLOURS.get(finding.verdict))
    outcome = printable(finding.outcome, LONGEST_TEXT)
    click.echo(f"{verdict}  {finding.step:{STEP_WIDTH}}  {outcome}")
    if finding.cure:
        click.echo(f"      -> {printable(finding.cure, LONGEST_TEXT)}")
