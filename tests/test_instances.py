"""Only the machine that ran an instance can say that it is dead."""

import ctypes
import os
import shutil
import subprocess
import sys
import types
import uuid

import psutil
import pytest

from mobistream.system import instances, locks
from tests.needs import program, require

pytestmark = pytest.mark.one_loop

JUDGE = """
import asyncio, sys
from mobistream.system import instances

async def main():
    own, release = instances.register()
    print(instances.is_dead(bytes.fromhex(sys.argv[1]), own))

asyncio.run(main())
"""
CRASH = """
import asyncio, os
from mobistream.system import instances

async def main():
    print(instances.register()[0].hex(), flush=True)
    os._exit(0)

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
    monkeypatch.setattr(instances, "hardware", lambda: before)
    instance, release = instances.register()
    release()
    monkeypatch.setattr(instances, "hardware", lambda: after)
    monkeypatch.setattr(instances, "boot", lambda: "another boot")
    assert dead_here(instance) is dead


async def test_without_a_boot_id_a_clone_is_not_taken_for_this_machine(monkeypatch):
    """Every Linux gives its first network namespace the same number."""
    monkeypatch.setattr(instances, "boot", lambda: "")
    monkeypatch.setattr(instances, "hardware", lambda: "a")
    on_the_clone, release = instances.register()
    release()  # Its locks can't be seen from here.
    assert not dead_here(on_the_clone)


class Mac:
    """Stands in for a Mac and its C library. A fact that is None is refused."""

    def __init__(self):
        self.boot_session, self.host, self.boot_time = uuid.uuid4(), uuid.uuid4(), 1e9

    def sysctlbyname(self, name, text, size, new, new_size):
        if name != b"kern.bootsessionuuid" or size[0] < 37 or not self.boot_session:
            return -1
        text.value, size[0] = str(self.boot_session).upper().encode(), 37
        return 0

    def gethostuuid(self, into, timeout):
        assert any(timeout), "zero would wait for ever"
        if not self.host:
            return -1
        into.raw = self.host.bytes
        return 0


@pytest.fixture
def mac(monkeypatch):
    def no_abstract_sockets(name):
        raise FileNotFoundError

    mac = Mac()
    monkeypatch.setattr(instances, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: mac)
    monkeypatch.setattr(psutil, "boot_time", lambda: mac.boot_time)
    monkeypatch.setattr(instances, "_bind_abstract", no_abstract_sockets)
    return mac


async def test_on_a_mac_a_corrected_clock_changes_nothing(mac):
    instance, release = instances.register()
    mac.boot_time += 1
    assert not dead_here(instance)
    release()
    assert dead_here(instance)


@pytest.mark.parametrize(
    ("boot_session", "host", "dead"),
    [(2, 1, True), (2, 2, False), (None, 1, False), (2, None, False)],
    ids=["rebooted", "another Mac", "boot refused", "hardware refused"],
)
async def test_on_a_mac_only_a_known_reboot_counts(mac, boot_session, host, dead):
    mac.boot_session = mac.host = uuid.UUID(int=1)
    instance, release = instances.register()
    release()
    mac.boot_session, mac.host = (each and uuid.UUID(int=each) for each in (boot_session, host))
    assert dead_here(instance) is dead


@pytest.mark.parametrize("pattern", ["name", "*"])
async def test_removed_files_do_not_make_a_live_instance_look_dead(mac, pattern):
    (instance, release), (earlier, release_earlier) = instances.register(), instances.register()
    for path in list(locks.runtime_folder().glob(pattern)):
        path.unlink()
    assert not instances.is_dead(instance, earlier)
    assert not dead_here(instance)
    release()
    release_earlier()


def test_a_killed_instance_is_dead_to_every_container_that_asks():
    instance = bytes.fromhex(subprocess.check_output([sys.executable, "-c", CRASH], text=True))
    assert dead_in_a_container(instance)
    assert dead_in_a_container(instance)
