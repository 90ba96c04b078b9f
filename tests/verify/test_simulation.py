"""A fixed range of the simulation's seeds, and checks on the simulation itself."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mobistream.peers.resumer import Resumer
from mobistream.protocol.checkpoints import Checkpoints
from mobistream.protocol.clock import PeerClock
from mobistream.protocol.mux_frames import MuxParser
from mobistream.reader import Reader, Writer
from mobistream.tasks import Timer
from mobistream.testing import Machine
from tests.verify.simulation.flows import FlowRun
from tests.verify.simulation.machines import Computer
from tests.verify.simulation.run import simulate

SEEDS, BATCH, FLOW_SEEDS = 500, 100, 100
A_WEEK = 24999


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_every_stream_finishes_exactly_or_fails_with_cause(first):
    for seed in range(first, first + BATCH):
        if simulate(seed).failures:
            pytest.fail(simulate(seed, with_log=True).report(), pytrace=False)


@pytest.mark.parametrize("first", range(0, FLOW_SEEDS, 50))
def test_every_datagram_is_fresh_or_dropped_and_counted(first):
    for seed in range(first, first + 50):
        if simulate(seed, kind=FlowRun).failures:
            pytest.fail(simulate(seed, with_log=True, kind=FlowRun).report(), pytrace=False)


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [
        (PeerClock, "lateness", lambda *_: 0.0),
        (Computer, "clock", lambda self: self.program.time()),
    ],
    ids=["no judging by the receiver", "a clock that stops in sleep"],
)
def test_a_planted_bug_that_lets_old_datagrams_in_is_noticed(monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)
    failures = (
        each for seed in range(FLOW_SEEDS) for each in simulate(seed, kind=FlowRun).failures
    )
    assert any("s old" in failure for failure in failures)


@pytest.mark.parametrize("seed", [15337, 28269])
def test_a_freeze_in_mid_handshake_is_not_taken_for_the_round_trip(seed):
    assert not simulate(seed).failures


def test_a_twins_answer_that_comes_after_the_session_has_ended_leaves_no_timer():
    assert not simulate(2460).failures


@pytest.mark.timeout(600)
def test_a_week_long_outage():
    result = simulate(A_WEEK)
    assert not result.failures, result.report()
    assert result.counts["work", "virtual seconds"] > 6 * 86400


@pytest.mark.parametrize("seed", range(18, 23))
def test_a_seed_replays_its_run_with_or_without_the_log(seed):
    first, second = simulate(seed, with_log=True), simulate(seed, with_log=True)
    assert first == second
    assert simulate(seed).counts == first.counts


@pytest.mark.parametrize("seed", [7, 20])  # the second is on real TLS
def test_a_seed_replays_its_run_in_another_process(seed):
    expected = simulate(seed, with_log=True).report() + "\n"
    for hash_seed in ("1", "2"):
        replay = subprocess.run(
            [sys.executable, "-m", "tests.verify.simulation", "--seed", str(seed)],
            env={**os.environ, "PYTHONHASHSEED": hash_seed},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
        )
        assert replay.stdout == expected, replay.stderr


def _ignore_repeats(checkpoints, position):
    checkpoints.incoming = checkpoints.received


async def _return_at_once(writer):
    pass


@pytest.mark.parametrize(
    ("owner", "name", "bug", "complaint"),
    [
        (Checkpoints, "on_seek", _ignore_repeats, "wrong bytes|without cause"),
        (Reader, "connection_lost", lambda self, _: self.feed_eof(), "end of file"),
        (Writer, "wait_closed", _return_at_once, "returned with"),
        (Resumer, "_on_records", lambda self: None, "unfinished"),
        (Machine, "is_dead", lambda *_: False, "unfinished"),
        (Timer, "cancel", lambda self: None, "has left, but not"),
        (MuxParser, "save", lambda self: (b"", 0, 0), "wrong bytes|without cause"),
    ],
    ids=[
        "repeated bytes",
        "false end of file",
        "early close",
        "deaf to news",
        "silent successor",
        "stray timer",
        "half a frame lost in a reload",
    ],
)
def test_a_planted_bug_is_noticed(monkeypatch, owner, name, bug, complaint):
    monkeypatch.setattr(owner, name, bug)
    failures = (failure for seed in range(SEEDS) for failure in simulate(seed).failures)
    assert any(words in failure for failure in failures for words in complaint.split("|"))
