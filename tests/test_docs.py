"""The manual's Python samples run, its links lead somewhere, and its reference is whole.

Each `python` block is a program of its own, run on a laptop that knows the peer `robot`. It may
use `await` at its top level, and the names from `prelude`. If it defines `handle`, that is served
and sent a line, and functions named `test_...` are called. So that nothing is endless,
`serve_forever` returns at once, and following a stream's `changes` closes it.
"""

import ast
import asyncio
import dataclasses
import inspect
import re
from pathlib import Path

import pytest
from aiohttp import web

import mobistream
import mobistream.blocking
import mobistream.testing
from mobistream import ANYONE
from mobistream.config import Home
from mobistream.ids import Contact
from mobistream.protocol.addresses import Address
from mobistream.system.host import Host
from tests import loopback
from tests.internals import LiveStream

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def name_of(page):
    return str(page.relative_to(ROOT))


def samples():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for block in FENCE.finditer(text):
            if block[1] == "python":
                line = text.count("\n", 0, block.start(2))  # so that tracebacks show the page
                yield pytest.param(page, "\n" * line + block[2], id=f"{name_of(page)}:{line}")


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


async def echo(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()


async def status(request):
    return web.Response(text="ok")


@pytest.fixture
async def robot():
    async with loopback.endpoint() as robot:
        await robot.start_server(echo, "echo", allow=ANYONE)
        await robot.create_datagram_server(asyncio.DatagramProtocol, "drive", allow=ANYONE)
        await robot.create_server(http := web.Server(status), "http", allow=ANYONE)
        yield robot
        http.pre_shutdown()
        await http.shutdown()


@pytest.fixture
async def prelude(robot, monkeypatch, tmp_path):
    bind, changes = Host.bind, LiveStream.changes

    def bind_loopback(host, address):
        return bind(host, Address("127.0.0.1", address.port))

    def last_changes(stream):
        asyncio.get_running_loop().call_soon(stream.transport.close)
        return changes(stream)

    monkeypatch.setattr(Host, "bind", bind_loopback)
    monkeypatch.setattr(LiveStream, "changes", last_changes)
    monkeypatch.setattr(mobistream.Server, "serve_forever", mobistream.Server.start_serving)
    monkeypatch.chdir(tmp_path)
    Home().add_peer("laptop", Contact(Home().identity().id))
    Home().add_peer("robot", Contact.parse(loopback.contact(robot)))
    async with mobistream.Endpoint() as endpoint:
        reader, writer = await endpoint.open_connection("robot", "echo")
        yield {
            "asyncio": asyncio,
            "mobistream": mobistream,
            "pytest": pytest,
            "endpoint": endpoint,
            "reader": reader,
            "writer": writer,
            "echo": echo,
            "LAPTOP_ID": endpoint.id,
            "ROBOT_ID": robot.id,
            "host": "127.0.0.1",
            "port": robot.port,
        }


async def call(function, *, is_async):
    """Blocking code gets a thread, as the robot needs this loop."""
    await (function() if is_async else asyncio.to_thread(function))


@pytest.mark.one_loop
@pytest.mark.parametrize(("page", "source"), list(samples()))
async def test_a_sample_runs(page, source, prelude):
    code, names = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), dict(prelude)
    await call(lambda: eval(code, names), is_async=code.co_flags & inspect.CO_COROUTINE)
    for name, test in list(names.items()):
        if name.startswith("test_"):
            await call(test, is_async=inspect.iscoroutinefunction(test))
    if "handle" in names:
        async with mobistream.testing.pair(names["handle"]) as pair:
            pair.client.writer.write(b"hello\n")
            pair.client.writer.write_eof()
            assert await pair.client.reader.read()


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_relative_links_resolve(page):
    for link in re.findall(r'(?:\]\(|\bsrc=")(?!\w+:)([^)"\s]+)', prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else []
    return [name for name in [*vars(kind), *(f.name for f in fields)] if not name.startswith("_")]


@pytest.mark.parametrize(
    ("page", "module"),
    [
        ("reference/api", mobistream),
        ("reference/api", mobistream.blocking),
        ("guides/testing", mobistream.testing),
        ("guides/snapshots", mobistream.snapshot),
    ],
    ids=["mobistream", "blocking", "testing", "snapshot"],
)
def test_the_reference_names_every_public_name(page, module):
    code = " ".join(re.findall(r"`([^`]+)`", prose(ROOT / "docs" / f"{page}.md")))
    names = set(module.__all__)
    if page != "guides/testing":
        kinds = filter(inspect.isclass, (getattr(module, name) for name in module.__all__))
        names.update(*map(members, kinds))
    assert names - set(re.findall(r"\w+", code)) == set()
