"""What `mobistream reload` says when it fails, and what becomes of the streams."""

import signal

import pytest

from mobistream import StreamLost
from mobistream.config import Home
from mobistream.ids import Contact
from tests.cli.processes import contact_of
from tests.needs import slow
from tests.reload.chain import served, works

pytestmark = pytest.mark.one_loop

PROXY = "--proxy=http://user:hunter2@127.0.0.1:1"
BAD_BUILDS = {
    "import missing": "No module named 'missing'",
    "sys.exit(0)": "exit status 0",
    "sys.exit('Error: No such option: --saved-state')": "a release that can't reload",
    "sys.exit(' '.join(sys.argv) + ' mobi1_hunter2 \\x1b[2J')": "http://***@127.0.0.1:1",
    "from mobistream import saved; saved.FORMAT -= 1": "needs a newer mobistream",
    "os.unlink(sys.argv[0])": "cannot run",  # which passes the check, and fails the exec
}


async def test_the_old_program_carries_on_if_the_new_one_does_not_start(installed):
    async with served(installed, PROXY) as (serve, ends, open):
        for fault, cause in BAD_BUILDS.items():
            installed.switch(fault=fault)
            said = await installed.fail_to_reload()
            assert cause in said and f"pid {serve.pid} (serve)" in said
            assert "hunter2" not in said + serve.said and "\x1b" not in said
            assert await works(*ends)
        installed.switch().chmod(0o644)
        assert f"cannot run {installed.link}: Permission" in await installed.fail_to_reload()
        assert await works(*await open())
        assert not ends[0].stream.stats.resumes
        serve.terminate()
        assert await serve.status() == 0


@slow
async def test_an_unusable_config_or_another_identity_is_refused_until_it_is_mended(installed):
    home = Home()
    async with served(installed) as (_, ends, _):
        config, identity = home.config_file.read_bytes(), home.identity_file.read_bytes()
        home.config_file.write_text("version 99\n")
        assert str(home.config_file) in await installed.fail_to_reload()
        home.config_file.write_bytes(config)
        home.identity_file.unlink()
        home.identity()
        assert "the identity has changed" in await installed.fail_to_reload()
        assert not ends[0].stream.stats.resumes
        home.identity_file.write_bytes(identity)
        await installed.reload()
        assert await works(*ends)


async def test_forward_carries_on_if_the_config_no_longer_leads_to_its_peer(installed):
    id = Home().identity().id
    Home().add_peer("robot", Contact.parse(f"{id}@127.0.0.1:1"))
    with installed.start("forward", "robot", "0=test") as forward:
        await forward.logged("forwarding")
        Home().add_peer("robot", Contact(id))
        assert "cannot find robot" in await installed.fail_to_reload()
        Home().remove_peer("robot")
        assert "'robot' is neither" in await installed.fail_to_reload()
        assert forward.poll() is None


@slow
async def test_death_after_the_exec_is_a_reset_and_a_loss(installed):
    async with served(installed) as (serve, (near, far), _):
        installed.switch(fault="if not is_check: os._exit(1)")
        assert "has ended, and its streams are lost" in await installed.fail_to_reload()
        with pytest.raises(ConnectionResetError):
            await far.reader.read()
        installed.switch()
        where = (await contact_of(serve)).partition("@")[2]
        with installed.start("serve", "--listen", where), pytest.raises(StreamLost):
            await near.reader.read()


@slow
async def test_streams_that_cannot_be_restored_are_lost_and_serving_goes_on(installed):
    async with served(installed) as (_, (near, far), open):
        installed.switch(fault="import mobistream.reload.endpoint as e; del e.restore_runtime")
        assert "its streams are lost" in await installed.fail_to_reload()
        with pytest.raises(ConnectionResetError):
            await far.reader.read()
        with pytest.raises(StreamLost):
            await near.reader.read()
        assert await works(*await open())


@slow
async def test_a_release_that_cannot_reload_is_named_and_left_running(installed):
    assert "no `serve`, `forward` or `gateway` is running" in await installed.fail_to_reload()
    imports = "from contextlib import nullcontext; from mobistream.system import control"
    installed.switch(fault=f"{imports}; control.answering = lambda *_: nullcontext()")
    async with served(installed) as (serve, ends, _):
        said = await installed.fail_to_reload()
        assert f"pid {serve.pid} (serve): it runs a release that can't reload" in said
        assert await works(*ends)


@slow
async def test_a_stopped_command_is_said_not_to_answer(installed):
    async with served(installed) as (serve, _, _):
        serve.send_signal(signal.SIGSTOP)
        assert f"pid {serve.pid} (serve): it does not answer" in await installed.fail_to_reload()
