"""`mobistream status`"""

import dataclasses
import json
import os
import shutil
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from mobistream.allowfile import running_lists
from mobistream.columns import clip, table
from mobistream.config import UDP, Config, Home
from mobistream.errors import describe
from mobistream.files import Fault
from mobistream.fleet.storage import add_members
from mobistream.ids import short
from mobistream.links.routes import Found
from mobistream.log import redacted
from mobistream.protocol.codec import printable
from mobistream.system import control
from mobistream.system.commands import process_info
from mobistream.system.control import Message

JSON_VERSION = 1
ANSWER_TIMEOUT = 3.0

HEADINGS = "STREAM", "PEER", "SERVICE", "STATE", "PATH", "RTT", "SENT", "RECV", "UNACK", "RES"
NAMES = HEADINGS.index("PEER"), HEADINGS.index("SERVICE")
NUMBERS = range(HEADINGS.index("RTT"), len(HEADINGS))
SHORTEST_ID = 6
FOUND: dict[str | None, str] = {
    Found.GIVEN: "found at the address given",
    Found.CACHE: "found at its last address",
    Found.NAMESERVER: "found by the nameserver",
    Found.PEER: "found at an address that it told us",
    Found.LAN: "found on the LAN",
    Found.PUNCH: "reached by hole punching",
    Found.INCOMING: "it dialled us",
}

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
    config = add_members(Home().stored_config(), Home())
    with ThreadPoolExecutor() as pool:
        lists = pool.submit(running_lists)  # Then we wait only once for a stopped `serve`.
        endpoints = query_endpoints(config)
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
        lines = [] if as_json else _report_lines(endpoints.values(), faults, columns)
    click.echo(json.dumps({"version": JSON_VERSION, **report}) if as_json else "\n".join(lines))


def query_endpoints(config: Config) -> dict[Path, Message]:
    endpoints = control.in_parallel(_query, control.sockets())
    # An endpoint may read no config, or may have read it before the name was known.
    for endpoint in endpoints.values():
        for stream in endpoint["streams"]:
            if not stream["nickname"]:
                name = config.name_of(stream["peer"])
                stream["nickname"] = None if name == short(stream["peer"]) else name
    return endpoints


def _query(path: Path) -> Message | None:
    pid = control.pid_of(path)
    try:
        answer = control.ask(path, {}, ANSWER_TIMEOUT)
    except (OSError, ValueError) as error:
        return _describe_unresponsive(pid, error)
    return answer and {"pid": pid, "answering": True, "problem": None, "forwards": [], **answer}


def _describe_unresponsive(pid: int, error: Exception) -> Message:
    """Describe an endpoint that does not answer, from what the kernel knows of its process."""
    waited = isinstance(error, TimeoutError | BlockingIOError)
    command, problem = [], "its event loop is blocked" if waited else describe(error)
    if process := process_info(pid):
        command = redacted(process.command)
        if process.is_stopped:
            problem = f"it is stopped: `kill -CONT {pid}` continues it"
    known = {"pid": pid, "answering": False, "problem": problem, "command": command, "id": None}
    lists = "addresses", "services", "nameservers", "forwards", "streams"
    return known | {name: [] for name in lists}


def _end(prefix: str, endpoints: dict[Path, Message]) -> Message:
    if not prefix:
        raise ValueError("--end takes the start of a stream's id, as `mobistream status` shows it")
    # If both ends of a stream are on this machine, two endpoints hold its id.
    matches = [
        (path, stream)
        for path, endpoint in endpoints.items()
        for stream in endpoint["streams"]
        if stream["id"].startswith(prefix)
    ]
    ids = {stream["id"] for _, stream in matches}
    if not ids:
        silent = not all(endpoint["answering"] for endpoint in endpoints.values())
        among = " among the endpoints that answer" if silent else ""
        raise ValueError(f"no stream's id starts with {prefix!r}{among}")
    if len(ids) > 1:
        raise ValueError(f"the ids of {len(ids)} streams start with {prefix!r}: give more of it")
    request = {"end": ids.pop()}
    answers = [control.ask(path, request, ANSWER_TIMEOUT) for path, _ in matches]
    if not any(answer and answer["ended"] for answer in answers):
        raise ValueError(f"stream {request['end']} has just ended by itself")
    stream: Message = matches[0][1]
    return stream


# The report for people. With usual values it fits in 80 columns.


def _report_lines(
    endpoints: Collection[Message], faults: Collection[Fault], columns: int
) -> list[str]:
    digits = _digits_to_tell_apart({s["id"] for each in endpoints for s in each["streams"]})
    lines: list[str] = []
    for endpoint in endpoints:
        lines += ["", clip(_process_line(endpoint), columns), *_summary(endpoint)]
        if endpoint["streams"]:
            rows = [HEADINGS, *(_row(stream, digits) for stream in endpoint["streams"])]
            fitted = table(rows, right=NUMBERS, width=columns - 2, shorten=NAMES)
            lines += [f"  {line}" for line in fitted]
            lines += _notes(endpoint["streams"], digits)
    lines = lines[1:] or ["No endpoint is running."]
    if faults:
        lines += ["", "Ignored, and granting nothing:", *(f"  {fault}" for fault in faults)]
    return [printable(line, len(line)) for line in lines]


def _process_line(endpoint: Message) -> str:
    program, *arguments = endpoint["command"] or [""]
    folder, name = os.path.split(program)
    name = os.path.basename(folder) if name == "__main__.py" else name
    return " ".join([f"pid {endpoint['pid']}:", name, *arguments])


def _summary(endpoint: Message) -> Iterator[str]:
    if not endpoint["answering"]:
        yield f"  not answering: {endpoint['problem']}"
        return
    yield f"  id {endpoint['id']}"
    if endpoint["services"]:
        where = f" at {endpoint['addresses'][0]}" if endpoint["addresses"] else ""
        yield f"  serves {', '.join(endpoint['services'])}{where}"
    for each in endpoint["nameservers"]:
        state = f"attached{_way(each)}" if each["attached"] else f"not attached: {each['problem']}"
        yield f"  nameserver {each['address']} {state}"
    for each in endpoint["forwards"]:
        yield from _forward_lines(each)
    if not endpoint["streams"]:
        yield "  no streams"


def _forward_lines(forward: Message) -> Iterator[str]:
    yield f"  forwards {forward['local']} to {forward['service']}"
    is_udp = forward["local"].startswith(UDP)
    if forward["problem"]:
        yield f"    new {'senders fail' if is_udp else 'clients wait'}: {forward['problem']}"
    if count := forward["other_users"]:
        yield f"    refused {count} from other users: --any-user admits them"
    if count := forward["unknown_users"]:
        yield f"    refused {count} that closed before the kernel told their user"
        cure = "keep the socket open" if is_udp else "forward a Unix socket's path instead"
        yield f"      -> {cure}, or add --any-user"


def _row(stream: Message, digits: int) -> tuple[str, ...]:
    return (
        stream["id"][:digits],
        _peer(stream),
        stream["service"],
        stream["state"],
        stream["path"] or "-",
        _duration(stream["round_trip"]) if stream["state"] == "connected" else "-",
        *(_size(stream[field]) for field in ("sent", "received", "unacked")),
        str(stream["resumes"]),
    )


def _notes(streams: list[Message], digits: int) -> list[str]:
    """List each peer's problem or link once, as its streams usually share it."""
    notes = ((_peer(each), each["problem"] or _link(each)) for each in streams)
    counts = "{sent} datagrams sent, {delivered} delivered, {dropped} dropped; {received} received"
    return list(dict.fromkeys(f"  {peer}: {note}" for peer, note in notes if note)) + [
        f"  {each['id'][:digits]}: {counts.format_map(each['datagrams'])}"
        for each in streams
        if each.get("datagrams")
    ]


def _link(stream: Message) -> str:
    parts = FOUND.get(stream.get("found")), _way(stream) and f"linked{_way(stream)}"
    return ", ".join(filter(None, parts))


def _way(link: Message) -> str:
    wording = {"interface": " on {}", "proxy": " through {}", "standby": ", with a standby on {}"}
    return "".join(text.format(link[key]) for key, text in wording.items() if link.get(key))


def _digits_to_tell_apart(ids: set[str]) -> int:
    digits = SHORTEST_ID
    while len({id[:digits] for id in ids}) < len(ids):
        digits += 1
    return digits


def _peer(stream: Message) -> str:
    return str(stream["nickname"] or short(stream["peer"]))


def _duration(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds >= 1 else f"{_few_digits(seconds * 1000)}ms"


def _size(count: int) -> str:
    power = next(power for power in range(7) if count < 999.5 * 1000**power)
    return f"{_few_digits(count / 1000**power)}{'kMGTPE'[power - 1]}" if power else str(count)


def _few_digits(number: float) -> str:
    return f"{number:.1f}" if number < 9.95 else f"{number:.0f}"
