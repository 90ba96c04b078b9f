"""What one idle stream and a nameserver cost an endpoint, in bytes of IP packets, in and out.

It also shows what a standby link costs on each uplink, and what the states cost that a robot can't
mend. The cases of a table run at once, each in its own lab. Fails if a default misses the goal.
"""

import contextlib
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import click

from benchmarks.common import print_heading, print_row, require_lab
from benchmarks.faults import FAULTS
from tests.netns.agent import BLOCK
from tests.netns.fleet import Pair
from tests.netns.lab import Lab
from tests.netns.namespace import wait_for

GOAL = 300_000  # bytes an hour
ROUND_TRIP = 0.04
HEARTBEATS = None, 60, 300
NETWORKS = {
    "Direct, IPv4": {},
    "Direct, IPv6": {"ipv4": False, "ipv6": True},
    "Relayed, IPv4": {"nat": True},
}
HOUR = 3600
# At first a relayed stream tries hard to go direct. That counts once, and not as a rate.
SETTLING = 130
FAULT_SETTLING = 180
BUSY_FOR = 30
BLOCKS_A_SECOND = 0.1, 1, 10, 100


def connect(labs, network, *, standby, heartbeat=None):
    """A stream that has just fallen idle. With `standby`, the client has a backup uplink."""
    lab = labs.enter_context(Lab(round_trip=ROUND_TRIP))
    hosts = lab.host("client", backup=standby, **network), lab.host("server", **network)
    pair = Pair(lab, *hosts, heartbeat=heartbeat, standby=standby)
    pair.exchange()
    pair.wait_for(path="relay" if network.get("nat") else "direct", unacked=0)
    if standby:
        wait_for(lambda: pair.client.status.standby, "the standby link")
    return pair


class Case:
    """With `standby`, it counts only the backup uplink."""

    def __init__(self, labs, network, heartbeat, standby):
        self._pair = pair = connect(labs, network, standby=standby, heartbeat=heartbeat)
        client, server = pair.client.host, pair.server.host
        self._meters = [client.meter("wwan0")] if standby else [client.meter(), server.meter()]
        self._began = time.monotonic()

    def settle(self):
        self._settled = self._read_at(SETTLING)

    def first_hour(self, seconds):
        """The dearer end's bytes, if the rest of the hour is like the next `seconds`."""
        totals = self._read_at(SETTLING + seconds)
        self._pair.exchange()  # a dead stream would be cheap
        return max(
            settled + (total - settled) * (HOUR - SETTLING) / seconds
            for settled, total in zip(self._settled, totals, strict=True)
        )

    def _read_at(self, age):
        time.sleep(max(0, self._began + age - time.monotonic()))
        return [read() for read in self._meters]


def busy_costs(rate):
    """Bytes a second on the client's preferred uplink, without a standby link and with one."""
    with contextlib.ExitStack() as labs:
        clients = [connect(labs, {}, standby=standby).client for standby in (False, True)]
        meters, began = [client.host.meter("eth0") for client in clients], time.monotonic()
        for sent in range(1, round(BUSY_FOR * rate) + 1):
            for client in clients:
                client.order(send=BLOCK)
            time.sleep(max(0, began + sent / rate - time.monotonic()))
        return [read() / (time.monotonic() - began) for read in meters]


def fault_cost(enter, spans, starting):
    """Bytes an hour, over each of so many minutes that follow the first three."""
    with contextlib.ExitStack() as labs:
        with starting:  # or starting them would overload a small machine
            read = enter(labs.enter_context(Lab(round_trip=ROUND_TRIP))).meter()
        time.sleep(FAULT_SETTLING)
        began, settled, costs = time.monotonic(), read(), []
        for minutes in spans:
            time.sleep(max(0, began + 60 * minutes - time.monotonic()))
            costs.append((read() - settled) * 60 / minutes)
        return costs


def measure_faults(minutes):
    """Give the states that miss the goal."""
    spans, starting = (2, minutes), threading.Semaphore(2)
    with ThreadPoolExecutor(len(FAULTS)) as pool:
        costs = pool.map(lambda enter: fault_cost(enter, spans, starting), FAULTS.values())
        costs = dict(zip(FAULTS, costs, strict=True))
    print_heading("kB an hour", *(f"Minutes 4 to {3 + span}" for span in spans))
    for name in FAULTS:
        print_row(name, *(f"{cost / 1000:.0f}" for cost in costs[name]))
    print()
    return [name for name in FAULTS if max(costs[name]) > GOAL]


def print_idle(title, costs, *, standby):
    print_heading(title, *(f"heartbeat={beat}" for beat in HEARTBEATS))
    for name in NETWORKS:
        print_row(name, *(f"{costs[name, beat, standby] / 1000:.0f}" for beat in HEARTBEATS))
    print()


def measure_idle(minutes):
    """Give the networks on which the default misses the goal."""
    with contextlib.ExitStack() as labs:
        cases = {
            (name, beat, standby): Case(labs, NETWORKS[name], beat, standby)
            for name, beat, standby in itertools.product(NETWORKS, HEARTBEATS, (False, True))
        }
        for case in cases.values():
            case.settle()
        costs = {key: case.first_hour(60 * minutes) for key, case in cases.items()}
    print_idle("kB in the first hour", costs, standby=False)
    print_idle("kB in the first hour, on a standby link's uplink", costs, standby=True)
    print_heading("1 KiB writes a second", "kB/s on the preferred uplink", "With standby", "Extra")
    for rate in BLOCKS_A_SECOND:
        plain, watched = busy_costs(rate)
        print_row(rate, *(f"{cost / 1000:.2f}" for cost in (plain, watched, watched - plain)))
    return [name for name in NETWORKS if costs[name, None, False] >= GOAL]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--minutes",
    type=click.IntRange(min=max(filter(None, HEARTBEATS)) // 60),
    default=5,
    help="How long to count once settled. Best a multiple of the longest heartbeat, 5.",
)
@click.option("--only-faults", is_flag=True, help="Measure only the states that don't mend.")
def main(minutes, only_faults):
    require_lab()
    if missed := measure_faults(minutes) + ([] if only_faults else measure_idle(minutes)):
        sys.exit(f"error: over {GOAL // 1000} kB an hour by default: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
