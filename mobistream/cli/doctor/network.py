"""How this machine is set up to reach others, and be reached: uplinks, proxy, outside ports."""

import asyncio
from pathlib import Path

from mobistream.cli.doctor.checks import Check, Finding, Report, Verdict, report_checks
from mobistream.cli.doctor.probe import Probe
from mobistream.links.advertised import advertised_in_environment
from mobistream.links.manager import LinkManager
from mobistream.links.monitor import NetworkMonitor
from mobistream.protocol.addresses import Address
from mobistream.system.host import FAR_AWAY

LOOK_UP_TIME = 3.5
IPV4_SETTINGS = Path("/proc/sys/net/ipv4/conf")
STRICT = 1


def check_uplinks(monitor: NetworkMonitor, report: Report) -> None:
    uplinks = sorted(monitor.uplinks)
    if len(uplinks) < 2:
        found = f"only {uplinks[0]}" if uplinks else "none found"
        report(Finding(Verdict.OK, "uplinks", f"{found}, so --standby has nothing to use"))
        return
    preferred = {monitor.interface_for(ip) for ip in FAR_AWAY}
    listed = ", ".join(f"{name} (preferred)" if name in preferred else name for name in uplinks)
    report(Finding(Verdict.OK, "uplinks", f"{listed}, so --standby has one to use"))
    for backup in filter(_filters_strictly, monitor.backups_for(FAR_AWAY[0])):
        outcome = f"rp_filter=1 drops IPv4 replies on {backup}, unless a rule routes by source"
        # sysctl reads a dot as a separator, and a slash as a dot in a name.
        cure = f"sysctl net.ipv4.conf.{backup.replace('.', '/')}.rp_filter=2"
        report(Finding(Verdict.WARN, "uplinks", outcome, cure))


def _filters_strictly(interface: str) -> bool:
    """The kernel goes by the higher of the two values."""
    files = (IPV4_SETTINGS / name / "rp_filter" for name in ("all", interface))
    try:
        return max(int(file.read_text()) for file in files) == STRICT
    except OSError:
        return False


def check_proxy(links: LinkManager, report: Report) -> None:
    settings, environment = links.proxies, links.host.environment
    if settings.fault:
        cure = "correct that variable, or unset it"
        report(Finding(Verdict.WARN, "proxy", f"ignoring {settings.fault}", cure))
    if settings.proxy:
        outcome = f"{settings.proxy}, from {settings.variable or '--proxy'}"
        if settings.exceptions:
            outcome += f", except for no_proxy: {', '.join(settings.exceptions)}"
        report(Finding(Verdict.OK, "proxy", outcome))
    elif unread := next(filter(environment.get, ("http_proxy", "HTTP_PROXY")), None):
        outcome = f"ignoring {unread}, which is for plain HTTP: https_proxy would count"
        report(Finding(Verdict.SKIP, "proxy", outcome))


async def check_advertised(probe: Probe, report: Report, *, look_up: bool) -> None:
    try:
        texts = advertised_in_environment()
    except ValueError as error:
        cure = "correct that variable, or unset it: until then, `mobistream serve` won't start"
        report(Finding(Verdict.FAIL, "advertise", str(error), cure))
        return
    if texts:
        report(Finding(Verdict.OK, "advertise", f"{', '.join(texts)}, from MOBISTREAM_ADVERTISE"))
    if look_up:
        names = (each.host for each in map(Address.parse_local, texts) if each.host and not each.ip)
        checks = {name: Check(probe.deadline(LOOK_UP_TIME)) for name in names}
        await asyncio.gather(*(probe.resolve(*each, "advertise") for each in checks.items()))
        report_checks(list(checks.values()), report, one_works=False)
