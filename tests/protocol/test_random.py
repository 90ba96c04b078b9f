"""Seeded runs of streams and faults. Then the network heals, and every stream must end well."""

import random

import pytest

from mobistream.protocol.frames import MAX_WRAP
from mobistream.protocol.reasons import Reason
from mobistream.protocol.session import Lifecycle
from tests.protocol.pair import BUDGET, Pair
from tests.protocol.streams import FullPair, Stream

SEEDS = range(100)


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
    if end.state is not Lifecycle.CLOSED:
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


FAULTS = [cut, cut_soon, hold, dial, cross, hide, probe, flush]


def storm(pair, dice, actions):
    for _ in range(60):
        dice.choice(dice.choice([FAULTS, actions]))(pair, dice.choice(pair.ends), dice)
        pair.run(dice.choice([0, 0, 0.004, 0.01, 0.03, 0.2]))
    reachable = dice.choice(pair.ends)
    for end in pair.ends:
        end.diallable = end is reachable


def path(dice):
    return {"rate": dice.choice([2e4, 1e9]), "room": dice.choice([3, 1000])}


def write_to_session(pair, end, dice):
    end.write(dice.randbytes(dice.randint(1, 2 * pair.window)), lazily=dice.random() < 0.2)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_session_delivers_every_byte_once_and_in_order(seed):
    dice = random.Random(seed)
    window = dice.choice([2, 5, 16])
    wrap, max_window = window + dice.choice([1, 1, 2, 40]), dice.choice([window, 1000])
    pair = Pair.connected(wrap=wrap, window=window, max_window=max_window, **path(dice))
    storm(pair, dice, [write_to_session])
    pair.settle(within=600)
    assert [end.loss for end in pair.ends] == [None, None]


def open_stream(pair, end, dice):
    end.open(dice.choice(["test"] * 5 + ["none"]))


def on_a_stream(action):
    def act(pair, end, dice):
        if end.streams:
            action(dice.choice(list(end.streams.values())), dice)

    return act


@on_a_stream
def write(stream, dice):
    if not stream.state.ending:
        stream.write(dice.randbytes(dice.choice([1, 5, 60])))


@on_a_stream
def stall(stream, dice):
    stream.resume_reading()
    stream.reading = dice.random() < 0.5


def streams_through_a_storm(seed, endings):
    dice = random.Random(seed)
    pair = FullPair.connected(
        wrap=dice.choice([9, 100, MAX_WRAP]),
        window=dice.choice([8, 1000]),
        max_window=10_000,
        stream_window=dice.choice([1, 16, 1000]),
        max_stream_window=1000,
        **path(dice),
    )
    for end in pair.ends:
        end.refusals = {"none": Reason.NO_SERVICE}
    ending = on_a_stream(lambda stream, dice: dice.choice(endings)(stream))
    storm(pair, dice, [open_stream, open_stream, stall, ending, *[write] * 5])
    for near in [each for end in pair.ends for each in end.streams.values() if each.state.opener]:
        pair.run_until(lambda near=near: near.far or near.loss, within=600)
    pair.run(60)
    streams = [stream for end in pair.ends for stream in end.streams.values()]
    for stream in streams:
        stream.resume_reading()
    # Rule 13, before an end of file would acknowledge everything anyway.
    pair.run_until(lambda: all(s.is_flushed or s.state.abandoned for s in streams), within=600)
    for stream in streams:
        stream.write_eof()
    pair.run_until(lambda: all(stream.state.over for stream in streams), within=600)
    pair.run(60)
    assert [(end.loss, end.budget.left) for end in pair.ends] == [(None, BUDGET)] * 2
    return [stream for stream in streams if stream.state.service == "test"]


@pytest.mark.parametrize("seed", SEEDS)
def test_streams_deliver_every_byte_once_and_in_order(seed):
    for stream in streams_through_a_storm(seed, [Stream.write_eof]):
        assert stream.is_finished and stream.is_flushed
        assert stream.got == stream.far.written and stream.at_eof


@pytest.mark.parametrize("seed", SEEDS)
def test_closing_and_aborting_at_any_moment_ends_both_ends_truthfully(seed):
    endings = [Stream.write_eof, Stream.close, Stream.close, Stream.abort]
    for stream in streams_through_a_storm(seed, endings):
        if stream.loss:
            assert stream.loss.reason is Reason.ABORTED
        else:
            assert stream.state.delivered == stream.far.state.stopped_at
