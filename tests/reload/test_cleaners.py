"""Whatever cleans /tmp, a running command is still found, and its locks still hold."""

import asyncio
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from mobistream import Endpoint
from mobistream.config import Home
from mobistream.system import control, locks
from tests import needs
from tests.cli.processes import Command, until
from tests.needs import slow
from tests.reload.chain import served, works

pytestmark = pytest.mark.one_loop

TOPICS = "allow", "reload"


@pytest.fixture
def folder(monkeypatch):
    """The runtime folder, alone in a folder that stands for /tmp."""
    (tmp := Path(os.environ["MOBISTREAM_RUNTIME_DIR"])).mkdir()
    monkeypatch.setenv("MOBISTREAM_RUNTIME_DIR", str(tmp / "run"))
    return locks.runtime_folder()


def files_in_use(folder):
    return set(folder.iterdir()) - {folder / "name"}  # which the next program makes anew


async def answers_every_topic(serve):
    await until(lambda: all(control.ask_about(topic, serve.pid, {}, 30) for topic in TOPICS))


async def assert_found_and_locked(installed):
    assert Home().identity().id in (await installed.run("status", "--json"))[1]
    async with Endpoint() as second:
        with pytest.raises(OSError, match="address in use"):
            await second.start_server(print, "test", allow=[])


@slow
async def test_systemd_tmpfiles_removes_nothing_before_or_after_a_reload(
    installed, folder, tmp_path
):
    tmpfiles = needs.program("systemd-tmpfiles", "systemd")

    async def clean(path):
        (unused := folder / "unused").touch()
        (config := tmp_path / "clean.conf").write_text(f"q {path} - - - 1ms\n")
        await asyncio.sleep(0.05)
        subprocess.run([tmpfiles, "--clean", config], check=True)
        assert not unused.exists()

    async with served(installed) as (serve, ends, _):
        await answers_every_topic(serve)
        await installed.run("status")  # By now it has marked its sockets.
        before = files_in_use(folder)
        for path in folder.parent, folder:
            await clean(path)
            assert files_in_use(folder) == before
            await assert_found_and_locked(installed)
            await installed.reload()
        assert await works(*ends)


async def test_files_stay_young_for_cleaners_that_go_by_age(folder, monkeypatch):
    monkeypatch.setattr(locks, "CHECK_INTERVAL", 0.02)
    async with Endpoint() as endpoint:
        await endpoint.start_server(print, "test", allow=[])
        await until(control.sockets)
        files = files_in_use(folder)
        assert {path.suffix for path in files} == {".lock", ".sock"}
        for path in files:
            os.utime(path, (0, 0))
        await until(lambda: all(path.stat().st_mtime > time.time() - 600 for path in files))


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename(f"{path}.old")])
async def test_a_removed_folder_is_made_again(folder, monkeypatch, remove):
    monkeypatch.setattr(locks, "CHECK_INTERVAL", 0.02)
    async with Endpoint() as first:
        await first.start_server(print, "test", allow=[])
        await until(control.sockets)
        files = files_in_use(folder)
        remove(folder)
        await until(lambda: all(map(Path.exists, files)))
        assert await asyncio.to_thread(control.ask, *control.sockets(), {}, 30)
        assert not locks.claim(f"{first.id}-test")


@needs.slow
async def test_a_reload_by_pid_waits_for_a_removed_folder(installed, folder):
    async with served(installed) as (serve, ends, _):
        await answers_every_topic(serve)
        shutil.rmtree(folder)
        await installed.reload(serve)
        await assert_found_and_locked(installed)
        assert await works(*ends)


@slow
async def test_a_reload_by_pid_waits_for_a_command_that_is_starting(installed):
    installed.switch(fault="import time; time.sleep(0 if 'saved-state' in sys.argv[2] else 2)")
    with installed.start("serve", "test=9") as serve:
        await installed.reload(serve)
        assert serve.events("reloaded")


async def test_a_reload_by_pid_refuses_a_command_with_another_folder(installed, folder):
    elsewhere = os.environ | {"MOBISTREAM_RUNTIME_DIR": str(folder.with_name("other"))}
    with Command("serve", "test=9", env=elsewhere) as serve:
        assert f"has the pid {serve.pid}" in await installed.fail_to_reload(serve)
