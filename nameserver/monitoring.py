"""How an operator asks a running daemon: `list` and `health` over a Unix socket, and HTTP pages.

The daemon's own event loop serves them all, so they stop answering if it is stuck.
"""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus
from types import SimpleNamespace

import click
import h11

from mobistream import log
from mobistream.columns import table
from mobistream.discovery.messages import Record
from mobistream.errors import describe
from mobistream.fleet.listing import timestamp
from mobistream.process import one_line_errors
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import printable
from mobistream.system import control
from mobistream.system.control import Message
from mobistream.system.host import Host
from mobistream.tasks import Tasks
from nameserver.daemon import Nameserver
from nameserver.limits import Gauges, Totals

SOCKET_PREFIX = "nameserver-"
JSON_VERSION = 1
ANSWER_TIMEOUT = 10.0
HEADINGS = "ID", "STATE", "SINCE", "SERVICES", "ADDRESSES"

METRIC_PREFIX = "mobistream_nameserver_"
MAX_REQUEST = 8192
# HTTP clients get few descriptors, because endpoints need them.
MAX_CONNECTIONS = 64
REQUEST_TIMEOUT = 5.0
# The version is that of Prometheus's text format.
PLAIN_TEXT = "text/plain; version=0.0.4; charset=utf-8"


async def serve_commands(nameserver: Nameserver) -> None:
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
        "since": timestamp(since),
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
    for line in table([HEADINGS, *map(_row, answer["records"])]):
        yield printable(line, len(line))


def _row(record: Message) -> tuple[str, ...]:
    return (
        record["id"],
        "attached" if record["attached"] else "detached",
        record["since"],
        ",".join(record["services"]) or "-",
        " ".join(record["addresses"]) or "-",
    )


@contextlib.asynccontextmanager
async def serve_http(nameserver: Nameserver, address: Address) -> AsyncIterator[Address]:
    """Serve the pages of a running nameserver, and yield the address with its port."""
    tasks = Tasks()
    connections: dict[asyncio.StreamWriter, None] = {}

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def close(_: object) -> None:
            connections.pop(writer, None)
            writer.close()

        connections[writer] = None
        tasks.start(_serve_request(reader, writer, nameserver)).add_done_callback(close)
        if len(connections) > MAX_CONNECTIONS:
            del connections[oldest := next(iter(connections))]
            oldest.transport.abort()

    sock = await Host().bind(address)
    bound = Address(*sock.getsockname()[:2])
    server = await asyncio.start_server(accept, sock=sock, limit=MAX_REQUEST)
    log.info("monitoring", url=f"http://{bound}")
    async with contextlib.aclosing(tasks):
        with contextlib.closing(server):
            yield bound


async def _serve_request(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, nameserver: Nameserver
) -> None:
    http = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_REQUEST)
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT):
            while (request := http.next_event()) is h11.NEED_DATA:
                http.receive_data(await reader.read(MAX_REQUEST))
    except OSError:
        return
    except h11.RemoteProtocolError as error:
        writer.write(_response(http, HTTPStatus(error.error_status_hint), f"{error}\n"))
        return
    if isinstance(request, h11.Request):
        writer.write(_response(http, *_page(request, nameserver), head=request.method == b"HEAD"))


def _response(http: h11.Connection, status: HTTPStatus, text: str, *, head: bool = False) -> bytes:
    body = text.encode()
    headers = {"Content-Type": PLAIN_TEXT, "Content-Length": str(len(body)), "Connection": "close"}
    response = h11.Response(status_code=status, reason=status.phrase, headers=[*headers.items()])
    return http.send(response) + (b"" if head else http.send(h11.Data(body)))


def _page(request: h11.Request, nameserver: Nameserver) -> tuple[HTTPStatus, str]:
    match request.method, request.target.partition(b"?")[0]:
        case b"GET" | b"HEAD", b"/health":
            status = HTTPStatus.SERVICE_UNAVAILABLE if nameserver.problem else HTTPStatus.OK
            return status, f"{nameserver.problem or 'ok'}\n"
        case b"GET" | b"HEAD", b"/metrics":
            try:
                return HTTPStatus.OK, _render(nameserver.gauges, nameserver.totals)
            except ModuleNotFoundError:
                return HTTPStatus.NOT_IMPLEMENTED, "run: pip install 'mobistream[metrics]'\n"
    return HTTPStatus.NOT_FOUND, "try GET /health or GET /metrics\n"


def _render(gauges: Gauges, totals: Totals) -> str:
    """Prometheus's text format. This needs the `metrics` extra."""
    from prometheus_client import ProcessCollector, generate_latest
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    metrics: list[object] = [
        family(METRIC_PREFIX + each.name, each.metadata["description"], getattr(values, each.name))
        for family, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, totals))
        for each in dataclasses.fields(values)
    ]
    metrics += ProcessCollector(registry=None).collect()
    return generate_latest(SimpleNamespace(collect=lambda: metrics)).decode()
