import importlib.metadata
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from mobistream import Endpoint, Identity
from mobistream.cli.main import COMMANDS, main
from mobistream.config import Home

ID, OTHER_ID = Identity.generate().id, Identity.generate().id
MISTYPED = ("a" if ID[0] != "a" else "b") + ID[1:]


def invoke(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def output_of(*arguments):
    result = invoke(*arguments)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


def error_of(*arguments):
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


def test_id_prints_only_the_id_that_endpoints_use():
    assert output_of("id") == output_of("id") == f"{Endpoint().id}\n"


def test_processes_that_race_to_make_the_identity_agree_on_it():
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: python("-m", "mobistream", "id"), range(3)))
    assert {run.stdout for run in runs} == {f"{Home().identity().id}\n"}


def test_a_command_imports_neither_rich_nor_structlog_nor_other_commands():
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    modules = python("-c", f"{report}; import mobistream.__main__", "id").stdout.split()
    assert "mobistream.cli.config" in modules
    assert not {"rich", "structlog", "mobistream.cli.serve", "nameserver"} & set(modules)


def test_version_is_the_package_s():
    assert output_of("--version") == f"mobistream {importlib.metadata.version('mobistream')}\n"


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_has_examples(command):
    assert "Example" in output_of(*command, "-h")


@pytest.mark.parametrize("typed", ["peers", "main"])
def test_an_unknown_command_is_a_usage_error(typed):
    result = invoke(typed)
    assert result.exit_code == 2
    assert "No such command" in result.stderr


def test_a_damaged_identity_is_named_and_kept():
    output_of("id")
    Home().identity_file.write_text("oops")
    assert str(Home().identity_file) in error_of("id")
    assert Home().identity_file.read_text() == "oops"


def test_a_home_that_is_a_file_is_a_one_line_error():
    Home().path.touch()
    assert str(Home().path) in error_of("id")


def test_peers_are_added_listed_and_removed():
    assert output_of("peer", "list") == ""
    output_of("peer", "add", "Robot", f" {ID.upper()} ")
    output_of("peer", "add", "base", f"{OTHER_ID}@base.example")
    assert output_of("peer", "list") == f"base   {OTHER_ID}@base.example:7401\nrobot  {ID}\n"
    output_of("peer", "remove", "BASE")
    assert output_of("peer", "list") == f"robot  {ID}\n"


def test_a_nickname_may_change_its_address_but_not_its_key():
    output_of("peer", "add", "robot", ID)
    output_of("peer", "add", "robot", f"{ID}@127.0.0.1:1")
    assert "peer remove robot" in error_of("peer", "add", "ROBOT", OTHER_ID)
    assert output_of("peer", "list") == f"robot  {ID}@127.0.0.1:1\n"


def test_nameservers_are_added_listed_and_removed():
    output_of("nameserver", "add", f"{ID}@ns.example")
    output_of("nameserver", "add", f"{OTHER_ID}@[::1]:9")
    output_of("nameserver", "add", f"{ID.upper()}@NS.example:7400")
    assert output_of("nameserver", "list") == f"{ID}@ns.example:7400\n{OTHER_ID}@[::1]:9\n"
    output_of("nameserver", "remove", ID.upper())
    output_of("nameserver", "remove", f"{OTHER_ID}@[::1]:9")
    assert output_of("nameserver", "list") == ""


def test_a_nameserver_keeps_each_address_until_that_is_removed():
    output_of("nameserver", "add", f"{ID}@a")
    assert f"nameserver remove {ID}@a:7400" in invoke("nameserver", "add", f"{ID}@b").stderr
    invoke("nameserver", "add", f"{ID}@c")
    assert "there is no nameserver" in error_of("nameserver", "remove", f"{ID}@b:1")
    output_of("nameserver", "remove", f"{ID}@b")
    assert output_of("nameserver", "list") == f"{ID}@a:7400\n{ID}@c:7400\n"
    output_of("nameserver", "remove", ID)
    assert output_of("nameserver", "list") == ""


def test_commands_work_around_a_broken_line_and_name_it():
    output_of("peer", "add", "robot", ID)
    Home().config_file.write_text("oops\n" + Home().config_file.read_text())
    for command in ["peer", "list"], ["nameserver", "list"], ["peer", "remove", "robot"]:
        result = invoke(*command)
        assert result.exit_code == 0
        assert f"{Home().config_file}, line 1: expected" in result.stderr
    assert Home().config_file.read_text() == "oops\nversion 1\n"


def test_nameserver_commands_say_when_the_environment_overrides_them(monkeypatch):
    monkeypatch.setenv("MOBISTREAM_NAMESERVER", f"{OTHER_ID}@127.0.0.1")
    assert "MOBISTREAM_NAMESERVER" in invoke("nameserver", "add", f"{ID}@ns.example").stderr
    assert invoke("nameserver", "list").stdout == f"{ID}@ns.example:7400\n"


BAD_INPUT = {
    "checksum": ["peer", "add", "robot", MISTYPED],
    "55 characters": ["peer", "add", "robot", ID[1:]],
    "no nickname": ["peer", "add", "my\nrobot", ID],
    "above 65535": ["peer", "add", "robot", f"{ID}@host:70000"],
    "no peer 'robot'": ["peer", "remove", "robot"],
    "expected ID@HOST": ["nameserver", "add", ID],
    "there is no nameserver": ["nameserver", "remove", ID],
}


@pytest.mark.parametrize("cause", BAD_INPUT)
def test_bad_input_gets_one_line_and_stores_nothing(cause):
    assert cause in error_of(*BAD_INPUT[cause])
    assert not Home().config_file.exists()
