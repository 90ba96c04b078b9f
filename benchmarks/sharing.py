"""What it gains and costs that streams share a session, over delayed, slow and lossy paths."""

import statistics
import sys
import time

import click

from benchmarks.common import print_heading, print_load, print_row, require_lab
from benchmarks.rig import LOOPBACK, Rig
from tests.netns import flood
from tests.netns.lab import Lab
from tests.netns.programs import PIPES, OpenSsh, Site

MBIT = 125_000
FORWARDED, TUNNELLED = 9001, 9002


def pair(rig, name, round_trip, rate=None, loss=0):
    """A function that has a client do some work against a server, in a lab of their own."""
    lab = rig.enter_context(Lab(round_trip=round_trip))
    server, client = lab.host("server"), lab.host("client")
    if rate:
        client.throttle(rate)
    if loss:
        client.lose(loss)
    address, call = rig.worker(name, server)("serve"), rig.worker(name, client)
    return lambda method, *arguments: call(
        method, *([] if method == "move" else [address]), *arguments
    )


def both(work, **path):
    """The same work over mobistream, and over a TCP connection for each stream."""

    def run(rig):
        return {name: work(pair(rig, name, **path)) for name in ("mobistream", "TCP")}

    return run


def warm(trial, count=5):
    trial()
    return statistics.median(trial() for _ in range(count))


def forwarding(rig, *, nat):
    site = Site(rig.enter_context(Lab(round_trip=0.04)), nat=nat)
    if nat:
        site.robot.move(nat=True)
    _, port = rig.worker("TCP", site.robot, "0.0.0.0")("serve")
    site.serve(f"bench={port}", "ssh=22")
    site.forward(FORWARDED, "bench")
    return site, port, rig.worker("TCP", site.laptop)


def forwarded_echo(rig):
    site, port, client = forwarding(rig, nat=False)
    places = {"mobistream": (LOOPBACK, FORWARDED), "TCP": (site.robot.addresses[0], port)}
    return {name: warm(lambda at=at: client("first_echo", at)) for name, at in places.items()}


def page(keep_alive):
    def run(rig):
        site, port, client = forwarding(rig, nat=True)
        ssh = OpenSsh(site)
        ssh.listen(22)
        ssh.start("-N", "-L", f"{TUNNELLED}:{LOOPBACK}:{port}", "robot")
        site.laptop.wait_for_port(TUNNELLED)
        return {
            name: warm(lambda at=at: client("page", (LOOPBACK, at), 50, keep_alive), 3)
            for name, at in {"mobistream": FORWARDED, "ssh -L": TUNNELLED}.items()
        }

    return run


def moving(streams, busy, round_trip):
    def run(rig):
        def after_a_move(count):
            call = pair(rig, "mobistream", round_trip)
            call("hold", count, count)
            return warm(lambda: time.sleep(1) or call("move", busy), 3)

        return {"mobistream": after_a_move(streams), "one stream": after_a_move(1)}

    return run


def interrupting(congestion_control):
    """Through `serve` to a target that floods, with the given control on the robot's loopback."""

    def run(rig):
        site = Site(rig.enter_context(Lab(round_trip=0.05)))
        site.laptop.throttle(MBIT)
        site.robot.ip(
            f"route replace local {LOOPBACK} dev lo table local congctl {congestion_control}"
        )
        for port in 9000, 9003:
            site.robot.start(sys.executable, flood.__file__, "serve", str(port))
            site.robot.wait_for_port(port)
        site.serve("flood=9000")
        connect = site.start(site.laptop, "mobistream", "connect", "robot", "flood", **PIPES)
        ours = flood.bytes_after_ctrl_c(connect.stdout.read, connect.stdin.write)
        dial = sys.executable, flood.__file__, "dial", site.robot.addresses[0], "9003"
        return {"mobistream": ours / MBIT, "TCP": int(site.laptop.run(*dial)) / MBIT}

    return run


def first_echo(round_trip):
    return both(lambda call: warm(lambda: call("first_echo")), round_trip=round_trip)


def keystrokes(loss):
    return both(
        lambda call: call("download", 20, 3, 1, True)[1], round_trip=0.04, rate=10 * MBIT, loss=loss
    )


def download(rate, round_trip):
    return both(lambda call: call("download", 15)[0], round_trip=round_trip, rate=rate)


def opening(count, round_trip):
    return both(lambda call: call("hold", count, count), round_trip=round_trip)


MS, MB = ("ms", 1e3), ("MB/s", 1e-6)
WORKS = {
    "echo": ("One more stream and its first echo", MS, first_echo(0.04)),
    "forward": ("The same through `forward`", MS, forwarded_echo),
    "page": ("A relayed page of 50 assets, on kept connections", MS, page(keep_alive=True)),
    "assets": ("The same on one connection each", MS, page(keep_alive=False)),
    "open": ("Opening 2,000 streams, with an echo on each", MS, opening(2000, 0.04)),
    "far": ("Opening 700 at a 600 ms round trip", MS, opening(700, 0.6)),
    "move": ("An echo on all 2,000 after a move", MS, moving(2000, None, 0.04)),
    "busy": ("One's echo after a move, beside 1,000 idle, at 100 ms", MS, moving(1001, 1, 0.1)),
    "keys": ("A keystroke beside 3 downloads and a stalled reader, 10 Mbit/s", MS, keystrokes(0)),
    "loss": ("The same at 1% loss", MS, keystrokes(0.01)),
    "slow": ("A download at 1 Mbit/s", MB, download(MBIT, 0.04)),
    "long": ("A download at 50 Mbit/s and 300 ms", MB, download(50 * MBIT, 0.3)),
    "cubic": ("Ctrl-C under a flood at 1 Mbit/s, CUBIC on loopback", MS, interrupting("cubic")),
    "bbr": ("The same with BBR on loopback", MS, interrupting("bbr")),
}  # fmt: skip


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(WORKS)))
def main(names):
    require_lab()
    print_heading("Work", "mobistream", "Against", "Ratio")
    for title, (unit, scale), run in map(WORKS.get, names or WORKS):
        with Rig() as rig:
            (_, ours), (peer, theirs) = run(rig).items()
        cells = [f"{value * scale:,.{0 if unit == 'ms' else 3}f}" for value in (ours, theirs)]
        print_row(f"{title} ({unit})", cells[0], f"{peer} {cells[1]}", f"**{ours / theirs:.2f}**")
    print_load()


if __name__ == "__main__":
    main()
