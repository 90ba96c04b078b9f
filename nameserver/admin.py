"""The `list` and `health` commands, and the daemon's answers to them over a Unix socket."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime

import click

from mobistream.discovery.messages import Record
from mobistream.errors import describe
from mobistream.process import one_line_errors
from mobistream.protocol.codec import printable
from mobistream.system import control
from mobistream.system.control import Message
from nameserver.daemon import Nameserver

SOCKET_PREFIX = "nameserver-"
JSON_VERSION = 1
ANSWER_TIMEOUT = 10.0
HEADINGS = "ID", "STATE", "SINCE", "SERVICES", "ADDRESSES"


async def serve(nameserver: Nameserver) -> None:
    """Answer this user's commands until cancelled."""

    async def answer(request: Message) -> Message:
        reply: Message = {"contact": nameserver.contact, "problem": nameserver.problem}
        if request.get("list"):
            listing = sorted(await nameserver.listing(), key=lambda entry: (entry[0], entry[2]))
            reply["records"] = [_describe(*entry) for entry in listing]
        return reply

    await control.serve(answer, SOCKET_PREFIX)


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with every field.")
@one_line_errors()
def list_command(as_json: bool) -> None:
    """Show who is registered, where, and since when.

    Run it as the daemon's user, on its machine.
    """
    answers = _ask({"list": True})
    if as_json:
        click.echo(json.dumps({"version": JSON_VERSION, "nameservers": answers}))
    else:
        click.echo("\n\n".join("\n".join(_lines(answer)) for answer in answers))


@click.command("health")
@one_line_errors()
def health_command() -> None:
    """Exit with 0 if the daemon answers and its store works.

    Run it as the daemon's user, on its machine.
    """
    for answer in _ask({}):
        if answer["problem"]:
            raise ValueError(_headline(answer))
        click.echo(_headline(answer))


def _describe(id: str, record: Record, since: float) -> Message:
    return {
        "id": id,
        "instance": record.instance.hex(),
        "attached": record.attached,
        "since": datetime.fromtimestamp(since, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "moves": record.moves,
        "services": record.services,
        "addresses": list(map(str, record.addresses)),
    }


def _ask(request: Message) -> list[Message]:
    answers = []
    for path in control.sockets(SOCKET_PREFIX):
        pid = control.pid_of(path)
        try:
            if answer := control.ask(path, request, ANSWER_TIMEOUT):
                answers.append({"pid": pid, **answer})
        except (OSError, ValueError) as error:
            raise ValueError(f"pid {pid} does not answer: {describe(error)}") from None
    if not answers:
        raise ValueError("this user runs no nameserver here: try `sudo -u` and the daemon's user")
    return answers


def _headline(answer: Message) -> str:
    return f"{answer['contact']} (pid {answer['pid']}): {printable(answer['problem'] or 'ok')}"


def _lines(answer: Message) -> Iterator[str]:
    yield _headline(answer)
    rows = [HEADINGS, *map(_row, answer["records"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(map(str.ljust, row, widths)).rstrip()
        yield printable(line, len(line))


def _row(record: Message) -> tuple[str, ...]:
    return (
        record["id"],
        "attached" if record["attached"] else "detached",
        record["since"],
        ",".join(record["services"]) or "-",
        " ".join(record["addresses"]) or "-",
    )
