"""Seeded runs of writes, reads and faults. Then the network heals, and the stream must end well."""

import random

import pytest

from mobistream.protocol.lifecycle import State
from mobistream.protocol.reasons import Reason
from tests.protocol.pair import BUDGET, End, Pair

SEEDS = range(150)


def write(pair, end, dice):
    if not end.session.outbox.ended:
        end.write(dice.randbytes(dice.randint(1, 2 * pair.window)))


def read(pair, end, dice):
    end.reading = dice.random() < 0.6
    end.read()


def cut(pair, end, dice):
    dice.choice(pair.links[-2:]).cut(noticed_by=dice.choice([[], [end], pair.ends]))


def cut_soon(pair, end, dice):
    end.cut_at = end.carried + dice.randint(1, 120)


def hold(pair, end, dice):
    wire = dice.choice(pair.links[-2:]).out_of(end)
    if not wire.held:
        wire.hold()
        pair.at(pair.now + dice.choice([0.02, 0.1, 2]), wire.release)


def dial(pair, end, dice):
    if end.state is not State.CLOSED:
        end.dial()


def cross(pair, end, dice):
    dial(pair, end, dice)
    dial(pair, end.other, dice)


def hide(pair, end, dice):
    end.diallable = not end.diallable


def probe(pair, end, dice):
    end.probe()


def flush(pair, end, dice):
    end.flush()


ACTIONS = [write] * 6 + [read] * 2 + [cut, cut_soon, hold, dial, cross, hide, probe, flush]


def storm(seed, endings):
    dice = random.Random(seed)
    window = dice.choice([1, 2, 5, 16])
    pair = Pair.connected(
        wrap=window + dice.choice([2, 2, 3, 40]),
        window=window,
        max_window=dice.choice([window, 1000]),
        rate=dice.choice([2e4, 1e9]),
        room=dice.choice([3, 1000]),
    )
    for end in pair.ends:
        pair.at(pair.now + dice.uniform(0, 3), lambda end=end: dice.choice(endings)(end))
    for _ in range(60):
        dice.choice(ACTIONS)(pair, dice.choice(pair.ends), dice)
        pair.run(dice.choice([0, 0, 0.004, 0.01, 0.03, 0.2]))
    reachable = dice.choice(pair.ends)
    for end in pair.ends:
        end.diallable = end is reachable
        end.resume_reading()
    pair.run_until(lambda: all(end.session.over for end in pair.ends), within=600)
    pair.heal()  # an end that has closed dials no more, even if its last word was lost
    pair.finish()
    return pair


@pytest.mark.parametrize("seed", SEEDS)
def test_every_byte_arrives_once_and_in_order(seed):
    storm(seed, [End.write_eof]).assert_complete()


@pytest.mark.parametrize("seed", SEEDS)
def test_closing_and_aborting_at_any_moment_ends_both_ends_truthfully(seed):
    pair = storm(seed, [End.write_eof, End.close, End.close, End.abort])
    for end in pair.ends:
        assert end.loss is None or end.loss.reason is Reason.ABORTED
        assert end.budget.left == BUDGET
        if end.loss is None:
            stopped_at = end.other.session.inbox.stopped_at
            held = len(end.written) if stopped_at is None else stopped_at
            assert end.session.outbox.delivered == held
