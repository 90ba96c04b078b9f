"""`python -m tests.verify.rosters FIRST_SEED COUNT` searches that many histories."""

import sys

from tests.verify.rosters.run import search

first, count = map(int, sys.argv[1:])
for race, histories in sorted(search(range(first, first + count)).items()):
    print(f"{histories:6} {race}")
