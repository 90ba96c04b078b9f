"""`mobistream status`"""

import contextlib
import dataclasses
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import psutil

from mobistream.allowfile import running_lists
from mobistream.cli.status_table import lines_of
from mobistream.config import Config, Home
from mobistream.errors import describe
from mobistream.links import control
from mobistream.links.control import Message

JSON_VERSION = 1
ANSWER_TIMEOUT = 3.0
MAX_ASKING = 256

EXAMPLES = """\b
Examples:
  mobistream status
  mobistream status --json | jq '.endpoints[].streams[] | select(.unacked > 0)'
  mobistream status --end 3fa9
"""


@click.command("status", epilog=EXAMPLES)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with every field.")
@click.option(
    "--end",
    metavar="STREAM",
    help="End the stream whose id starts with this. The programs at both ends get an error.",
)
def command(as_json: bool, end: str | None) -> None:
    """Show this user's running endpoints and their streams.

    That covers every program that uses the library, not only commands. It also names the broken
    lines of the config, and of the allow files that are in use.
    """
    config = Home().stored_config()
    with ThreadPoolExecutor() as pool:
        lists = pool.submit(running_lists)  # meanwhile, or a stopped `serve` is waited for twice
        endpoints = _survey(config)
    if end is not None:
        stream = _end(end.strip().lower(), endpoints)
        report: Message = {"ended": stream}
        lines = [f"Ended stream {stream['id']} ({stream['service']})."]
    else:
        running = (fault for each in lists.result() for fault in each.faults)
        faults = list(dict.fromkeys([*config.faults, *running]))
        report = {
            "endpoints": list(endpoints.values()),
            "faults": list(map(dataclasses.asdict, faults)),
        }
        columns = shutil.get_terminal_size().columns
        lines = [] if as_json else lines_of(endpoints.values(), faults, columns)
    click.echo(json.dumps({"version": JSON_VERSION, **report}) if as_json else "\n".join(lines))


def _survey(config: Config) -> dict[Path, Message]:
    paths = control.sockets()
    with ThreadPoolExecutor(MAX_ASKING) as pool:
        answers = dict(zip(paths, pool.map(_look_at, paths), strict=True))
    endpoints = {path: endpoint for path, endpoint in answers.items() if endpoint}
    # For endpoints that read no config, or read it before the nickname was added.
    nicknames = {peer.id: name for name, peer in reversed(config.peers.items())}
    for endpoint in endpoints.values():
        for stream in endpoint["streams"]:
            stream["nickname"] = stream["nickname"] or nicknames.get(stream["peer"])
    return endpoints


def _look_at(path: Path) -> Message | None:
    pid = control.pid_of(path)
    try:
        answer = control.ask(path, {}, ANSWER_TIMEOUT)
    except (OSError, ValueError) as error:
        return _silent(pid, error)
    return answer and {"pid": pid, "answering": True, "problem": None, **answer}


def _silent(pid: int, error: Exception) -> Message:
    """What the kernel can tell of an endpoint that tells nothing."""
    waited = isinstance(error, TimeoutError | BlockingIOError)
    command, problem = [], "its event loop is blocked" if waited else describe(error)
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        command = process.cmdline()
        if process.status() == psutil.STATUS_STOPPED:
            problem = f"it is stopped: `kill -CONT {pid}` continues it"
    return {
        "pid": pid,
        "answering": False,
        "problem": problem,
        "command": command,
        "id": None,
        "addresses": [],
        "services": [],
        "nameservers": [],
        "streams": [],
    }


def _end(prefix: str, endpoints: dict[Path, Message]) -> Message:
    if not prefix:
        raise ValueError("--end takes the start of a stream's id, as `mobistream status` shows it")
    # If both ends of a stream are on this machine, two endpoints hold its id.
    holders = [
        (path, stream)
        for path, endpoint in endpoints.items()
        for stream in endpoint["streams"]
        if stream["id"].startswith(prefix)
    ]
    ids = {stream["id"] for _, stream in holders}
    if not ids:
        silent = not all(endpoint["answering"] for endpoint in endpoints.values())
        among = " among the endpoints that answer" if silent else ""
        raise ValueError(f"no stream's id starts with {prefix!r}{among}")
    if len(ids) > 1:
        raise ValueError(f"the ids of {len(ids)} streams start with {prefix!r}: give more of it")
    request = {"end": ids.pop()}
    answers = [control.ask(path, request, ANSWER_TIMEOUT) for path, _ in holders]
    if not any(answer and answer["ended"] for answer in answers):
        raise ValueError(f"stream {request['end']} has just ended by itself")
    stream: Message = holders[0][1]
    return stream
