"""Every run of two real sessions, within each scenario's bounds, is safe and finishes."""

import pytest

from mobistream.protocol.lifecycle import State
from tests.verify.search.command import run_search
from tests.verify.search.scenarios import SCENARIOS


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_run_is_safe_and_finishes(scenario):
    search = run_search(scenario)
    print(search.stdout)
    assert search.returncode == 0


def test_the_search_passes_through_the_whole_life_cycle():
    search = run_search("opening", "--set", "faults=0")
    assert search.returncode == 0, search.stdout
    assert {state.name for state in State} <= set(search.stdout.split())


def test_a_search_that_hits_its_limit_fails():
    search = run_search("both-ways", "--max-states", "100")
    assert search.returncode == 1
    assert "unfinished: more than 100 states" in search.stdout
