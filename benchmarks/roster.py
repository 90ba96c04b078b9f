"""A fleet of thousands: joins, a removal, and what its roster adds to starts and commands."""

import contextlib
import http.client
import socket
import statistics
import subprocess
import threading
import time

import click
import psutil
import uvloop

from benchmarks.common import print_heading, print_load, print_row
from benchmarks.members import Members
from benchmarks.nameserver import Daemon, fleet_process
from benchmarks.rig import LOOPBACK, MOBISTREAM, PIPES, Rig, free_port, once_listening
from mobistream.cli.dialling import dialling
from mobistream.config import Home
from mobistream.fleet.admin import Admin, own_roster
from tests.nameserver.redis_servers import Server

RUSH = 100
RUNS = 5  # of a quick command, whose median counts
DURABLE = "appendonly yes", "appendfsync always"


class Machine:
    def __init__(self, rig, name):
        self.home = Home(rig.folder / name)
        own = {"MOBISTREAM_HOME": self.home.path, "MOBISTREAM_RUNTIME_DIR": rig.folder / "run"}
        self._env = rig.env | own

    def run(self, *words):
        return subprocess.check_output([MOBISTREAM, *words], env=self._env, text=True).strip()

    def seconds(self, *words):
        started = time.monotonic()
        self.run(*words)
        return time.monotonic() - started

    def serve(self, rig, *words):
        self.run("fleet", "grants")  # so that it has the roster
        command = [MOBISTREAM, "serve", *words]
        serving = subprocess.Popen(command, env=self._env, stderr=subprocess.DEVNULL, **PIPES)
        rig.callback(rig.enter_context(serving).kill)
        serving.stdout.readline()

    def listing(self):
        return statistics.median(self.seconds("fleet", "list") for _ in range(3))

    def gateway_list(self):
        def fetch():
            started = time.monotonic()
            with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port)) as connection:
                connection.request("GET", "/members")
                connection.getresponse().read()
            return time.monotonic() - started

        command = [MOBISTREAM, "gateway", str(port := free_port())]
        with subprocess.Popen(command, env=self._env, stderr=subprocess.DEVNULL) as gateway:
            once_listening(port)
            first, later = fetch(), statistics.median(fetch() for _ in range(RUNS))
            memory = psutil.Process(gateway.pid).memory_info().rss
            gateway.terminate()
        return f"{first:.2f} s and {later:.3f} s, in {memory / 1e6:.0f} MB", ""

    def first_byte(self, peer):
        """The seconds from starting `connect` until the service's greeting."""
        started, command = time.monotonic(), [MOBISTREAM, "connect", peer, "greet"]
        with subprocess.Popen(command, env=self._env, **PIPES) as process:
            assert process.stdout.read(1)
            seconds = time.monotonic() - started
            process.kill()
        return seconds

    async def remove(self, name):
        """When it was sent, the roster's new length, and the entry's size."""
        async with dialling(self.home, "") as links, Admin.open(self.home, links) as admin:
            sent_at = time.monotonic()
            await admin.remove(name)
        return sent_at, len(admin.roster.entries), len(admin.roster.entries[-1].raw)


def started(rig, options):
    before = time.monotonic()
    return Daemon(rig, options=options), time.monotonic() - before


def attaching_alone(store, count):
    """The CPU seconds for endpoints to attach with no fleet."""
    with Rig() as rig:
        daemon = Daemon(rig, options=["--open", *store(rig)])
        return daemon.timed(fleet_process(rig, daemon.contact), "join", count)[2]


def connecting(rig, admin, plain, server):
    """Taken in turns, so that a change of load weighs on both."""
    listener = rig.enter_context(socket.create_server((LOOPBACK, 0)))

    def greet():
        for _ in range(2 * RUNS):
            rig.enter_context(listener.accept()[0]).send(b"!")

    threading.Thread(target=greet, daemon=True).start()
    server.serve(rig, f"--allow={plain.run('id')}", f"greet={listener.getsockname()[1]}")
    peer = server.run("id")
    pairs = [(admin.first_byte("first"), plain.first_byte(peer)) for _ in range(RUNS)]
    member, other = map(statistics.median, zip(*pairs, strict=True))
    return f"{member:.2f} s", f"{other:.2f} s from a machine in no fleet"


def measure(store, count):
    rush = min(RUSH, count // 2)
    base_cpu = attaching_alone(store, rush) / rush
    with Rig() as rig:
        admin, first, last, plain = (Machine(rig, name) for name in ("a", "b", "c", "d"))
        options = [f"--admin={admin.run('id')}", f"--allow={plain.run('id')}", *store(rig)]
        daemon, empty_start = started(rig, options)
        admin.run("fleet", "create", daemon.contact)
        token = admin.run("fleet", "invite", "robots", f"--uses={count + 2}")
        small_edit = admin.seconds("fleet", "grant", "admins", "robots")
        small_join, small_list = first.seconds("join", token, "--name=first"), admin.listing()

        members = fleet_process(rig, daemon.contact, Members)
        members("seed", token, count - rush)
        retries, seconds, cpu = daemon.timed(members, "enrol", token, rush)
        print_row(
            f"The last {rush} join at once, until all have them",
            f"{seconds:.1f} s, {retries} retries, {1000 * cpu / rush:.1f} CPU ms each",
            f"{1000 * base_cpu:.1f} CPU ms to attach with no fleet",
        )
        seconds = last.seconds("join", token, "--name=last")
        size = last.home.roster_file.stat().st_size
        print_row(f"`join`, which saves {size / 1e6:.1f} MB", *beside_small(seconds, small_join))
        admin.run("fleet", "grants")  # so that it has the roster
        print_row("`fleet list`", *beside_small(admin.listing(), small_list))

        print_row("The gateway's list, at first and then", *admin.gateway_list())

        seconds = admin.seconds("fleet", "grant", "admins", "admins")
        print_row("The first edit, which accepts all the joins", *beside_small(seconds, small_edit))
        members("have", len(own_roster(admin.home).entries))
        sent_at, entries, size = uvloop.run(admin.remove("last"))
        seconds = members("have", entries) - sent_at
        sent, watched = members("last_size"), members("tell_all")
        print_row("A removal reaches all", f"{seconds:.2f} s", f"{watched:.2f} s for a record")
        print_row("Its cost to each, with TLS", f"{sent} bytes", f"{size} bytes in the entry")

        plain.run("nameserver", "add", daemon.contact)
        print_row("`connect`, to the first byte", *connecting(rig, admin, plain, first))
        daemon.process.terminate()
        daemon.process.wait()
        seconds = started(rig, options)[1]
        print_row("The nameserver's start", f"{seconds:.2f} s", f"{empty_start:.2f} s when empty")


def beside_small(seconds, small):
    return f"{seconds:.2f} s", f"{small:.2f} s in a fleet of two"


def redis(rig):
    return [f"--store={rig.enter_context(Server(*DURABLE)).url}"]


STORES = {"sqlite": lambda rig: [], "redis": redis}


@click.command(help=__doc__)
@click.option("--members", default=5000, show_default=True)
@click.option("--store", "stores", type=click.Choice(STORES), multiple=True, default=list(STORES))
def main(members, stores):
    for name in stores:
        print_heading(f"On {name}", "Result", "Baseline")
        measure(STORES[name], members)
        print_load()


if __name__ == "__main__":
    main()
