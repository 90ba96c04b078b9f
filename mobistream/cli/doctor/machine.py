"""The checks that need no packet: folders, the key, config and allow files, and our addresses."""

import os
import shlex
import stat

from mobistream.allowfile import running_lists
from mobistream.cli.doctor.checks import Finding, Report, Verdict
from mobistream.config import Config, Home
from mobistream.files import Fault
from mobistream.identity import Identity
from mobistream.protocol.addresses import Address, candidates
from mobistream.system.host import Host
from mobistream.system.locks import runtime_folder


def check_folder(home: Home, report: Report) -> bool:
    step, path = "config folder", home.path
    if not os.path.exists(path):
        cure = "if you have used mobistream here before, check the user and MOBISTREAM_HOME"
        report(Finding(Verdict.WARN, step, f"{path} does not exist yet", cure))
    elif not path.is_dir() or not os.access(path, os.X_OK):
        cure = "correct its owner and mode, or set MOBISTREAM_HOME to another"
        report(Finding(Verdict.FAIL, step, f"{path} is no folder that this user can enter", cure))
        return False
    else:
        report(Finding(Verdict.OK, step, str(path)))
    return True


def check_key(home: Home, report: Report) -> Identity | None:
    path = home.identity_file
    existed = os.path.exists(path)
    try:
        identity, mode = home.identity(), stat.S_IMODE(path.stat().st_mode)
    except OSError as error:
        cure = "give this user that file and its folder, or set MOBISTREAM_HOME to another"
        report(Finding(Verdict.FAIL, "key", f"{path}: {error.strerror}", cure))
        return None
    except ValueError as error:
        cure = "restore it from a backup, or move it away and give peers your new id"
        report(Finding(Verdict.FAIL, "key", str(error), cure))
        return None
    if existed:
        report(Finding(Verdict.OK, "key", identity.id))
    else:
        cure = "the key was made just now: have peers and nameservers allow this id"
        report(Finding(Verdict.WARN, "key", identity.id, cure))
    if mode & 0o077:
        cure = f"chmod 600 {shlex.quote(str(path))}"
        report(Finding(Verdict.FAIL, "key mode", f"{mode:04o}, which is open to other users", cure))
    else:
        report(Finding(Verdict.OK, "key mode", f"{mode:04o}"))
    return identity


def check_config(home: Home, report: Report) -> Config | None:
    try:
        config = home.overridden(home.stored_config())
    except ValueError as error:
        report(
            Finding(Verdict.FAIL, "config file", str(error), "correct that variable, or unset it")
        )
        return None
    for fault in config.faults:
        report(_finding("config file", fault))
    if any(fault.whole_file for fault in config.faults):
        return None
    if not config.faults:
        source = " (from MOBISTREAM_NAMESERVER)" if "MOBISTREAM_NAMESERVER" in os.environ else ""
        nameservers = len({nameserver.id for nameserver in config.nameservers})
        outcome = f"nicknames: {len(config.peers)}, nameservers: {nameservers}{source}"
        report(Finding(Verdict.OK, "config file", outcome))
    return config


def check_allow_lists(home: Home, report: Report) -> None:
    """Only a running `serve` or nameserver knows which files it was given."""
    try:
        lists = running_lists()
    except OSError:  # which `check_runtime_folder` has named
        return
    reported = home.stored_config().faults
    for each in lists:
        faults = [fault for fault in each.faults if fault not in reported]
        for fault in faults:
            report(_finding("allow list", fault))
        if not faults:
            report(Finding(Verdict.OK, "allow list", f"pid {each.pid}, entries: {each.entries}"))


def _finding(step: str, fault: Fault) -> Finding:
    if not fault.whole_file:
        cure = "correct that entry, or remove it: it is ignored, and the others count"
    elif fault.line:
        cure = "upgrade mobistream: until then, the whole file is ignored"
    else:
        cure = "make it a file that this user can read: until then, the whole file is ignored"
    return Finding(Verdict.FAIL, step, str(fault), cure)


def check_runtime_folder(report: Report) -> None:
    try:
        report(Finding(Verdict.OK, "runtime folder", str(runtime_folder())))
    except OSError as error:
        cure = "until then, serving and `mobistream status` fail; dialling works"
        report(Finding(Verdict.FAIL, "runtime folder", str(error.strerror or error), cure))


def check_addresses(host: Host, report: Report) -> None:
    if usable := candidates((Address(ip, 1) for ip in host.addresses()), source=None):
        report(Finding(Verdict.OK, "addresses", ", ".join(address.host for address in usable)))
    else:
        cure = "join a network, unless the peer is on this machine"
        report(Finding(Verdict.WARN, "addresses", "none beyond loopback and link-local", cure))
