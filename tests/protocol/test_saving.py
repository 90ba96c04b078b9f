"""Saving and restoring a session, its multiplexer and its streams at every step of a transfer."""

import itertools
import tracemalloc
from dataclasses import replace

import msgpack
import pytest

from mobistream.protocol import codec
from mobistream.protocol.codec import MAX_INT, values_of
from mobistream.protocol.mux_frames import WindowUpdate
from mobistream.protocol.reasons import Reason
from mobistream.protocol.session import Lifecycle
from mobistream.protocol.stream import StreamState
from mobistream.protocol.windows import Budget, Share, Window
from tests.protocol.pair import BUDGET, SHUTDOWN, payload
from tests.protocol.streams import FullPair, MuxPair, WatchedMux

SIDES = [("client",), ("server",), ("client", "server")]


def stored(saved):
    def plain(value):
        return b"".join(value.chunks) if isinstance(value, codec.Chunks) else values_of(value)

    return codec.decode(type(saved), msgpack.packb(saved, default=plain))


def reload(end):
    """Give it a new session, multiplexer and streams, which know only what was saved."""
    if end.session is None or end.state is Lifecycle.CLOSED:
        return
    (session, mux), needed = end.connection.save(end.now), end.session.needed
    parser, end.mux = end.mux.own_parser, WatchedMux(session.initiator, end.said)
    end.mux.own_parser = parser
    end.budget.left, end.share.held = BUDGET, 0
    end.start(session.wrap)
    end.session.restore(stored(session), end.now)
    end.session.needed = needed
    for stream in end.streams.values():
        window = Window.create(end.stream_window, end.max_stream_window, end.share, end.now)
        stream.state = StreamState.restore(stored(stream.state.save()), window)
    states = [stream.state for stream in end.streams.values() if not stream.state.over]
    end.connection.restore_streams(stored(mux), states, end.now)
    for link in end.pair.links:
        if end in link.open_at:
            link.close(end)
    end.pump()


def reloaded_at_each_step(begin, sides):
    """`begin` gives a pair, and a test for whether it has finished."""
    for steps in itertools.count():
        pair, is_finished = begin()
        left = itertools.count(steps, -1)
        pair.run_until(lambda: not next(left) or is_finished())  # noqa: B023
        if is_finished():
            assert steps > 10
            return
        for side in sides:
            reload(getattr(pair, side))
        pair.run_until(is_finished)
        yield pair


def small_pair():
    """Positions wrap every 41 bytes, and frames are cut into pieces."""
    return FullPair(wrap=41, window=20, max_window=40, stream_window=16, max_stream_window=64)


def two_way_transfers():
    pair = small_pair()
    pair.server.refusals["absent"] = Reason.NO_SERVICE
    pair.start()
    pair.refused = pair.client.open("absent")
    pair.client.open(), pair.client.open()

    def is_finished():
        if pair.server.session and not pair.server.streams:
            pair.server.open()
        streams = [s for end in pair.ends for s in end.streams.values() if s is not pair.refused]
        for seed, stream in enumerate(streams):
            if not stream.written:
                stream.write(payload(50, seed))
                stream.write_eof()
        return len(streams) == 6 and all(stream.state.over for stream in streams)

    return pair, is_finished


@pytest.mark.parametrize("sides", SIDES, ids="+".join)
def test_transfers_both_ways_are_exact_whichever_step_a_reload_follows(sides):
    for pair in reloaded_at_each_step(two_way_transfers, sides):
        assert pair.client.streams.pop(pair.refused.state.id).loss.reason is Reason.NO_SERVICE
        for stream in (stream for end in pair.ends for stream in end.streams.values()):
            assert stream.is_finished and stream.at_eof and stream.is_flushed
            assert stream.got == stream.far.written
        pair.client.close()
        pair.finish()


def test_transfers_are_exact_when_both_ends_reload_again_and_again():
    pair, is_finished = two_way_transfers()
    for end in itertools.islice(itertools.cycle(pair.ends), 1000):
        steps = itertools.count(pair.dice.randrange(12), -1)
        pair.run_until(lambda: is_finished() or not next(steps))  # noqa: B023
        reload(end)
        if is_finished():
            break
    assert is_finished() and pair.server.session.handshakes > 5
    assert all(stream.got == stream.far.written for stream in pair.server.streams.values())


@pytest.mark.parametrize("sides", SIDES, ids="+".join)
def test_a_draining_session_delivers_all_and_closes_whichever_step_a_reload_follows(sides):
    def begin():
        pair = small_pair().connect()
        for near, _ in [pair.stream() for _ in range(4)]:
            near.abort("a reason that needs several windows to pass")
        pair.client.drain()
        return pair, lambda: pair.server.state is Lifecycle.CLOSED

    for pair in reloaded_at_each_step(begin, sides):
        assert [far.loss.reason for far in pair.server.streams.values()] == 4 * [Reason.ABORTED]
        assert pair.server.loss.reason is SHUTDOWN.reason
        pair.finish()


def test_a_reload_does_not_renew_the_patience():
    pair = small_pair().connect()
    pair.outage()
    pair.run(pair.client.patience - 100)
    reload(pair.client)
    pair.run(99)
    assert pair.client.state is Lifecycle.OPEN
    pair.run(2)
    assert pair.client.loss.reason is Reason.PATIENCE


def test_reading_a_stream_that_was_lost_before_a_reload_takes_nothing_from_the_budget():
    pair = MuxPair(window=1 << 16, max_window=1 << 20)
    near, far = pair.stream()
    far.reading = False
    near.write(data := payload(1 << 16))
    pair.exchange()
    near.abort()
    pair.exchange()
    end = pair.server
    window = Window.create(end.stream_window, end.max_stream_window, end.share, end.now)
    far.state = StreamState.restore(stored(far.state.save()), window)
    far.resume_reading()
    assert (far.got, end.budget.left) == (data, BUDGET)


def test_a_stream_can_be_saved_however_much_credit_its_peer_has_given():
    pair = MuxPair()
    near, _ = pair.stream()
    pair.server.inject(*2 * [(near.state.number, WindowUpdate(0, MAX_INT))])
    assert stored(near.state.save()).credit == MAX_INT


@pytest.mark.parametrize("sides", SIDES, ids="+".join)
def test_a_cancelled_stream_stays_cancelled_whichever_step_a_reload_follows(sides):
    def given_up_in_an_outage():
        pair = FullPair.connected(room=16)
        (aborted, pair.far), (bystander, _) = pair.stream(), pair.stream()
        pair.client.diallable = pair.server.diallable = False
        aborted.write(payload(10))
        pair.unheard = pair.client.open()
        for stream in aborted, bystander, pair.unheard:
            stream.write(payload(50))
        pair.outage()
        aborted.abort()
        pair.unheard.abort()
        pair.heal()
        return pair, lambda: bystander.is_flushed and pair.far.loss

    for pair in reloaded_at_each_step(given_up_in_an_outage, sides):
        assert (pair.far.got, pair.far.loss.reason) == (b"", Reason.ABORTED)
        assert pair.unheard.far is None


def test_restoring_a_stream_makes_no_copy_of_its_unread_bytes():
    window, data = Window.create(1 << 20, 1 << 20, Share(Budget(BUDGET)), 0.0), bytes(1 << 20)
    saved = replace(StreamState(b"", "test", True, window).save(), unread=codec.Chunks((data,)))
    tracemalloc.start()
    stream = StreamState.restore(saved, window)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(data) / 10
    pieces = list(iter(lambda: stream.read(0.0, 1.0), b""))
    assert b"".join(pieces) == data
    assert {(type(piece), len(piece)) for piece in pieces} == {(bytes, codec.LARGE)}
