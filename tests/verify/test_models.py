"""Spin's exhaustive searches of models/, and evidence that they can fail."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from mobistream.protocol.frames import SESSION
from mobistream.protocol.mux_frames import MESSAGES
from mobistream.protocol.session import Lifecycle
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
    """Visit every state of a case such as "session FAULTS=2". Return pan's report, or raise."""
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
        "session FORTH=2 BACK=1 WRAP=3 FAULTS=2",
        "session FORTH=3 BACK=1 WRAP=3 FAULTS=1",
        "session FORTH=1 BACK=0 WRAP=3 FAULTS=3",
        "session FORTH=0 BACK=5 WRAP=4 FAULTS=1",
        "session FORTH=1 BACK=0 WRAP=3 FAULTS=2 CLOSE",
        "session FORTH=0 BACK=3 WRAP=3 FAULTS=1 CLOSE",
        "mux FORTH=2 BACK=2 FAULTS=3 IDLE",
        "mux FORTH=2 BACK=1 FAULTS=2 BRIDGE",
        "mux FORTH=4 BACK=1 GROWTH=2 FLUSH",
        "mux FORTH=3 BACK=0 GROWTH=2 FAULTS=2",
        "mux STREAMS=2 FORTH=2 BACK=1 SECOND=3 STALLED FLUSH",
        "mux STREAMS=2 FORTH=1 BACK=0 SECOND=0 FAULTS=1 MAX_UNANSWERED=1",
        "mux STREAMS=2 FORTH=1 BACK=0 SECOND=1 FAULTS=1 SECOND_OPENER=1 IDLE",
    ],
)
def test_every_property_holds_in_every_state(models, case):
    report = search(models, case)
    print(case, *re.findall(r"depth reached \d+|\d+ states, stored|\S+\stotal actual.*", report))


def names_in(file, kind):
    declaration = re.search(rf"{kind} = {{(.*?)}}", (MODELS / file).read_text())
    return re.findall(r"\w+", declaration[1])


def test_the_models_have_the_states_and_frames_of_the_code():
    assert names_in("session.pml", "mtype:State") == [state.name for state in Lifecycle]
    of_flows = ["Tally", "Receipt", "OpenFlow", "AcceptFlow"]
    built = [message.__name__ for message in MESSAGES.values()]
    assert names_in("mux.pml", "mtype") + of_flows == ["Data", *built]
    left_out = ["Hello", "Ping", "Pong", "AddressUpdate", "Query", "Dead", "Standby"]
    left_out += ["Summary", "Entries", "Next", "Punch", "Datagram", "TimeRequest", "TimeReply"]
    built = [message.__name__ for message in SESSION.messages.values()]
    assert sorted(names_in("parts/links.pml", "mtype") + left_out) == sorted(["Data", *built])


STUCK = "acceptance cycle"  # how pan reports that `progress` fails

# A mistake, the search, the text to replace, its replacement, and what must notice.
MISTAKES = {
    "a request covers what is not yet sent": (
        "session",
        "ours.pend.sent = ours.cursor;",
        "ours.pend.sent = ours.cursor + 1;",
        "no_protocol_error",
    ),
    "the requester commits without a reply": (
        "session",
        "ours.pending = true;",
        "commit(next_id(ours.acked.id), ours.cursor, ours.received);",
        "nothing_is_freed_early",
    ),
    "both ends give way when requests cross": (
        "session",
        ":: ours.pending && me == INITIATOR",
        ":: false",
        "ends_agree",
    ),
    "only the initiator dials": (
        "session BACK=0",
        "wants_link && reachable",
        "wants_link && reachable && me == INITIATOR",
        STUCK,
    ),
    "a stale handshake is taken": (
        "session BACK=0 FAULTS=2",
        "(number > links[end].highest_taken)",
        "true",
        "positions_are_unambiguous",
    ),
    "both ends drop their own dial when dials cross": (
        "session BACK=0",
        " && me == NONINITIATOR -> drop",
        " -> drop",
        STUCK,
    ),
    "a checkpoint whose reply was lost is not adopted": (
        "session FORTH=2 BACK=0",
        ":: theirs.acked.id == next_id(ours.acked.id) ->",
        ":: false ->",
        "no_protocol_error",
    ),
    "the receiver keeps what is repeated behind resume": (
        "session BACK=0",
        ":: ours.incoming == ours.received ->",
        ":: true ->",
        "once_and_in_order",
    ),
    "the dialler skips without a seek": (
        "session FORTH=2 BACK=0",
        "running && ours.cursor != early",
        "running && early == NONE",
        "no_protocol_error",
    ),
    "the dialler rolls back over what it sent early": (
        "session",
        "ours.cursor = max(ours.reported, at_least);",
        "ours.cursor = ours.reported;",
        "no_protocol_error",
    ),
    "crossing dials make the initiator forget what it sent early": (
        "session FAULTS=2",
        "early = (link == links[me].dialled ->",
        "early = (link == links[me].dialled && ours.sends_early ->",
        "no_protocol_error",
    ),
    "a request states received and not the link's position": (
        "session FAULTS=2",
        "ours.pend.received = link_position;",
        "ours.pend.received = ours.received;",
        "no_protocol_error",
    ),
    "the window is as large as wrap": (
        "session FORTH=3 BACK=0",
        "WINDOW (WRAP - 1)",
        "WINDOW WRAP",
        "positions_are_unambiguous",
    ),
    "a draining end says close before its data": (
        "session FAULTS=0 CLOSE",
        "owes_close && drained",
        "owes_close",
        "drain_delivers",
    ),
    "an end does not wait for its close to be heard": (
        "session FORTH=0 BACK=0 CLOSE",
        "self.said_close = true; send(Close, 0)",
        "send(Close, 0); enter(CLOSED)",
        "close_is_heard",
    ),
    "a closing end does not dial": (
        "session FORTH=0 BACK=0 CLOSE",
        "self.state != CLOSED && may_dial",
        "running && may_dial",
        STUCK,
    ),
    "a stream that sent data is reopened when its session is lost": (
        "mux FAULTS=1",
        "(mux.ended == WAS_IDLE || it.sent == 0)",
        "true",
        "no_byte_reaches_two",
    ),
    "a number is used again after a refusal": (
        "mux FAULTS=1",
        "-> reopen(UNOPENED)",
        "-> mux.opens--; reopen(UNOPENED)",
        "no_protocol_error",
    ),
    "a reopened stream goes on where it was": (
        "mux FORTH=2 FAULTS=1",
        "-> reopen(UNOPENED)",
        "-> amount = it.sent; reopen(UNOPENED); it.sent = amount",
        "once_and_in_order",
    ),
    "a session closes as idle before its frames are acked": (
        "mux IDLE",
        "!has_streams && is_settled",
        "!has_streams",
        "idle_loses_nothing",
    ),
    "an accept and a reset are written lazily": (
        "mux FAULTS=1 IDLE",
        "(frame == WindowUpdate)",
        "(frame == WindowUpdate || frame == Accept || frame == Reset)",
        "(idle_loses_nothing|no_byte_reaches_two)",
    ),
    "an open that races the idle close is not tried again": (
        "mux IDLE",
        "mux.ended == WAS_IDLE || it.sent == 0",
        "it.sent == 0",
        "idle_loses_nothing",
    ),
    "data ignores credit": (
        "mux FORTH=2",
        " && it.credit > 0",
        "",
        "no_protocol_error",
    ),
    "credit is given for what is not yet read": (
        "mux FORTH=2",
        "max(it.consumed + it.window",
        "max(it.received + it.window",
        "buffer_never_overflows",
    ),
    "a receiver still counts on credit that was released": (
        "mux FORTH=4 GROWTH=1",
        "it.granted = it.granted - field[1];",
        "",
        STUCK,
    ),
    "a full buffer stops the session being read": (
        "mux STREAMS=2 STALLED",
        "may_receive (len(queue[me]) > 0)",
        "may_receive (len(queue[me]) > 0 && first.received - first.consumed < first.window)",
        STUCK,
    ),
    "streams are acknowledged before a reply but not before a request": (
        "mux STREAMS=2 STALLED FLUSH",
        "inline request() { acknowledge(); ",
        "inline request() { ",
        STUCK,
    ),
    "an acknowledgement overtakes stop": (
        "mux FAULTS=1",
        "!= NONE && !it.said_stop ->",
        "!= NONE && !it.said_stop && it.heard_eof ->",
        "delivered_is_true",
    ),
    "stop is answered with stop": (
        "mux BACK=1",
        ":: it.heard_eof && (!confirms",
        ":: (it.heard_eof || it.heard_stop) && (!confirms",
        "clean_end_has_every_byte",
    ),
    "a bridge's stop may not count less than its updates did": (
        "mux FAULTS=1 BRIDGE",
        "on_count(0)",
        "on_count(it.delivered)",
        "no_protocol_error",
    ),
    "eof is not answered": (
        "mux",
        "-> stop_at(it.received)",
        "-> skip",
        STUCK,
    ),
    "a frame for a forgotten stream is an error": (
        "mux FAULTS=1",
        ":: !is_addressed(it) ",
        ":: !is_addressed(it) -> require(no_protocol_error, false) ",
        "no_protocol_error",
    ),
    "the answer for a forgotten stream is ignored": (
        "mux STREAMS=2 FAULTS=1 MAX_UNANSWERED=1",
        ":: kind == Accept || kind == Refuse ->",
        ":: (kind == Accept || kind == Refuse) && is_addressed(it) ->",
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
    assert file.read_text().count(right) == 1
    file.write_text(file.read_text().replace(right, wrong))
    with pytest.raises(
        SearchFailed, match=f"(?s)pan:1: [^\n]*{complaint}.*end 0 sends (Start|Open)"
    ):
        search(models, case, optimise=False)


@pytest.mark.parametrize(
    ("limit", "complaint"),
    [({"depth": 20}, "max search depth too small"), ({"megabytes": 40}, "MEMLIM")],
)
def test_a_search_that_hits_a_limit_fails(models, limit, complaint):
    with pytest.raises(SearchFailed, match=complaint):
        search(models, "session FAULTS=2", optimise=False, **limit)
