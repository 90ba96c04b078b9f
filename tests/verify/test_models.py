"""Spin's exhaustive searches of models/, and evidence that they can fail."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from mobistream.protocol.lifecycle import TRANSITIONS, Event, State
from tests import needs

MODELS = Path(__file__).parents[2] / "models"
MAX_DEPTH = 10_000
MAX_MEGABYTES = 1000

pytestmark = pytest.mark.timeout(600)


class SearchFailed(Exception):
    pass


@pytest.fixture
def models(tmp_path):
    """A copy to work in, since Spin writes beside its input."""
    needs.program("spin", "spin")
    needs.program("gcc", "gcc")
    return shutil.copytree(MODELS, tmp_path / "models")


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=500)
    if done.returncode:
        raise SearchFailed(
            f"{command[0]} exited with {done.returncode}\n{done.stdout}{done.stderr}"
        )
    return done.stdout


def search(folder, case, *, depth=MAX_DEPTH, megabytes=MAX_MEGABYTES, optimise=True):
    """Visit every state of a case such as "transfer FAULTS=2". Return pan's report, or raise."""
    name, *bounds = case.split()
    model = [*(f"-D{bound}" for bound in bounds), f"{name}.pml"]
    run(folder, "spin", "-a", *model)
    options = f"-O{int(optimise)} -DNOREDUCE -DNOFAIR -DMEMLIM={megabytes}".split()
    run(folder, "gcc", *options, "-o", "pan", "pan.c")
    report = run(folder, "./pan", "-a", "-n", f"-m{depth}", "-w22")
    # pan exits with 0 whatever it finds, and counts no error when it gives up.
    complete = "Full statespace search" in report and not re.search(
        "Search not completed|max search depth too small", report
    )
    if complete and "errors: 0\n" in report:
        return report
    has_trail = (folder / f"{name}.pml.trail").exists()
    raise SearchFailed(report + (story(folder, model) if has_trail else ""))


def story(folder, model):
    """What the ends did on the way to the error."""
    replay = subprocess.run(
        ["spin", "-t", "-T", "-B", *model], cwd=folder, capture_output=True, text=True, timeout=60
    )
    return replay.stdout


@pytest.mark.parametrize(
    "case",
    [
        "transfer FORTH=3 BACK=0 WRAP=3 FAULTS=2",
        "transfer FORTH=2 BACK=2 WRAP=3 FAULTS=2 CREDIT=0",
        "transfer FORTH=0 BACK=4 WRAP=4 FAULTS=1 CREDIT=0",
        "transfer FORTH=2 BACK=1 WRAP=3 FAULTS=2 STALLED=1",
        "lifecycle FORTH=1 BACK=0 FAULTS=2",
        "lifecycle FORTH=0 BACK=1 FAULTS=1",
    ],
)
def test_every_property_holds_in_every_state(models, case):
    report = search(models, case)
    print(case, *re.findall(r"depth reached \d+|\d+ states, stored|\S+\stotal actual.*", report))


def test_the_model_has_the_transitions_of_the_code():
    arrows = re.findall(
        r"arrow\(([A-Z_12]+), +([A-Z_]+), +([A-Z_12]+)\)", (MODELS / "lifecycle.pml").read_text()
    )
    modelled = [(State[old], Event[event], State[new]) for old, event, new in arrows]
    built = [(old, *move) for old, moves in TRANSITIONS.items() for move in moves.items()]
    assert sorted(modelled, key=str) == sorted(built, key=str)


STUCK = "acceptance cycle"  # how pan reports that `progress` or `phi3` fails

# A mistake, the search, the text to replace, its replacement, and what must notice.
MISTAKES = {
    "a resume skips nothing": (
        "transfer FORTH=2 BACK=0 CREDIT=0",
        "unwrap(outbox.cursor, theirs.received, ours.acked.sent, furthest);",
        "outbox.cursor = (theirs.acked.id == next_id(ours.acked.id) -> theirs.acked.received"
        " : ours.acked.sent);",
        "once_and_in_order",
    ),
    "a crossing request is taken for the reply": (
        "transfer CREDIT=0",
        ":: ours.pending && me == INITIATOR",
        ":: ours.pending -> commit(ours.pend.id, ours.pend.sent, ours.pend.received)",
        "ends_agree",
    ),
    "the requester commits without a reply": (
        "transfer CREDIT=0",
        "ours.pending = true;",
        "commit(next_id(ours.acked.id), outbox.cursor, inbox.received);",
        "nothing_is_freed_early",
    ),
    "both ends give way when requests cross": (
        "transfer CREDIT=0",
        ":: ours.pending && me == INITIATOR",
        ":: false",
        "ends_agree",
    ),
    "a request covers what is not yet sent": (
        "transfer CREDIT=0",
        "ours.pend.sent = outbox.cursor;",
        "ours.pend.sent = outbox.cursor + 1;",
        "no_protocol_error",
    ),
    "the window is as large as wrap": (
        "transfer FORTH=3 BACK=0 CREDIT=0",
        "WINDOW (WRAP - 2)",
        "WINDOW WRAP",
        "positions_are_unambiguous",
    ),
    "data ignores credit": (
        "transfer FORTH=2 BACK=0 FAULTS=0",
        "data_is_next && has_credit",
        "data_is_next",
        "buffer_never_overflows",
    ),
    "a stale handshake is taken": (
        "transfer FORTH=1 BACK=0 FAULTS=2 CREDIT=0",
        "(number > links[end].highest_taken)",
        "true",
        "positions_are_unambiguous",
    ),
    "both ends drop their own dial when resumes cross": (
        "transfer FORTH=0 BACK=0",
        " && me == NONINITIATOR -> drop",
        " -> drop",
        STUCK,
    ),
    "only the initiator dials": (
        "transfer FORTH=0 BACK=0",
        "may_dial && reachable",
        "may_dial && reachable && me == INITIATOR",
        STUCK,
    ),
    "a checkpoint overtakes stop": (
        "lifecycle FAULTS=0",
        "!= NONE && !self.told_stop",
        "!= NONE && !self.told_stop && over",
        "delivered_is_true",
    ),
    "an abort is taken for a clean end": (
        "lifecycle",
        "abandon(field[0]); lose(GONE)",
        "abandon(field[0]); happened(GONE)",
        "clean_end_has_every_byte",
    ),
    "closed does not stand for a lost reply": (
        "lifecycle FORTH=0",
        ":: outbox.cursor > outbox.written -> abandon",
        ":: false -> abandon",
        "no_protocol_error",
    ),
    "there is no TIME_WAIT": (
        "lifecycle FORTH=0",
        ":: self.state == CLOSED -> drop",
        ":: over -> happened(GONE); drop",
        "no_loss_from_links_alone",
    ),
    "the last word is never said": (
        "lifecycle FORTH=0 FAULTS=0",
        "ACTIVE && over && !self.told_last_word",
        "false",
        STUCK,
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_a_model_is_caught(models, mistake):
    case, right, wrong, complaint = MISTAKES[mistake]
    [file] = [
        path
        for path in (models / f"{case.split()[0]}.pml", *models.glob("parts/*.pml"))
        if right in path.read_text()
    ]
    file.write_text(file.read_text().replace(right, wrong))
    with pytest.raises(SearchFailed, match=f"(?s)pan:1: [^\n]*{complaint}.*end 0 sends Open"):
        search(models, case, optimise=False)


@pytest.mark.parametrize(
    ("limit", "complaint"),
    [({"depth": 20}, "max search depth too small"), ({"megabytes": 40}, "MEMLIM")],
)
def test_a_search_that_hits_a_limit_fails(models, limit, complaint):
    with pytest.raises(SearchFailed, match=complaint):
        search(models, "transfer FAULTS=0", optimise=False, **limit)
