"""One nameserver on SQLite under a large fleet, beside a bare mutual TLS echo server."""

import json
import multiprocessing
import statistics
import subprocess
import sys
import threading
import time

import click
import psutil

from benchmarks.common import print_heading, print_load, print_row
from benchmarks.fleet import Fleet, obey
from benchmarks.rig import LOOPBACK, Rig
from mobistream.protocol.liveness import DEFAULT_HEARTBEAT

MOVES_A_SECOND = 200
LOOKUP_SHAPES = (1, 1), (64, 1), (1, 512), (8, 64)  # ids, and look-ups that each has under way
ECHO_CONNECTIONS = 1000


class Daemon:
    def __init__(self, rig, port=0, options=("--open",)):
        command = sys.executable, "-m", "nameserver.main", *options, "--json-logs"
        started = rig.start(*command, f"--listen={LOOPBACK}:{port}", stderr=subprocess.PIPE)
        listening = json.loads(started.stderr.readline())
        threading.Thread(target=started.stderr.read, daemon=True).start()  # or its log would block
        self.contact, self.port = listening["contact"], listening["port"]
        self.process = psutil.Process(started.pid)

    def memory(self):
        return self.process.memory_info().rss

    def timed(self, work, *arguments):
        """What `work` gives, the seconds that it takes, and the daemon's CPU seconds meanwhile."""
        cpu, started = sum(self.process.cpu_times()[:2]), time.monotonic()
        result = work(*arguments)
        return result, time.monotonic() - started, sum(self.process.cpu_times()[:2]) - cpu


def fleet_process(rig, contact, kind=Fleet):
    """A function that calls a method of a new `benchmarks.fleet.Fleet`."""
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=obey, args=(theirs, kind, contact))
    process.start()
    rig.callback(process.kill)
    theirs.close()

    def call(method, *arguments):
        ours.send((method, arguments))
        return ours.recv()

    return call


def holding(daemon, fleet, count):
    empty = daemon.memory()
    ids, seconds, cpu = daemon.timed(fleet, "join", count)
    print_row(f"Attaching {count:,}", f"{seconds:.1f} s", f"{count / cpu:,.0f} a CPU second")
    each = (daemon.memory() - empty) / count
    print_row("Memory", f"{daemon.memory() / 1e6:.0f} MB", f"{each / 1e3:.0f} kB each")
    _, seconds, cpu = daemon.timed(time.sleep, DEFAULT_HEARTBEAT)
    print_row("Idle, with heartbeats", f"{cpu / seconds:.1%} of a core", "")
    return ids


def looking_up(daemon, asker, ids, seconds):
    for links, depth in LOOKUP_SHAPES:
        (answers, elapsed), _, cpu = daemon.timed(asker, "look_up", ids, links, depth, seconds)
        print_row(
            f"Look-ups by {links} id{'s' * (links > 1)}, {depth} at a time",
            f"{answers / elapsed:,.0f} a second",
            f"{answers / cpu:,.0f} a CPU second",
        )


def roaming(daemon, fleet, watcher, ids, seconds):
    watcher("join", 1)
    watcher("watch", ids)
    moves, elapsed, cpu = daemon.timed(fleet, "roam", MOVES_A_SECOND, seconds)
    keys, moved, published = zip(*moves, strict=True)
    heard = watcher("hearings", keys)
    print_row("Moves", f"{len(moves) / elapsed:.0f} a second", f"{cpu / elapsed:.0%} of a core")
    for name, starts in ("Publish to watcher", published), ("Move to watcher", moved):
        waits = [1000 * (end - start) for start, end in zip(starts, heard, strict=True)]
        cuts = statistics.quantiles(waits, n=100)
        rest = f"median {cuts[49]:.1f} ms, longest {max(waits):.0f} ms"
        print_row(name, f"{cuts[98]:.1f} ms at the 99th percentile", rest)
    print_row("Memory after that", f"{daemon.memory() / 1e6:.0f} MB", "")


def restarting(rig, daemon, fleet):
    daemon.process.kill()
    fleet("notice_loss")
    successor = Daemon(rig, daemon.port)
    _, seconds, cpu = successor.timed(fleet, "settle")
    print_row("All back after `kill -9`", f"{seconds:.1f} s", f"{cpu:.1f} CPU seconds")


def echoing(rig, seconds):
    server, client = rig.worker("mutual TLS"), rig.worker("mutual TLS")
    address = server("serve")
    rate = 1 / client("round_trip", address, seconds)
    print_row("TLS echo: 1 connection, 1 at a time", f"{rate:,.0f} a second", "")
    memory, cpu = server("memory"), server("cpu")
    client("hold", address, ECHO_CONNECTIONS)
    rate = ECHO_CONNECTIONS / (server("cpu") - cpu)
    each = (server("memory") - memory) / ECHO_CONNECTIONS
    print_row("TLS echo: connecting", f"{each / 1e3:.0f} kB each", f"{rate:,.0f} a CPU second")


@click.command(help=__doc__)
@click.option("--endpoints", default=10_000, show_default=True)
@click.option("--seconds", default=30.0, show_default=True, help="How long endpoints roam.")
@click.option("--restart", is_flag=True, help="Then kill it, and time the fleet's return.")
def main(endpoints, seconds, restart):
    print_heading("Measure", "Result", "Also")
    with Rig() as rig:
        echoing(rig, seconds / 10)
    with Rig() as rig:
        daemon = Daemon(rig)
        fleet, other = fleet_process(rig, daemon.contact), fleet_process(rig, daemon.contact)
        ids = holding(daemon, fleet, endpoints)
        looking_up(daemon, other, ids, seconds / 6)
        roaming(daemon, fleet, other, ids, seconds)
        if restart:
            restarting(rig, daemon, fleet)
    print_load()


if __name__ == "__main__":
    main()
