"""`mobistream gateway`"""

import contextlib
import os
import socket

import click

from mobistream import log
from mobistream.cli.options import Options, any_user_option, warn_if_public, with_options
from mobistream.config import Home
from mobistream.fleet.storage import own_fleet
from mobistream.gateway.gateway import PORT, Gateway, is_at
from mobistream.process import run_daemon
from mobistream.protocol.addresses import LOOPBACK, Address
from mobistream.reload.reloader import OPTION, Reloader
from mobistream.system.host import Host
from mobistream.system.proxy import VARIABLES, Proxy

EXAMPLES = f"""\b
Examples:
  mobistream gateway &    then open http://{LOOPBACK}:{PORT}
  curl -x socks5h://{LOOPBACK}:{PORT} http://rover-7.fleet/
  curl -x http://{LOOPBACK}:{PORT} http://metrics.rover-7.fleet/metrics
"""


@click.command("gateway", epilog=EXAMPLES)
@click.argument("local", default=str(PORT))
@any_user_option
@click.option(OPTION, hidden=True)
@with_options(open_timeout="10s")
def command(options: Options, local: str, any_user: bool, saved_state: str | None) -> None:
    """Reach every member's services by name, through a SOCKS5 and HTTP proxy.

    SERVICE.NAME.fleet is that service. NAME.fleet goes by the port: 80 is web, 22 is ssh, and
    another number is the service of that name. The same port has a page of the fleet at /, a
    browser's settings at /proxy.pac, and Prometheus's targets at /targets/SERVICE.

    LOCAL is [HOST:]PORT, by default 127.0.0.1:7480. On loopback, only you and root may connect.
    """
    place = Address.parse_local(local, default_host=LOOPBACK)
    if options.proxy and _leads_to(options.proxy, place):
        raise ValueError("--proxy names this gateway itself")
    for name in VARIABLES:
        if _leads_to(os.environ.get(name, ""), place):
            del os.environ[name]
    options.start_logging()
    run_daemon(_run(options, place, any_user, Reloader(saved_state)))


def _leads_to(url: str, place: Address) -> bool:
    with contextlib.suppress(ValueError):
        proxy = Proxy.parse(url).address
        own = [socket.gethostname().lower(), *Host().addresses()] if place.is_wildcard else []
        return is_at(proxy, place) or proxy in [Address(host, place.port) for host in own]
    return False


async def _run(options: Options, place: Address, any_user: bool, reloader: Reloader) -> None:
    fleet = own_fleet()
    reloader.prepare(endpoint := options.endpoint())
    async with options.running(endpoint):
        gateway = Gateway(endpoint, place)
        reloader.restore(endpoint, allows=lambda service, id: False)
        async with gateway.listening(any_user=any_user) as address, reloader.serving(endpoint):
            log.info("gateway ready", page=f"http://{address}/")
            warn_if_public(address)
            gateway.tasks.start(gateway.follow_nicknames(Home()))
            await reloader.follow_fleet(endpoint, fleet)
