"""Search the protocol's states: `python -m tests.verify.search draining --set faults=2`."""

import argparse
import gc
import sys
from ast import literal_eval
from dataclasses import replace

from tests.verify.search.explore import MAX_STATES, Failure, search
from tests.verify.search.scenarios import SCENARIOS


def with_bounds(scenario, texts):
    for text in texts:
        name, _, value = text.partition("=")
        try:
            present = vars(scenario)[name]
            parsed = value if isinstance(present, str) else literal_eval(value)
        except (KeyError, SyntaxError, ValueError):
            kind = type(scenario).__name__
            raise ValueError(f"{text!r} is no bound of {kind}: see scenarios.py") from None
        if type(parsed) is not type(present):
            raise ValueError(f"{name} takes a value like {present!r}")
        scenario = replace(scenario, **{name: parsed})
    return scenario


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.verify.search", description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"by default all: {', '.join(SCENARIOS)}")
    parser.add_argument("--set", nargs="+", default=[], metavar="BOUND=VALUE")
    parser.add_argument("--max-states", type=int, default=MAX_STATES, help="fail beyond this many")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    names = arguments.scenarios or SCENARIOS
    try:
        scenarios = {name: with_bounds(SCENARIOS[name], arguments.set) for name in names}
    except ValueError as error:
        parser.error(str(error))
    failed = False
    for name, scenario in scenarios.items():
        print(f"{name}: {scenario}", flush=True)
        try:
            result = search(scenario, arguments.max_states)
            print(f"  {result.states:,} states, {result.moves:,} moves, {result.seconds:.1f} s")
            print("  through", *sorted(result.seen))
        except Failure as failure:
            failed = True
            print(f"FAILED: {failure}")
    return int(failed)


if __name__ == "__main__":
    gc.disable()  # walking all the states would take as long as finding them
    status = main()
    gc.freeze()  # likewise at exit
    sys.exit(status)
