"""What many streams cost, and whether time and memory grow linearly."""

import time

import click

from benchmarks.common import print_heading, print_load, print_row
from benchmarks.rig import Rig
from mobistream.protocol.liveness import DEFAULT_HEARTBEAT

KIB, MIB = 1 << 10, 1 << 20
STREAMS = 1000, 10_000
WRITES = 10_000_000, 100_000_000


def crowd(contender, count, tuned):
    """Memory and CPU are those of the end that uses more."""
    with Rig(tuned=tuned) as rig:
        ends = server, client = rig.worker(contender), rig.worker(contender)
        address = server("serve")
        client("hold", address, 1)
        at_first = [end("memory") for end in ends]

        def each_stream():
            grown = max(end("memory") - first for end, first in zip(ends, at_first, strict=True))
            return f"{grown / count / KIB:.0f}"

        opening = client("hold", address, count)
        time.sleep(1)
        cells = [f"{opening:.2f}", each_stream()]
        before = [end("cpu") for end in ends]
        time.sleep(DEFAULT_HEARTBEAT)
        busy = max(end("cpu") - first for end, first in zip(ends, before, strict=True))
        cells.append(f"{busy / DEFAULT_HEARTBEAT:.1%}")
        client("burst", MIB)
        time.sleep(2)
        cells.append(each_stream())
        if contender == "mobistream":
            for end in ends:
                end("longest_stall")
            client("migrate")
            time.sleep(1)
            stall = max(end("longest_stall") for end in ends)
            return [*cells, f"{1000 * stall:.0f}", f"{client('move'):.2f}"]
        return [*cells, "", ""]


def one_write(contender, size, tuned):
    with Rig(tuned=tuned) as rig:
        address = rig.worker(contender)("serve")
        seconds, memory = rig.worker(contender)("one_write", address, size)
    return f"{1000 * seconds:.0f}", f"{memory / size:.2f}"


@click.command(help=__doc__)
@click.option("--tuned", is_flag=True, help="Raise glibc's allocator's thresholds.")
@click.option("--streams", type=int, multiple=True, default=STREAMS, help="May be repeated.")
def main(tuned, streams):
    print_heading(
        "Streams",
        "Opening (s)",
        "Idle (KiB each)",
        "Idle CPU",
        "After 1 MiB (KiB)",
        "Longest stall in a move (ms)",
        "A move, and an echo on each (s)",
    )
    for contender, count in [*(("mobistream", count) for count in streams), ("TLS", streams[0])]:
        print_row(f"{count:,} {contender}", *crowd(contender, count, tuned))
    print()
    print_heading("One write", "Time (ms)", "Sender's memory, in payloads")
    for contender in ("mobistream", "TLS"):
        for size in WRITES:
            print_row(f"{size // 10**6} MB {contender}", *one_write(contender, size, tuned))
    print_load()


if __name__ == "__main__":
    main()
