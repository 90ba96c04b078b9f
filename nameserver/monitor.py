"""`/health` and `/metrics` over HTTP. The daemon's own loop answers, so a stuck one fails both."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus

from mobistream import log
from mobistream.links.host import Host
from mobistream.links.tasks import Tasks
from mobistream.protocol.addresses import Address
from nameserver.daemon import Nameserver

MAX_REQUEST = 8192
MAX_CONVERSATIONS = 64
CONVERSATION_TIMEOUT = 5.0
PLAIN_TEXT = "text/plain; version=0.0.4; charset=utf-8"  # the version is for Prometheus

Page = Callable[[], tuple[HTTPStatus, str]]


@contextlib.asynccontextmanager
async def monitoring(nameserver: Nameserver, address: Address) -> AsyncIterator[Address]:
    """Serve the pages of a running nameserver, and give the address with its port."""
    pages = {b"/health": _health(nameserver), b"/metrics": _metrics(nameserver)}
    tasks = Tasks()
    conversations: dict[asyncio.StreamWriter, None] = {}

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def end(_: object) -> None:
            conversations.pop(writer, None)
            writer.close()

        conversations[writer] = None
        tasks.start(_converse(reader, writer, pages)).add_done_callback(end)
        if len(conversations) > MAX_CONVERSATIONS:  # endpoints need the descriptors
            del conversations[oldest := next(iter(conversations))]
            oldest.transport.abort()

    sock = await Host().bind(address)
    bound = Address(*sock.getsockname()[:2])
    server = await asyncio.start_server(accept, sock=sock, limit=MAX_REQUEST)
    log.info("monitoring", url=f"http://{bound}")
    async with contextlib.aclosing(tasks):
        with contextlib.closing(server):
            yield bound


def _health(nameserver: Nameserver) -> Page:
    def page() -> tuple[HTTPStatus, str]:
        if problem := nameserver.problem:
            return HTTPStatus.SERVICE_UNAVAILABLE, f"{problem}\n"
        return HTTPStatus.OK, "ok\n"

    return page


def _metrics(nameserver: Nameserver) -> Page:
    try:
        from nameserver.metrics import Metrics
    except ModuleNotFoundError:
        return lambda: (HTTPStatus.NOT_IMPLEMENTED, "run: pip install 'mobistream[metrics]'\n")
    metrics = Metrics(nameserver)
    return lambda: (HTTPStatus.OK, metrics.render())


async def _converse(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, pages: dict[bytes, Page]
) -> None:
    with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
        async with asyncio.timeout(CONVERSATION_TIMEOUT):
            writer.write(_respond(await reader.readuntil(b"\r\n\r\n"), pages))


def _respond(request: bytes, pages: dict[bytes, Page]) -> bytes:
    method, _, rest = request.partition(b" ")
    page = pages.get(rest.partition(b" ")[0].partition(b"?")[0])
    if page and method in (b"GET", b"HEAD"):
        status, text = page()
    else:
        status, text = HTTPStatus.NOT_FOUND, "try GET /health or GET /metrics\n"
    body = text.encode()
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {PLAIN_TEXT}\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + (b"" if method == b"HEAD" else body)
