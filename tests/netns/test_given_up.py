"""What a program has given up never arrives later, though the kernel outlives the program."""

import sys
import time

import pytest

from nameserver.relay import LONGEST_STALL
from tests.needs import slow
from tests.netns.namespace import wait_for
from tests.netns.programs import PIPES, Site, ask

TARGET = """
import socketserver, sys
class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            with open(sys.argv[1], "ab") as commands:
                commands.write(line)
            self.wfile.write(b"done\\n")
socketserver.ThreadingTCPServer(("127.0.0.1", 9000), Handler).serve_forever()
"""
NO_DIALS = """
table inet dials {
    chain sent { type filter hook output priority filter; oif != lo tcp flags == syn drop; }
}
"""
CLIENT = """
import socket, sys
connections = []
for line in sys.stdin.buffer:
    connections.append(connection := socket.create_connection(("127.0.0.1", 9001)))
    connection.sendall(line)
    try:
        print(connection.recv(9).decode().strip(), flush=True)
    except ConnectionResetError:
        print("failed", flush=True)
"""


def unacknowledged(host):
    """The bytes that its kernel would send again, with or without a program."""
    listing = host.run("ss", "--no-header", "--tcp", "exclude", "syn-sent", "exclude", "listening")
    return sum(int(line.split()[2]) for line in listing.splitlines() if "127.0.0.1" not in line)


def start_commanding(site, commands, *, nat, timeout):
    """Give a client that has had one command obeyed, and its `forward`."""
    laptop, robot = site.laptop, site.robot
    robot.move(nat=nat)
    robot.start(sys.executable, "-c", TARGET, commands)
    robot.wait_for_port(9000)
    site.serve("drive=9000")
    arguments = f"--open-timeout={timeout}", "robot", "9001=drive"
    forward = site.start(laptop, "mobistream", "forward", *arguments)
    laptop.wait_for_port(9001)
    client = laptop.start(sys.executable, "-c", CLIENT, **PIPES)
    assert ask(client, "first") == "done"
    return client, forward


@slow
@pytest.mark.parametrize("event", ["reload", "kill"])
@pytest.mark.parametrize(
    ("nat", "silent"),
    [(False, "robot"), (True, "laptop"), (True, "robot")],
    ids=["direct", "before the relay", "after the relay"],
)
def test_a_command_that_failed_never_arrives_after_its_program_has_gone(lab, nat, silent, event):
    site, commands = Site(lab, nat=nat), lab.folder / "commands"
    laptop, robot = site.laptop, site.robot
    client, forward = start_commanding(site, commands, nat=nat, timeout=6)
    sender = laptop if not nat or silent == "laptop" else site.fleet.host
    wait_for(lambda: not unacknowledged(sender), "the link to be idle")

    with getattr(site, silent).black_hole():
        client.stdin.write(b"fire\n")
        wait_for(lambda: unacknowledged(sender), "the command to leave")
        if event == "reload":
            assert site.start(laptop, "mobistream", "reload", f"--pid={forward.pid}").wait() == 0
        else:
            forward.kill()
        assert client.stdout.readline() == b"failed\n"
        # New links would cancel the command, and might win the race.
        laptop.nft(NO_DIALS)
        robot.nft(NO_DIALS)
    wait_for(lambda: not unacknowledged(sender), "the kernel to have nothing left to send")
    time.sleep(1)
    assert commands.read_text() == "first\n"


@slow
def test_a_relay_discards_a_command_whose_sender_cannot_say_that_it_failed(lab):
    site, commands = Site(lab, nat=True), lab.folder / "commands"
    client, _ = start_commanding(site, commands, nat=True, timeout=LONGEST_STALL + 3)
    relay = site.fleet.host
    wait_for(lambda: not unacknowledged(relay), "the link to be idle")

    with site.robot.black_hole():
        client.stdin.write(b"fire\n")
        wait_for(lambda: unacknowledged(relay), "the command to reach the relay")
        with site.laptop.black_hole():
            assert client.stdout.readline() == b"failed\n"
            site.laptop.nft(NO_DIALS)
            site.robot.nft(NO_DIALS)
    wait_for(lambda: not unacknowledged(relay), "the kernel to have nothing left to send")
    time.sleep(1)
    assert commands.read_text() == "first\n"
