"""`mobistream doctor`"""

import click

from mobistream.cli.doctor.examination import examine
from mobistream.cli.doctor.findings import Finding, Verdict
from mobistream.links.host import Host
from mobistream.process import run
from mobistream.protocol.codec import printable
from mobistream.protocol.frames import check_service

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
def command(peer: str | None, service: str | None) -> None:
    """Find out why a peer can't be reached.

    It checks each step from the config to a handshake with PEER, and suggests a cure for any that
    fails. It takes ten seconds at most, or longer on a slow serial line.

    The peer's application sees nothing unless you name a SERVICE. Then a real stream is opened to
    it, and aborted at once.

    The exit status is 0 only if PEER was reached or, without PEER, if no check failed.
    """
    if service is not None:
        check_service(service)
    healthy = run(examine(Host(), peer, service, show))
    if peer is not None:
        click.echo("The peer can be reached." if healthy else "The peer can't be used from here.")
    raise SystemExit(0 if healthy else 1)


def show(finding: Finding) -> None:
    verdict = click.style(f"{finding.verdict:4}", fg=COLOURS.get(finding.verdict))
    click.echo(
        f"{verdict}  {finding.step:{STEP_WIDTH}}  {printable(finding.outcome, LONGEST_TEXT)}"
    )
    if finding.cure:
        click.echo(f"      -> {printable(finding.cure, LONGEST_TEXT)}")
