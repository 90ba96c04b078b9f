"""Checking that the peer speaks our protocol, and that it lets us in."""

import asyncio
import contextlib

from mobistream.cli.doctor.checks import (
    Check,
    Finding,
    Report,
    Verdict,
    cure_for_dial,
    report_checks,
)
from mobistream.cli.doctor.probe import Probe
from mobistream.cli.doctor.routes import PeerLinks
from mobistream.links.link import Link
from mobistream.links.routes import Path
from mobistream.protocol import frames as f
from mobistream.protocol import mux_frames as m
from mobistream.protocol.checkpoints import START
from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.reasons import Loss, Reason

TIME_LIMIT = 2.5
TARGET_TIME = 0.5
PATIENCE_MS = 5000  # so that the peer soon forgets our stream even if it misses our `close`


class _Conversation:
    """A session that is never resumed, and so needs none of the machinery."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._parser = m.MuxParser()
        self._frames: list[m.Control | bytes] = []

    async def open(self, token: bytes, service: str | None) -> m.Control | bytes:
        """Give the answer. Without a service, no application is bothered."""
        start = f.Start(token, f.MAX_WRAP, f.ResumeState(1, START, 0, PATIENCE_MS, None))
        request = [f.Seek(0), m.encode(1, m.Open(service, 1, token))] if service else []
        self._link.send([start, *request])
        if not isinstance(answer := await self._link.receive(), f.ResumeOk):
            raise ProtocolError(f"{type(answer).__name__} instead of an answer")
        return await self._next() if service else m.Accept(0)

    async def hear_reset(self) -> m.Reset | None:
        """A stream is accepted before its target is tried. Data shows that the target is there."""
        with contextlib.suppress(OSError, ProtocolError):
            async with asyncio.timeout(TARGET_TIME + self._link.round_trip):
                if isinstance(frame := await self._next(), m.Reset):
                    return frame
        return None

    async def close(self, deadline: float) -> None:
        """After a clean end, the application could take our silence for an empty upload."""
        closed = asyncio.Event()
        self._link.when_closed(lambda _: closed.set())
        if not self._link.error:
            self._link.send([f.Close(Reason.ABORTED, "it was a check by `mobistream doctor`")])
            self._link.finish()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await closed.wait()

    async def _next(self) -> m.Control | bytes:
        while not self._frames:
            if isinstance(data := await self._link.receive(), bytes):
                self._frames += (frame for _, frame in self._parser.feed(data))
        return self._frames.pop(0)


async def check_handshake(probe: Probe, ways: PeerLinks, service: str | None, say: Report) -> bool:
    deadline = probe.deadline(TIME_LIMIT + max((link.slowness for link in ways.links), default=0))
    trails: list[Check] = []
    answer = reset = None
    for link in ways.links:
        trails.append(trail := Check(deadline))
        where = link.remote or ("the relay" if link.path is Path.RELAY else "the line")
        conversation = _Conversation(link)
        opening = conversation.open(probe.links.host.token(), service)
        if reply := await trail.attempt("handshake", where, opening, _cure):
            answer = reply
            trail.ok("handshake", f"protocol version {f.VERSION}, by way of {where}")
            if service and isinstance(reply, m.Accept):
                reset = await conversation.hear_reset()
            await conversation.close(deadline)
            # Another of the peer's endpoints may serve the name.
            if not (isinstance(reply, m.Refuse) and reply.reason is Reason.NO_SERVICE):
                break
    report_checks(trails, say, one_works=answer is not None)
    if answer is None:
        return False
    say(finding := _judge(answer, service, ways.declined, probe.cure_for_refusal))
    if reset:
        loss = Loss.told(reset.reason, reset.detail)
        cure = f"on the peer, start the program behind {service}, or correct the service's target"
        say(finding := Finding(Verdict.FAIL, "target", f"{service}: {loss}", cure))
    return finding.verdict is not Verdict.FAIL


def _judge(
    answer: m.Control | bytes, service: str | None, declined: bool, to_allow: str
) -> Finding:
    step = "allowed"
    if not service:
        if declined:  # an endpoint takes a relay from whoever may use any of its services
            outcome = "the peer allows our id none of its services"
            return Finding(Verdict.FAIL, step, outcome, to_allow)
        return Finding(Verdict.SKIP, step, "name a SERVICE to check this")
    if not isinstance(answer, m.Refuse):
        return Finding(Verdict.OK, step, f"the peer accepted a stream to {service}")
    cures = {
        Reason.NOT_ALLOWED: to_allow,
        Reason.NO_SERVICE: f"check the name, or run `mobistream serve {service}=TARGET` there",
        Reason.BUSY: "end some of the peer's streams: `mobistream status` there lists them",
    }
    refusal = Loss.told(answer.reason, answer.detail)
    cure = cures.get(answer.reason, "see the peer's log")
    return Finding(Verdict.FAIL, step, f"{service}: {refusal}", cure)


def _cure(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "the path is very slow, or drops large packets: try again, and check its MTU"
    return cure_for_dial(error, "mobistream serve")
