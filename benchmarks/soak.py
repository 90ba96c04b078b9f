"""Keep one stream busy through random moves, cuts and outages at both ends.

Fails if a byte differs, if the stream stays stalled on a sound network, or if any of the three
processes grows in memory or descriptors.
"""

import contextlib
import random
import statistics
import sys
import time
from collections import Counter

import click
import psutil

from benchmarks.common import print_heading, print_load, print_row, require_lab
from nameserver.limits import Limits
from tests.netns.fleet import Pair
from tests.netns.lab import Lab
from tests.netns.namespace import wait_for

ROUND_TRIP = 0.02
RATE = 1_000_000
STALL_LIMIT = 30
NETWORKS = [{}, {}, {"ipv6": True}, {"ipv4": False, "ipv6": True}, {"nat": True}]
MEMORY_SLACK = 1.05
# The nameserver can tell that a relayed end has moved away only by its silence.
LONGEST_REST = Limits.silence + 15


class Weather:
    """Each disturbance leaves a network on which the ends can meet, if only at the relay."""

    def __init__(self, lab, pair, dice):
        self.counts = Counter()
        self._lab, self._dice = lab, dice
        self._hosts = [end.host for end in pair.ends]
        self._nameserver = pair.fleet.host

    def strike(self):
        kinds = [self.move, self.both_move, self.cut, self.unplug, self.black_hole]
        kinds += [self.nat_rebinds, self.nameserver_outage]
        [kind] = self._dice.choices(kinds, weights=[6, 3, 4, 2, 2, 1, 1])
        host = self._dice.choice(self._hosts)
        self.counts[kind.__name__] += 1
        kind(host)
        return f"{kind.__name__} at the {host.label}"

    def move(self, host):
        host.move(**self._dice.choice(NETWORKS))

    def both_move(self, host):
        self._lab.move(*self._hosts, **self._dice.choice(NETWORKS))

    def cut(self, host):
        host.cut()

    def unplug(self, host):
        host.unplug()
        self._linger()
        self.move(host)

    def black_hole(self, host):
        inbound, outbound = self._dice.choice([(True, True), (True, False), (False, True)])
        with host.black_hole(inbound=inbound, outbound=outbound):
            self._linger()

    def nat_rebinds(self, host):
        host.move(nat=True)
        self._linger()
        host.rebind()

    def nameserver_outage(self, host):
        # It is cut off and not restarted, which would hide a leak.
        with self._nameserver.black_hole():
            self.move(host)
            self._linger()

    def _linger(self):
        time.sleep(self._dice.expovariate(1 / 2))


class Gauge:
    """Samples one process."""

    def __init__(self, name, pid):
        self.name = name
        self._process = psutil.Process(pid)
        self._megabytes, self._descriptors = [], []
        self.sample()

    def sample(self):
        self._megabytes.append(self._process.memory_info().rss / 1e6)
        self._descriptors.append(self._process.num_fds())

    def descriptors_are_back(self):
        return self._process.num_fds() <= self._descriptors[0]

    def report(self):
        """Print a row, and tell whether it is flat. For memory, the first quarter is a warm-up."""
        memory = [statistics.median(part) for part in _quarters(self._megabytes)]
        flat = memory[3] <= memory[1] * MEMORY_SLACK and self.descriptors_are_back()
        print_row(
            self.name,
            ", ".join(f"{each:.1f}" for each in memory),
            f"{self._descriptors[0]}, {max(self._descriptors)}, {self._process.num_fds()}",
            "flat" if flat else "GROWS",
        )
        return flat


def _quarters(samples):
    return [samples[len(samples) * n // 4 : len(samples) * (n + 1) // 4] for n in range(4)]


def endure(pair, weather, gauges, dice, seconds, verbose):
    """Give how long each recovery took, with the disturbances that led to it."""
    recoveries, end = [], time.monotonic() + seconds
    while time.monotonic() < end or len(recoveries) < 4:
        # Often the next one comes while the stream is still recovering from the last.
        causes = []
        for _ in range(dice.choice([1, 1, 2, 3])):
            time.sleep(dice.uniform(0, 6 * ROUND_TRIP))
            causes.append(weather.strike())
        calm_since = time.monotonic()
        try:
            pair.exchange(1024, timeout=STALL_LIMIT)
        except TimeoutError:
            sys.exit(f"error: still stalled {STALL_LIMIT} s after {', '.join(causes)}")
        recoveries.append((time.monotonic() - calm_since, ", ".join(causes)))
        if verbose:
            print("Recovered in {:.2f} s from {}".format(*recoveries[-1]), file=sys.stderr)
        time.sleep(dice.uniform(0, 1))
        for estimator in gauges:
            estimator.sample()
    return recoveries


def rest(lab, pair, gauges):
    """Go back to the first kind of network, and let abandoned connections time out."""
    lab.move(*(end.host for end in pair.ends))
    pair.exchange()
    with contextlib.suppress(TimeoutError):  # the report says who still holds some
        wait_for(lambda: all(map(Gauge.descriptors_are_back, gauges)), "", timeout=LONGEST_REST)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--minutes", type=click.FloatRange(min=0, min_open=True), default=10)
@click.option("--seed", type=int, help="Repeat the disturbances of an earlier run.")
@click.option("--verbose", is_flag=True, help="Show each recovery, and the processes' logs.")
def main(minutes, seed, verbose):
    require_lab()
    seed = random.randrange(1_000_000) if seed is None else seed
    print(f"Seed {seed}", flush=True)
    dice = random.Random(seed)
    with Lab(round_trip=ROUND_TRIP) as lab:
        pair = Pair(lab, lab.host("client"), lab.host("server"), verbose=verbose)
        pair.exchange()
        pair.wait_for(path="direct")
        pair.flow(RATE)
        gauges = [Gauge(end.host.label, end.process.pid) for end in pair.ends]
        gauges.append(Gauge("nameserver", pair.fleet.nameserver.pid))
        weather = Weather(lab, pair, dice)
        recoveries = endure(pair, weather, gauges, dice, 60 * minutes, verbose)
        rest(lab, pair, gauges)
        print_heading("Process", "Median RSS by quarter, MB", "Descriptors: first, most, last", "")
        flat = [estimator.report() for estimator in gauges]
        exact = pair.finish()
        client = pair.client.status

    print(f"\n{weather.counts.total()} disturbances: {dict(weather.counts.most_common())}")
    verdict = "exact" if exact else "NOT EXACT"
    print(f"{client.sent:,} bytes up and {client.verified:,} down, {verdict}")
    print(f"{client.resumes} resumes")
    median = statistics.median(seconds for seconds, _ in recoveries)
    print("Recovery: median {:.2f} s, longest {:.2f} s ({})".format(median, *max(recoveries)))
    print_load()
    sys.exit(0 if exact and all(flat) else 1)


if __name__ == "__main__":
    main()
