"""What all of `doctor`'s checks share: findings, time limits, dialling, and the usual cures."""

import asyncio
import contextlib
import dataclasses
import enum
import errno
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from mobistream.errors import describe
from mobistream.identity import Identity
from mobistream.links.host import Host
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.tls import WrongKey
from mobistream.protocol.addresses import MAX_CANDIDATES, Address
from mobistream.protocol.codec import ProtocolError, VersionMismatch
from mobistream.serial.lines import Lines

T = TypeVar("T")


class Verdict(enum.StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"
    SKIP = "skip"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    step: str
    outcome: str  # may contain text from another machine
    cure: str = ""


Report = Callable[[Finding], None]


@dataclass
class Check:
    """The findings for one address or route. Checks run in parallel, and are reported in order."""

    deadline: float
    findings: list[Finding] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return any(finding.verdict is Verdict.FAIL for finding in self.findings)

    def ok(self, step: str, outcome: str) -> None:
        self.findings.append(Finding(Verdict.OK, step, outcome))

    async def attempt(
        self, step: str, where: object, work: Awaitable[T], cure: Callable[[Exception], str]
    ) -> T | None:
        """Return the result of `work`. If it fails or times out, add a finding and return None."""
        try:
            async with asyncio.timeout_at(self.deadline):
                return await work
        except (OSError, ProtocolError) as error:
            cause = "no answer" if isinstance(error, TimeoutError) else describe(error)
            self.findings.append(Finding(Verdict.FAIL, step, f"{where}: {cause}", cure(error)))
            return None


class Probe:
    """Dials as an endpoint does, but neither listens nor publishes, so it leaves no trace."""

    def __init__(self, host: Host, identity: Identity) -> None:
        self.id = identity.id
        self.host = host
        self.links = LinkManager(host, identity)
        self.lines = Lines(self.links)
        self._cleanup = contextlib.ExitStack()

    def deadline(self, seconds: float) -> float:
        return asyncio.get_running_loop().time() + seconds

    def own(self, link: Link) -> Link:
        """Drop `link` when the probe closes."""
        self._cleanup.callback(link.drop)
        return link

    async def resolve(self, address: Address, check: Check, step: str) -> list[Address]:
        if address.ip:
            return [address]
        cure = "check the name's spelling, and this machine's DNS"
        look_up = self.host.resolve(address.host)
        found = await check.attempt(step, address.host, look_up, lambda _: cure)
        if ips := (found or [])[:MAX_CANDIDATES]:
            check.ok(step, f"{address.host} is {', '.join(ips)}")
        return [Address(ip, address.port) for ip in ips]

    async def aclose(self) -> None:
        self._cleanup.close()
        await self.links.aclose()
        await self.lines.aclose()


def report_checks(alternatives: Sequence[Check], report: Report) -> None:
    """If one of the alternatives works, the others' failures are only warnings."""
    one_works = not all(check.failed for check in alternatives)
    for check in alternatives:
        for finding in check.findings:
            if one_works and finding.verdict is Verdict.FAIL:
                finding = dataclasses.replace(finding, verdict=Verdict.WARN, cure="")
            report(finding)


def cure_for_dial(error: Exception, program: str) -> str:
    """`program` is what should have answered."""
    match error:
        case TimeoutError():
            return "check that the machine is up, and that no firewall or NAT blocks the TCP port"
        case OSError(errno=errno.ECONNREFUSED):
            return f"nothing listens there: start `{program}`, or correct the port"
        case OSError(errno=errno.ENETUNREACH | errno.EHOSTUNREACH | errno.EADDRNOTAVAIL):
            return "there is no route: check the address, and this machine's network or VPN"
        case OSError(errno=errno.EACCES | errno.EPERM):
            return "this machine's firewall or sandbox forbids the connection"
        case WrongKey():
            return "check the address, and compare the id with `mobistream id` on that machine"
        case VersionMismatch():
            return f"check that `{program}` is on that port, in the same version as here"
        case _:
            return f"something other than `{program}` answers: check the port, or a captive portal"
