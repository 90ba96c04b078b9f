"""What a reload leaves as it was: the process, its files and its signals."""

import asyncio
import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from mobistream import StreamLost
from mobistream.config import Home
from mobistream.system import control, locks
from tests import needs
from tests.cli.processes import until
from tests.needs import slow
from tests.reload.chain import served, works

pytestmark = pytest.mark.one_loop


def holdings(pid):
    """The runtime folder's names include the instance's lock."""
    process = psutil.Process(pid)
    ports = {each.laddr for each in process.net_connections() if each.status == "LISTEN"}
    files = {path.name: path.lstat().st_ino for path in locks.runtime_folder().iterdir()}
    return process.children(), len(process.cmdline()), ports, files


@slow
async def test_reloads_keep_the_ports_and_locks_and_leak_nothing(installed):
    async with served(installed) as (serve, ends, _):
        await installed.run("status")  # by when it has made all its sockets
        files = holdings(serve.pid)[-1]
        await installed.reload()
        assert await works(*ends)
        count = psutil.Process(serve.pid).num_fds
        before, descriptors = holdings(serve.pid), count()
        installed.switch(fault="os.unlink(sys.argv[0])")
        await installed.fail_to_reload()
        installed.switch()
        await asyncio.gather(installed.reload(), installed.reload())
        await installed.reload()
        assert await works(*ends)
        await until(lambda: count() <= descriptors)  # once spare links have closed
        assert holdings(serve.pid) == before
        assert before[-1] == files and not before[0]
        assert len({event["port"] for event in serve.events("serving")}) == 1
        assert serve.output.count(b"To reach") == 1
        serve.send_signal(signal.SIGHUP)
        assert await serve.status() == 0
        assert not list(locks.runtime_folder().glob(f"*{serve.pid}-*"))


# Release 0.2.0 gives each topic a socket of its own.
A_SOCKET_FOR_EACH_TOPIC = """
import asyncio, contextlib
from mobistream.system import control
@contextlib.contextmanager
def answering(topic, answer):
    task = asyncio.create_task(control.serve(answer, f"{topic}-"))
    yield
    task.cancel()
control.answering = answering
"""


def count_sockets(pid):
    return [*map(control.pid_of, control.sockets(control.ANY_PREFIX))].count(pid)


@slow
async def test_three_control_sockets_are_found_and_a_reload_leaves_one(installed, tmp_path):
    (file := tmp_path / "allow").write_text("a broken line\n")
    installed.switch(fault=A_SOCKET_FOR_EACH_TOPIC)
    async with served(installed, "--allow-file", file) as (serve, ends, _):
        assert f"{file}, line 1" in (await installed.run("status"))[1]
        assert count_sockets(serve.pid) == 3
        installed.switch()
        await installed.reload()
        assert f"{file}, line 1" in (await installed.run("status"))[1]
        assert count_sockets(serve.pid) == 1
        assert await works(*ends)


async def test_a_sighup_between_the_programs_stops_it_in_good_order(installed):
    async with served(installed) as (serve, (_, far), _):
        installed.switch(fault="if not is_check: os.kill(os.getpid(), signal.SIGHUP)")
        await installed.run("reload")
        assert await serve.status() == 0
        assert serve.events("stopped")
        with pytest.raises(ConnectionResetError):
            await far.reader.read()


# Stands for a look-up, or any library's thread, which the kernel may pick to take a signal.
SIGTERM_BESIDE_A_THREAD = """
import threading, time
from mobistream.reload import reloader
async def check(*_):
    threading.Thread(target=time.sleep, args=[60], daemon=True).start()
    {early}
def replace(state, replace=reloader.replace_program):
    {late}
    time.sleep(0.1)
    replace(state)
reloader.check_program, reloader.replace_program = check, replace
"""


@pytest.mark.parametrize("when", ["early", "late"])
async def test_a_sigterm_just_before_the_exec_stops_it_in_good_order(installed, when):
    moments = {"early": "", "late": "", when: "os.kill(os.getpid(), signal.SIGTERM)"}
    installed.switch(fault=SIGTERM_BESIDE_A_THREAD.format_map(moments))
    async with served(installed) as (serve, (near, _), _):
        await installed.run("reload")
        assert await serve.status() == 0
        assert serve.events("stopped")
        with pytest.raises(StreamLost, match="the peer shut down"):
            await near.reader.read()


WITHOUT_CLOSE_RANGE = """
import contextlib
def closerange(low, high):
    for number in range(low, high):
        with contextlib.suppress(OSError):
            os.close(number)
os.closerange, sysconf = closerange, os.sysconf
os.sysconf = lambda name: 1_073_741_816 if name == "SC_OPEN_MAX" else sysconf(name)
"""


async def test_a_reload_does_not_try_each_of_a_billion_descriptors(installed):
    installed.switch(fault=WITHOUT_CLOSE_RANGE)
    async with served(installed) as (_, ends, _):
        await installed.reload()
        assert await works(*ends)


@slow
async def test_under_nohup_sighup_is_still_ignored(installed):
    async with served(installed, under=["nohup"]) as (serve, ends, _):
        await installed.reload()
        serve.send_signal(signal.SIGHUP)
        assert await works(*ends)
        assert serve.poll() is None


@slow
async def test_a_reload_writes_to_no_file_but_the_log(installed, tmp_path):
    strace = needs.program("strace", "strace"), "-Dfy", "--seccomp-bpf", "-s0"
    calls = "trace=write,writev,pwrite64,pwritev,pwritev2,sendfile,ftruncate"
    under = *strace, "-e", calls, "-o", (trace := tmp_path / "trace")
    Home().identity()
    async with served(installed, "-v", under=under) as (serve, (near, far), _):
        far.writer.write(secret := b"secret" * 500_000)
        await installed.reload()
        assert await near.reader.readexactly(len(secret)) == secret
        logs = {os.readlink(f"/proc/{serve.pid}/fd/{number}") for number in (1, 2)}
        written = set(re.findall(r"\(\d+<([^>]*)>", trace.read_text()))
        assert {each for each in written if Path(each).is_absolute()} == logs
        assert any(each.startswith("pipe:") for each in written)
        assert "secret" not in serve.said
