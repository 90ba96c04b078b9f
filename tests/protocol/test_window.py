"""Windows grow to what the path needs, within a budget that they give back."""

import pytest

from mobistream.protocol import mux_frames as m
from mobistream.protocol.stream import FIRST_CREDIT
from mobistream.protocol.windows import Budget, Share, Window
from tests.protocol.pair import BUDGET, Pair, payload
from tests.protocol.streams import FullPair, MuxPair

ROUND_TRIP = 0.1
MIB = 1 << 20


class Flow:
    """A window, and whatever passes through it."""

    def __init__(self, share=None, ceiling=5000):
        self.window = Window.create(100, ceiling, share or Share(Budget(100_000)), now=0)
        self._position = self._now = 0

    def laps(self, count, round_trips):
        """Give the size after `count` windows have passed, each in that many round trips."""
        for _ in range(count):
            self.advance(self.window.size, round_trips)
        return self.window.size

    def advance(self, count, round_trips):
        self._position += count
        self._now += round_trips * ROUND_TRIP
        self.window.slide(self._position, self._now, ROUND_TRIP)


def test_a_window_that_holds_the_flow_back_doubles_up_to_its_ceiling():
    flow = Flow(Share(budget := Budget(10_000)), ceiling=500)
    assert [flow.laps(1, 3) for _ in range(4)] == [200, 400, 500, 500]
    assert budget.left == 9600


def test_a_window_that_passes_as_fast_as_checkpoints_allow_quadruples():
    assert Flow().laps(2, 2) == 1600


def test_a_window_that_passes_slowly_stays_small():
    assert Flow().laps(10, 5) == 100


def test_a_window_far_larger_than_its_flow_halves_without_moving_its_far_edge_back():
    flow = Flow()
    flow.laps(2, 2)
    assert flow.laps(1, 20) == 1600
    flow.advance(300, 20)
    assert flow.window.size == 1300
    assert flow.laps(20, 20) == 100 and flow.window.share.held == 0


def test_one_peer_gets_half_of_the_budget_however_many_windows_it_has():
    share = Share(budget := Budget(4000))
    for flow in [Flow(share) for _ in range(5)]:
        flow.laps(10, 2)
    assert (share.held, budget.left) == (2000, 2000)


def test_busy_peers_end_up_with_equal_shares_and_leave_one_for_a_newcomer():
    budget = Budget(4000)
    flows = [Flow(Share(budget)) for _ in range(3)]
    flows[0].laps(10, 2)
    for flow in flows * 20:
        flow.laps(1, 2)
    held = [flow.window.share.held for flow in flows]
    assert [*held, budget.left] == pytest.approx([1000] * 4, abs=5)


def test_a_closed_window_repays_once_and_grows_no_more():
    flow = Flow(Share(budget := Budget(10_000)))
    flow.laps(2, 2)
    for _ in range(2):
        flow.window.close()
        assert (flow.laps(3, 1), budget.left) == (100, 10_000)


def test_an_idle_session_gives_back_all_but_what_it_keeps():
    pair = Pair.connected(wrap=10_000, window=100, max_window=5000)
    client = pair.client
    client.write(payload(50_000))
    pair.settle()
    pair.link.hold()
    client.write(payload(700))
    pair.outage()
    pair.run(10)
    assert client.budget.left == BUDGET - 600
    pair.heal()
    pair.settle()
    pair.run(10)
    assert client.budget.left == BUDGET


@pytest.fixture
def pair():
    """Stream 1's window at the server has grown to its ceiling."""
    pair = MuxPair(max_window=MIB)
    pair.near, pair.far = pair.stream()
    pair.near.write(payload(2 * MIB))
    pair.exchange()
    assert pair.server.share.held == MIB - FIRST_CREDIT
    return pair


def test_an_idle_stream_releases_its_credit_and_can_grow_again(pair):
    pair.server.mux.acknowledge()
    pair.exchange()
    pair.wait(5)
    assert pair.client.controls(m.Release) == [m.Release(MIB - FIRST_CREDIT)]
    assert (pair.server.share.held, pair.client.mux_deadline) == (0, float("inf"))
    pair.near.write(payload(2 * MIB))
    pair.exchange()
    assert pair.far.got == pair.near.written and pair.server.share.held


def test_a_stream_that_waits_for_the_pipe_keeps_its_credit(pair):
    pair.near.write(b"x")
    pair.wait(60, exchange=False)
    pair.client.send()
    assert pair.client.controls(m.Release) == []


def test_a_stream_that_writes_before_its_release_has_left_still_gets_through(pair):
    pair.wait(60, exchange=False)
    pair.near.write(payload(2 * MIB))
    pair.exchange()
    assert pair.far.got == pair.near.written


def test_unread_bytes_stay_charged_until_they_are_read(pair):
    pair.far.reading = False
    pair.near.write(payload(MIB // 2))
    pair.exchange()
    pair.wait(5)
    assert pair.far.state.window.size >= MIB // 2
    pair.far.resume_reading()
    pair.exchange()
    pair.wait(5)
    assert pair.server.share.held == 0


@pytest.mark.parametrize("size", [MIB // 2, MIB])
def test_a_half_closed_stream_gives_back_its_window_as_the_last_bytes_are_read(pair, size):
    pair.far.reading = False
    pair.server.mux.acknowledge()
    pair.near.write(payload(size))
    pair.near.write_eof()
    pair.exchange()
    pair.wait(5)
    assert pair.far.state.window.size == size
    pair.far.resume_reading()
    assert pair.server.share.held == 0


def test_a_stream_that_stops_reading_gives_back_its_window_at_once(pair):
    pair.far.stop()
    assert pair.server.share.held == 0


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_a_stream_that_ends_gives_back_its_window(pair, ending):
    getattr(pair.near, ending)()
    pair.exchange()
    assert pair.server.budget.left == BUDGET


RATE = 1_000_000


def long_path(delay):
    options = {"max_window": 32 * MIB, "max_stream_window": 32 * MIB, "room": 4000}
    pair = FullPair.connected(delay=delay, rate=RATE, **options)
    near, far = pair.stream()
    near.write(bytes(8 * RATE))
    return pair, far


def rate_over(pair, far, seconds):
    before = len(far.got)
    pair.run(seconds)
    return (len(far.got) - before) / seconds


def test_windows_grow_to_fill_a_long_path_and_not_much_further():
    pair, far = long_path(delay=0.05)
    pair.run(1)
    assert rate_over(pair, far, 2) > 0.95 * RATE
    in_flight = RATE * 2 * pair.delay
    assert far.state.window.size <= 8 * in_flight
    assert pair.client.window.size <= 8 * 2 * in_flight  # a checkpoint may wait for the last one


def test_windows_grow_again_when_the_round_trip_rises():
    pair, far = long_path(delay=0.01)
    pair.run(1)
    pair.delay = 0.15
    pair.run(3)
    assert rate_over(pair, far, 2) > 0.95 * RATE


def test_all_is_repaid_soon_after_streams_go_idle():
    pair = FullPair.connected(max_window=MIB, max_stream_window=MIB)
    streams = [pair.stream() for _ in range(4)]
    for _, far in streams:
        far.write(payload(200_000))
    pair.run_until(lambda: all(far.is_flushed for _, far in streams))
    assert all(end.share.held for end in pair.ends)
    pair.run(5)
    assert [end.budget.left for end in pair.ends] == [BUDGET, BUDGET]
