"""Only the machine that ran an instance can say that it is dead."""

import os
import shutil
import subprocess
import sys

import pytest

from mobistream.links import instances
from tests.needs import program, require

pytestmark = pytest.mark.one_loop

JUDGE = """
import asyncio, sys
from mobistream.links import instances

async def main():
    own, release = instances.register()
    print(instances.is_dead(bytes.fromhex(sys.argv[1]), own))

asyncio.run(main())
"""


def dead_in_a_container(instance):
    require(sys.platform == "linux" and os.geteuid() == 0, "needs root on Linux, for a namespace")
    command = [program("unshare", "util-linux"), "--net", sys.executable, "-c", JUDGE]
    return subprocess.check_output([*command, instance.hex()]) == b"True\n"


def dead_here(instance):
    own, release = instances.register()
    try:
        return instances.is_dead(instance, own)
    finally:
        release()


@pytest.mark.parametrize("is_dead", [dead_here, dead_in_a_container])
async def test_an_instance_is_dead_once_it_lets_go(is_dead):
    instance, release = instances.register()
    assert not is_dead(instance)
    release()
    assert is_dead(instance)


async def test_a_container_with_a_copy_of_the_runtime_folder_cannot_tell(monkeypatch, tmp_path):
    instance, release = instances.register()
    shutil.copytree(os.environ["MOBISTREAM_RUNTIME_DIR"], tmp_path / "copy", symlinks=True)
    monkeypatch.setenv("MOBISTREAM_RUNTIME_DIR", str(tmp_path / "copy"))
    assert not dead_in_a_container(instance)
    release()


@pytest.mark.parametrize(
    ("before", "after", "dead"), [("a", "a", True), ("a", "b", False), ("", "", False)]
)
async def test_a_new_boot_counts_only_on_the_same_hardware(monkeypatch, before, after, dead):
    monkeypatch.setattr(instances, "_hardware", lambda: before)
    instance, release = instances.register()
    release()
    monkeypatch.setattr(instances, "_hardware", lambda: after)
    monkeypatch.setattr(instances, "_boot", lambda: "another boot")
    assert dead_here(instance) is dead
