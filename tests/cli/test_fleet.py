"""The fleet's commands, run in this process against a nameserver on loopback."""

import asyncio
import contextlib
import json
import threading
import time

import pytest
from click.testing import CliRunner

from mobistream import FLEET, Endpoint, Identity
from mobistream.cli import join
from mobistream.cli.doctor import machine
from mobistream.cli.main import main
from mobistream.config import Home
from mobistream.fleet import requests
from nameserver.daemon import Nameserver
from tests.cli.processes import Command, echo_server, echoes

pytestmark = pytest.mark.one_loop


class Desk:
    """Each machine is a config folder. Commands run their own loop, so servers get a thread."""

    def __init__(self, folder, loop):
        self.folder, self._loop = folder, loop
        self._running = contextlib.AsyncExitStack()

    def wait(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(30)

    def enter(self, context):
        return self.wait(self._running.enter_async_context(context))

    def stop_servers(self):
        self.wait(self._running.aclose())

    def home(self, machine):
        return Home(self.folder / machine)

    def invoke(self, *words, on="laptop", input=None):
        env = {"MOBISTREAM_HOME": str(self.home(on).path)}
        return CliRunner().invoke(main, words, input=input, env=env, catch_exceptions=False)

    def run(self, *words, **options):
        result = self.invoke(*words, **options)
        assert result.exit_code == 0, result.output
        return result

    def fails(self, *words, **options):
        result = self.invoke(*words, **options)
        assert result.exit_code == 1, result.output
        return result.output

    def rows(self, what, **options):
        return json.loads(self.run("fleet", what, "--json", **options).stdout)

    def invite(self, *options, group="robots"):
        (token,) = self.run("fleet", "invite", group, *options).stdout.splitlines()
        return token

    def join(self, machine, name=None, token=None):
        self.run("join", token or self.invite(), "--name", name or machine, on=machine)
        return self.home(machine).identity().id

    def serve(self, machine):
        endpoint = self.enter(Endpoint(home=self.home(machine).path))
        self.wait(endpoint.start_server(lambda reader, writer: None, "ssh", allow=FLEET))
        while not any(row["services"] for row in self.rows("list")):
            time.sleep(0.01)

    def start(self, machine, *words, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MOBISTREAM_HOME", str(self.home(machine).path))
            return Command(*words, "--json-logs", **options)


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(join, "configure_logging", lambda **_: None)  # which would outlast the test
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    desk = Desk(tmp_path / "config folders", loop)
    try:
        admin = desk.run("id").stdout.strip()
        nameserver = desk.enter(Nameserver(Identity.generate(), listen="127.0.0.1:0", admins=admin))
        desk.nameserver = nameserver.contact
        desk.created = desk.run("fleet", "create", desk.nameserver, "--name", "Laptop").stdout
        yield desk
    finally:
        desk.stop_servers()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def test_the_list_gives_names_groups_presence_services_and_versions(desk):
    id = desk.join("rover-7")
    desk.join("rover-8")
    desk.serve("rover-7")
    laptop, serving, idle = desk.rows("list")
    assert (laptop["name"], laptop["group"], laptop["admin"]) == ("laptop", "admins", True)
    assert (serving["id"], serving["online"], serving["services"]) == (id, True, ["ssh"])
    assert (idle["name"], idle["online"], idle["admin"]) == ("rover-8", False, False)
    while not desk.rows("list")[1]["heard"]:
        time.sleep(0.01)
    cells = desk.run("fleet", "list").stdout.splitlines()[2].split()
    assert cells == ["rover-7", "robots", "online", "ssh", serving["version"], id[:8], "current"]


def test_without_a_nameserver_a_list_warns_and_an_edit_waits_here(desk, monkeypatch):
    desk.join("rover")
    desk.rows("list")
    monkeypatch.setattr(requests, "DIAL_TIMEOUT", 0.05)
    desk.stop_servers()
    result = desk.run("fleet", "list", "--json")
    assert "may be old" in result.stderr
    assert [row["online"] for row in json.loads(result.stdout)] == [True, None]
    assert "cannot reach the nameserver" in desk.fails("fleet", "invite", "robots")
    assert "saved on this machine" in desk.fails("fleet", "remove", "rover")
    assert [row["name"] for row in desk.rows("list")] == ["laptop"]


def test_grants_are_made_listed_and_revoked(desk):
    assert "nobody is in the group" in desk.run("fleet", "grant", "admins", "Robots", "a,b").stderr
    desk.run("fleet", "revoke", "admins", "robots", "a")
    assert desk.rows("grants") == [
        {"from": "admins", "to": "robots", "service": "b", "until": None}
    ]
    assert "no grant for a" in desk.fails("fleet", "revoke", "admins", "robots", "a")
    assert "is empty" in desk.fails("fleet", "grant", "admins", "robots", "")
    desk.run("fleet", "revoke", "admins", "robots")
    assert desk.run("fleet", "grants").stdout.split() == ["FROM", "TO", "SERVICE", "UNTIL"]


def test_a_token_works_however_it_was_pasted_and_from_a_file_or_stdin(desk, tmp_path):
    token = desk.invite("--uses", "5")
    broken = f"\ufeff {token[:30]}\r\n  {token[30:].upper()}\r\n"
    (file := tmp_path / "token").write_text(broken)
    ways = [[token[:9], token[9:]], [broken], ["--file", str(file)], ["-"], []]
    for number, words in enumerate(ways):
        result = desk.run("join", *words, f"--name=r{number}", on=f"r{number}", input=broken)
        assert result.output == f"This machine is r{number}, in the group robots.\n"
    assert desk.run("nameserver", "list", on="r0").stdout.strip() == desk.nameserver
    (row,) = desk.rows("invitations")
    assert (row["state"], row["used"], row["made_by"]) == ("used up", 5, "laptop")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-8-sig", "cp1252"])
def test_a_token_is_read_in_any_encoding(desk, tmp_path, encoding):
    saved = f'# Zoë\r\n"{desk.invite("--uses", "2")}"\r\n'.encode(encoding)
    (file := tmp_path / "token").write_bytes(saved)
    desk.run("join", "--file", str(file), "--name=a", on="a")
    desk.run("join", "--name=b", on="b", input=saved)
    assert [row["name"] for row in desk.rows("list")] == ["laptop", "a", "b"]


def test_invite_says_when_the_token_ends(desk):
    said = desk.run("fleet", "invite", "robots", "--expires", "6m").stderr
    end = desk.rows("invitations")[0]["expires"]
    assert said == f"The token is for 1 use, and expires in 6 minutes, at {end}.\n"
    said = desk.run("fleet", "invite", "robots", "--uses=2", "--expires=forever").stderr
    assert said == "The token is for 2 uses, and never expires.\n"


def test_a_token_that_is_no_good_gets_a_message_that_says_why(desk, monkeypatch):
    used, cancelled, good = desk.invite(), desk.invite(), desk.invite()
    desk.join("first", token=used)
    desk.run("fleet", "cancel", cancelled)
    with monkeypatch.context() as patch:
        last_week = time.time() - 8 * 86400
        patch.setattr(time, "time", lambda: last_week)
        expired = desk.invite()
    tokens = {"used up": used, "cancelled": cancelled, "expired": expired, "mistyped": good[:-3]}
    for cause, token in tokens.items():
        message = desk.fails("join", token, on="second")
        assert [each for each in tokens if each in message] == [cause]
        assert token[-20:] not in message


def test_a_member_is_told_that_another_token_changes_nothing(desk):
    desk.join("rover")
    result = desk.run("join", desk.invite(group="other"), on="rover")
    assert "not used" in result.stderr
    assert "rover, in the group robots" in result.stdout


def test_a_member_is_told_that_another_name_or_group_changes_nothing(desk):
    desk.join("rover", token=(token := desk.invite()))
    assert desk.run("join", token, "--name=Rover", on="rover").stderr == ""
    assert "--name was not used" in desk.run("join", token, "--name=other", on="rover").stderr
    result = desk.run("fleet", "create", desk.nameserver, "--name=desk", "--group=ops")
    assert "--name and --group were not used" in result.stderr
    with desk.start("rover", "serve", "--join", token, "--name=other", "ssh=1") as serve:
        assert "--name was not used" in desk.wait(serve.logged("already a member"))["detail"]
        desk.wait(serve.logged("serving"))


@pytest.mark.parametrize("name", ["rover", "r" * 32])
def test_a_renamed_member_joins_again_without_a_warning(desk, name):
    words = "join", desk.invite("--uses=2"), "--rename", "--name", name
    assert [desk.run(*words, on=machine).stderr for machine in "abb"] == [""] * 3


def test_a_token_in_the_wrong_place_is_not_repeated(desk):
    token = desk.invite()
    for words in ([token], ["--join", token[:40], token[40:]]):
        assert token[-20:] not in desk.fails("serve", *words, "ssh=22", on="rover")
    for words in (["join", "--file", token], ["serve", f"ssh={token}"]):
        assert token[70:85] not in desk.fails(*words, on="rover")
    for command in "fleet list", "fleet create", "fleet remove", "peer add a", "connect a":
        result = desk.invoke(*command.split(), token)
        assert result.exit_code and token[68:76] not in result.output


def test_copies_of_an_image_get_names_of_their_own_and_a_removed_one_stays_out(desk, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "Rover.example.org")
    words = "join", desk.invite("--uses", "9"), "--rename", "--wait"
    desk.run(*words, on="a")
    assert "rover is in use" in desk.fails(*words[:2], on="b")
    desk.run(*words, on="b")
    names = [row["name"] for row in desk.rows("list")]
    assert names == ["laptop", "rover", f"rover-{desk.home('b').identity().id[:8]}"]
    desk.run("fleet", "remove", "rover")
    desk.run("fleet", "leave", on="a")
    assert "needs a new invitation" in desk.fails(*words, on="a")


def test_a_second_administrator_carries_on_without_the_first(desk):
    desk.join("second")
    assert "only an administrator" in desk.fails("fleet", "invite", "robots", on="second")
    for command in "admin remove laptop", "leave":
        assert "the only administrator" in desk.fails("fleet", *command.split())
    desk.run("fleet", "admin", "add", "second")
    assert "more senior" in desk.fails("fleet", "remove", "laptop", on="second")
    desk.run("fleet", "remove", "laptop")
    desk.join("third", token=desk.run("fleet", "invite", "robots", on="second").stdout)
    assert [row["name"] for row in desk.rows("list", on="third")] == ["second", "third"]
    assert "removed" in desk.fails("fleet", "list")
    desk.fails("fleet", "invite", "robots")
    assert len(desk.rows("invitations", on="second")) == 2


def test_only_programs_of_the_identity_that_joins_are_said_to_need_a_restart(desk):
    desk.enter(Endpoint(home=desk.home("a").path))
    while "pid" not in desk.run("status").stdout:
        time.sleep(0.01)
    assert desk.run("join", desk.invite(), "--name=b", on="b").stderr == ""
    assert "Reload or restart process" in desk.run("join", desk.invite(), "--name=a", on="a").stderr


def test_doctor_knows_a_new_member_and_gives_the_grant_that_is_missing(desk):
    desk.join("operator", token=desk.invite(group="operators"))
    desk.join("rover-7")
    desk.serve("rover-7")
    report = desk.fails("doctor", "rover-7", "ssh", on="operator")
    assert "operator, in the group operators" in report
    assert "`mobistream fleet grant operators robots ssh`" in report
    desk.run("fleet", "grant", "operators", "robots", "ssh")
    desk.run("doctor", "rover-7", "ssh", on="operator")


def test_doctor_tells_no_fleet_from_a_removal_and_from_damage(desk, monkeypatch):
    def damage():
        with desk.home("laptop").roster_file.open("a") as file:
            file.write("damage\n")

    assert "in no fleet" in desk.run("doctor", on="rover").stdout
    desk.join("rover")
    desk.run("fleet", "remove", "rover")
    assert "this machine was removed" in desk.fails("doctor", on="rover")
    damage()
    assert "was fetched again" in desk.run("doctor").stdout
    damage()
    desk.stop_servers()
    monkeypatch.setattr(machine, "ROSTER_TIME", 0.05)
    assert "roster is damaged" in desk.fails("doctor")


def test_serve_takes_up_a_fleet_and_members_names_work_in_the_commands(desk, tmp_path):
    port = desk.enter(echo_server())
    desk.join("operator", token=desk.invite(group="operators"))
    (allow := tmp_path / "allow").write_text("echo=Operator\n")
    with desk.start("rover", "serve", f"--allow-file={allow}", f"echo={port}") as serve:
        desk.wait(serve.logged("serving"))
        assert desk.run("join", desk.invite(), "--name=rover-7", on="rover").stderr == ""
        desk.wait(serve.logged("nameserver reached"))
        with desk.start("operator", "forward", "rover-7", "0=echo") as forward:
            event = desk.wait(forward.logged("forwarding"))
            assert event["peer"] == "rover-7"
            reader, writer = desk.wait(asyncio.open_connection(*event["local"].split(":")))
            assert desk.wait(echoes(reader, writer))
            endpoints = json.loads(desk.run("status", "--json").stdout)["endpoints"]
            names = {stream["nickname"] for each in endpoints for stream in each["streams"]}
            assert names == {"operator", "rover-7"}
            desk.run("fleet", "remove", "operator")
            with pytest.raises(ConnectionResetError):
                desk.wait(reader.read())
        assert "no grant for echo" in desk.fails("connect", "rover-7", "echo")
        cure = desk.wait(serve.logged("peer refused"))["to_allow"]
        assert "fleet grant admins robots echo" in cure


def test_the_token_of_serve_is_in_neither_its_log_nor_status(desk):
    token = desk.invite()
    with desk.start("rover", "serve", "-v", "--join", token, "--name=rover-7", "ssh=1") as serve:
        desk.wait(serve.logged("nameserver reached"))
        status = desk.run("status", "--json").stdout
        assert "--join" in status
        assert "mobistream connect rover-7 ssh" in serve.output.decode()
        assert "rover-7.fleet\n" in serve.output.decode()
        assert token[-40:] not in status + serve.said + serve.output.decode()
