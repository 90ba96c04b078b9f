from mobistream.protocol.windows import Budget, Window
from tests.protocol.pair import Pair, payload

ROUND_TRIP = 0.1


def run_laps(window, count, seconds_each):
    position = 0
    for lap in range(1, count + 1):
        position += window.size
        window.slide(position, lap * seconds_each, ROUND_TRIP)


def test_a_window_that_holds_the_stream_back_doubles_up_to_its_ceiling():
    window = Window(100, 500, Budget(10_000))
    run_laps(window, 2, 3 * ROUND_TRIP)
    assert window.size == 400
    window.slide(1000, 9 * ROUND_TRIP, ROUND_TRIP)
    assert (window.size, window.budget.left) == (500, 9600)


def test_a_window_that_passes_as_fast_as_checkpoints_allow_quadruples():
    window = Window(100, 5000, Budget(10_000))
    run_laps(window, 2, 2 * ROUND_TRIP)
    assert window.size == 1600


def test_a_window_that_passes_slowly_stays_small():
    window = Window(100, 500, Budget(10_000))
    run_laps(window, 10, 5 * ROUND_TRIP)
    assert window.size == 100


def test_windows_share_one_budget_and_repay_it_once():
    budget = Budget(150)
    first, second = Window(100, 500, budget), Window(100, 500, budget)
    run_laps(first, 1, 3 * ROUND_TRIP)
    run_laps(second, 5, ROUND_TRIP)
    assert (first.size, second.size, budget.left) == (200, 150, 0)
    first.repay()
    first.slide(1000, 4 * ROUND_TRIP, ROUND_TRIP)
    first.repay()
    assert (first.size, budget.left) == (200, 100)


def test_windows_grow_to_fill_a_long_path_and_not_much_further():
    rate, size = 100_000, 1_000_000
    pair = Pair.connected(wrap=1 << 32, window=1000, max_window=size, delay=0.05, rate=rate)
    pair.client.write(payload(size))
    pair.deliver(within=1.25 * size / rate)
    in_flight = rate * 2 * pair.delay
    assert pair.client.session.outbox.window.size <= 8 * in_flight
    assert pair.server.session.inbox.window.size <= 8 * in_flight
