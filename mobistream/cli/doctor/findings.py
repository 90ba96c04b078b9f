"""What a check found, and the cures for the ways in which a dial fails."""

import asyncio
import dataclasses
import enum
import errno
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from mobistream.errors import describe
from mobistream.links.tls import WrongKey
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
    outcome: str  # may hold another machine's words
    cure: str = ""


Say = Callable[[Finding], None]


@dataclass
class Trail:
    """The findings along one way. Ways are tried at once, and told of one after another."""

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
        """The result of `work`. If it fails or is late, that is noted and the result is None."""
        try:
            async with asyncio.timeout_at(self.deadline):
                return await work
        except (OSError, ProtocolError) as error:
            cause = "no answer" if isinstance(error, TimeoutError) else describe(error)
            self.findings.append(Finding(Verdict.FAIL, step, f"{where}: {cause}", cure(error)))
            return None


def tell(alternatives: Sequence[Trail], say: Say) -> None:
    """If one way works, the failures of the others need no cure."""
    one_works = not all(trail.failed for trail in alternatives)
    for trail in alternatives:
        for finding in trail.findings:
            if one_works and finding.verdict is Verdict.FAIL:
                finding = dataclasses.replace(finding, verdict=Verdict.WARN, cure="")
            say(finding)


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
