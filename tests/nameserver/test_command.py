"""The command, and the real process on loopback."""

import asyncio
import contextlib
import json
import signal
import sys

import pytest
from click.testing import CliRunner

from mobistream import Endpoint, Identity
from mobistream.cli.main import main as mobistream
from mobistream.config import Home
from mobistream.discovery import messages as m
from mobistream.version import VERSION
from nameserver.main import main
from tests.nameserver.support import ask, dial, echoes, publish, serve_echo
from tests.traffic import until

pytestmark = pytest.mark.one_loop

ROBOT, LAPTOP = Identity.generate(), Identity.generate()
COMMAND = sys.executable, "-m", "nameserver.main", "--listen", "127.0.0.1:0", "--json-logs"


@contextlib.asynccontextmanager
async def daemon(*options):
    process = await asyncio.create_subprocess_exec(
        *COMMAND, *options, stderr=asyncio.subprocess.PIPE
    )
    try:
        event = json.loads(await process.stderr.readline())
        assert event["event"] == "listening"
        assert event["contact"] == f"{Home().identity().id}@127.0.0.1:{event['port']}"
        yield process, event["contact"]
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
async def test_peers_meet_through_it_and_a_signal_stops_it_cleanly(stop):
    async with (
        daemon("--allow", ROBOT.id, "--allow", LAPTOP.id.upper()) as (process, contact),
        Endpoint(ROBOT, nameserver=contact, listen=None) as robot,
        Endpoint(LAPTOP, nameserver=contact, listen=None) as laptop,
    ):
        await serve_echo(robot)
        reader, writer = await laptop.open_connection(ROBOT.id, "echo")
        assert await echoes(reader, writer, bytes(range(256)) * 4000, within=30)
        writer.write_eof()
        assert await reader.read() == b""
        writer.close()
        await writer.wait_closed()
        await until(lambda: not robot.streams)  # Its last acknowledgement needs the relay.
        process.send_signal(stop)
        _, log = await process.communicate()
        assert process.returncode == 0
        assert json.loads(log.splitlines()[-1])["event"] == "stopped"


async def test_an_acknowledged_record_survives_kill_9():
    async with daemon("--open") as (process, contact):
        link = await dial(contact, ROBOT)
        assert await ask(link, publish(addresses=["10.1.2.3:22"])) == m.Published()
        process.kill()
        await process.wait()
        link.drop()
    async with daemon("--open") as (_, contact):
        link = await dial(contact)
        [record] = (await ask(link, m.Lookup(ROBOT.id))).records
        link.drop()
    assert (list(map(str, record.addresses)), record.attached) == (["10.1.2.3:22"], False)


async def test_removal_from_the_allow_file_takes_effect_while_it_runs(tmp_path):
    fleet = tmp_path / "fleet"
    fleet.write_text(f"{ROBOT.id.upper()}  # the robot\r\n\r\n")
    async with daemon("--allow-file", fleet, "--store", "memory:") as (_, contact):
        link = await dial(contact, ROBOT)
        assert await ask(link, publish()) == m.Published()
        fleet.write_text(f"{LAPTOP.id},\n")
        assert "not admitted" in (await link.receive()).detail
        link.drop()


async def test_it_starts_on_the_readable_lines_and_the_others_are_named(tmp_path):
    (fleet := tmp_path / "fleet").write_bytes(f"# Zoë\noops\n{ROBOT.id}\n".encode("cp1252"))
    files = "--allow-file", fleet, "--allow-file", tmp_path / "missing"
    Home().path.mkdir()
    Home().config_file.write_text("oops\n")
    async with daemon(*files, "--store", "memory:") as (process, contact):
        broken, missing = [json.loads(await process.stderr.readline()) for _ in range(2)]
        assert (broken["event"], broken["file"], broken["line"]) == ("entry ignored", str(fleet), 2)
        assert (missing["event"], missing["cause"]) == ("file ignored", "No such file or directory")
        link = await dial(contact, ROBOT)
        assert await ask(link, publish()) == m.Published()
        link.drop()
        status = CliRunner().invoke(mobistream, ["status"]).output
        assert f"{fleet}, line 2: 'oops' is no id" in status


async def test_it_listens_wherever_it_is_told_to():
    async with daemon("--open", "--listen", "127.0.0.1:0") as (process, first):
        second = json.loads(await process.stderr.readline())["contact"]
        links = [await dial(contact, ROBOT) for contact in (first, second)]
        assert first != second
        assert await ask(links[0], publish()) == m.Published()
        assert len((await ask(links[1], m.Lookup(ROBOT.id))).records) == 1
        for link in links:
            link.drop()


async def test_a_corrupt_database_stops_it_with_one_line(tmp_path):
    (path := tmp_path / "records.db").write_text("not a database\n" * 100)
    process = await asyncio.create_subprocess_exec(
        *COMMAND, "--open", "--store", f"sqlite://{path}", stderr=asyncio.subprocess.PIPE
    )
    [line] = (await process.communicate())[1].decode().splitlines()
    assert process.returncode == 1
    assert f"{path} is corrupt" in line


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "say who may use it"),
        (["--open", "--allow", ROBOT.id], "can't go with --allow"),
        (["--allow", "a" * 56], "fails its checksum"),
        (["--open", "--advertise", ":7400"], "can't be advertised"),
        (["--open", "--store", "ftp://user:secret@127.0.0.1"], "or memory:, not 'ftp:'"),
        (["--open", "--listen", "127.0.0.1:99999"], "above 65535"),
    ],
)
def test_bad_arguments_get_one_line(options, cause, monkeypatch):
    monkeypatch.setattr("nameserver.main.configure_logging", lambda **_: None)  # pytest's own stay
    result = CliRunner().invoke(main, ["--listen", "127.0.0.1:0", *options])
    [line] = result.stderr.splitlines()
    assert result.exit_code == 1
    assert cause in line


def test_help_has_examples_and_version_names_the_command():
    assert "mobistream-nameserver --allow-file" in CliRunner().invoke(main, ["--help"]).output
    assert CliRunner().invoke(main, ["--version"]).output == f"mobistream-nameserver {VERSION}\n"
