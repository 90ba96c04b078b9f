"""`mobistream serve`"""

import asyncio
import contextlib
import errno
import functools
import getpass
import shlex
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

import click

from mobistream import log
from mobistream.cli.access import AccessList, RefusalFilter
from mobistream.cli.forward import announce
from mobistream.cli.options import Options, name_option, with_options
from mobistream.config import (
    FLEET_SUFFIX,
    UDP,
    Config,
    Forward,
    Home,
    parse_place,
    parse_target,
    plain_place,
)
from mobistream.endpoint import Endpoint
from mobistream.fleet.storage import add_members, own_fleet
from mobistream.ids import PEER_PORT, Contact
from mobistream.log import redacted
from mobistream.process import run, run_daemon
from mobistream.protocol.addresses import Address, LineAddress, UdpAddress
from mobistream.protocol.mux_frames import check_service
from mobistream.reload.endpoint import ReloadableEndpoint
from mobistream.reload.reloader import OPTION, Reloader
from mobistream.tasks import Tasks

RETRY_FORWARD_AFTER = 2.0

EXAMPLES = """\b
Examples:
  mobistream serve ssh=22    # in a fleet, whose grants say who may
  mobistream serve           # the same, after `mobistream service add ssh 22`
  mobistream serve --allow laptop ssh=22 drive=udp:14550
  mobistream serve --allow ssh=laptop --allow web=base ssh=22 web=8080
  mobistream serve --allow-file fleet db=/run/postgresql/.s.PGSQL.5432
"""


@click.command("serve", epilog=EXAMPLES)
@click.argument("offers", metavar="[SERVICE=TARGET]...", nargs=-1)
@click.option(
    "--allow",
    metavar="[SERVICE=]PEER",
    multiple=True,
    help="Let this member, nickname or id use one service, or all. May be repeated.",
)
@click.option(
    "--allow-file",
    metavar="FILE",
    type=Path,
    multiple=True,
    help="Likewise for each line of this file. Edits need no restart. May be repeated.",
)
@click.option(
    "--join",
    "token",
    metavar="TOKEN",
    help="First join a fleet, as `mobistream join --wait` does, unless that has been done. "
    "With `-`, the token is read from stdin.",
)
@name_option
@click.option(OPTION, hidden=True)
@with_options()
def command(
    options: Options,
    offers: tuple[str, ...],
    allow: tuple[str, ...],
    allow_file: tuple[Path, ...],
    token: str | None,
    name: str | None,
    saved_state: str | None,
) -> None:
    """Offer local servers to the peers that you, or the fleet's grants, allow.

    TARGET is [udp:][HOST:]PORT, on loopback unless it names a host, or a Unix socket's path.
    Without any, it offers those of `mobistream service list`. Peers dial port 7401, unless --listen
    says otherwise. It prints what to run on the other side. It also runs the forwards of
    `mobistream forwards list`.
    """
    reloader = Reloader(saved_state)
    # The token is read first: if a space has split it, the offers' error would show its end.
    invitation = None
    if token is not None and not reloader.has_reloaded:
        from mobistream.cli import join  # Importing this would slow a reload.

        invitation = join.read_token((token,))
    given = _parse_offers(offers)
    stored = Home().stored_config()
    if not (given or reloader.has_reloaded or stored.services or stored.forwards):
        raise ValueError(
            "there is nothing to serve: give SERVICE=TARGET, or run `mobistream service add`"
        )
    options.start_logging()
    if invitation:
        own_name = join.own_name(name, invitation)
        member = run(join.join_fleet(invitation, own_name, options.proxy, wait=True))
        if warning := join.unused_choices(member, name, token=invitation):
            log.warning("already a member", detail=warning)
        log.info("in the fleet", name=member.name, group=member.group)
    elif name is not None and token is None:
        raise ValueError("--name goes with --join")
    fleet = own_fleet()
    # Start even if the config is unusable: this may be the only way into a remote device.
    config = add_members(Home().overridden(Home().stored_config()), Home())
    targets = given or config.services
    access = AccessList([*targets, *reloader.services_in_use], allow, allow_file, config.members)
    if given:  # The config's services come and go.
        access.check_services()
    run_daemon(_serve(options, targets, config, access, reloader, fleet))


def _parse_offers(offers: tuple[str, ...]) -> dict[str, str]:
    targets: dict[str, str] = {}
    for offer in offers:
        service, _, target = map(str.strip, offer.partition("="))
        if not (service and target):
            raise ValueError(f"{redacted([offer])[0]!r} is not SERVICE=TARGET, such as ssh=22")
        parse_target(target := plain_place(target))
        if targets.setdefault(check_service(service), target) != target:
            raise ValueError(f"the service {service!r} is given two targets")
    return targets


async def _serve(
    options: Options,
    targets: dict[str, str],
    config: Config,
    access: AccessList,
    reloader: Reloader,
    fleet: str | None,
) -> None:
    reloader.prepare(endpoint := options.endpoint(PEER_PORT, config))
    async with contextlib.AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(options.running(endpoint))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                error.strerror = (
                    f"{error.strerror}. Give one `serve` all the services, "
                    f"or give this one another port, as with `--listen :{PEER_PORT + 1}`"
                )
            raise
        log.logger.addFilter(refusals := RefusalFilter(access, endpoint.id))

        def allows(service: str, id: str) -> bool:
            granted = config.members and config.members.allows(id, endpoint.id, service)
            return granted or access.allows(service, id)

        reloader.restore(endpoint, allows)
        for service, target in targets.items():
            await endpoint.expose(target, service, allow=functools.partial(allows, service))
        problems = {each: await _start_forward(endpoint, each, stack) for each in config.forwards}
        ignored = [f"a forward for now, as it {each}" for each in problems.values() if each]
        ignored += _unused(config, targets)
        await stack.enter_async_context(reloader.serving(endpoint, ignored))

        def on_access_change() -> None:
            refusals.forget()
            endpoint.check_access()

        def on_roster_change() -> None:
            refusals.forget()
            access.grants.is_stale = True  # It may have members' names.

        endpoint.on_roster_change(on_roster_change)
        _announce(endpoint, targets, access, is_new=not reloader.has_reloaded)
        listeners = await stack.enter_async_context(contextlib.AsyncExitStack())
        tasks = await stack.enter_async_context(contextlib.aclosing(Tasks()))
        tasks.start(reloader.follow_fleet(endpoint, fleet))
        for forward in filter(problems.get, problems):
            log.warning("cannot forward yet", service=forward.service, cause=problems[forward])
            tasks.start(_keep_trying(endpoint, forward, listeners))
        await access.grants.follow(on_access_change)


def _unused(config: Config, targets: dict[str, str]) -> list[str]:
    names = ", ".join(name for name in config.services if name not in targets)
    why = "as this `serve` was started with SERVICE=TARGET"
    return [f"the config's services ({names}), {why}"] if names else []


async def _start_forward(
    endpoint: ReloadableEndpoint, forward: Forward, stack: contextlib.AsyncExitStack
) -> str:
    """Give the problem, if any. None may stop us, as this may be the only way into a device."""
    listening = endpoint.forward_whenever_known(
        forward.peer, forward.service, forward.local, any_user=forward.any_user
    )
    try:
        bound = await stack.enter_async_context(listening)
        announce(forward.local, bound, forward.peer, forward.service)
    except OSError as error:
        return str(error.strerror)
    return ""


async def _keep_trying(
    endpoint: ReloadableEndpoint, forward: Forward, stack: contextlib.AsyncExitStack
) -> None:
    """At boot, its folder or its address may be yet to come."""
    while await _start_forward(endpoint, forward, stack):
        await asyncio.sleep(RETRY_FORWARD_AFTER)


def _announce(
    endpoint: Endpoint, targets: dict[str, str], access: AccessList, *, is_new: bool
) -> None:
    with contextlib.suppress(BrokenPipeError):  # Serve even if nobody reads stdout.
        if is_new and targets:
            click.echo("\n".join(_client_commands(endpoint, targets)))
    log.info("serving", id=endpoint.id, port=endpoint.port, services=targets)
    if targets and not (access.grants.entries or endpoint.config.members):
        log.warning("nobody is allowed yet: see --join, --allow and --allow-file")


def _client_commands(endpoint: Endpoint, targets: Mapping[str, str]) -> Iterator[str]:
    """The commands that reach this endpoint, ready to paste on the other machine."""
    nameservers = endpoint.config.nameservers
    options = [word for contact in nameservers for word in ("--nameserver", str(contact))]
    addresses = _addresses(endpoint)
    best, others = next(iter(addresses), None), addresses[1:]
    line = LineAddress.parse(endpoint.lines[0]) if endpoint.lines else None
    peer = str(Contact(endpoint.id, None if nameservers else best, line))
    if name := endpoint.config.members and endpoint.config.members.name_of(endpoint.id):
        peer, options = name, []
    for service, target in targets.items():
        connect = shlex.join(["mobistream", "connect", *options, peer, service])
        yield f"To reach {service}, run this on the other side:"
        if service.lower() == "ssh":
            login = _login(name or socket.gethostname())
            if name:
                yield "  " + shlex.join(["ssh", login + FLEET_SUFFIX])
                yield "or, if `mobistream fleet ssh` has not been run there:"
            yield "  " + shlex.join(["ssh", "-o", f"ProxyCommand={connect}", login])
        else:
            route = f"{_local_for(service, target)}={service}"
            yield "  " + shlex.join(["mobistream", "forward", *options, peer, route])
            if not route.startswith(UDP):
                yield "or, for stdin and stdout:"
                yield "  " + connect
    if line:
        yield f"In place of {line.device}, name the device at that end of the line."
    if others and not nameservers:
        yield f"This machine is also at {', '.join(map(str, others))}."
    for each in map(Address.parse, endpoint.advertised):
        if not (each.host or nameservers):
            yield f"From outside, use the router's or host's address, with port {each.port}."


def _addresses(endpoint: Endpoint) -> list[Address]:
    """Our addresses, the likeliest first, or the host name while the machine is offline."""
    outside = [each for each in map(Address.parse, endpoint.advertised) if each.host]
    own = sorted(map(Address.parse, endpoint.addresses), key=lambda a: a.is_loopback)
    addresses = list(dict.fromkeys(outside + own))
    return addresses or ([Address(socket.gethostname(), endpoint.port)] if endpoint.port else [])


def _local_for(service: str, target: str) -> str:
    """Suggest a port that resembles the target's, needs no root, and is unlikely to be taken."""
    place = parse_place(target)
    if isinstance(place, str):
        return f"./{service}.sock"
    return UDP * isinstance(place, UdpAddress) + str(20000 + place.port % 10000)


def _login(host: str) -> str:
    try:
        return f"{getpass.getuser()}@{host}"
    except (KeyError, OSError):  # A container's user may have no name.
        return host
