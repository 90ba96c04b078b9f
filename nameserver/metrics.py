"""The daemon's metrics, and the HTTP server for `/health` and `/metrics`.

The daemon's own event loop serves both pages, so they stop answering if it is stuck.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator
from dataclasses import dataclass
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any, Protocol

import h11

from mobistream import log
from mobistream.protocol.addresses import Address
from mobistream.system.host import Host
from mobistream.tasks import Tasks

PREFIX = "mobistream_nameserver_"
MAX_REQUEST = 8192
MAX_CONNECTIONS = 64
REQUEST_TIMEOUT = 5.0
PLAIN_TEXT = "text/plain; version=0.0.4; charset=utf-8"  # the version is for Prometheus


def _metric(description: str) -> Any:
    return dataclasses.field(default=0, metadata={"description": description})


@dataclass(slots=True)
class Gauges:
    """The present load."""

    store_up: int = _metric("1 while the store works, and otherwise 0")
    connections: int = _metric("TCP connections, with those of handshakes and relays")
    ids: int = _metric("Ids that have a link or a relayed connection")
    links: int = _metric("Links of admitted ids, apart from relays")
    watches: int = _metric("Watches that those links hold")
    relays: int = _metric("Relayed connections, answered or not")


@dataclass(slots=True)
class Totals:
    """Counters since the daemon started."""

    accepts: int = _metric("TCP connections accepted")
    handshakes: int = _metric("Connections that showed a key and sent a first frame")
    denials: int = _metric("Links refused, for their id, a limit or a bad frame")
    publishes: int = _metric("Publishes received")
    lookups: int = _metric("Look-ups and new watches answered")
    notifications: int = _metric("Changes sent to watchers")
    relayed_bytes: int = _metric("Bytes passed on by the relay")


class Monitored(Protocol):
    """What the pages need of a `Nameserver`."""

    totals: Totals

    @property
    def gauges(self) -> Gauges: ...

    @property
    def problem(self) -> str | None: ...


@contextlib.asynccontextmanager
async def serve_http(nameserver: Monitored, address: Address) -> AsyncIterator[Address]:
    """Serve the pages of a running nameserver, and yield the address with its port."""
    tasks = Tasks()
    connections: dict[asyncio.StreamWriter, None] = {}

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def close(_: object) -> None:
            connections.pop(writer, None)
            writer.close()

        connections[writer] = None
        tasks.start(_serve_request(reader, writer, nameserver)).add_done_callback(close)
        if len(connections) > MAX_CONNECTIONS:  # endpoints need the descriptors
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
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, nameserver: Monitored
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


def _page(request: h11.Request, nameserver: Monitored) -> tuple[HTTPStatus, str]:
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
        family(PREFIX + field.name, field.metadata["description"], getattr(values, field.name))
        for family, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, totals))
        for field in dataclasses.fields(values)
    ]
    metrics += ProcessCollector(registry=None).collect()
    return generate_latest(SimpleNamespace(collect=lambda: metrics)).decode()
