"""`doctor`'s checks of this machine: its files, its place in a fleet, and its network."""

import asyncio
import contextlib
import os
import shlex
import stat

from mobistream.allowfile import running_lists
from mobistream.cli.dialling import refresh
from mobistream.cli.doctor.probe import (
    Finding,
    Report,
    fail,
    look_up,
    ok,
    skip,
    time_from_now,
    warn,
)
from mobistream.config import Config, Home
from mobistream.discovery.lan import Lan
from mobistream.errors import ConfigError, describe
from mobistream.files import Fault
from mobistream.fleet.storage import StoredRoster
from mobistream.identity import Identity
from mobistream.ids import short
from mobistream.links.manager import LinkManager
from mobistream.links.monitor import NetworkMonitor, advertised_in_environment
from mobistream.protocol.addresses import Address, candidates
from mobistream.settings import allows_lan
from mobistream.system.commands import filters_strictly
from mobistream.system.host import FAR_AWAY, Host
from mobistream.system.locks import runtime_folder

ROSTER_TIME, LOOK_UP_TIME = 2.0, 3.5
CURE_FOR_VARIABLE = "correct that variable, or unset it"


def check_folder(home: Home, report: Report) -> bool:
    step, path = "config folder", home.path
    if not os.path.exists(path):
        cure = "if you have used mobistream here before, check the user and MOBISTREAM_HOME"
        report(warn(step, f"{path} does not exist yet", cure))
    elif not path.is_dir() or not os.access(path, os.X_OK):
        cure = "correct its owner and mode, or set MOBISTREAM_HOME to another"
        report(fail(step, f"{path} is no folder that this user can enter", cure))
        return False
    else:
        report(ok(step, str(path)))
    return True


def check_key(home: Home, report: Report) -> Identity | None:
    path = home.identity_file
    existed = os.path.exists(path)
    try:
        identity, mode = home.identity(), stat.S_IMODE(path.stat().st_mode)
    except OSError as error:
        cure = "give this user that file and its folder, or set MOBISTREAM_HOME to another"
        report(fail("key", f"{path}: {error.strerror}", cure))
        return None
    except ValueError as error:
        cure = "restore it from a backup, or move it away and give peers your new id"
        report(fail("key", str(error), cure))
        return None
    if existed:
        report(ok("key", identity.id))
    else:
        cure = "the key was made just now: have peers and nameservers allow this id"
        report(warn("key", identity.id, cure))
    if mode & 0o077:
        cure = f"chmod 600 {shlex.quote(str(path))}"
        report(fail("key mode", f"{mode:04o}, which is open to other users", cure))
    else:
        report(ok("key mode", f"{mode:04o}"))
    return identity


def check_config(home: Home, report: Report) -> Config | None:
    try:
        config = home.overridden(home.stored_config())
    except ValueError as error:
        report(fail("config file", str(error), CURE_FOR_VARIABLE))
        return None
    for fault in config.faults:
        report(_finding("config file", fault))
    if any(fault.whole_file for fault in config.faults):
        return None
    if not config.faults:
        source = " (from MOBISTREAM_NAMESERVER)" if "MOBISTREAM_NAMESERVER" in os.environ else ""
        nameservers = len({nameserver.id for nameserver in config.nameservers})
        outcome = f"nicknames: {len(config.peers)}, nameservers: {nameservers}{source}"
        report(ok("config file", outcome))
    return config


def check_allow_lists(home: Home, report: Report) -> None:
    """Only a running `serve` or nameserver knows which files it was given."""
    try:
        lists = running_lists()
    except OSError:  # `check_runtime_folder` has named the cause.
        return
    reported = home.stored_config().faults
    for each in lists:
        faults = [fault for fault in each.faults if fault not in reported]
        for fault in faults:
            report(_finding("allow list", fault))
        if not faults:
            report(ok("allow list", f"pid {each.pid}, entries: {each.entries}"))


def _finding(step: str, fault: Fault) -> Finding:
    if not fault.whole_file:
        cure = "correct that entry, or remove it: it is ignored, and the others count"
    elif fault.line:
        cure = "upgrade mobistream: until then, the whole file is ignored"
    else:
        cure = "make it a file that this user can read: until then, the whole file is ignored"
    return fail(step, str(fault), cure)


def check_runtime_folder(report: Report) -> None:
    try:
        report(ok("runtime folder", str(runtime_folder())))
    except OSError as error:
        cure = "until then, serving and `mobistream status` fail; dialling works"
        report(fail("runtime folder", str(error.strerror or error), cure))


def check_addresses(host: Host, report: Report) -> None:
    if usable := candidates((Address(ip, 1) for ip in host.addresses()), source=None):
        report(ok("addresses", ", ".join(address.host for address in usable)))
    else:
        cure = "join a network, unless the peer is on this machine"
        report(warn("addresses", "none beyond loopback and link-local", cure))


async def check_fleet(home: Home, links: LinkManager, report: Report) -> StoredRoster | None:
    """Give the roster, as new as the nameserver has it. This closes `links`."""
    async with contextlib.aclosing(links):
        try:
            roster = StoredRoster.load(home.roster_file)
        except (OSError, ConfigError) as error:
            cure = f"until {home.roster_file} can be read, the fleet's names and grants don't count"
            report(fail("fleet", describe(error), cure))
            return None
        if not roster:
            report(ok("fleet", "this machine is in no fleet"))
            return None
        was_damaged = roster.damaged
        await links.start([])
        is_current = await refresh(home, links, roster, ROSTER_TIME)
    if was_damaged and not roster.damaged:
        report(warn("fleet", f"{roster.path} was damaged or lost, and was fetched again"))
    report(_standing(roster, home.identity().id, is_current=is_current))
    return roster


def _standing(roster: StoredRoster, id: str, *, is_current: bool) -> Finding:
    rejoin = "get a new token from an administrator, and run `mobistream join`"
    if roster.damaged:
        cure = "it is fetched again once the nameserver answers: until then, it grants nothing"
        return fail("fleet", f"{roster.path} is damaged or lost", cure)
    if roster.was_removed(id):
        return fail("fleet", "this machine was removed from the fleet", rejoin)
    if not (member := roster.members.get(id)):
        return fail("fleet", "the roster does not have this machine's key", rejoin)
    if member.contested:
        outcome = f"{member.name} is contested, as {member.contested}, and may reach nobody"
        return fail("fleet", outcome, member.how_to_accept)
    role = ", an administrator" if id in roster.admins else ""
    outcome = (
        f"{member.name}, in the group {member.group}{role} "
        f"(fleet {short(roster.fleet)}, members: {len(roster.members)})"
    )
    if is_current:
        return ok("fleet", outcome)
    return warn("fleet", f"{outcome}, by a roster that may be old")


def check_uplinks(monitor: NetworkMonitor, report: Report) -> None:
    uplinks = sorted(monitor.uplinks)
    if len(uplinks) < 2:
        found = f"only {uplinks[0]}" if uplinks else "none found"
        report(ok("uplinks", f"{found}, so --standby has nothing to use"))
        return
    preferred = {monitor.interface_for(ip) for ip in FAR_AWAY}
    listed = ", ".join(f"{name} (preferred)" if name in preferred else name for name in uplinks)
    report(ok("uplinks", f"{listed}, so --standby has one to use"))
    for backup in filter(filters_strictly, monitor.backups_for(FAR_AWAY[0])):
        outcome = f"rp_filter=1 drops IPv4 replies on {backup}, unless a rule routes by source"
        # sysctl reads a dot as a separator, and a slash as a dot in a name.
        cure = f"sysctl net.ipv4.conf.{backup.replace('.', '/')}.rp_filter=2"
        report(warn("uplinks", outcome, cure))


def check_lan(links: LinkManager, own_id: str, report: Report, *, wanted: bool) -> Lan | None:
    try:
        if not (wanted and allows_lan(links.host.environment)):
            report(skip("LAN", "asking it is turned off"))
            return None
    except ValueError as error:
        report(fail("LAN", str(error), CURE_FOR_VARIABLE))
        return None
    lan = Lan(links, own_id, is_serving=lambda: False)
    where = ", ".join(lan.interfaces)
    report(ok("LAN", f"peers are sought on {where}" if where else "this machine is on none"))
    return lan


def check_proxy(links: LinkManager, report: Report) -> None:
    settings, environment = links.proxies, links.host.environment
    if settings.fault:
        report(warn("proxy", f"ignoring {settings.fault}", CURE_FOR_VARIABLE))
    if settings.proxy:
        outcome = f"{settings.proxy}, from {settings.variable or '--proxy'}"
        if settings.exceptions:
            outcome += f", except for no_proxy: {', '.join(settings.exceptions)}"
        report(ok("proxy", outcome))
    elif unread := next(filter(environment.get, ("http_proxy", "HTTP_PROXY")), None):
        outcome = f"ignoring {unread}, which is for plain HTTP: https_proxy would count"
        report(skip("proxy", outcome))


async def check_advertised(links: LinkManager, report: Report, *, with_dns: bool) -> None:
    try:
        texts = advertised_in_environment()
    except ValueError as error:
        cure = f"{CURE_FOR_VARIABLE}: until then, `mobistream serve` won't start"
        report(fail("advertise", str(error), cure))
        return
    if texts:
        report(ok("advertise", f"{', '.join(texts)}, from MOBISTREAM_ADVERTISE"))
    if with_dns:
        names = (each.host for each in map(Address.parse_local, texts) if each.host and not each.ip)
        deadline = time_from_now(LOOK_UP_TIME)
        look_ups = (look_up(links, name, "advertise", deadline) for name in dict.fromkeys(names))
        for _, finding in await asyncio.gather(*look_ups):
            report(finding)
