"""The units under a running systemd, installed by the commands that the guides show."""

import json
import re
import shutil

import pytest

from tests.needs import slow
from tests.systemd.container import CHECKOUT, Container

UNITS = "mobistream-nameserver", "mobistream-join", "mobistream-serve"


def commands(heading):
    """The lines of the `sh` block under a heading of the systemd guide."""
    text = (CHECKOUT / "docs/guides/systemd.md").read_text(encoding="utf-8")
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.search(r"(?ms)^```sh\n(.*?)^```$", section)[1].splitlines()


@pytest.fixture
def machine(tmp_path):
    """It is the server, the device, and as root the administrator's laptop."""
    machine = Container(tmp_path / "rover")
    (machine.root / "etc/hosts").write_text("127.0.0.1 localhost rover ns.example.org\n")
    try:
        machine.boot()
        yield machine
        print(machine.run("journalctl --unit 'mobistream-*'"))  # pytest shows it after a failure.
    finally:
        machine.shut_down()
        shutil.rmtree(machine.root)


def start_the_fleet(machine):
    """Give a token."""
    admin = machine.run("mobistream id").strip()
    *setup, show_contact = commands("The nameserver")
    for command in setup:
        machine.run(command.replace("ADMIN_ID", admin))
    nameserver = re.search(r"(\w{56})@", machine.wait_for(show_contact.partition("#")[0]))[1]
    machine.run(f"mobistream fleet create {nameserver}@ns.example.org")
    machine.run("mobistream fleet grant admins robots ssh")
    return re.search(r"mobi1_\w+", machine.run("mobistream fleet invite robots --uses 2"))[0]


def open_stream(machine):
    """An echo server stands in for sshd."""
    units = machine.root / "etc/systemd/system"
    (units / "echo.socket").write_text("[Socket]\nListenStream=127.0.0.1:22\nAccept=yes\n")
    (units / "echo@.service").write_text("[Service]\nExecStart=cat\nStandardInput=socket\n")
    machine.run("systemctl start echo.socket")
    machine.wait_for("journalctl --boot --unit mobistream-serve | grep serving")
    machine.wait_for("systemctl is-active mobistream-join | grep inactive")
    id = machine.run("sudo -Hu mobistream mobistream id").strip()
    machine.wait_for(f"echo ping | mobistream connect {id} ssh")
    return machine.start(f"exec mobistream connect {id} ssh")


def echoes(stream):
    print("ping", file=stream.stdin, flush=True)
    return stream.stdout.readline() == "ping\n"


def status(machine):
    report = json.loads(machine.run("sudo -Hu mobistream mobistream status --json"))
    (endpoint,) = report["endpoints"]
    return endpoint


def shown(machine, unit, name):
    return machine.run(f"systemctl show --value --property {name} {unit}").strip()


def clean_tmp(machine):
    """Only the container's own /tmp, as no other machine has this config file."""
    (machine.root / "etc/clean.conf").write_text("q /tmp - - - 1ms\n")
    machine.run("touch /tmp/unused; sleep 0.1; systemd-tmpfiles --clean /etc/clean.conf")
    machine.run("test ! -e /tmp/unused")


@pytest.mark.timeout(900)
@slow
def test_a_device_joins_at_boot_and_keeps_a_stream_through_reloads_and_a_cleaning(machine):
    for command in commands("Installing"):
        machine.run(command)
    token = start_the_fleet(machine)
    for command in commands("Each device"):
        machine.run(command, input=f"{token}\n")
    machine.run("systemctl reload mobistream-serve")  # As a script would, with no pause.
    assert echoes(open_stream(machine))
    original = status(machine)["id"]

    for command in commands("Disk images"):
        machine.run(command)
    machine.shut_down()
    machine.boot()
    stream = open_stream(machine)
    assert echoes(stream)
    first = status(machine)
    assert first["id"] != original
    assert f"rover-{first['id'][:8]}" in machine.run("mobistream fleet list")
    assert str(first["pid"]) == shown(machine, "mobistream-serve", "MainPID")

    def assert_kept():
        assert echoes(stream)
        now = status(machine)
        assert now["pid"] == first["pid"]
        assert [each["service"] for each in now["streams"]] == ["ssh"]

    machine.run("systemctl reload mobistream-serve")
    assert_kept()

    clean_tmp(machine)
    assert_kept()
    assert first["id"] in machine.run("sudo -u mobistream-nameserver mobistream-nameserver list")
    for command in commands("Upgrading"):
        machine.run(command)
    assert "/opt/mobistream-next/" in machine.run(f"cat /proc/{first['pid']}/cmdline")
    assert_kept()

    for unit in reversed(UNITS):
        machine.run(f"systemctl stop {unit}")
        ending = [shown(machine, unit, name) for name in ("Result", "ExecMainStatus", "NRestarts")]
        assert ending == ["success", "0", "0"], unit
    stream.wait(30)  # It was told, and does not wait for the device to come back.
    assert not machine.run("find /tmp -name '*.sock' -o -name '*.lock'")
    journal = machine.run("journalctl --unit 'mobistream-*'")
    assert "Traceback" not in journal and token not in journal
