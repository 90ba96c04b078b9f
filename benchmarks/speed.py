"""mobistream's speed, as ratios to other stacks in the same run.

Each contender has two processes on uvloop. Rounds are interleaved, and a figure is their median.
A ratio is taken within each round, and given with its range.
"""

import compileall
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import click

import mobistream
from benchmarks.common import print_heading, print_load, print_row
from benchmarks.rig import MOBISTREAM, PIPES, SSHD, Rig
from benchmarks.worker import ECHO
from tests.netns.lab import Lab
from tests.netns.namespace import obstacle

KIB, MIB = 1 << 10, 1 << 20
EVERYONE = "mobistream", "TLS", "TCP", "aioquic"
AIOQUIC_BYTES = 8 * MIB  # it has no backpressure, so time can't bound what is written


def connected(rig, name, hosts=(None, None), through=lambda address: address):
    """A function that has a client do some work against a server.

    Each has a core of its own. Otherwise the kernel puts them on one in only some rounds.
    """
    address, client = (
        through(rig.worker(name, hosts[0], core=0)("serve")),
        rig.worker(name, hosts[1], core=-1),
    )
    return lambda method, *arguments: client(method, address, *arguments)


def same_work(names, *work):
    return lambda rig: {name: functools.partial(connected(rig, name), *work) for name in names}


def bulk(size):
    def trials(rig):
        most = {"aioquic": min(AIOQUIC_BYTES, size * 5000)}
        return {
            name: functools.partial(connected(rig, name), "bulk", size, 1, None, most.get(name))
            for name in EVERYONE
        }

    return trials


def forwarded(rig):
    _, port = rig.worker("TCP")("serve")
    client = rig.worker("TCP")
    tunnels = {"mobistream": rig.through_mobistream(port), "ssh -L": rig.through_ssh(port)}
    return {
        name: functools.partial(client, "bulk", address, 64 * KIB, 2)
        for name, address in tunnels.items()
    }


def together(rig):
    work = connected(rig, "mobistream")
    return {
        name: functools.partial(work, "bulk_together", count, 64 * KIB, 2)
        for name, count in {"mobistream": 1000, "one stream": 1}.items()
    }


def distant(rig):
    lab = rig.enter_context(Lab(round_trip=0.1))
    hosts = lab.host("server"), lab.host("client")
    return {
        name: functools.partial(connected(rig, name, hosts), "bulk", 64 * KIB, 10)
        for name in ("mobistream", "TLS")
    }


def moving(rig):
    work = functools.partial(connected(rig, "mobistream"), "bulk", 64 * KIB, 3.5)
    return {"mobistream": functools.partial(work, 1), "undisturbed": work}


def starting(rig):
    def connect():
        started = time.perf_counter()
        with subprocess.Popen([MOBISTREAM, "connect", peer, "bench"], env=rig.env, **PIPES) as run:
            run.stdin.write(ECHO + b"!")
            run.stdin.flush()
            assert run.stdout.read(1) == b"!"
            return time.perf_counter() - started

    def bare_imports():
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import asyncio, ssl, uvloop"], env=rig.env)
        return time.perf_counter() - started

    def median_of_five(trial):
        return lambda: statistics.median(trial() for _ in range(5))

    compileall.compile_dir(Path(mobistream.__file__).parent, quiet=1)  # as pip does on installing
    peer = rig.serve(rig.worker("TCP")("serve")[1])
    return {"mobistream": median_of_five(connect), "bare imports": median_of_five(bare_imports)}


@dataclass(frozen=True)
class Work:
    title: str
    trials: Callable  # from a rig, a function for each contender: ours, its peer's, and others
    unit: str
    scale: float
    obstacle: str | None = None


WORKS = {
    "bulk": Work("Bulk, 64 KiB writes", bulk(64 * KIB), "MB/s", 1e-6),
    "large": Work("Bulk, 1 MiB writes", bulk(MIB), "MB/s", 1e-6),
    "small": Work("64-byte writes, each drained", bulk(64), "thousand/s", 1e-3 / 64),
    "echo": Work("Round trip of 64 bytes", same_work(EVERYONE, "round_trip", 1), "µs", 1e6),
    "open": Work(
        "New streams",
        same_work(["mobistream", "TLS", "mutual TLS", "TCP"], "openings", 1),
        "a second",
        1,
    ),
    "forward": Work(
        "Bulk through `forward` and `serve`",
        forwarded,
        "MB/s",
        1e-6,
        None if SSHD else "needs OpenSSH's server",
    ),
    "together": Work("Bulk on 1,000 streams together", together, "MB/s", 1e-6),
    "distant": Work("Bulk at a 100 ms round trip", distant, "MB/s", 1e-6, obstacle()),
    "moving": Work("Bulk with a move each second", moving, "MB/s", 1e-6),
    "start": Work("`connect`, from start to first byte", starting, "ms", 1e3),
}


def measure(work, rounds, tuned):
    with Rig(tuned=tuned) as rig:
        trials = work.trials(rig)
        return [{name: trial() for name, trial in trials.items()} for _ in range(rounds)]


def report(work, rounds):
    medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    cells = {
        name: f"{value * work.scale:,.{value * work.scale < 100:d}f}"
        for name, value in medians.items()
    }
    ratios = sorted(ours / theirs for ours, theirs, *_ in map(dict.values, rounds))
    mine, peer, *others = (f"{name} {cell}" for name, cell in cells.items())
    ratio = f"**{statistics.median(ratios):.2f}** ({ratios[0]:.2f}-{ratios[-1]:.2f})"
    print_row(f"{work.title} ({work.unit})", mine.split()[-1], peer, ratio, ", ".join(others))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(WORKS)))
@click.option("--rounds", type=click.IntRange(min=1), default=5)
@click.option("--allocator", type=click.Choice(["default", "tuned", "both"]), default="both")
def main(names, rounds, allocator):
    for setting in ["default", "tuned"] if allocator == "both" else [allocator]:
        print(f"\nWith glibc's allocator {setting}:\n")
        print_heading("Work", "mobistream", "Against", "Ratio", "Others")
        for work in map(WORKS.get, names or WORKS):
            if work.obstacle:
                print_row(work.title, "", "", "", f"not run: it {work.obstacle}")
            else:
                report(work, measure(work, rounds, tuned=setting == "tuned"))
    print_load()


if __name__ == "__main__":
    main()
