"""Debian's own programs with the gateway and with forwards, set up as the guides say."""

import asyncio
import contextlib
import ctypes
import json
import re
from dataclasses import replace
from pathlib import Path

import aiohttp
import pytest

from mobistream.gateway import pages
from tests import needs
from tests.cli.processes import DEADLINE, Command, until
from tests.gateway.site import get
from tests.gateway.test_command import free_port, run
from tests.nameserver.front_servers import serving
from tests.netns.namespace import Namespace, obstacle

pytestmark = [pytest.mark.one_loop, needs.slow]

GUIDES = Path(__file__).parents[2] / "docs/guides"
ROWS = "[...document.getElementById('rows').rows].map((r) => [...r.cells].map((c) => c.innerText))"


def block(guide, language, word=""):
    blocks = re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (GUIDES / guide).read_text("utf-8"))
    (found,) = (each for each in blocks if word in each)
    return found


async def eventually(ask, is_right):
    async with asyncio.timeout(DEADLINE):
        while not is_right(answer := await ask()):
            await asyncio.sleep(0.05)
    return answer


@pytest.fixture(autouse=True)
def no_way_out():
    needs.require(not obstacle(), obstacle())
    with in_bare_namespace():
        yield


@contextlib.contextmanager
def in_bare_namespace():
    """A browser makes connections of its own accord, so this thread gets only a loopback."""

    def enter(file):
        assert not ctypes.CDLL(None).setns(file.fileno(), 0)

    with (
        contextlib.closing(Namespace("gateway", "/etc/hosts")) as namespace,
        open("/proc/thread-self/ns/net") as home,
        open(f"/run/netns/{namespace.name}") as away,
    ):
        namespace.ip("link set lo up")
        enter(away)
        try:
            yield
        finally:
            enter(home)


class Browser:
    """Chromium, by the WebDriver protocol."""

    def __init__(self, session, url):
        self._session, self._url = session, url

    async def call(self, path, method="POST", **arguments):
        body = arguments if method == "POST" else None
        async with self._session.request(method, self._url + path, json=body) as answer:
            assert answer.ok, await answer.text()
            return (await answer.json())["value"]

    async def value_of(self, expression):
        return await self.call("/execute/sync", script=f"return {expression}", args=[])

    async def wait_for(self, expression, is_right=bool):
        return await eventually(lambda: self.value_of(expression), is_right)

    async def on(self, selector, action, **arguments):
        (element,) = (await self.call("/element", using="css selector", value=selector)).values()
        await self.call(f"/element/{element}/{action}", **arguments)


@contextlib.asynccontextmanager
async def browsing(gateway):
    port, home = free_port(), f"http://127.0.0.1:{gateway}/"
    options = ["--headless", "--no-sandbox", f"--proxy-pac-url={home}proxy.pac"]
    wanted = {"alwaysMatch": {"goog:chromeOptions": {"args": options}}}
    command = [needs.program("chromedriver", "chromium-driver"), f"--port={port}", "--silent"]
    async with serving(command, port), aiohttp.ClientSession() as session:
        url = f"http://127.0.0.1:{port}/session"
        id = (await Browser(session, url).call("", capabilities=wanted))["sessionId"]
        try:
            await (browser := Browser(session, f"{url}/{id}")).call("/url", url=home)
            yield browser
        finally:
            await browser.call("", "DELETE")


async def test_a_browser_follows_the_fleet_and_a_link(site, gateway):
    async with browsing(gateway) as browser:
        rows = await browser.wait_for(ROWS)
        assert [row[:3] for row in rows[1:]] == [[f"rover-{n}", "robots", "online"] for n in (7, 8)]
        await site.robots["rover-8"].stop()
        await get(gateway, "http://rover-7.fleet/")
        rows = await browser.wait_for(ROWS, lambda rows: rows[2][2].endswith(" s ago"))
        assert rows[1][4] == "direct" and rows[1][5].endswith(" ms")
        await browser.on("#filter", "value", text="ONLINE robots")
        assert [row[0] for row in await browser.value_of(ROWS)] == ["rover-7"]
        await browser.on("a[href='http://rover-7.fleet/']", "click")
        await browser.wait_for("document.body.innerText == 'rover-7'")

        # This is now a member's page, which is as foreign as any.
        for mode in "cors", "no-cors":
            reading = f"fetch('http://127.0.0.1:{gateway}/members', {{mode: '{mode}'}})"
            assert await browser.value_of(f"{reading}.then(() => false, () => true)")
        assert await browser.value_of("fetch('/members').then((answer) => answer.status)") == 404


async def test_a_large_fleet_is_drawn_as_it_is_scrolled_and_its_text_stays_text(
    gateway, monkeypatch
):
    def many(self):
        first = list(real(self))[1]
        return [replace(first, name=f"rover-{n}", version=markup) for n in range(5000)]

    real, markup = pages.Pages._rows, "<img src=x onerror=alert(1)>"
    monkeypatch.setattr(pages.Pages, "_rows", many)
    async with browsing(gateway) as browser:
        rows = await browser.wait_for(ROWS)
        assert len(rows) == 200 and rows[0][3] == markup
        assert await browser.value_of("document.images.length") == 0
        await browser.value_of("scrollTo(0, 1e6)")
        await browser.wait_for(ROWS, lambda rows: len(rows) > 200)
        await browser.on("#filter", "value", text="rover-4999")
        assert [row[0] for row in await browser.value_of(ROWS)] == ["rover-4999"]


async def test_curl_uses_each_kind_of_proxy(gateway):
    for scheme, *options in ["socks5h"], ["http"], ["http", "--proxytunnel"]:
        proxy, urls = f"{scheme}://127.0.0.1:{gateway}", "http://rover-{7,8}.fleet/"
        with Command("-x", proxy, *options, urls, program=[needs.program("curl", "curl")]) as curl:
            assert await curl.status() == 0
            assert re.findall(rb"rover-\d(?!\.)", curl.output) == [b"rover-7", b"rover-8"]


async def test_prometheus_scrapes_every_member(gateway, tmp_path):
    async def batteries():
        status, text = await get(port, "/api/v1/query?query=battery", host="localhost")
        return json.loads(text)["data"]["result"] if status == 200 else []

    config = block("gateway.md", "yaml").replace("7480", str(gateway))
    (tmp_path / "config").write_text(config + "global: {scrape_interval: 1s}\n")
    command = [needs.program("prometheus", "prometheus"), f"--config.file={tmp_path}/config"]
    command += [f"--storage.tsdb.path={tmp_path}", f"--web.listen-address=:{(port := free_port())}"]
    async with serving(command, port):
        found = await eventually(batteries, lambda found: len(found) == 2)
    labels = sorted([each["metric"][key] for key in ("instance", "of", "group")] for each in found)
    assert labels == [[name, name, "robots"] for name in ("rover-7", "rover-8")]


async def test_robots_publish_to_a_broker_through_the_forward_of_their_serve(site, monkeypatch):
    """All share one loopback here, so each robot's port stands in for the guide's 1883."""

    async def follow(machine, port):
        monkeypatch.setenv("MOBISTREAM_HOME", str(site.home(machine).path))
        prompt = "rover-7" if machine.startswith("rover") else machine
        for line in re.findall(rf"(?m)^{prompt}\$ (.*?)(?: +#.*)?$", guide):
            program, *words = line.replace("rover-7", machine).replace("1883", str(port)).split()
            if words == ["reload"]:
                serve = stack.enter_context(Command("serve", "--json-logs"))
                await serve.logged("serving")
            elif program == "mobistream":
                await run(*words)
            else:
                yield stack.enter_context(Command("-p", port, *words, program=[program]))

    guide, port = block("fleet.md", "sh", "mosquitto"), free_port()
    guide = guide.replace("laptop$", "desk$")
    needs.program("mosquitto_sub", "mosquitto-clients")
    await site.add("base", "servers")
    async with serving([needs.program("mosquitto", "mosquitto"), "-p", str(port)], port):
        with contextlib.ExitStack() as stack:
            assert not [each async for each in follow("desk", port)]
            (subscriber,) = [each async for each in follow("base", port)]
            for robot in "rover-7", "rover-8":
                (publisher,) = [each async for each in follow(robot, free_port())]
                assert await publisher.status() == 0
            await until(lambda: subscriber.output.count(b"\n") == 2)
    assert subscriber.output == b"robots/rover-7/battery 87\nrobots/rover-8/battery 87\n"
