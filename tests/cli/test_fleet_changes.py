"""The commands that change members, grants and administrators, and what they say."""

import json
import re
import socket
import time

import pytest

from mobistream import Identity
from mobistream.discovery import directory
from nameserver.daemon import Nameserver
from tests.cli.test_fleet import desk as desk
from tests.needs import slow

pytestmark = pytest.mark.one_loop


def test_remove_says_what_it_ended_and_how_a_spare_gets_the_name(desk):
    token = desk.invite("--uses", "9")
    for name in "a", "b":
        desk.join(name, token=token)
    assert "is still good" in desk.run("fleet", "remove", "a", "--keep-invitation").stdout
    said = desk.run("fleet", "remove", "B.fleet").stdout
    assert f"Ended the invitation {desk.rows('invitations')[0]['id'][:8]}" in said
    assert "is no member" in desk.fails("fleet", "remove", "b")
    token = desk.run(*re.search("`mobistream (.*)`", said)[1].split()).stdout
    assert "This machine is b," in desk.run("join", token, on="spare").stdout


def test_a_side_of_a_grant_is_a_member_or_a_group_and_never_a_guess(desk):
    desk.join("rover")
    desk.join("robots")
    assert "write robots.fleet or group:robots" in desk.fails("fleet", "grant", "laptop", "robots")
    assert "is no member" in desk.fails("fleet", "grant", "laptop", "nobody.fleet")
    for target in "Rover", "robots.fleet", "group:robots":
        assert desk.run("fleet", "grant", "laptop", target, "ssh").stderr == ""
    grants = [(row["from"], row["to"]) for row in desk.rows("grants")]
    assert grants == [
        ("laptop.fleet", to) for to in ("group:robots", "robots.fleet", "rover.fleet")
    ]
    said = desk.run("fleet", "revoke", "laptop", "rover").stdout
    assert said == "Revoked, but the grant of ssh from laptop to robots stays.\n"


def test_a_grant_for_a_time_says_when_it_ends_and_shortens_no_other(desk):
    said = desk.run("fleet", "grant", "admins", "robots", "ssh", "--for", "1d").stdout
    assert said == f"admins may use ssh on robots, until {desk.rows('grants')[0]['until']}.\n"
    assert "longer grant" in desk.fails("fleet", "grant", "admins", "robots", "ssh", "--for=1h")


def test_the_list_takes_a_group_and_counts_as_people_do(desk):
    for name in "rover-10", "rover-2":
        desk.join(name)
    lines = desk.run("fleet", "list", "Robots").stdout.splitlines()
    assert [(line.split()[0], line.split()[-1]) for line in lines] == [
        ("NAME", "ROSTER"),
        ("rover-2", "current"),
        ("rover-10", "behind"),
    ]
    assert "the groups are admins, robots" in desk.fails("fleet", "list", "robot")


def test_the_log_says_who_changed_what_and_when(desk):
    started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    desk.join("rover")
    for command in "rename rover scout", "move scout lab", "grant admins scout ssh", "remove scout":
        desk.run("fleet", *command.split())
    rows = desk.rows("log")[-4:]
    assert all(row["by"] == "laptop" and row["at"] >= started for row in rows)
    assert [row["change"].split()[0] for row in rows] == ["renamed", "moved", "granted", "removed"]
    desk.run("fleet", "rename", "laptop", "office")
    assert "renamed to office" in desk.fails("fleet", "move", "laptop", "lab")
    assert "renamed rover to scout" in desk.run("fleet", "log").stdout


def test_a_move_names_the_old_devices_that_would_keep_the_access(desk, monkeypatch):
    monkeypatch.setattr(directory, "VERSION", "0.2.0")
    desk.join("ann", token=desk.invite(group="operators"))
    monkeypatch.setattr("mobistream.fleet.token.date_now", lambda: 0)
    desk.join("rover")
    desk.serve("rover")
    desk.run("fleet", "grant", "operators", "robots")
    assert "would stay in operators for rover" in desk.fails("fleet", "move", "ann", "guests")
    assert "upgrade mobistream on rover" in desk.run("fleet", "move", "ann", "x", "--force").stderr
    for command in "list", "grant operators lab":
        assert "before their moves" in desk.run("fleet", *command.split()).stderr
    assert desk.rows("list")[1]["heard"] is None
    assert "upgrade mobistream on rover:" in desk.run("fleet", "admin", "add", "rover").stderr


def test_the_key_that_create_prints_once_replaces_the_laptop(desk):
    key = desk.created.splitlines()[-1]
    files = (each for each in desk.home("laptop").path.iterdir() if each.is_file())
    assert not any(key[-40:] in each.read_text() for each in files)
    assert "mobi1_" not in desk.run("fleet", "create", desk.nameserver).output
    said = desk.run("fleet", "recover", "laptop", "--name=laptop", on="new", input=key).stdout
    assert "This machine is laptop, an administrator." in said
    desk.run("fleet", "invite", "robots", on="new")
    assert "removed" in desk.fails("fleet", "invite", "robots")


def test_a_nameserver_is_added_and_removed_for_every_member(desk):
    desk.join("rover")
    fleet = desk.home("laptop").identity().id
    other = desk.enter(Nameserver(Identity.generate(), listen="127.0.0.1:0", admins=fleet)).contact
    desk.run("fleet", "nameserver", "add", other)
    desk.run("fleet", "nameserver", "remove", desk.nameserver.partition("@")[0])
    assert len(json.loads(desk.run("fleet", "list", "--json", on="rover").stdout)) == 2
    assert desk.run("nameserver", "list", on="rover").stdout.split() == [other]


def test_leaving_forgets_the_fleet_for_good(desk):
    desk.join("rover")
    desk.run("fleet", "leave", on="rover")
    for command in "list", "leave":
        assert "in no fleet" in desk.fails("fleet", command, on="rover")


@slow
def test_an_open_session_carries_an_edit_after_both_ends_have_reloaded(desk):
    desk.join("rover")
    desk.run("fleet", "grant", "admins", "robots")
    with (
        socket.create_server(("127.0.0.1", 0)) as target,
        desk.start("rover", "serve", f"ssh={target.getsockname()[1]}") as serve,
        desk.start("laptop", "forward", "rover", "0=ssh") as forward,
    ):
        host, port = desk.wait(forward.logged("forwarding"))["local"].split(":")
        with socket.create_connection((host, port), timeout=30) as client, target.accept()[0]:
            desk.run("reload")
            for each in serve, forward:
                desk.wait(each.logged("reloaded"))
            desk.stop_servers()
            desk.fails("fleet", "revoke", "admins", "robots")
            with pytest.raises(ConnectionResetError):
                client.recv(1)


def test_a_broken_nameserver_line_is_removed_without_an_error(desk):
    with (config := desk.home("laptop").config_file).open("a") as file:
        file.write("nameserver oops@ns.example\n")
    assert desk.run("nameserver", "remove", "oops").output == ""
    assert "oops" not in config.read_text()
