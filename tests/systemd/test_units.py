"""The systemd units, as systemd reads them."""

import json
import re
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from mobistream.cli import join, reload, serve
from mobistream.config import Home
from tests import needs

UNITS = Path(__file__).parents[2] / "contrib/systemd"
SERVE = UNITS / "mobistream-serve.service"
JOIN = UNITS / "mobistream-join.service"


def analyze(*arguments):
    command = needs.program("systemd-analyze", "systemd"), *arguments
    return subprocess.run(command, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("unit", sorted(UNITS.iterdir()), ids=lambda unit: unit.name)
def test_systemd_finds_no_fault_in_a_unit(unit, tmp_path):
    installed = unit.read_text().replace("/usr/local/bin", str(Path(sys.executable).parent))
    (copy := tmp_path / unit.name).write_text(installed)
    assert unit.name not in analyze("verify", copy).stderr


def test_serve_may_open_serial_ports_and_no_other_hardware():
    report = json.loads(analyze("security", "--offline=true", "--json=short", SERVE).stdout)
    checks = {check["name"]: check for check in report}
    assert not checks["PrivateDevices="]["set"]
    assert checks["SystemCallFilter=~@raw-io"]["set"]
    assert checks["CapabilityBoundingSet=~CAP_MKNOD"]["set"]
    assert "\nDevicePolicy=closed\n" in SERVE.read_text()
    allowed = re.findall(r"(\S+):rw", checks["DeviceAllow="]["description"])

    def may_open(driver):
        return any(fnmatchcase(f"char-{driver}", pattern) for pattern in allowed)

    assert all(map(may_open, ["ttyS", "ttyUSB", "ttyACM", "ttyAMA", "ttyTHS", "ttymxc", "rfcomm"]))
    assert not any(map(may_open, ["mem", "input", "video4linux", "usb_device", "i2c"]))


def values(unit, key):
    return re.findall(rf"(?m)^{key}=(.*)", unit.read_text())


def test_serve_takes_its_services_from_the_config_and_reloads_only_itself():
    program, _, *arguments = values(SERVE, "ExecStart")[0].split()
    assert serve.command.make_context("serve", arguments).params["offers"] == ()
    same, name, *arguments = values(SERVE, "ExecReload")[0].replace("$MAINPID", "7").split()
    assert (same, name) == (program, "reload")
    assert reload.command.make_context(name, arguments).params == {"pid": 7}


def test_joining_holds_up_neither_the_boot_nor_serve():
    assert values(JOIN, "Type") == ["exec"]  # a target would wait for a oneshot
    assert not values(JOIN, "Before")
    assert JOIN.name not in SERVE.read_text()
    assert values(JOIN, "User") == values(SERVE, "User")


def test_a_device_that_has_a_roster_does_not_join_again(monkeypatch):
    monkeypatch.delenv("MOBISTREAM_HOME")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("HOME", f"/var/lib/{values(JOIN, 'StateDirectory')[0]}")
    needs.require(sys.platform == "linux", "needs Linux's config folder")
    assert f"!{Home().roster_file}" in values(JOIN, "ConditionPathExists")


def test_the_token_reaches_join_only_as_a_credential():
    name, _, _ = values(JOIN, "LoadCredential")[0].partition(":")
    _, _, *arguments = values(JOIN, "ExecStart")[0].split()
    given = join.command.make_context("join", arguments).params
    assert given["file"] == Path("${CREDENTIALS_DIRECTORY}", name)
    assert (given["words"], given["rename"], given["wait"]) == ((), True, True)
