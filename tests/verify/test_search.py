"""Every run of two real sessions or multiplexers, within bounds, is safe and finishes."""

import pytest

from mobistream.protocol import mux_frames
from mobistream.protocol.session import Lifecycle
from tests.verify.search.command import run_search
from tests.verify.search.scenarios import SCENARIOS


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_run_is_safe_and_finishes(scenario):
    search = run_search(scenario)
    print(search.stdout)
    assert search.returncode == 0


def met_in(*arguments):
    search = run_search(*arguments)
    assert search.returncode == 0, search.stdout
    return set(search.stdout.splitlines()[-1].split())


def test_the_search_meets_every_state_of_a_session_and_every_frame_but_the_notices():
    frames = {"bytes", "Start", "Resume", "ResumeOk", "Seek", "Request", "Reply", "Close"}
    assert {*Lifecycle.__members__, *frames, "Ping", "Pong"} <= met_in("starting-closed") | met_in(
        "timers"
    )


def test_the_search_meets_every_frame_of_a_stream():
    frames = {kind.__name__ for kind in [bytes, *mux_frames.MESSAGES.values()]}
    frames -= {"Tally", "Receipt", "OpenFlow", "AcceptFlow"}  # Only flows have these.
    assert frames <= met_in("reopening", "--set", "max_window=4", "sends=at once", "faults=1")


def test_a_search_that_hits_its_limit_fails():
    search = run_search("both-ways", "--max-states", "100")
    assert search.returncode == 1
    assert "unfinished: more than 100 states" in search.stdout


def test_a_bound_that_a_scenario_lacks_is_refused():
    search = run_search("credit", "--set", "wrap=5")
    assert search.returncode == 2 and "'wrap=5' is no bound of Streams" in search.stdout
