"""Each interface and command beside a baseline, on small and large inputs of odd sizes."""

import asyncio
import contextlib
import functools
import statistics
import subprocess
import sys
import time

import click
import uvloop

from benchmarks.common import print_heading, print_load, print_row
from benchmarks.nameserver import Daemon
from benchmarks.rig import LOOPBACK, MOBISTREAM, Rig
from benchmarks.speed import connected
from benchmarks.worker import SINK
from mobistream import Endpoint, Identity, snapshot
from mobistream.cli.main import COMMANDS

MESSAGE, WRITE, LARGE_WRITE = 300, 50_000, 3_000_000
UPLOAD = 300_000_000
ROUNDS = 3
BASELINES = {"forward": "ssh -L", "relay": "relayed TLS", "proxy": "proxied TLS"}


def interleaved(trials):
    results = [{name: trial() for name, trial in trials.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in results) for name in trials}


def beside(results, name, baseline, scale, digits=0):
    return f"{results[name] * scale:,.{digits}f} ({results[name] / results[baseline]:.2f})"


def interfaces(rig):
    rig.env["BENCH_NAMESERVER"] = Daemon(
        rig, options=["--open", "--relay", "--relay-rate=100000"]
    ).contact
    rig.env["BENCH_PROXY"] = rig.proxy()
    names = "TLS", "mobistream", "protocols", "open_socket", "blocking", "proxied TLS", "proxy"
    callers, hop = {name: connected(rig, name) for name in names}, rig.worker("TCP")
    callers["relayed TLS"] = connected(
        rig, "TLS", through=lambda server: [hop("relay_to", server[0]), server[1]]
    )
    callers["relay"] = connected(rig, "relay")
    (_, port), client = rig.worker("TCP")("serve"), rig.worker("TCP")
    for name, at in {
        "ssh -L": rig.through_ssh(port),
        "forward": rig.through_mobistream(port),
    }.items():
        callers[name] = lambda method, *arguments, at=at: client(method, at, *arguments)
    works = [
        (1e6, "round_trip", 0.5, MESSAGE),
        (1e-6, "bulk", MESSAGE, 0.5),
        (1e-6, "bulk", WRITE, 0.7),
        (1e-6, "bulk", LARGE_WRITE, 0.7),
    ]
    columns = [
        (
            scale,
            interleaved({name: functools.partial(call, *work) for name, call in callers.items()}),
        )
        for scale, *work in works
    ]
    sizes = [f"{size:,}-byte writes (MB/s)" for size in (MESSAGE, WRITE, LARGE_WRITE)]
    print_heading("Interface", f"Round trip of {MESSAGE} bytes (µs)", *sizes)
    for name in callers:
        baseline = name if name in BASELINES.values() else BASELINES.get(name, "TLS")
        print_row(name, *(beside(results, name, baseline, scale) for scale, results in columns))


def seconds(rig, *command, **options):
    started = time.perf_counter()
    subprocess.run(command, env=rig.env, stdout=subprocess.DEVNULL, check=True, **options)
    return time.perf_counter() - started


def commands(rig):
    def row(title, trial, baseline_title, baseline):
        results = interleaved({"ours": trial, "theirs": baseline})
        against = f"{baseline_title} {results['theirs'] * 1e3:,.0f}"
        print_row(title, beside(results, "ours", "theirs", 1e3), against)

    def upload(*command):
        with open(path, "rb") as file:
            return seconds(rig, *command, stdin=file)

    print_heading("Command", "Time (ms)", "Against")
    run, bare = functools.partial(seconds, rig, MOBISTREAM), "import asyncio, ssl, uvloop"
    imports = functools.partial(seconds, rig, sys.executable, "-c", bare)
    for name in COMMANDS:
        row(f"`{name} --help`", functools.partial(run, name, "--help"), "bare imports", imports)

    (path := rig.folder / "upload").write_bytes(SINK + bytes(UPLOAD))
    _, port = rig.worker("TCP")("serve")
    ours = functools.partial(upload, MOBISTREAM, "connect", rig.serve(port), "bench")
    theirs = functools.partial(upload, *rig.ssh, "-W", f"{LOOPBACK}:{port}")
    row(f"`connect` with {UPLOAD // 10**6} MB", ours, "`ssh -W`", theirs)

    status, hold = functools.partial(run, "status"), connected(rig, "mobistream")
    few = statistics.median(status() for _ in range(ROUNDS))
    hold("hold", 10_000)
    row("`status` with 10,000 streams, at both their ends", status, "with none", lambda: few)


async def snapshots():
    """All the members are in one process, so the times are their CPU time together."""

    async def timed(work, count):
        started = time.perf_counter()
        for _ in range(count):
            await work()
        return (time.perf_counter() - started) / count

    print_heading("Members", "A snapshot (ms)", "A message from each to each (ms)")
    for size in 3, 30:
        async with contextlib.AsyncExitStack() as stack:
            groups, arrivals = await _group(stack, size)

            async def exchange(groups=groups, arrivals=arrivals):
                for group in groups:
                    for member in group.members:
                        group.send(member, 1)
                for _ in range(len(groups) ** 2):
                    await arrivals.get()

            count = 300 // size
            results = {"all": await timed(exchange, count)}
            results["snapshot"] = await timed(groups[0].snapshot, count)
            print_row(
                size, beside(results, "snapshot", "all", 1e3, 1), f"{results['all'] * 1e3:.1f}"
            )


async def _group(stack, size):
    arrivals = asyncio.Queue()
    endpoints = [
        await stack.enter_async_context(Endpoint(Identity.generate(), listen=f"{LOOPBACK}:0"))
        for _ in range(size)
    ]
    members = [f"{each.id}@{each.addresses[0]}" for each in endpoints]
    callbacks = {"state": lambda: 0, "on_message": lambda *message: arrivals.put_nowait(message)}
    groups = [snapshot.Group(each, "bench", members, **callbacks) for each in endpoints]
    await asyncio.gather(*(group.__aenter__() for group in groups))
    stack.push_async_callback(
        lambda: asyncio.gather(*(group.__aexit__(None, None, None) for group in groups))
    )
    return groups, arrivals


TABLES = {
    "interfaces": interfaces,
    "commands": commands,
    "snapshots": lambda _: uvloop.run(snapshots()),
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(TABLES)))
def main(names):
    for name in names or TABLES:
        with Rig() as rig:
            TABLES[name](rig)
        print()
    print_load()


if __name__ == "__main__":
    main()
