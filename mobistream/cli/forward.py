"""`mobistream forward`"""

import asyncio
import contextlib
import functools

import click

from mobistream import log
from mobistream.cli.options import Options, any_user_option, warn_if_public, with_options
from mobistream.config import parse_place, parse_route
from mobistream.process import run_daemon
from mobistream.protocol.addresses import Address
from mobistream.reload.reloader import OPTION, Reloader

EXAMPLES = """\b
Examples:
  mobistream forward robot 8080=web              then open http://localhost:8080
  mobistream forward base 15432=db ./api=api     a port and a Unix socket
  mobistream forward rover-7 udp:14550=drive     datagrams, which are fresh or dropped
"""


@click.command("forward", epilog=EXAMPLES)
@click.argument("peer")
@click.argument("routes", metavar="LOCAL=SERVICE...", nargs=-1, required=True)
@any_user_option
@click.option(OPTION, hidden=True)
@with_options()
def command(
    options: Options, peer: str, routes: tuple[str, ...], any_user: bool, saved_state: str | None
) -> None:
    """Make a peer's services appear at local addresses.

    PEER is a member's name, a nickname or an id, with an optional @HOST[:PORT]. LOCAL is
    [udp:][HOST:]PORT, on loopback unless it names a host, or a Unix socket's path. On loopback,
    only you and root may connect.
    """
    if peer in ("add", "remove") and "=" not in routes[0]:
        raise ValueError(f"to change the config's forwards, run `mobistream forwards {peer}`")
    options.start_logging()
    parsed = list(map(parse_route, routes))
    run_daemon(_forward(options, peer, parsed, any_user, Reloader(saved_state)))


async def _forward(
    options: Options, peer: str, routes: list[tuple[str, str]], any_user: bool, reloader: Reloader
) -> None:
    endpoint = options.endpoint()
    if reloader.is_check:  # Otherwise this would stop us only after the old program has gone.
        endpoint.check_findable(peer)
    reloader.prepare(endpoint)
    async with options.running(endpoint), contextlib.AsyncExitStack() as stack:
        reloader.restore(endpoint, allows=lambda service, id: False)
        forward = functools.partial(endpoint.forward, peer, any_user=any_user)
        bound = [
            (local, await stack.enter_async_context(forward(service, local)), service)
            for local, service in routes
        ]
        await stack.enter_async_context(reloader.serving(endpoint))
        # Only now is a member known that joined since the roster was saved.
        name = endpoint.config.name_of(endpoint.config.contact(peer).id)
        for local, address, service in bound:
            announce(local, address, name, service)
        await asyncio.Future()


def announce(given: str, bound: tuple[str, int], peer: str, service: str) -> None:
    """The system may have chosen the port."""
    if isinstance(local := parse_place(given), Address):
        local = type(local)(*bound)
    log.info("forwarding", local=str(local), peer=peer, service=service)
    if isinstance(local, Address):
        warn_if_public(local)
