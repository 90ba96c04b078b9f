"""A short run of the search over random histories. `make verify` has the long one."""

from tests.verify.rosters.races import RACES
from tests.verify.rosters.run import search


def test_random_histories_with_every_race_converge_and_are_safe():
    assert search(range(80)).keys() >= RACES
