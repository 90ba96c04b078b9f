"""The fleet guide's commands, as the page has them, between hosts behind NATs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import needs
from tests.needs import slow
from tests.netns.namespace import PATH, wait_for

GUIDE = Path(__file__).parents[2] / "docs/guides/fleet.md"
PRINTED = {"ADMIN_ID": r"\w{56}", "NAMESERVER_ID": r"(\w{56})@", "TOKEN": r"mobi1_\w+"}

# ssh finds its files by the account's home. These mounts are the process's own.
_AS_MACHINE = """
hostname "$0"
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /var/log
mkdir -m 755 /run/sshd
mount --bind "$HOME/passwd" /etc/passwd
cd
eval "exec $1"
"""


def steps():
    """For each `console` block, its lines as (machine, command, comment)."""
    blocks = re.findall(r"(?ms)^```console\n(.*?)^```$", GUIDE.read_text(encoding="utf-8"))
    return [re.findall(r"(?m)^(\S+)\$ (.*?)(?: +# (.*))?$", block) for block in blocks]


class Machines:
    """Each starts with only its host name, and ssh keys with which the laptop can log in."""

    def __init__(self, lab):
        self.lab, self.hosts, self.values, self.running = lab, {}, {}, {}
        self.sshd = needs.program("sshd", "openssh-server")
        self.add("server").dns_name = "ns.example.org"
        lab.update_names()
        self.add("laptop", nat=True)
        self.make_key(lab.folder / "laptop/.ssh/id_ed25519")

    def add(self, name, **network):
        (home := self.lab.folder / name).mkdir(mode=0o700)
        (home / ".ssh").mkdir(mode=0o700)
        (home / "passwd").write_text(f"root:*:0:0::{home}:/bin/sh\nsshd:*:1:1::/:/bin/false\n")
        self.hosts[name] = self.lab.host(name, **network)
        return self.hosts[name]

    def add_device(self, name):
        host = self.add(name, nat=True)
        self.make_key(self.lab.folder / name / "host_key")
        keys = f"-o AuthorizedKeysFile={self.lab.folder}/laptop/.ssh/id_ed25519.pub"
        options = f"-f /dev/null -h ~/host_key -o PidFile=none -o StrictModes=no {keys}"
        self.start(name, f"{self.sshd} -D -e {options}")
        host.wait_for_port(22)

    def make_key(self, path):
        keygen = needs.program("ssh-keygen", "openssh-client")
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)

    def start(self, name, command, **options):
        home = self.lab.folder / name
        env = {
            "HOME": str(home),
            "MOBISTREAM_HOME": str(home / "mobistream"),
            "MOBISTREAM_RUNTIME_DIR": str(home / "run"),
            "MOBISTREAM_LISTEN": "",
            "SSH_AUTH_SOCK": "",
            "PATH": f"{Path(sys.executable).parent}:{PATH}",
        }
        machine = "unshare", "--uts", "sh", "-ec", _AS_MACHINE, name, command
        return self.hosts[name].start(*machine, env=env, start_new_session=True, **options)

    def run(self, name, command):
        """A login is asked for the host name."""
        process = self.start(name, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        output = process.communicate(b"hostname\n", timeout=40)[0].decode()
        assert process.returncode == 0, command
        return output

    def follow(self, block):
        """Give the last line that the last command printed."""
        for name, written, comment in block:
            if name not in self.hosts:
                self.add_device(name)
            command = re.sub("|".join(PRINTED), lambda word: self.values[word[0]], written)
            run = self.leave_running if "keeps running" in comment else self.run
            output = run(name, command)
            for word in filter(comment.__contains__, PRINTED):
                self.values[word] = re.findall(PRINTED[word], output)[0]
        return output.splitlines()[-1]

    def leave_running(self, name, command):
        with (log := self.lab.folder / name / "log").open("w") as file:
            self.running[name] = self.start(name, command, stdout=file, stderr=file)
        wait_for(lambda: re.search("contact|serving", log.read_text()), f"{name} to start")
        return log.read_text()


@pytest.mark.timeout(120)
@slow
def test_the_guide_leads_to_a_login_and_then_to_a_spare_of_the_same_name(lab):
    first, further, replacement = steps()
    assert len(first[:-1]) <= 6
    assert len(further[:-1]) == 1
    machines = Machines(lab)
    assert machines.follow(first) == "rover-7"
    config = (lab.folder / "laptop/.ssh/config").read_text()
    assert machines.follow(further) == "rover-8"
    assert machines.follow(replacement) == "spare"
    assert (lab.folder / "laptop/.ssh/config").read_text() == config

    # Host keys are still checked.
    known_hosts = lab.folder / "laptop/mobistream/known_hosts"
    old, spare = (
        (lab.folder / name / "host_key.pub").read_text().split()[1] for name in ("rover-7", "spare")
    )
    known_hosts.write_text((known := known_hosts.read_text()).replace(spare, old))
    ssh = machines.start("laptop", "ssh rover-7.fleet true", stderr=subprocess.PIPE)
    assert b"Host key verification failed" in ssh.communicate(timeout=40)[1]
    known_hosts.write_text(known)

    # Without the nameserver, a member needs an address, and keeps its host key.
    machines.running["server"].kill()
    (host := machines.hosts["spare"]).publish(7401, 7401)
    id = machines.run("spare", "mobistream id").strip()
    machines.run("laptop", f"mobistream peer add rover-7 {id}@{host.public_address}")
    assert machines.run("laptop", "ssh -o StrictHostKeyChecking=yes rover-7.fleet") == "spare\n"
