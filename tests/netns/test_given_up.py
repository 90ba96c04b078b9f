"""What a program has given up never arrives later, though the kernel outlives the program."""

import sys
import time

import pytest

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
    robot.move(nat=nat)
    robot.start(sys.executable, "-c", TARGET, commands)
    robot.wait_for_port(9000)
    site.serve("drive=9000")
    forward = site.start(laptop, "mobistream", "forward", "--open-timeout=6", "robot", "9001=drive")
    laptop.wait_for_port(9001)
    client = laptop.start(sys.executable, "-c", CLIENT, **PIPES)
    assert ask(client, "first") == "done"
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
