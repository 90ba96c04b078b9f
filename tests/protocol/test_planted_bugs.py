"""`make verify` plants bugs in the protocol's code. An edit that strands one shows here sooner."""

import pytest

from tests.verify.search.bugs import BUGS, Bug
from tests.verify.search.scenarios import SCENARIOS


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_still_fits_the_code(name):
    assert BUGS[name].scenario in SCENARIOS
    for path, source in BUGS[name].sources().items():
        compile(source, path, "exec")


def test_one_that_does_not_fit_says_where():
    with pytest.raises(AssertionError, match=r"mux\.py no longer has 'gone' exactly once"):
        Bug("credit", "", ("mux", "gone", "")).sources()
