"""One run: streams and faults, then a calm in which every stream must finish, then leaving."""

import asyncio
import contextlib
import gc
import logging
import math
import random
import traceback
from collections import Counter, defaultdict
from dataclasses import dataclass
from unittest import mock

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from mobistream import Identity, Settings, log
from mobistream.protocol.stream import StreamState
from mobistream.testing import Network
from tests.internals import IDLE_TIMEOUT
from tests.verify.simulation import application, faults, verdict
from tests.verify.simulation.loop import PROGRAM, Loop, Stuck
from tests.verify.simulation.nodes import EndpointNode, NameserverNode
from tests.verify.simulation.plain_tls import in_place_of_tls
from tests.verify.simulation.scenario import HOUR, MOST_STREAMS, WEEK, Place, pick_scenario

IDENTITIES = [Identity(Ed25519PrivateKey.from_private_bytes(bytes([n] * 32))) for n in range(4)]
# An abandoned end with more patience than this is not waited for, except after a long outage.
WORTH_WAITING = 40


@dataclass(frozen=True)
class Result:
    seed: int
    failures: list[str]
    story: list[str]
    counts: Counter

    def report(self):
        verdict = "fails" if self.failures else "passes"
        replay = f"Replay it with: python -m tests.verify.simulation --seed {self.seed}"
        return "\n".join([*self.story, "", f"Seed {self.seed} {verdict}.", *self.failures, replay])


def simulate(seed, *, with_log=False, kind=None):
    """`with_log` adds the library's own log to the story, and changes nothing else."""
    run = (kind or Run)(seed)
    with contextlib.ExitStack() as stack:
        if not run.scenario.real_tls:
            stack.enter_context(in_place_of_tls())
        stack.enter_context(_counting_retries(run))
        if with_log:
            stack.enter_context(_logging_to(run))
        try:
            run.loop.run(run.main())
        except Stuck as error:
            run.fail(str(error))
    result = Result(seed, list(run.failures), list(run.story), run.counts)
    del run
    if result.failures:  # it may have left tasks, whose clean-up must not land in a later run
        with mock.patch("sys.unraisablehook"):
            gc.collect()
    return result


class Run:
    node_kind = EndpointNode

    def __init__(self, seed):
        self.dice = random.Random(f"simulation {seed}")
        self.scenario = scenario = pick_scenario(seed, self.dice)
        self.network = Network(round_trip=scenario.round_trip, rate=scenario.rate, seed=seed)
        self.loop = Loop(self._on_loop_error)
        self.story, self.failures, self.counts = scenario.describe(), [], Counter()
        self.ends, self.ends_by_id = [], defaultdict(list)
        self.revocations = []
        self.most_lag = 0.0
        self.troubles = []  # when each fault began and ended, and at which node
        self.left_waiting = []
        self.flowing = asyncio.Event()  # a stream has opened
        self._awaited = {}

    @property
    def lives(self):
        return [life for node in self.endpoints for life in node.lives]

    async def main(self):
        self._populate()
        await self._wave()
        for _ in range(1, self.scenario.waves):
            await self._race_an_idle_close()
            await self._wave()
        if self.dice.random() < 0.15 and not self.left_waiting:
            await asyncio.sleep(IDLE_TIMEOUT + self.time_to_finish())
            verdict.judge_rest(self)
        for node in self.nodes:
            self.tell(f"{node.life.name} leaves")
            await node.stop("leave")
        verdict.judge(self)
        self._count()

    def _populate(self):
        scenario = self.scenario
        identities = [*IDENTITIES[:2], IDENTITIES[0 if scenario.twins else 2]]
        self.endpoints = [
            self.node_kind(self, *each) for each in zip(scenario.places, identities, strict=False)
        ]
        place = Place("ns", nat=False, fixed=True, listen=None, settings=Settings())
        self.nameserver = scenario.nameserver and NameserverNode(self, place, IDENTITIES[-1])
        self.nodes = [*self.endpoints, *filter(None, [self.nameserver])]
        for node in reversed(self.nodes):
            node.start()

    async def _wave(self):
        scenario, dice = self.scenario, self.dice
        self.flowing.clear()
        chaos = [self._open_some() for _ in range(dice.randint(1, MOST_STREAMS // 3 - 1))]
        chaos += [faults.strike(self) for _ in range(dice.choice([0, 1, 2, 3, 4, 5, 6, 8, 12]))]
        if scenario.long_outage:
            chaos.append(faults.strike(self, long=True))
        if scenario.reloads:
            chaos += [faults.strike(self, faults.RELOADS) for _ in range(dice.choice([0, 1, 2, 4]))]
        await asyncio.gather(*chaos)
        self.tell("the faults have stopped")
        if dice.random() < 0.3:
            await self._open_some()
        await self._settle()

    async def _open_some(self):
        """Up to three between two nodes, from either end, at once or nearly so."""
        dice = self.dice
        await asyncio.sleep(dice.uniform(0, self.scenario.span) * dice.random())
        if self.nameserver:
            one = dice.choice(self.endpoints)
            other = dice.choice([n for n in self.endpoints if n.identity is not one.identity])
        else:
            one, other = dice.choice(self.endpoints[1:]), self.endpoints[0]
        for _ in range(dice.randint(1, 3)):
            self._open_between(one, other)
            if dice.random() < 0.3:
                await asyncio.sleep(dice.uniform(0, 3 * self.scenario.round_trip))

    def _open_between(self, one, other):
        if self.nameserver and self.dice.random() < 0.5:
            one, other = other, one
        one.open_to(other)

    async def _race_an_idle_close(self):
        """Open streams around the moment when the last session that was used has been idle."""
        finished = [end for end in self.ends if end.opening and end.peer and end.over_at]
        if last := max(finished, key=lambda end: end.over_at, default=None):
            round_trip = self.scenario.round_trip
            # Long timers ring at the next eighth of a second.
            closes_at = math.ceil(8 * (last.over_at + IDLE_TIMEOUT)) / 8
            await asyncio.sleep(closes_at - self.loop.now + round_trip * self.dice.uniform(-1, 0.5))
            if self.dice.random() < 0.3:  # so that the close goes unheard
                await faults.one_sided_reset(last.peer_life.node, 0)
                self.troubles.append((self.loop.now, self.loop.now, last.peer_life.node))
            self._open_between(last.life.node, last.peer_life.node)

    async def _settle(self):
        calm_since, limit, gap = self.loop.now, self.time_to_finish(), self.scenario.span / 8
        while unfinished := self._unfinished():
            if self.loop.now - calm_since > limit + max(unfinished.values()):
                self.fail(f"unfinished after {limit:.0f} s of calm: {', '.join(unfinished)}")
                break
            await asyncio.sleep(gap + (self.loop.now - calm_since) / 8)
        self.left_waiting = [end for end in self.ends if not end.done]

    def _unfinished(self):
        """What has yet to finish, and how much patience each may use up first."""
        waiting = {
            f"{node.life.name}'s opening to {opening.target.name}": 0
            for node in self.endpoints
            for opening in node.life.openings
            if opening.ended_at is None
        }
        for end in self.ends:
            if end.done and end.state.over:
                continue
            if not verdict.is_abandoned(end):
                waiting[end.name] = 0
            elif end.patience <= WORTH_WAITING or self.scenario.long_outage == HOUR:
                waiting[end.name] = end.patience
        return waiting

    def _count(self):
        scenario, counts = self.scenario, self.counts
        counts["seeds", "on real TLS"] += scenario.real_tls
        counts["seeds", "without a nameserver"] += not scenario.nameserver
        counts["seeds", "with a relay"] += scenario.relay
        counts["seeds", "with an outage of about an hour"] += scenario.long_outage == HOUR
        counts["seeds", "with an outage of about a week"] += scenario.long_outage == WEEK
        counts["seeds", "with two machines that hold one identity"] += scenario.twins
        counts["work", "bytes read and compared"] += sum(end.read for end in self.ends)
        sessions = defaultdict(list)
        for end in self.ends:
            if not end.opening:
                sessions[end.stream.driver.id].append(end)
        for ends in sessions.values():
            counts["work", "sessions"] += 1
            counts["work", "sessions with several streams"] += len(ends) > 1
            counts["work", "sessions opened on from both ends"] += len({e.life for e in ends}) > 1
            counts["work", "resumes"] += ends[0].stream.driver.session.handshakes - 1
        counts["work", "callbacks"] += self.loop.steps
        counts["work", "virtual seconds"] += round(self.loop.now)

    # For the parts

    def time_to_finish(self):
        """A bound on finding the peer again, sitting out the pauses, and sending everything."""
        scenario = self.scenario
        streams = max(sum(not end.done for end in self.ends) / 2, 1)
        # Each piece of data has a header, and an acknowledgement.
        windows = 2 * application.MOST_WINDOWS * (1 + 20 / scenario.smallest_window)
        sending = windows * 4 * scenario.round_trip
        sending += 8 * application.MOST_SECONDS if scenario.rate else 0
        waiting = scenario.recovery(self.loop.now) + 8 * scenario.span + scenario.queueing
        return waiting + streams * sending

    def next(self, event):
        """A future for the next "dial" or "open"."""
        if event not in self._awaited:
            self._awaited[event] = self.loop.create_future()
        return self._awaited[event]

    def happened(self, event):
        self.counts["work", f"{event}s"] += 1
        if future := self._awaited.pop(event, None):
            future.set_result(None)

    def start(self, work, program):
        def finished(task):
            error = None if task.cancelled() else task.exception()
            if error:
                self._on_loop_error({"message": f"{program.name} raised", "exception": error})

        task = program.start(work)
        task.add_done_callback(finished)
        return task

    def tell(self, text):
        self.story.append(f"{self.loop.now:12.4f}  {text}")

    def fail(self, text):
        self.tell(f"FAILURE: {text}")
        if text not in self.failures:
            self.failures.append(text)

    def _on_loop_error(self, context):
        error = context.get("exception")
        if not isinstance(error, application.HandlerBug):
            trace = "".join(traceback.format_exception(error)) if error else ""
            self.fail(f"an error reached the event loop: {context['message']}\n{trace}")


def _counting_retries(run):
    def counted(state):
        run.tell(f"    {state.id.hex()[:4]} is opened again, as {state.loss}")
        run.counts["retry", f"{state.loss.reason}, with{'' if state.sent else 'out'} data"] += 1
        rewind(state)

    rewind = StreamState.rewind
    return mock.patch.object(StreamState, "rewind", counted)


@contextlib.contextmanager
def _logging_to(run):
    handler, level = logging.Handler(), log.logger.level
    handler.emit = lambda record: run.tell(f"    {PROGRAM.get().name} logs: {record.msg}")
    log.logger.addHandler(handler)
    log.logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        log.logger.removeHandler(handler)
        log.logger.setLevel(level)
