"""The search can fail: it finds each of these bugs in a copy of the package."""

import pytest

from tests.verify.search.bugs import BUGS
from tests.verify.search.command import run_search


@pytest.mark.parametrize("name", BUGS)
def test_the_search_finds_a_planted_bug(name, tmp_path):
    bug = BUGS[name]
    bug.plant(tmp_path)
    search = run_search(bug.scenario, folder=tmp_path)
    print(search.stdout)
    assert search.returncode == 1
    _, failure, first_step, *_ = search.stdout.splitlines()
    assert failure.startswith("FAILED") and bug.complaint in failure
    assert first_step.startswith("  1. ")
