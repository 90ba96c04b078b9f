"""Search the core's states: `python -m tests.verify.search both-ways --set faults=2 writes=3,2`."""

import argparse
import gc
import sys
from ast import literal_eval
from dataclasses import replace

from mobistream.protocol.lifecycle import State
from tests.verify.search.explore import MAX_STATES, Failure, search
from tests.verify.search.scenarios import SCENARIOS, Scenario


def bound(text):
    name, _, value = text.partition("=")
    try:
        default = getattr(Scenario(), name)
        parsed = value if isinstance(default, str) else literal_eval(value)
    except (AttributeError, SyntaxError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is no bound: see scenarios.py") from None
    if type(parsed) is not type(default):
        raise argparse.ArgumentTypeError(f"{name} takes a value like {default!r}")
    return name, parsed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.verify.search", description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"by default all: {', '.join(SCENARIOS)}")
    parser.add_argument("--set", nargs="+", type=bound, default=[], metavar="BOUND=VALUE")
    parser.add_argument("--max-states", type=int, default=MAX_STATES, help="fail beyond this many")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    failed = False
    for name in arguments.scenarios or SCENARIOS:
        scenario = replace(SCENARIOS[name], **dict(arguments.set))
        print(f"{name}: {scenario}", flush=True)
        try:
            result = search(scenario, arguments.max_states)
            print(f"  {result.states:,} states, {result.moves:,} moves, {result.seconds:.1f} s")
            print("  through", *(state.name for state in State if state in result.life_cycle))
        except Failure as failure:
            failed = True
            print(f"FAILED: {failure}")
    return int(failed)


if __name__ == "__main__":
    gc.disable()  # walking all the states would take as long as finding them
    status = main()
    gc.freeze()  # likewise at exit
    sys.exit(status)
