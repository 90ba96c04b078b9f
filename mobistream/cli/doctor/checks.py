"""What all of `doctor`'s checks share: findings, time limits, and the usual cures."""

import asyncio
import dataclasses
import enum
import errno
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from mobistream.errors import describe
from mobistream.links.routes import Route
from mobistream.links.tls import ForeignCertificate, WrongKey
from mobistream.protocol.codec import ProtocolError, VersionMismatch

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
    error: Exception | None = None

    def ok(self, step: str, outcome: str) -> None:
        self.findings.append(Finding(Verdict.OK, step, outcome))

    def fail(self, step: str, where: object, cure: str) -> None:
        """Add a finding for `error`."""
        assert self.error
        cause = "no answer" if isinstance(self.error, TimeoutError) else describe(self.error)
        self.findings.append(Finding(Verdict.FAIL, step, f"{where}: {cause}", cure))

    async def run(self, work: Awaitable[T]) -> T | None:
        """Return the result of `work`. If it fails or times out, set `error` and return None."""
        try:
            async with asyncio.timeout_at(self.deadline):
                return await work
        except (OSError, ProtocolError) as error:
            self.error = error
            return None

    async def attempt(
        self, step: str, where: object, work: Awaitable[T], cure: Callable[[Exception], str]
    ) -> T | None:
        """Like `run`, and add a finding for a failure."""
        result = await self.run(work)
        if self.error:
            self.fail(step, where, cure(self.error))
        return result


def report_checks(checks: Sequence[Check], report: Report, *, one_works: bool) -> None:
    """If one of the alternatives works, the others' failures are only warnings."""
    for finding in dict.fromkeys(finding for check in checks for finding in check.findings):
        if one_works and finding.verdict is Verdict.FAIL:
            # Most routes are expected to fail, but a proxy was set in order to work.
            cure = finding.cure if finding.step == "proxy" else ""
            finding = dataclasses.replace(finding, verdict=Verdict.WARN, cure=cure)
        report(finding)


def label(route: Route) -> str:
    """The step already says whether it is a relay."""
    return str(dataclasses.replace(route, relay=None))


def cure_for_dial(error: Exception, program: str, route: Route | None = None) -> str:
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
        case ForeignCertificate() if route:
            return f"another TLS server answers: {_cure_for_front(route)}"
        case WrongKey():
            return "check the address, and compare the id with `mobistream id` on that machine"
        case VersionMismatch():
            return f"check that `{program}` is on that port, in the same version as here"
        case _:
            return f"something other than `{program}` answers: check the port, or a captive portal"


def _cure_for_front(route: Route) -> str:
    if route.named.ip:
        return "if a front shares that port, dial the host by the name that it routes, not by IP"
    return f"have its front pass {route.named.host} through, or check for a TLS-inspecting firewall"
