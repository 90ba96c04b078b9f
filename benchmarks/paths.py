"""Paths with something in the middle or in the way: their queues, needless dials, and finding."""

import contextlib
import random
import shutil
import statistics
import subprocess
import sys
import threading
import time

import click

from benchmarks.common import print_heading, print_row, require_lab
from benchmarks.rig import Rig
from mobistream import Identity
from tests.netns.fleet import Pair
from tests.netns.lab import Lab
from tests.netns.namespace import wait_for
from tests.netns.programs import PIPES, OpenSsh, Site

MBIT = 125_000
ROUND_TRIP, SECONDS = 0.1, 20
FIRST_SIZES = 50_000, 200_000, 1_000_000, 4_000_000
HAPROXY = """
listen front
    mode tcp
    bind :443
    timeout connect 9s
    timeout client 99s
    timeout server 99s
    server behind %s
"""
# Each has a rate, the round trip that it rises to as the downloads begin, and a share of loss.
LINKS = {
    "64k": ("64 kbit/s", MBIT * 0.064, None, 0),
    "256k": ("256 kbit/s", MBIT * 0.256, None, 0),
    "1M": ("1 Mbit/s", MBIT, None, 0),
    "20M": ("20 Mbit/s", 20 * MBIT, None, 0),
    "rise": ("5 Mbit/s, rising to 300 ms", 5 * MBIT, 0.3, 0),
    "loss": ("5 Mbit/s, 1% loss", 5 * MBIT, None, 0.01),
}
CONTENDERS = {"TCP": "TCP", "direct": "mobistream", "relay": "relay", "proxy": "proxy"}
CONTENDERS["front"] = "relay"


def start_middle(rig, middle, path):
    at = middle.addresses[0]
    if path == "proxy":
        (config := rig.folder / "tinyproxy.conf").write_text("Port 3128\nLogLevel Critical\n")
        rig.start("tinyproxy", "-d", "-c", config, host=middle)
        rig.env["BENCH_PROXY"], port = f"{at}:3128", 3128
    else:
        (identity := Identity.generate()).save(rig.folder / "identity")
        command = sys.executable, "-m", "nameserver.main", "--open", "--relay", "--store=memory:"
        rig.start(*command, host=middle, stderr=subprocess.DEVNULL)
        middle.wait_for_port(port := 7400)
        if path == "front":
            (config := rig.folder / "haproxy.cfg").write_text(HAPROXY % f"{at}:{port}")
            rig.start("haproxy", "-q", "-f", config, host=middle)
            port = 443
        rig.env["BENCH_NAMESERVER"] = f"{identity.id}@{at}:{port}"
    middle.wait_for_port(port)


@contextlib.contextmanager
def over(path, rate, loss=0):
    """Give the lab, a function that calls the client's worker, and the server's address."""
    with Rig() as rig:
        lab = rig.enter_context(Lab(round_trip=ROUND_TRIP))
        lab.mtu = 1500
        server, client = lab.host("server", nat=path in ("relay", "front")), lab.host("client")
        client.throttle(int(rate))
        if loss:
            client.lose(loss)
        if path not in ("TCP", "direct"):
            start_middle(rig, lab.host("middle"), path)
        address = rig.worker(CONTENDERS[path], server)("serve")
        yield lab, rig.worker(CONTENDERS[path], client), address


def four_downloads(path, rate, rises_to, loss):
    """Their bytes a second, and the 90th percentile of an echo beside them."""
    with over(path, rate, loss) as (lab, call, address):
        if rises_to:
            threading.Timer(4, lab.set_round_trip, [rises_to]).start()
        seconds, streams = SECONDS * (2 if rises_to else 1), 1 if path == "TCP" else 4
        return call("download", address, seconds, streams, 0, True)


@click.group(help=__doc__)
def main():
    require_lab()


@main.command()
@click.argument("links", nargs=-1, type=click.Choice(list(LINKS)))
@click.option("--path", "paths", multiple=True, default=list(CONTENDERS)[1:])
def queue(links, paths):
    """An echo beside four downloads in seconds, and their rate as a ratio to one over TCP."""
    print_heading("Link", *paths)
    for title, *link in map(LINKS.get, links or LINKS):
        tcp, _ = four_downloads("TCP", *link)
        results = (four_downloads(path, *link) for path in paths)
        print_row(title, *(f"{echo:.2f} s, {rate / tcp:.2f}" for rate, echo in results))


@main.command()
@click.option("--megabits", default=20.0)
def first(megabits):
    """The seconds that a new link's first download takes. Through a middle, the path is double."""
    print_heading("Path", *(f"{size // 1000} kB" for size in FIRST_SIZES))
    for path in CONTENDERS:
        with over(path, megabits * MBIT) as (_, call, address):
            print_row(
                path, *(f"{each:.2f}" for each in call("first_download", address, FIRST_SIZES))
            )


def jitter(lab, seconds):
    """Like a phone's: 40 to 100 ms, with a stall of up to 0.3 s every few seconds."""
    source, end = random.Random(1), time.monotonic() + seconds
    while time.monotonic() < end:
        is_stall = source.random() < 0.015
        lab.set_round_trip(source.uniform(*((0.3, 0.6) if is_stall else (0.04, 0.1))))
        time.sleep(0.05)


@main.command()
@click.option("--minutes", default=3.0)
def dials(minutes):
    """The dials a minute, of both ends, beside a link that works."""
    print_heading("Link", "100 messages a second", "A message a second")
    for title in "2% loss each way", "Jitter":
        counts = []
        for rate in 100, 1:
            with Lab(round_trip=0.04) as lab:
                hosts = lab.host("client"), lab.host("server")
                (pair := Pair(lab, *hosts)).exchange(1024)
                before, end = sum(host.dials() for host in hosts), time.monotonic() + 60 * minutes
                noise = threading.Thread(
                    target=jitter, args=(lab, 60 * minutes * (title == "Jitter"))
                )
                noise.start()
                for host in hosts if title != "Jitter" else ():
                    host.lose(0.02)
                while time.monotonic() < end:
                    pair.client.order(send=1024)
                    time.sleep(1 / rate)
                noise.join()
                counts.append(f"{(sum(host.dials() for host in hosts) - before) / minutes:.1f}")
        print_row(title, *counts)


def first_echo(site):
    started = time.monotonic()
    connect = site.start(site.laptop, "mobistream", "connect", "robot", "echo", **PIPES)
    connect.stdin.write(b"x")
    connect.stdout.read(1)
    took = time.monotonic() - started
    connect.communicate()
    return took


@main.command()
def finding():
    """`connect` from its start to the first echo, and the time until a session goes direct."""
    print_heading("Work", "Seconds")
    with Lab(round_trip=ROUND_TRIP) as lab:
        site = Site(lab)
        site.serve_echo()

        def afresh():
            shutil.rmtree(site.folder / "laptop/cache", ignore_errors=True)
            return first_echo(site)

        afresh()
        print_row("By the nameserver", f"{statistics.median(afresh() for _ in range(5)):.2f}")
        print_row(
            "At the last address", f"{statistics.median(first_echo(site) for _ in range(5)):.2f}"
        )
        for host in site.laptop, site.robot:
            host.unplug()
        lab.cable(site.laptop, site.robot)
        print_row(
            "On a LAN with no gateway", f"{statistics.median(afresh() for _ in range(5)):.2f}"
        )
    with Lab(round_trip=ROUND_TRIP) as lab:
        pair = Pair(lab, lab.host_at_home("client")[0], lab.host_at_home("server")[0])
        wait_for(lambda: pair.client.status.state == "connected", "the stream")
        started = time.monotonic()
        pair.wait_for(path="direct")
        print_row("From the relay to a punched link", f"{time.monotonic() - started:.2f}")


def log_in(ssh, *arguments):
    started = time.monotonic()
    with ssh.start(*arguments, "true") as login:
        assert login.wait() == 0
        return time.monotonic() - started


@main.command()
def login():
    """`ssh robot true` in a fleet, beside plain ssh over as long a path."""
    print_heading("Path", "Plain ssh", "The first time", "Later")
    for is_relayed in False, True:
        with Lab(round_trip=ROUND_TRIP * (1 + is_relayed)) as lab:
            (ssh := OpenSsh(Site(lab))).listen(22)
            plain = statistics.median(log_in(ssh, "robot.test") for _ in range(5))
        with Lab(round_trip=ROUND_TRIP) as lab:
            site = Site(lab, robot_nat=is_relayed, nat=is_relayed)
            site.found_fleet()
            site.serve("ssh=22")
            (ssh := OpenSsh(site)).listen(22)
            log_in(ssh, "robot")

            def afresh(site=site, ssh=ssh):
                shutil.rmtree(site.folder / "laptop/cache")
                return log_in(ssh, "robot")

            first = statistics.median(afresh() for _ in range(5))
            later = statistics.median(log_in(ssh, "robot") for _ in range(5))
        cells = (f"{each:.2f} s, {each / plain:.2f}" for each in (first, later))
        print_row("Relayed" if is_relayed else "Direct", f"{plain:.2f} s", *cells)


if __name__ == "__main__":
    main()
