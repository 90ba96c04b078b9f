"""Checking that the peer speaks our protocol, and that it lets us in."""

import asyncio
import contextlib

from mobistream.cli.doctor.checks import (
    Check,
    Finding,
    Probe,
    Report,
    Verdict,
    cure_for_dial,
    report_checks,
)
from mobistream.cli.doctor.routes import PeerLinks, cure_for_refusal
from mobistream.links.link import Link
from mobistream.links.routes import Path
from mobistream.protocol import frames as f
from mobistream.protocol.codec import ProtocolError, printable
from mobistream.protocol.counters import MAX_WRAP
from mobistream.protocol.reasons import Loss, Reason

TIME_LIMIT = 2.5
TARGET_TIME = 0.5
PATIENCE_MS = 5000  # so that the peer soon forgets our stream even if it misses the abort


async def check_handshake(probe: Probe, ways: PeerLinks, service: str | None, say: Report) -> bool:
    deadline = probe.deadline(TIME_LIMIT + max((link.slowness for link in ways.links), default=0))
    trails: list[Check] = []
    answer = ending = None
    for link in ways.links:
        trails.append(trail := Check(deadline))
        where = link.remote or ("the relay" if link.path is Path.RELAY else "the line")
        reply = await trail.attempt("handshake", where, _greet(probe, link, service), _cure)
        if reply:
            answer = reply
            trail.ok("handshake", f"protocol version {f.VERSION}, by way of {where}")
            if isinstance(reply, f.ResumeOk):
                ending = await _hear_abort(link)
                await _abort(link, deadline)
            # Another of the peer's endpoints may serve the name.
            if isinstance(reply, f.ResumeOk) or reply.reason is not Reason.NO_SERVICE:
                break
    report_checks(trails, say)
    if answer is None:
        return False
    say(finding := _judge(answer, service, ways.declined, probe.id))
    if ending:
        loss = Loss(ending.reason, by_peer=True, detail=printable(ending.detail))
        cure = f"on the peer, start the program behind {service}, or correct the service's target"
        say(finding := Finding(Verdict.FAIL, "target", f"{service}: {loss}", cure))
    return finding.verdict is not Verdict.FAIL


async def _greet(probe: Probe, link: Link, service: str | None) -> f.ResumeOk | f.Refuse:
    """With no service, resume a stream that never was: the refusal bothers no application."""
    links = probe.links
    stream = links.host.token()
    standing = f.ResumeState(links.instance, 1, f.Checkpoint(0, 0, 0), 0, None, PATIENCE_MS, None)
    if service:
        link.send([f.Open(stream, service, MAX_WRAP, standing)])
    else:
        link.send([f.Resume(stream, "doctor", True, None, standing)])
    answer = await link.receive()
    if not isinstance(answer, f.ResumeOk | f.Refuse):
        raise ProtocolError(f"{type(answer).__name__} instead of an answer")
    return answer


async def _hear_abort(link: Link) -> f.Abort | None:
    """A stream is accepted before its target is tried. Data shows that the target is there."""
    with contextlib.suppress(OSError, ProtocolError):
        async with asyncio.timeout(TARGET_TIME + link.round_trip):
            while not isinstance(frame := await link.receive(), bytes | f.Eof):
                if isinstance(frame, f.Abort):
                    return frame
    return None


async def _abort(link: Link, deadline: float) -> None:
    """After a clean end, the application could take our silence for an empty upload."""
    closed = asyncio.Event()
    link.when_closed(lambda _: closed.set())
    if not link.error:
        link.send([f.Abort(Reason.ABORTED, "it was a check by `mobistream doctor`", 0)])
        link.finish()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await closed.wait()


def _judge(
    answer: f.ResumeOk | f.Refuse, service: str | None, declined: bool, own_id: str
) -> Finding:
    step = "allowed"
    if not service:
        if declined:  # an endpoint takes a relay from whoever may use any of its services
            outcome = "the peer allows our id none of its services"
            return Finding(Verdict.FAIL, step, outcome, cure_for_refusal(own_id))
        return Finding(Verdict.SKIP, step, "name a SERVICE to check this")
    if isinstance(answer, f.ResumeOk):
        return Finding(Verdict.OK, step, f"the peer accepted a stream to {service}")
    cures = {
        Reason.NOT_ALLOWED: cure_for_refusal(own_id),
        Reason.NO_SERVICE: f"check the name, or run `mobistream serve {service}=TARGET` there",
        Reason.BUSY: "end some of the peer's streams: `mobistream status` there lists them",
    }
    refusal = Loss(answer.reason, by_peer=True, detail=printable(answer.detail))
    cure = cures.get(answer.reason, "see the peer's log")
    return Finding(Verdict.FAIL, step, f"{service}: {refusal}", cure)


def _cure(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "the path is very slow, or drops large packets: try again, and check its MTU"
    return cure_for_dial(error, "mobistream serve")
