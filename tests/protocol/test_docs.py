"""docs/protocol.md says what the code does."""

import dataclasses
import re
import types
import typing
from pathlib import Path

from mobistream.ids import id_of
from mobistream.protocol import frames as f
from mobistream.protocol.addresses import Address
from mobistream.protocol.counters import MAX_WRAP
from mobistream.protocol.lifecycle import TRANSITIONS, Event, State
from mobistream.protocol.reasons import TRY_AGAIN, Reason
from mobistream.settings import Settings
from tests.protocol.pair import Pair

PAGE = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text(encoding="utf-8")


def table(heading):
    """The rows of the first table under `heading`."""
    section = PAGE.split(f"# {heading}\n")[1]
    lines = re.search(r"(?m)(^\|.*\n)+", section)[0].splitlines()[2:]
    return [[cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in lines]


def name_of(kind):
    if isinstance(kind, types.UnionType):
        return f"{name_of(kind.__args__[0])}?"
    if typing.get_origin(kind) is tuple:
        return f"{name_of(kind.__args__[0])}[]"
    return re.sub(r"\B[A-Z]", r"_\g<0>", kind.__name__).lower()


def fields_of(kind):
    return ", ".join(f"{field.name}: {name_of(field.type)}" for field in dataclasses.fields(kind))


def test_the_frame_table_matches_the_vocabulary():
    messages = f.STREAM.messages.items()
    rows = [[str(number), name_of(kind), fields_of(kind)] for number, kind in messages]
    assert [row[:3] for row in table("Frames")] == [["0", "data", ""], *rows]
    assert f'["{f.STREAM.hello.protocol}", {f.VERSION}]' in PAGE


def test_the_record_table_matches_the_records():
    records = [f.Checkpoint, f.ResumeState, Address]
    assert table("Records") == [[name_of(kind), fields_of(kind)] for kind in records]


def test_the_reason_table_says_which_refusals_are_final():
    assert {row[0]: row[1] for row in table("Reasons")} == {
        reason: "Try again" if reason in TRY_AGAIN else "Final" for reason in Reason
    }


def test_the_diagram_matches_the_transitions():
    diagram = re.search(r"(?s)```mermaid\n(.*?)```", PAGE)[1]
    group, members = re.search(r"as (\w+) \{([^}]*)\}", diagram).groups()
    drawn = {state: {} for state in State}
    for source, target, event in re.findall(r"(\w+) --> (\w+): (.*)", diagram):
        for name in members.split() if source == group else [source]:
            drawn[State[name]][Event(event)] = State[target]
    assert drawn == TRANSITIONS


def test_the_example_id_is_right():
    assert f"`{id_of(bytes(32))}`" in PAGE


def tell_the_example():
    settings = Settings()
    pair = Pair(wrap=MAX_WRAP, window=settings.window)
    client, server = pair.ends
    client.instance, server.instance = b"\xaa" * 16, b"\xbb" * 16
    client.patience = server.patience = settings.patience
    client.diallable = False
    pair.open()
    pair.reconnect()
    client.cut_at = client.carried + len(f.STREAM.encode([f.Credit(settings.window), b"hel"]))
    client.write(b"hello")
    pair.deliver()
    client.write_eof()
    pair.run_until(lambda: server.at_eof)
    server.write_eof()
    pair.finish()
    pair.assert_complete()
    return pair


def test_the_hex_example_is_what_two_sessions_send():
    shown = []
    for block in re.findall(r"(?s)```hex\n(.*?)```", PAGE):
        for arrow, text in re.findall(r"([<>])([^<>]*)", re.sub("#.*", "", block)):
            shown.append((arrow, bytes.fromhex(text)))
    pair = tell_the_example()
    assert shown == [
        (">" if sender is pair.client else "<", f.STREAM.encode([frame]))
        for sender, frame in pair.transcript
    ]
