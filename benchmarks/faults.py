"""States that a robot can't mend, for `benchmarks.idle`.

Each function makes one in a lab of its own, and gives the robot's host.
"""

import subprocess
import sys
import time

from mobistream import Identity
from tests.netns.fleet import Fleet, Pair

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
# A server that always has output for its clients.
_CLOCK = """
import socketserver, time
class Clock(socketserver.BaseRequestHandler):
    def handle(self):
        while True:
            self.request.sendall(b"tick")
            time.sleep(5)
socketserver.ThreadingTCPServer(("127.0.0.1", 13), Clock).serve_forever()
"""
_HANGING_UP = """
import socket
with socket.create_server(("", 7400)) as server:
    while True:
        with server.accept()[0] as connection:
            connection.recv(1)
"""


class Site:
    """A robot, a laptop, and a nameserver that admits both."""

    def __init__(self, lab, **laptop_network):
        self.robot, self.laptop = lab.host("robot"), lab.host("laptop", **laptop_network)
        self.fleet = Fleet(lab, self.robot, self.laptop)
        self.ids = self.fleet.ids
        self.fleet.host.wait_for_port(7400)

    def start(self, host, *arguments, **options):
        return host.start(sys.executable, *arguments, env=self.fleet.environment(host), **options)

    def run(self, host, *arguments):
        process = self.start(host, "-m", "mobistream", *arguments, stdout=subprocess.PIPE)
        output = process.communicate()[0]
        if process.returncode:
            raise ChildProcessError(f"mobistream {arguments[0]} failed")
        return output.decode().strip()

    def serve(self, *options, host=None, allow=None):
        command = "-m", "mobistream", "serve", f"--allow={allow or self.ids[self.laptop]}"
        self.start(
            host := host or self.robot, *command, "--listen=:7401", *options, "clock=13", **QUIET
        )
        return host

    def replace_nameserver(self, *arguments):
        self.fleet.kill_nameserver()
        self.fleet.nameserver = self.start(self.fleet.host, *arguments, **QUIET)
        self.fleet.host.wait_for_port(7400)

    def restart_nameserver(self, *options):
        self.replace_nameserver("-m", "nameserver.main", *options)

    def invite(self):
        self.restart_nameserver(f"--admin={self.ids[self.laptop]}")
        self.run(self.laptop, "fleet", "create", self.fleet.contact, "--name=laptop")
        return self.run(self.laptop, "fleet", "invite", "robots")

    def forward(self):
        """The robot asks for a service of the laptop, and waits."""
        command = "-m", "mobistream", "forward", self.ids[self.laptop], "1300=clock"
        self.start(self.robot, *command, "--open-timeout=forever", **QUIET)
        self.robot.wait_for_port(1300)
        user = "import socket; socket.create_connection(('127.0.0.1', 1300)).recv(1)"
        self.start(self.robot, "-c", user)
        return self.robot


def removed(lab):
    site = Site(lab)
    site.run(site.robot, "join", site.invite(), "--name=robot")
    site.serve().wait_for_port(7401)
    site.run(site.laptop, "fleet", "remove", "robot")
    return site.robot


def not_admitted(lab):
    site = Site(lab)
    site.restart_nameserver(f"--allow={site.ids[site.laptop]}")
    return site.serve()


def join_refused(lab):
    site = Site(lab)
    token = site.invite()
    site.restart_nameserver("--open")
    return site.serve(f"--join={token}", "--name=robot")


def another_key(lab):
    site = Site(lab)
    return site.serve(f"--nameserver={Identity.generate().id}@{site.fleet.host.dns_name}")


def replaced_by(*arguments):
    def enter(lab):
        site = Site(lab)
        site.replace_nameserver(*arguments)
        return site.serve()

    return enter


def proxy_refuses(lab):
    site = Site(lab)
    site.start(site.laptop, "-m", "http.server", "3128", **QUIET)
    site.fleet.kill_nameserver()
    return site.serve(f"--proxy=http://{site.laptop.dns_name}:3128")


def connect(lab, *, nat=False, standby=False):
    client, server = lab.host("client", nat=nat, backup=standby), lab.host("server", nat=nat)
    (pair := Pair(lab, client, server, standby=standby)).exchange()
    return pair


def mute(lab, host, interface):
    lab.router.nft(f"add element inet lab muted {{ {host.router_port(interface)} }}")


def nameserver_refuses(lab):
    (pair := connect(lab)).fleet.kill_nameserver()
    return pair.server.host


def nameserver_is_silent(lab):
    pair = connect(lab)
    mute(lab, pair.fleet.host, "eth0")
    return pair.server.host


def standby_fails(lab):
    pair = connect(lab, standby=True)
    mute(lab, pair.client.host, "wwan0")
    return pair.client.host


def killed(count, *, nat=False, successor=False):
    def enter(lab):
        site = Site(lab, nat=nat)
        site.start(site.robot, "-c", _CLOCK, **QUIET)
        site.serve().wait_for_port(7401)
        command = "-m", "mobistream", "connect", site.ids[site.robot], "clock"
        command += ("--listen=:7401",) * successor
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        clients = [site.start(site.laptop, *command, **pipes) for _ in range(count)]
        for client in clients:
            client.stdout.read(1)
        time.sleep(1)  # for their addresses to arrive
        for client in clients:
            client.kill()
        if successor:
            (lab.folder / "laptop/identity").unlink()
            site.serve(host=site.laptop)
        return site.robot

    return enter


def open_waits(relay_option, *, allowed=True):
    def enter(lab):
        site = Site(lab, nat=True)
        site.restart_nameserver("--open", relay_option)
        allow = site.ids[site.robot] if allowed else Identity.generate().id
        site.serve(host=site.laptop, allow=allow).wait_for_port(7401)
        return site.forward()

    return enter


FAULTS = {
    "It was removed from the fleet": removed,
    "The nameserver does not admit it": not_admitted,
    "`serve --join` is refused": join_refused,
    "The nameserver has another key": another_key,
    "The nameserver hangs up, as when full": replaced_by("-c", _HANGING_UP),
    "A web server has the nameserver's address": replaced_by("-m", "http.server", "7400"),
    "The nameserver's port is closed, and a proxy refuses": proxy_refuses,
    "The nameserver's port is closed, beside an idle stream": nameserver_refuses,
    "The nameserver is silent, beside an idle stream": nameserver_is_silent,
    "A standby link can't be made, beside an idle stream": standby_fails,
    "A client was killed, and output goes on": killed(1),
    "Five were, behind a NAT": killed(5, nat=True),
    "Another key has a killed client's address": killed(1, successor=True),
    "An open waits, and the relay is off": open_waits("--no-relay"),
    "An open waits, and the peer declines the relay": open_waits("--relay", allowed=False),
}
