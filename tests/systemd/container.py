"""A small Debian that boots systemd, with no network but its loopback."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests import needs
from tests.netns.namespace import PATH, obstacle, wait_for

CHECKOUT = Path(__file__).parents[2]
INSTALLED_FROM = "pyproject.toml", "README.md", "mobistream", "nameserver", "contrib"
ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root", "LANG": "C.UTF-8"}


class Container:
    """It is named after its folder. Commands run as root, in a copy of the checkout."""

    def __init__(self, root):
        needs.require(not (reason := obstacle()), reason)
        needs.program("debootstrap", "debootstrap")
        self._nspawn = needs.program("systemd-nspawn", "systemd-container")
        self._nsenter = needs.program("nsenter", "util-linux")
        self.root, self._supervisor, self._children = root, None, []
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{PATH}"}
        archive = subprocess.check_output([CHECKOUT / ".ci/debian-root"], text=True, env=env)
        (root / "checkout").mkdir(parents=True)
        subprocess.run(["tar", "-C", root, "-xf", archive.strip()], check=True)
        subprocess.run(["cp", "-r", *INSTALLED_FROM, root / "checkout"], cwd=CHECKOUT, check=True)
        (root / "etc/hostname").write_text(f"{root.name}\n")

    def boot(self):
        options = "--private-network", "--register=no", "--keep-unit", "--console=read-only"
        # It shuts down if we die without a chance to tidy up.
        command = "setpriv", "--pdeathsig=TERM", self._nspawn, "-D", self.root, *options, "-b"
        self._supervisor = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        self._init = wait_for(self._find_init, "systemd to start")
        self.wait_for("systemctl is-system-running | grep -xE 'running|degraded'")

    def _find_init(self):
        assert self._supervisor.poll() is None, "systemd-nspawn has ended"
        for child in psutil.Process(self._supervisor.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.name() == "systemd":
                    return child
        return None

    def shut_down(self):
        if not (supervisor := self._supervisor):
            return
        self._supervisor = None
        supervisor.terminate()
        try:
            supervisor.wait(60)
        finally:
            supervisor.terminate()  # A second signal kills the container.
            while self._children:
                with self._children.pop() as child:
                    child.kill()

    def start(self, command, **options):
        inside = self._nsenter, "--target", str(self._init.pid), "--all"
        shell = "sh", "-ec", f"cd /checkout; {command}"
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **options}
        self._children.append(subprocess.Popen([*inside, *shell], env=ENVIRONMENT, **options))
        return self._children[-1]

    def run(self, command, input=""):
        process = self.start(command)
        output = process.communicate(input, timeout=180)[0]
        assert process.returncode == 0, f"{command}\n{output}"
        return output

    def wait_for(self, command):
        """Repeat a command until it prints something, and give that."""
        return wait_for(lambda: self.run(f"sleep 0.2; {command} || true"), command, timeout=60)
