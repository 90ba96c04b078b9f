"""The gateway: its memory with many sessions, its speed beside `ssh -D`, and its picture."""

import asyncio
import base64
import contextlib
import statistics
import subprocess
import time
from pathlib import Path

import click
import psutil
import pytest
import uvloop

from benchmarks.common import print_heading, print_row, require_lab
from benchmarks.rig import LOOPBACK, MOBISTREAM, Rig, free_port, once_listening
from tests.gateway.site import Connection, Site, get
from tests.gateway.test_programs import ROWS, browsing, in_bare_namespace

PICTURE = Path(__file__).parents[1] / "docs/guides/gateway.png"
BULK = 300_000_000
NGINX = """daemon off; master_process off; error_log /dev/null; pid {folder}/pid; events {{}}
http {{ access_log off; server {{ listen {host}:{port}; root {folder}; }} }}
"""


@contextlib.asynccontextmanager
async def fleet(rig, names, services):
    with pytest.MonkeyPatch.context() as patch:
        for name in (
            "MOBISTREAM_LISTEN",
            "MOBISTREAM_LAN",
            "MOBISTREAM_RUNTIME_DIR",
            "XDG_CACHE_HOME",
        ):
            patch.setenv(name, rig.env[name])
        async with contextlib.AsyncExitStack() as stack:
            await (site := Site(stack, rig.folder)).found()
            await site.edit("grant", "admins", "robots", services)
            for name in names:
                await site.add_robot(name)
            yield site


def start_gateway(rig):
    process = rig.start(MOBISTREAM, "gateway", str(port := free_port()), stderr=subprocess.DEVNULL)
    return psutil.Process(process.pid), once_listening(port)[1]


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.option("--members", default=200, show_default=True)
def memory(members):
    """The gateway's resident memory, as it comes to hold a connection to each member."""

    async def measure(rig):
        names = [f"rover-{number}" for number in range(members)]
        async with fleet(rig, names, ["web"]) as site:
            rig.env["MOBISTREAM_HOME"] = str(site.home("desk").path)
            process, port = await asyncio.to_thread(start_gateway, rig)
            print_row("With no session", f"{process.memory_info().rss / 1e6:.0f}")
            for name in names:
                assert await (await site.enter(Connection(port))).socks(f"{name}.fleet") == 0
            print_row(
                f"With a tunnel to each of {members}", f"{process.memory_info().rss / 1e6:.0f}"
            )
            urls = (f"http://{name}.fleet/download?size=1000000" for name in names)
            await asyncio.gather(*(get(port, url) for url in urls))
            print_row("After 1 MB from all at once", f"{process.memory_info().rss / 1e6:.0f}")

    print_heading("State", "MB")
    with Rig() as rig:
        uvloop.run(measure(rig))


def curl(*arguments):
    started = time.monotonic()
    subprocess.run(["curl", "-fsS", *arguments], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - started


@main.command()
def speed():
    """curl and nginx on loopback, through the gateway and `serve`, or through `ssh -D`."""
    with Rig() as rig:
        config = rig.folder / "nginx.conf"
        config.write_text(NGINX.format(folder=rig.folder, host=LOOPBACK, port=(web := free_port())))
        (rig.folder / "small").write_bytes(bytes(1000))
        (rig.folder / "large").write_bytes(bytes(BULK))
        rig.start("/usr/sbin/nginx", "-c", config)
        subprocess.run(
            [MOBISTREAM, "peer", "add", "robot", rig.serve(web)], env=rig.env, check=True
        )
        rig.start(*rig.ssh, "-N", "-D", str(socks := free_port()))
        _, port = start_gateway(rig)
        ways = {
            "`ssh -D`": (f"socks5h://{LOOPBACK}:{once_listening(socks)[1]}", f"{LOOPBACK}:{web}"),
            "SOCKS": (f"socks5h://{LOOPBACK}:{port}", "bench.robot.fleet"),
            "Plain HTTP": (f"http://{LOOPBACK}:{port}", "bench.robot.fleet"),
        }
        print_heading(
            "Way", "A download (MB/s)", "A request, kept (ms)", "On a new connection (ms)"
        )
        peer = None
        for name, (proxy, host) in ways.items():
            many = "-x", proxy, f"http://{host}/small?[1-1000]"
            works = ("-x", proxy, f"http://{host}/large"), many, (*many, "-HConnection: close")
            bulk, kept, new = (statistics.median(curl(*each) for _ in range(3)) for each in works)
            figures = BULK / bulk / 1e6, kept, new
            pairs = zip(figures, peer := peer or figures, strict=True)
            print_row(name, *(f"{ours:.3g} ({ours / theirs:.2f})" for ours, theirs in pairs))


@main.command()
def picture():
    """Take the guide's picture of the page."""

    async def take(rig):
        names = [f"rover-{number}" for number in (1, 2, 3, 7, 12)]
        async with fleet(rig, names, ["web", "ssh", "Metrics"]) as site:
            await site.robots["rover-3"].stop()
            port = await site.gateway(port=7480)
            for name in "rover-1", "rover-7":
                await get(port, f"http://{name}.fleet/")
            await asyncio.sleep(5)
            async with browsing(port) as browser:
                await browser.wait_for(ROWS)
                await browser.call("/window/rect", width=940, height=520)
                PICTURE.write_bytes(base64.b64decode(await browser.call("/screenshot", "GET")))

    require_lab()
    with in_bare_namespace(), Rig() as rig:
        uvloop.run(take(rig))


if __name__ == "__main__":
    main()
