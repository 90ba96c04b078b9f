"""The `mobistream-nameserver` command."""

import asyncio
import contextlib
import gc
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from mobistream.access import ANYONE
from mobistream.allowfile import AllowList, allow_file
from mobistream.config import Home
from mobistream.files import Fault
from mobistream.ids import NAMESERVER_PORT, parse_id
from mobistream.process import configure_logging, one_line_errors, run_daemon
from mobistream.protocol.addresses import LOOPBACK, Address
from mobistream.tasks import Tasks
from mobistream.version import VERSION
from nameserver import monitoring
from nameserver.daemon import Nameserver
from nameserver.limits import Limits
from nameserver.sqlite import SqliteStore
from nameserver.store import REDIS_SCHEMES, Store

DATABASE = "nameserver.db"
BYTES_A_MEGABIT = 125_000
# Young objects are collected after each interval, in seconds. The heap is measured after so many
# intervals, and all of it is collected if it has grown by this factor.
GC_INTERVAL, GC_CHECK_EVERY, GC_GROWTH = 0.1, 20, 1.25
GC_NEVER = 2**31 - 1

EXAMPLES = """\b
Examples:
  mobistream-nameserver --admin ADMIN_ID
  mobistream-nameserver --allow-file /etc/mobistream/fleet
  mobistream-nameserver --listen :7500 --allow ROBOT_ID --allow LAPTOP_ID
  mobistream-nameserver --listen 127.0.0.1:7400 --open --store memory:
  mobistream-nameserver --allow-file /etc/mobistream/fleet --monitor 7402
  mobistream-nameserver list

It logs its contact, ID@HOST:PORT. Give that to `mobistream fleet create`, or without a fleet to
`mobistream nameserver add` on each machine.
"""


@click.group(
    commands=[monitoring.list_command, monitoring.health_command],
    invoke_without_command=True,
    subcommand_metavar="[COMMAND]",
    epilog=EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.option(
    "--listen",
    metavar="[HOST]:PORT",
    multiple=True,
    default=[f":{NAMESERVER_PORT}"],
    help="Where to listen. Without a host, on every address. May be repeated.",
)
@click.option(
    "--admin",
    "admins",
    metavar="ID",
    multiple=True,
    help="Keep the fleet that this id creates, and admit its members. May be repeated.",
)
@click.option("--allow", metavar="ID", multiple=True, help="Admit this id. May be repeated.")
@click.option(
    "--allow-file",
    "allow_files",
    metavar="FILE",
    type=Path,
    multiple=True,
    help="Admit the ids in this file, one a line. Edits need no restart. May be repeated.",
)
@click.option("--open", "is_open", is_flag=True, help="Admit anyone.")
@click.option(
    "--store",
    metavar="URL",
    envvar="MOBISTREAM_STORE",
    show_envvar=True,
    help="sqlite:PATH, memory:, or for replicas redis[s]://HOST or "
    f"redis[s]+sentinel://HOST,.../MASTER.  [default: {DATABASE} in the config folder]",
)
@click.option(
    "--advertise",
    metavar="HOST[:PORT]",
    multiple=True,
    help="Where other replicas can dial this one. May be repeated.  [default: where it listens]",
)
@click.option(
    "--front",
    metavar="IP[/PREFIX]",
    multiple=True,
    help="A proxy, such as nginx or HAProxy, that connects from here. Its PROXY protocol headers "
    "are believed. May be repeated.",
)
@click.option(
    "--relay/--no-relay",
    default=None,
    help="Relay for peers that can't dial each other.  [default: on, but off with --open]",
)
@click.option(
    "--max-relays",
    metavar="N",
    type=click.IntRange(min=1),
    default=Limits.total_relays,
    help="Relayed connections in all.",
)
@click.option(
    "--max-relays-per-id",
    metavar="N",
    type=click.IntRange(min=1),
    default=Limits.relays,
    help="Relayed connections that one id may ask for.",
)
@click.option(
    "--relay-rate",
    metavar="MBIT",
    type=click.FloatRange(min=0, min_open=True),
    default=Limits.relay_rate / BYTES_A_MEGABIT,
    help="Megabits a second that one id may send through the relay.",
)
@click.option(
    "--monitor",
    "monitor_at",
    metavar="[HOST:]PORT",
    multiple=True,
    help="Serve /health and /metrics over HTTP. Without a host, on loopback. May be repeated.",
)
@click.option("--json-logs", is_flag=True, help="Log one JSON object a line.")
@click.option("-v", "--verbose", is_flag=True, help="Log each publish, link and relay too.")
@click.version_option(VERSION, message="mobistream-nameserver %(version)s")
@one_line_errors()
def main(
    admins: tuple[str, ...],
    allow: tuple[str, ...],
    allow_files: tuple[Path, ...],
    is_open: bool,
    store: str | None,
    max_relays: int,
    max_relays_per_id: int,
    relay_rate: float,
    monitor_at: tuple[str, ...],
    json_logs: bool,
    verbose: bool,
    **options: Any,
) -> None:
    """Tell mobistream peers where to find each other, and relay for those behind NATs."""
    if _runs_subcommand(click.get_current_context()):
        return
    if is_open and (allow or allow_files):
        raise ValueError("--open admits anyone, so it can't go with --allow or --allow-file")
    if not (is_open or admins or allow or allow_files):
        raise ValueError(
            "say who may use it: --admin ID, --allow ID, --allow-file FILE, or --open for anyone"
        )
    http_addresses = [Address.parse_local(text, default_host=LOOPBACK) for text in monitor_at]
    configure_logging(json=json_logs, verbose=verbose)
    home = Home()
    admitted = allow_list(allow, allow_files)
    nameserver = Nameserver(
        allow=ANYONE if is_open else lambda id: id in admitted,
        admins=admins,
        store=SqliteStore(home.path / DATABASE) if store is None else _store_at(store),
        limits=Limits(
            relays=max_relays_per_id,
            total_relays=max_relays,
            relay_rate=relay_rate * BYTES_A_MEGABIT,
        ),
        identity=home.identity(),
        **options,
    )
    run_daemon(_serve(nameserver, admitted if allow_files else None, http_addresses))


def _runs_subcommand(context: click.Context) -> bool:
    command = context.invoked_subcommand
    if command and ParameterSource.COMMANDLINE in map(context.get_parameter_source, context.params):
        raise ValueError(f"`{command}` asks a running nameserver, so no option goes before it")
    return command is not None


def allow_list(given: Sequence[str], paths: Sequence[Path]) -> AllowList[str]:
    files = list(map(allow_file, paths))

    def parse() -> tuple[set[str], list[Fault]]:
        ids, faults = set(map(parse_id, given)), []
        for file in files:
            faults += file.parse(lambda entry: ids.add(parse_id(entry)))
        return ids, faults

    return AllowList(files, parse)


def _store_at(url: str) -> Store:
    scheme, colon, rest = url.strip().partition(":")
    path = rest.removeprefix("//")
    match scheme.lower():
        case "memory" if not path:
            return Store()
        case "sqlite" if path:
            return SqliteStore(Path(path).expanduser())
        case name if name in REDIS_SCHEMES:
            try:
                from nameserver.redis_store import RedisStore
            except ModuleNotFoundError:
                raise ValueError("a Redis store needs: pip install 'mobistream[redis]'") from None
            return RedisStore(url)
    # The rest of a URL may hold a password.
    raise ValueError(f"--store takes redis://HOST, sqlite:PATH or memory:, not {scheme + colon!r}")


async def _serve(
    nameserver: Nameserver, admitted: AllowList[str] | None, http_addresses: list[Address]
) -> None:
    async with nameserver, contextlib.AsyncExitStack() as stack:
        for address in http_addresses:
            await stack.enter_async_context(monitoring.serve_http(nameserver, address))
        tasks = await stack.enter_async_context(contextlib.aclosing(Tasks()))
        tasks.start(monitoring.serve_commands(nameserver))
        tasks.start(collect_garbage())
        await (admitted.follow(nameserver.check_access) if admitted else asyncio.Future())


async def collect_garbage() -> None:
    """Schedule the process's garbage collection until cancelled, to keep its pauses short.

    Python collects when allocations exceed frees. When links come as fast as they go, young objects
    therefore pile up for one long pause, and full collections recur though the heap has not grown.
    """
    thresholds, lowest = gc.get_threshold(), sys.getallocatedblocks()
    gc.set_threshold(*thresholds[:2], GC_NEVER)
    try:
        while True:
            for _ in range(GC_CHECK_EVERY):
                await asyncio.sleep(GC_INTERVAL)
                gc.collect(1)
            lowest = min(lowest, blocks := sys.getallocatedblocks())
            if blocks > GC_GROWTH * lowest:
                gc.collect()
                lowest = sys.getallocatedblocks()
    finally:
        gc.set_threshold(*thresholds)


if __name__ == "__main__":
    main()
