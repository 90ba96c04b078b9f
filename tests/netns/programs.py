"""Debian's own programs in a lab, set up as the guides say, with none of the machine's files."""

import re
import subprocess
import sys
from pathlib import Path

from mobistream.system import multicast
from tests import needs
from tests.netns.fleet import Fleet
from tests.netns.namespace import PATH, wait_for

GUIDE = Path(__file__).parents[2] / "docs/guides/ssh.md"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}

# Each process in a lab has its own mounts, so the machine sees none of these.
_WITH_ACCOUNTS = """
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /var/log
mount --bind "$0" /etc/passwd
mkdir -m 755 /run/sshd
exec "$@"
"""
_ECHO = """
import socket
server = socket.create_server(("127.0.0.1", 7))
while True:
    with server.accept()[0] as client:
        while data := client.recv(4096):
            client.sendall(data)
"""
_NEW_CLUSTER = """
mount -t tmpfs -o uid=postgres,mode=700 tmpfs /run
cd /run
as_owner="setpriv --reuid=postgres --regid=postgres --clear-groups"
$as_owner "$0/initdb" --auth=trust --no-locale cluster
exec $as_owner "$0/postgres" -D cluster -k /run -p 5432 --dynamic_shared_memory_type=sysv
"""


def from_guide(start):
    """The block of the ssh guide that begins with these words."""
    (block,) = re.findall(rf"(?ms)^```\w*\n({start}.*?)^```$", GUIDE.read_text(encoding="utf-8"))
    return block


class Site:
    """A laptop that knows a robot by its nickname, through a nameserver."""

    def __init__(self, lab, *, robot_nat=False, **laptop_network):
        self.folder = lab.folder
        self.laptop = lab.host("laptop", **laptop_network)
        self.robot = lab.host("robot", nat=robot_nat)
        self.fleet = Fleet(lab, self.laptop, self.robot)
        (self.folder / "laptop/config").write_text(f"peer robot {self.fleet.ids[self.robot]}\n")

    def start(self, host, *command, **options):
        path = f"{Path(sys.executable).parent}:{PATH}"
        return host.start(*command, env=self.fleet.environment(host) | {"PATH": path}, **options)

    def found_fleet(self):
        """From now on, the robot goes by a member's name."""

        def run(host, *words):
            with self.start(host, "mobistream", *words, stderr=subprocess.DEVNULL, **PIPES) as done:
                return done.stdout.read().decode().strip()

        (self.folder / "laptop/config").unlink()
        self.fleet.kill_nameserver()
        self.fleet.start_nameserver(f"--admin={self.fleet.ids[self.laptop]}")
        run(self.laptop, "fleet", "create", self.fleet.contact, "--name=laptop")
        run(self.robot, "join", run(self.laptop, "fleet", "invite", "robots"), "--name=robot")

    def serve(self, *offers):
        allow = f"--allow={self.fleet.ids[self.laptop]}"
        self.start(self.robot, "mobistream", "serve", allow, *offers, stdout=subprocess.DEVNULL)

    def serve_echo(self):
        self.robot.start(sys.executable, "-c", _ECHO)
        self.serve("echo=7")
        for port in 7, multicast.PORT:
            self.robot.wait_for_port(port)

    def forward(self, port, service):
        self.start(self.laptop, "mobistream", "forward", "robot", f"{port}={service}")
        self.laptop.wait_for_port(port)


class OpenSsh:
    """The robot's sshd, and the laptop's ssh with the guide's stanza."""

    def __init__(self, site):
        self._site = site
        self._sshd = needs.program("sshd", "openssh-server")
        keygen = needs.program("ssh-keygen", "openssh-client")
        self.home = home = site.folder / "pi"
        home.mkdir()
        for key in ("host_key", "user_key"):
            subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", home / key], check=True)
        (home / "known_hosts").write_text("robot,robot.test " + (home / "host_key.pub").read_text())
        (home / "passwd").write_text(f"roamer:*:0:0::{home}:/bin/sh\nsshd:*:1:1::/:/bin/false\n")
        (home / "ssh_config").write_text(
            f"""{from_guide("Host robot")}
            Host *
                User roamer
                IdentityFile {home}/user_key
                IdentityAgent none
                UserKnownHostsFile {home}/known_hosts
                BatchMode yes
            """
        )
        self.command = ["ssh", "-F", str(home / "ssh_config")]

    def listen(self, port, settings=""):
        config = self.home / f"sshd_config.{port}"
        config.write_text(
            f"""Port {port}
            HostKey {self.home}/host_key
            AuthorizedKeysFile {self.home}/user_key.pub
            PidFile none
            StrictModes no
            Subsystem sftp internal-sftp
            {settings}
            """
        )
        accounts = "sh", "-ec", _WITH_ACCOUNTS, self.home / "passwd"
        self._site.robot.start(*accounts, self._sshd, "-D", "-e", "-f", config)
        self._site.robot.wait_for_port(port)

    def start(self, *arguments, **options):
        return self._site.start(self._site.laptop, *self.command, *arguments, **PIPES, **options)


class Postgres:
    """A new cluster on the robot's loopback."""

    def __init__(self, site):
        self._site = site
        servers = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"))
        needs.require(servers, "needs postgres, from the package postgresql")
        self._programs = servers[-1].parent
        # Shared memory is the machine's too, and a kill would leave it behind.
        site.robot.start("unshare", "--ipc", "sh", "-ec", _NEW_CLUSTER, self._programs)
        ready = self._programs / "pg_isready", "--quiet", "--host=localhost", "--port=5432"
        wait_for(lambda: site.robot.start(*ready).wait() == 0, "PostgreSQL to start")

    def psql(self, port):
        options = "--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--set=ON_ERROR_STOP=1"
        address = f"postgresql://postgres@localhost:{port}/postgres"
        return self._site.laptop.start(self._programs / "psql", *options, address, **PIPES)


def ask(process, line):
    """Type a line, and give the line that comes back."""
    process.stdin.write(line.encode() + b"\n")
    return process.stdout.readline().decode().strip()
