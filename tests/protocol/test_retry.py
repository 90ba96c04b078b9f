import pytest

from mobistream.protocol.rates import QUICK_DELAY, QUICK_PERIOD, SLOW_DELAY, URGENT_DELAY, Backoff


def delays(retry, start, end, *, urgent=False, jitter=0.0):
    """The gaps between the rounds from `start` to `end`."""
    now, gaps = start, []
    while now < end:
        retry.schedule(now, urgent=urgent, jitter=jitter)
        gaps.append(retry.due - now)
        now = retry.due
    return gaps


def test_the_first_round_is_due_at_once_and_the_first_minute_is_quick():
    retry = Backoff()
    assert retry.due <= 0
    gaps = delays(retry, 0, QUICK_PERIOD)
    assert gaps[:6] == pytest.approx([0.05, 0.1, 0.2, 0.4, 0.8, 1])
    assert max(gaps) == pytest.approx(QUICK_DELAY)


@pytest.mark.parametrize(("urgent", "longest"), [(False, SLOW_DELAY), (True, URGENT_DELAY)])
def test_a_long_outage_slows_retries_less_while_writes_wait(urgent, longest):
    gaps = delays(Backoff(), 0, 3600, urgent=urgent)
    assert gaps[-1] == pytest.approx(longest) == max(gaps)


def test_jitter_takes_off_up_to_half():
    assert delays(Backoff(), 0, 3600, jitter=1)[-1] == pytest.approx(SLOW_DELAY / 2)


def test_a_write_makes_retries_quick_again_but_never_puts_one_off():
    retry = Backoff()
    delays(retry, 0, 3600)
    retry.reset(3600)
    retry.reset(3600.5)
    assert retry.due == 3600 + QUICK_DELAY
    assert max(delays(retry, retry.due, 3650)) == pytest.approx(QUICK_DELAY)
