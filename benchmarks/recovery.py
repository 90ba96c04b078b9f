"""How soon data flows again after a move or a failure, for mobistream and its alternatives.

The clock starts just before the command that gives the last mover its new address, or that breaks
the first of the client's two uplinks. It stops at the echo of the first message sent after that
command. So one round trip is the floor. MPTCP has a backup subflow on the second uplink. iroh
runs without its relays and its discovery.
"""

import functools
import importlib.util
import select
import statistics
import subprocess
import sys
import time
from pathlib import Path

import click

from benchmarks.common import print_heading, print_load, print_row, require_lab
from benchmarks.stacks import PORT, STACKS
from tests.netns.fleet import Fleet
from tests.netns.lab import Lab

ROUND_TRIPS = 0, 0.04
MOVES = {"Client": ["client"], "Server": ["server"], "Both": ["client", "server"]}
WARM_UP = 1
STARTS_WITHIN = 30
LOST_AFTER = 5


class Trial:
    """One stack, echoing between two hosts."""

    def __init__(self, lab, stack, *, backup, nat=False):
        self._lab, self._stack = lab, stack
        client, server = lab.host("client", backup=backup, nat=nat), lab.host("server")
        self._hosts = {"client": client, "server": server}
        self._fleet = Fleet(lab, client, server) if stack.startswith("mobistream") else None
        if stack == "MPTCP":
            for host in client, server:
                host.ip("mptcp limits set subflow 8 add_addr_accepted 8")
            self._tell_path_manager(client)
            if backup:
                client.ip(f"mptcp endpoint add {client.addresses[1]} dev wwan0 subflow backup")
        self._start(server, "serve", client)
        server.wait_for_port(PORT)
        self._probe = self._start(client, "dial", server)
        if self._first_echo(STARTS_WITHIN) is None:
            raise click.ClickException(f"{stack} does not work here, even without a move")
        time.sleep(WARM_UP)

    def move(self, movers):
        hosts = [self._hosts[name] for name in movers]
        self._lab.move(*hosts)
        if self._stack == "MPTCP":
            for host in hosts:
                self._tell_path_manager(host)
        return self._recovery_since(hosts[-1].plugged_at)

    def unplug(self):
        client, began = self._hosts["client"], time.monotonic()
        client.unplug("eth0")
        if self._stack == "MPTCP":
            client.ip("mptcp endpoint delete id 1")
        return self._recovery_since(began)

    def rebind(self):
        began = time.monotonic()
        self._hosts["client"].rebind()
        return self._recovery_since(began)

    def silence(self):
        began = time.monotonic()
        with self._hosts["client"].black_hole("eth0"):
            return self._recovery_since(began)

    def _recovery_since(self, began):
        """The seconds that it took, or None if the stream was lost."""
        returned = self._first_echo(LOST_AFTER)
        return returned and returned - began

    def _first_echo(self, timeout):
        try:
            self._probe.stdin.write(f"{time.monotonic()}\n".encode())
        except BrokenPipeError:
            return None
        answered = select.select([self._probe.stdout], [], [], timeout)[0]
        return float(line) if answered and (line := self._probe.stdout.readline()) else None

    def _start(self, host, role, peer):
        fleet, script = self._fleet, Path(__file__).with_name("stacks.py")
        return host.start(
            *(sys.executable, script, self._stack, role),
            fleet.ids[peer] if fleet else peer.addresses[0],
            env=fleet and fleet.environment(host),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def _tell_path_manager(self, host):
        """As mptcpd or NetworkManager would."""
        use = "subflow" if host.label == "client" else "signal"
        host.ip("mptcp endpoint flush", f"mptcp endpoint add {host.addresses[0]} {use} id 1")


FAILURES = {"Unplugged": Trial.unplug, "Goes silent": Trial.silence}


def measure(stack, event, round_trip, trials, backup):
    """A table's cell. A stack that loses its first stream is not tried again."""
    times = []
    for _ in range(trials):
        with Lab(round_trip=round_trip) as lab:
            times.append(event(Trial(lab, stack, backup=backup, nat=event is Trial.rebind)))
        if times == [None]:
            return "lost"
    took = [1000 * seconds for seconds in times if seconds is not None]
    cell = f"{statistics.median(took):.0f} ({min(took):.0f}-{max(took):.0f})"
    return f"{cell}, {times.count(None)} lost" if None in times else cell


def print_table(title, events, stacks, trials, round_trips, *, backup):
    print()
    print_heading(title, "Round trip", *stacks)
    for round_trip in round_trips:
        for name, event in events.items():
            cells = [measure(stack, event, round_trip, trials, backup) for stack in stacks]
            print_row(name, f"{1000 * round_trip:.0f} ms", *cells)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--trials", type=click.IntRange(min=1), default=7, help="Trials for each figure.")
@click.option("--only", type=click.Choice(["moves", "uplinks"]), help="Measure one table.")
@click.option("--round-trip", "round_trips", type=float, multiple=True, default=ROUND_TRIPS)
def main(trials, only, round_trips):
    require_lab()
    if not all(map(importlib.util.find_spec, ["aioquic", "iroh"])):
        sys.exit("error: this benchmark needs aioquic and iroh: pip install -e '.[bench]'")
    print(f"Milliseconds: median (range) of {trials}. Lost: no echo in {LOST_AFTER} s.")
    if only != "uplinks":
        moves = {name: functools.partial(Trial.move, movers=who) for name, who in MOVES.items()}
        moves["The client's NAT"] = Trial.rebind
        stacks = [stack for stack in STACKS if "standby" not in stack]  # which takes two uplinks
        print_table("Who moves", moves, stacks, trials, round_trips, backup=False)
    if only != "moves":
        print_table("The first uplink", FAILURES, STACKS, trials, round_trips, backup=True)
    print_load()


if __name__ == "__main__":
    main()
