"""`mobistream serve`"""

import contextlib
import errno
import functools
from pathlib import Path

import click

from mobistream import log
from mobistream.cli.guests import Guests, Refusals
from mobistream.cli.invitation import invitation
from mobistream.cli.options import Options, with_options
from mobistream.config import Home
from mobistream.endpoint import Endpoint
from mobistream.ids import PEER_PORT
from mobistream.process import run_daemon
from mobistream.protocol.frames import check_service

EXAMPLES = """\b
Examples:
  mobistream serve --allow laptop ssh=22
  mobistream serve --allow ssh=laptop --allow web=base ssh=22 web=8080
  mobistream serve --allow-file fleet db=/run/postgresql/.s.PGSQL.5432
"""


@click.command("serve", epilog=EXAMPLES)
@click.argument("offers", metavar="SERVICE=TARGET...", nargs=-1, required=True)
@click.option(
    "--allow",
    metavar="[SERVICE=]PEER",
    multiple=True,
    help="Let this nickname or id use one service, or all. May be repeated.",
)
@click.option(
    "--allow-file",
    metavar="FILE",
    type=Path,
    multiple=True,
    help="Likewise for each line of this file. Edits need no restart. May be repeated.",
)
@with_options
def command(
    options: Options, offers: tuple[str, ...], allow: tuple[str, ...], allow_file: tuple[Path, ...]
) -> None:
    """Offer local servers to the peers that you allow.

    TARGET is [HOST:]PORT, on loopback unless it names a host, or the path of a Unix socket. Peers
    dial port 7401, unless --listen says otherwise. It prints what to run on the other side.
    """
    targets = _parse_offers(offers)
    guests = Guests(targets, allow, allow_file)
    options.start_logging()
    run_daemon(_serve(options, targets, guests))


def _parse_offers(offers: tuple[str, ...]) -> dict[str, str]:
    targets: dict[str, str] = {}
    for offer in offers:
        service, _, target = map(str.strip, offer.partition("="))
        if not (service and target):
            raise ValueError(f"{offer!r} is not SERVICE=TARGET, such as ssh=22")
        if targets.setdefault(check_service(service), target) != target:
            raise ValueError(f"the service {service!r} is given two targets")
    return targets


async def _serve(options: Options, targets: dict[str, str], guests: Guests) -> None:
    # Whatever state the file is in: a device in the field may have no other way in.
    config = Home().overridden(Home().stored_config())
    async with contextlib.AsyncExitStack() as stack:
        try:
            endpoint = await stack.enter_async_context(options.endpoint(PEER_PORT, config))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                error.strerror = (
                    f"{error.strerror}. Give one `serve` all the services, "
                    f"or give this one another port, as with `--listen :{PEER_PORT + 1}`"
                )
            raise
        log.logger.addFilter(refusals := Refusals(guests))
        servers = [
            await endpoint.expose(target, service, allow=functools.partial(guests.allows, service))
            for service, target in targets.items()
        ]

        def review() -> None:
            refusals.forget()
            for server in servers:
                server.check_access()

        _announce(endpoint, targets, guests)
        await guests.grants.follow(review)


def _announce(endpoint: Endpoint, targets: dict[str, str], guests: Guests) -> None:
    with contextlib.suppress(BrokenPipeError):  # that nobody reads it is no reason to stop
        click.echo("\n".join(invitation(endpoint, targets)))
    log.info("serving", id=endpoint.id, port=endpoint.port, services=targets)
    if not guests.grants.entries:
        log.warning("nobody is allowed yet: see --allow and --allow-file")
