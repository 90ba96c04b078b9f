"""Run one seed and tell its story, or run many and sum them up."""

import functools
import gc
import itertools
import math
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import click

from tests.verify.simulation.flows import FlowRun
from tests.verify.simulation.run import simulate

STORIES = 1
LISTED = 30


@click.command(help=__doc__)
@click.option("--seed", type=int, help="Run only this seed, and print its story.")
@click.option("--first", default=0, show_default=True, help="The seed to start from.")
@click.option("--minutes", default=1.0, show_default=True, help="How long to go on.")
@click.option("--seeds", type=click.IntRange(1), help="Stop sooner, after this many.")
@click.option("--jobs", type=click.IntRange(1), default=1, show_default=True, help="Processes.")
@click.option("--flows", is_flag=True, help="Have flows of datagrams, and judge those.")
def main(seed, first, minutes, seeds, jobs, flows):
    kind = FlowRun if flows else None
    if seed is not None:
        result = simulate(seed, with_log=True, kind=kind)
        print(result.report())
        sys.exit(bool(result.failures))
    started, last = time.monotonic(), first + seeds if seeds else sys.maxsize
    shares = [range(first + job, last, jobs) for job in range(jobs)]
    with ProcessPoolExecutor(jobs) as pool:
        parts = list(pool.map(functools.partial(_run_for, kind, 60 * minutes), shares))
    counts = sum((counts for counts, _ in parts), Counter())
    failures = dict(sorted(failure for _, failed in parts for failure in failed))
    for failed in list(failures)[:STORIES]:
        print(simulate(failed, with_log=True, kind=kind).report(), end="\n\n")
    _summarise(counts, failures, time.monotonic() - started)
    sys.exit(bool(failures))


def _run_for(kind, seconds, seeds):
    gc.freeze()  # or the collector would keep going through the imported modules
    gc.set_threshold(50_000)
    counts, failed, deadline = Counter(), [], time.monotonic() + seconds
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, seeds):
        result = simulate(seed, kind=kind)
        counts.update(result.counts)
        counts["seeds", "in all"] += 1
        if result.failures:
            failed.append((seed, result.failures[0].splitlines()[0]))
    counts["work", "CPU seconds"] = math.ceil(time.process_time())
    return counts, failed


def _summarise(counts, failures, seconds):
    for heading in ("seeds", "fault", "opening", "retry", "stream end", "leaving", "work"):
        print(heading)
        for (group, kind), count in counts.most_common():
            if group == heading:
                print(f"{count:>16,}  {kind}")
    seeds = counts["seeds", "in all"]
    print(f"\n{seeds:,} seeds in {seconds:.0f} s, {seeds / seconds:.1f} a second: ", end="")
    print(f"{len(failures)} failed")
    for seed, failure in list(failures.items())[:LISTED]:
        print(f"  --seed {seed}: {failure}")


if __name__ == "__main__":
    main()
