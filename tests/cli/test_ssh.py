"""`fleet ssh`, with OpenSSH, paramiko and asyncssh logging in through a real `connect`."""

import concurrent.futures
import contextlib
import shlex
import subprocess
import sys
from pathlib import Path

import asyncssh
import paramiko
import pytest

from mobistream import FLEET, Endpoint
from mobistream.cli import known_hosts
from mobistream.cli.access import AccessList
from mobistream.fleet.storage import StoredRoster
from tests import needs
from tests.cli.test_fleet import desk  # noqa: F401

pytestmark = pytest.mark.one_loop

REFUSED = "Host key verification failed"
STANZA_OF_0_2_0 = """
# Members of the mobistream fleet. Settings above this win. Delete these lines to undo.
Match host *,!*.*,!*:*,!localhost exec "{mobistream} fleet ssh-refresh"
    Include "{home}/ssh_config"
Match all
"""


class NoLogin(asyncssh.SSHServer):
    def begin_auth(self, username):
        return False


class Robot:
    """A member whose ssh server answers every command with the machine's name."""

    def __init__(self, fleet, machine):
        self.fleet, self.machine = fleet, machine
        self.id = fleet.home(machine).identity().id
        self.sshd = fleet.enter(self._listening())
        endpoint = fleet.enter(Endpoint(home=fleet.home(machine).path))
        fleet.wait(endpoint.expose(str(self.sshd.get_port()), "ssh", allow=FLEET))

    def change_host_key(self):
        self.sshd.update(server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")])

    @contextlib.asynccontextmanager
    async def _listening(self):
        def answer(process):
            process.stdout.write(self.machine)
            process.exit(0)

        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        async with asyncssh.listen(
            "127.0.0.1", 0, server_factory=NoLogin, server_host_keys=keys, process_factory=answer
        ) as sshd:
            yield sshd


@pytest.fixture
def fleet(desk):  # noqa: F811
    desk.run("fleet", "invite", "robots")
    desk.run("fleet", "grant", "admins", "robots", "ssh")
    return desk


@pytest.fixture
def config(fleet):
    (Path.home() / ".ssh").mkdir()
    return Path.home() / ".ssh/config"


def add_robot(fleet, name):
    fleet.join(name)
    return Robot(fleet, name)


def replace_with_spare(fleet, name):
    fleet.run("fleet", "remove", name)
    fleet.join("spare", name, token=fleet.invite("--name", name))
    return Robot(fleet, "spare")


def ssh(*words):
    program = needs.program("ssh", "openssh-client")
    command = program, "-F", Path.home() / ".ssh/config", "-T", "-oBatchMode=yes", *words
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def login(*words):
    """The machine that answered, or else the error."""
    result = ssh(*words, "hostname")
    return result.stdout or result.stderr


def settings_for(host):
    result = ssh("-G", host)
    assert (result.returncode, result.stderr) == (0, "")
    return dict(line.split(" ", 1) for line in result.stdout.splitlines())


def readings(config, host):
    """What each of the three clients makes of the config."""
    options = asyncssh.SSHClientConnectionOptions(config=[config], host=host)
    return (
        settings_for(host),
        paramiko.SSHConfig.from_path(config).lookup(host),
        options.config.get_options(False),
    )


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """The stanza names a program that only writes its arguments to this file."""
    (script := tmp_path / "mobistream").write_text('#!/bin/sh\nprintf "%s\\n" "$@" >>"$0.calls"\n')
    script.chmod(0o700)
    monkeypatch.setattr("sys.argv", [str(script)])
    return tmp_path / "mobistream.calls"


def test_openssh_paramiko_and_asyncssh_reach_a_member_that_joined_later(fleet, config):
    fleet.run("fleet", "ssh", "rover-*")
    add_robot(fleet, "rover-7")

    async def by_asyncssh(host):
        async with asyncssh.connect(host, config=[config], agent_path=None) as connection:
            return (await connection.run("hostname")).stdout

    for host in "rover-7.fleet", "rover-7":
        assert login(host) == "rover-7"
        assert fleet.wait(by_asyncssh(host)) == "rover-7"
        settings = paramiko.SSHConfig.from_path(config).lookup(host)
        proxy = paramiko.ProxyCommand(settings["proxycommand"])
        with proxy.process, paramiko.SSHClient() as client:
            client.load_system_host_keys(settings["userknownhostsfile"])
            client.connect(host, sock=proxy, password="", allow_agent=False, look_for_keys=False)
            assert client.exec_command("hostname")[1].read() == b"rover-7"
            (transport := client.get_transport()).close()
            transport.join()  # It signals the process, which must not have been reaped by then.


def test_nothing_changes_or_runs_for_any_other_host(fleet, config, calls):
    config.write_text("Host bastion\n HostName bastion.test\nHost rover-*\n User pi")
    others = "nas", "bastion", "rover-sim", "rover-7.test", "fleet", "a.fleet.test", "::1"
    before = [readings(config, host) for host in others]
    fleet.join("nas")
    fleet.run("fleet", "ssh", "Rover-*", "!rover-sim")
    assert [readings(config, host) for host in others] == before
    assert not calls.exists()
    assert "*.fleet" in paramiko.SSHConfig.from_path(config).get_hostnames()
    assert settings_for("rover-7.fleet")["user"] == "pi"
    login("nas.fleet")
    assert calls.read_text().split() == ["connect", "--ssh-port", "22", "--", "nas.fleet", "ssh"]


def test_a_host_name_is_one_word_to_the_shell_or_does_not_match(fleet, config, calls):
    """Recent releases of OpenSSH refuse these names, so paramiko fills in the command."""
    fleet.run("fleet", "ssh", "*")
    lookup = paramiko.SSHConfig.from_path(config).lookup
    for host in "a b.fleet", "$HOME.fleet", "-v.fleet", "a;b", 'a"b':
        subprocess.run(lookup(host)["proxycommand"], shell=True, check=True)
        assert calls.read_text().splitlines()[-3:] == ["--", host, "ssh"]
    for host in "bob's.fleet", "bob's", "localhost":
        assert "proxycommand" not in lookup(host)


def test_an_alias_with_a_pattern_leads_to_its_host_name(fleet, config):
    config.write_text("Host r7\n HostName rover-7.fleet\n")
    fleet.run("fleet", "ssh", "r7")
    add_robot(fleet, "rover-7")
    assert login("r7") == "rover-7"


@needs.slow
@pytest.mark.parametrize("own", ["HashKnownHosts no", "HashKnownHosts yes\nPort 2222"])
def test_a_spare_causes_no_conflict_but_a_changed_host_key_does(fleet, config, own):
    config.write_text(own)
    fleet.run("fleet", "ssh", "rover-*")
    add_robot(fleet, "rover-7")
    forms = "rover-7.fleet", "rover-7", "Rover-7.fleet"
    assert [login(host) for host in forms[:2]] == ["rover-7"] * 2
    spare = replace_with_spare(fleet, "rover-7")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(login, forms)) == ["spare"] * 3
    spare.change_host_key()
    assert all(REFUSED in login(host) for host in forms[:2])


def test_a_changed_host_key_is_refused_under_a_new_name_until_it_is_forgotten(fleet, config):
    config.write_text("HashKnownHosts yes")
    fleet.run("fleet", "ssh", "rover-*")
    robot = add_robot(fleet, "rover-7")
    assert login("rover-7.fleet") == "rover-7"
    robot.change_host_key()
    fleet.run("peer", "add", "digger", robot.id)
    assert REFUSED in login("digger.fleet")
    assert REFUSED in login("rover-7")
    file = known_hosts.file_of(fleet.home("laptop"))
    subprocess.run(["ssh-keygen", "-f", file, "-R", "rover-7"], check=True, capture_output=True)
    assert login("rover-7") == "rover-7"


def test_a_login_goes_on_if_the_known_hosts_cannot_be_saved(fleet, config):
    fleet.run("fleet", "ssh")
    add_robot(fleet, "rover-7")
    known_hosts.file_of(fleet.home("laptop")).mkdir()
    result = ssh("rover-7.fleet", "hostname")
    assert result.stdout == "rover-7" and "cannot update" in result.stderr


def keys_in(path):
    return sorted(line for line in path.read_text().splitlines() if line.startswith("rover"))


def test_two_members_that_swap_names_keep_their_keys(tmp_path):
    path = tmp_path / "known_hosts"
    path.write_bytes(
        b"# rover-1 is a\r\n# rover-2 is b\r\nrover-1 ssh-rsa A\r\n\nrover-2 ssh-rsa B"
    )
    known_hosts.assign(path, "rover-1", 22, "b")
    known_hosts.assign(path, "rover-2", 22, "a")
    assert keys_in(path) == ["rover-1 ssh-rsa B", "rover-2 ssh-rsa A"]


def test_no_key_is_lost_that_another_login_saves_meanwhile(tmp_path):
    path = tmp_path / "known_hosts"

    def log_in_to_a_member_and_its_spare(number):
        for id in f"old{number}", f"new{number}":
            known_hosts.assign(path, f"rover-{number}", 22, id)
            with path.open("a") as file:  # as ssh does
                file.write(f"rover-{number} ssh-rsa {id}\n")

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(log_in_to_a_member_and_its_spare, range(100)))
    assert keys_in(path) == sorted(f"rover-{n} ssh-rsa new{n}" for n in range(100))


def test_the_stanza_is_added_once_and_follows_the_program(fleet, config, monkeypatch):
    printed = fleet.run("fleet", "ssh", "--print", "rover-*").stdout
    assert not config.exists()
    fleet.run("fleet", "ssh", "rover-*")
    assert config.read_text().strip() == printed.strip()
    assert config.stat().st_mode & 0o777 == 0o600
    config.write_text(before := config.read_text() + "User later\n")
    assert settings_for("nas")["user"] == "later"
    fleet.run("fleet", "create", fleet.nameserver, "--ssh")
    assert config.read_text() == before
    moved = before.replace(shlex.quote(sys.executable), "/moved/python")
    monkeypatch.setattr("sys.executable", "/moved/python")
    config.write_text(before, newline="\r\n")
    fleet.run("fleet", "ssh")
    assert config.read_text() == moved != before
    fleet.run("fleet", "ssh", "drone-?")
    assert config.read_text() == moved.replace("rover-*", "drone-?")


def test_what_cannot_stand_in_the_stanza_is_refused(fleet, config):
    for pattern in "a b", "a\nUser b", "*.test", "":
        assert "is no pattern" in fleet.fails("fleet", "ssh", pattern)
    assert "in no fleet" in fleet.fails("fleet", "ssh", on="other")
    assert "because of its '%'" in fleet.fails("join", fleet.invite(), "--name=a", "--ssh", on="5%")
    assert not config.exists()


def test_a_stanza_that_was_edited_is_left_alone(fleet, config):
    fleet.run("fleet", "ssh", "rover-*")
    edited = config.read_text().replace("    ProxyCommand", "    User pi\n    ProxyCommand", 1)
    config.write_text(edited)
    assert "edited by hand" in fleet.fails("fleet", "ssh")
    assert config.read_text() == edited


@pytest.mark.parametrize("is_link", [False, True])
def test_a_read_only_config_is_left_alone_and_the_stanza_is_printed(fleet, config, is_link):
    source = config.with_name("source") if is_link else config
    source.write_text("User pi\n")
    source.chmod(0o444)
    if is_link:
        config.symlink_to(source)
    result = fleet.invoke("fleet", "ssh")
    assert result.exit_code == 1 and f"cannot change {config}" in result.stderr
    assert result.stdout == fleet.run("fleet", "ssh", "--print").stdout
    assert result.stdout in fleet.run("fleet", "create", fleet.nameserver, "--ssh").stdout
    assert config.read_text() == "User pi\n"

    source.chmod(0o644)
    source.write_text(result.stdout)
    source.chmod(0o444)
    fleet.run("fleet", "ssh")
    source.chmod(0o644)
    fleet.run("fleet", "ssh", "rover-*")
    assert "rover-*" in source.read_text() and config.is_symlink() == is_link


def test_the_stanza_of_0_2_0_captures_nothing_and_is_replaced(fleet, config):
    home = fleet.home("laptop")
    words = "/usr/bin/env", f"MOBISTREAM_HOME={home.path}", sys.executable, "-m", "mobistream"
    old = STANZA_OF_0_2_0.format(mobistream=shlex.join(words), home=home.path)
    config.write_text(f"Host first\n{old}Host last\n")
    (home.path / "ssh_config").write_text("Match host nas\n    ProxyCommand mobistream connect\n")
    fleet.join("nas")
    first = ssh("-G", "nas")
    assert "proxycommand" not in first.stdout and "mobistream fleet ssh" in first.stderr
    assert "proxycommand" not in settings_for("nas")
    assert not StoredRoster.load(home.roster_file).id_of("nas")  # so no nameserver was asked
    fleet.run("fleet", "ssh")
    stanza = fleet.run("fleet", "ssh", "--print").stdout
    assert config.read_text() == f"Host first\n\n{stanza}Host last\n"


def test_the_library_and_allow_lists_take_a_name_with_the_suffix(fleet, tmp_path):
    name = "r" * 32
    robot, typed = add_robot(fleet, name), f"{name.upper()}.Fleet"
    laptop = fleet.enter(Endpoint(home=fleet.home("laptop").path))

    async def banner(endpoint, peer, service):
        reader, writer = await endpoint.open_connection(peer, service)
        with contextlib.closing(writer):
            return await reader.read(4)

    assert fleet.wait(banner(laptop, typed, "ssh")) == b"SSH-"
    assert laptop.config.contact(f"{typed}@host:1") == laptop.config.contact(f"{name}@host:1")
    fleet.wait(laptop.expose(str(robot.sshd.get_port()), "back", allow=[typed]))
    caller = fleet.enter(Endpoint(home=fleet.home(name).path))
    assert fleet.wait(banner(caller, "laptop.fleet", "back")) == b"SSH-"

    (file := tmp_path / "allow").write_text(f"web = {typed}\n")
    access = AccessList(["ssh", "web", "db"], [f"ssh={typed}"], [file], laptop.config.members)
    assert [access.allows(each, robot.id) for each in ("ssh", "web", "db")] == [True, True, False]


def test_a_nickname_takes_the_suffix_too_unless_it_has_it(fleet):
    home, one, other = fleet.home("laptop"), fleet.join("rover-7"), fleet.join("rover-8")
    fleet.run("peer", "add", "rover-7.fleet", f"{other}@host")
    with home.config_file.open("a") as file:
        file.write(f"peer old.fleet {one}\n")
    contact = Endpoint(home=home.path).config.contact
    assert str(contact("rover-7.fleet")) == str(contact("rover-7")) == f"{other}@host:7401"
    assert contact("old.fleet").id == one
    for name in "rover-7.fleet", "old.fleet":
        fleet.run("peer", "remove", name)
    assert not home.config().peers
