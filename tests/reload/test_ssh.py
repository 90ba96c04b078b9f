"""An upgrade from an OpenSSH login that runs through the `serve` being upgraded."""

import os
import subprocess

import pytest

from mobistream.version import VERSION
from tests import needs
from tests.netns.lab import Lab
from tests.netns.namespace import obstacle
from tests.netns.programs import OpenSsh, Site, ask
from tests.reload.builds import NEXT_VERSION


@pytest.fixture
def lab():
    needs.require((reason := obstacle()) is None, reason)
    with Lab() as lab:
        yield lab


@needs.slow
def test_a_login_upgrades_the_serve_that_carries_it(lab, installed):
    site = Site(lab, nat=True)
    (ssh := OpenSsh(site)).listen(22)
    site.start(site.robot, installed.link, "service", "add", "ssh", "22").wait()
    allow = f"--allow={site.fleet.ids[site.laptop]}"
    site.start(site.robot, installed.link, "serve", allow, stdout=subprocess.DEVNULL)
    shell = ssh.start("robot", "sh")
    assert ask(shell, "kept=yes; echo $kept") == "yes"
    folder = f"MOBISTREAM_RUNTIME_DIR={os.environ['MOBISTREAM_RUNTIME_DIR']}"

    def switch_to(**build):
        link = f"ln -sf {installed.script(**build)} {installed.link}"
        return ask(shell, f"{link}; echo $({folder} {installed.first} reload 2>&1; echo $?)")

    assert switch_to(fault="import missing").endswith("No module named 'missing' 1")
    assert switch_to(version=NEXT_VERSION).endswith(f"runs {NEXT_VERSION} 0")
    assert switch_to(version=VERSION).endswith(f"runs {VERSION} 0")
    assert shell.communicate(b"echo $kept; exit 7\n")[0] == b"yes\n"
    assert shell.returncode == 7
