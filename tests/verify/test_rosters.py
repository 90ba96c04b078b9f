"""Random histories of a fleet converge and are safe, and the search finds each planted bug."""

import os
import subprocess
import sys

import pytest

from tests.verify.rosters.bugs import BUGS
from tests.verify.rosters.races import RACES
from tests.verify.rosters.run import search
from tests.verify.search.command import ROOT

HISTORIES = 1000


def test_every_history_converges_and_is_safe_and_each_race_is_in_several():
    races = search(range(HISTORIES))
    assert not {race: races[race] for race in RACES if races[race] < 10}
    # The documented exceptions must stay rare, or they could hide a fault.
    for kind in "arrival decides", "screened", "stranded":
        assert sum(races[each] for each in races if each.startswith(kind)) < HISTORIES * 0.04


@pytest.mark.parametrize("name", BUGS)
def test_the_search_finds_a_planted_bug(name, tmp_path):
    BUGS[name].plant(tmp_path)
    run = subprocess.run(
        [sys.executable, "-m", "tests.verify.rosters", "0", str(HISTORIES)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
        capture_output=True,
        text=True,
    )
    *_, failure, seed = run.stderr.splitlines() or ["", ""]
    print(seed)
    assert failure.startswith("AssertionError") and BUGS[name].complaint in failure
