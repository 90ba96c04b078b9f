"""docs/spec/protocol.md says what the code does."""

import dataclasses
import json
import re
import types
import typing
from pathlib import Path

import pytest

from mobistream.ids import id_of
from mobistream.links.link import HANDSHAKE_TIMEOUT
from mobistream.protocol import checkpoints, codec, liveness, mux, rates, session
from mobistream.protocol import frames as f
from mobistream.protocol import mux_frames as m
from mobistream.protocol.addresses import MAX_CANDIDATES, MAX_HOST, Address
from mobistream.protocol.connection import IDLE_TIMEOUT
from mobistream.protocol.endings import MAX_REMEMBERED
from mobistream.protocol.handshake import (
    MAX_BACKOFF,
    NONINITIATOR_LAG,
    SHORTEST_HEARTBEAT,
    Parameters,
)
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.stream import FIRST_CREDIT, StreamState
from mobistream.protocol.windows import LARGEST_STEP, Budget, Share, Window
from mobistream.settings import DAY, KIB, Settings
from mobistream.system import instances
from tests.protocol.pair import taken

PAGE = (Path(__file__).parents[2] / "docs/spec/protocol.md").read_text(encoding="utf-8")
SETTINGS = Settings()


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
    return ", ".join(
        f"{field.name}: {name_of(field.type)}"
        + ("" if field.default is dataclasses.MISSING else f" = {json.dumps(field.default)}")
        for field in dataclasses.fields(kind)
    )


@pytest.mark.parametrize(
    ("heading", "messages"),
    [("Session frames", f.SESSION.messages), ("Multiplexer frames", m.MESSAGES)],
)
def test_a_frame_table_matches_its_layer(heading, messages):
    rows = [[str(number), name_of(kind), fields_of(kind)] for number, kind in messages.items()]
    assert [row[:3] for row in table(heading)] == [[str(codec.DATA), "data", ""], *rows]


def test_the_record_table_matches_the_records():
    records = [f.Checkpoint, f.ResumeState, Address, f.Cursor]
    assert table("Records") == [[name_of(kind), fields_of(kind)] for kind in records]


def test_the_reason_table_has_each_reason_once():
    assert sorted(row[0] for row in table("Reasons")) == sorted(Reason)


def test_the_state_table_has_the_states_in_order():
    assert [row[0] for row in table("Closing")] == [state.name for state in session.Lifecycle]


def test_the_table_of_an_instance_id_matches_its_parts():
    origin = instances.Origin.of(bytes(f.TOKEN_SIZE))
    sizes = {name: len(part) for name, part in origin._asdict().items()}
    shown = [(row[0], int(row[1])) for row in table("Instance ids")]
    assert shown == [*sizes.items(), ("nonce", instances.NONCE_SIZE)]


def test_every_rule_has_its_own_number():
    assert re.findall(r"(?m)^(\d+)\. \*\*", PAGE) == [str(number) for number in range(1, 21)]


@pytest.mark.parametrize(
    "phrase",
    [
        f"`{id_of(bytes(32))}`",
        f'`["{f.SESSION.hello.protocol}", {f.VERSION}]`',
        f"it speaks {f.SESSION.hello}, and",
        f"from 1 to {codec.MAX_DATA:,} bytes",
        f"of at most {codec.MAX_CONTROL:,} bytes",
        f"up to {codec.MAX_ARRAY} of `T`",
        f"the last {MAX_REMEMBERED:,} sessions",
        f"(at most {LARGEST_STEP // KIB} KiB), after {checkpoints.REQUEST_DELAY} s",
        f"sends up to {session.EARLY_DATA // KIB} KiB",
        f"{IDLE_TIMEOUT:g} s after the last stream",
        f"At most {mux.MAX_UNANSWERED:,} of an end's opens",
        f"opener starts with {FIRST_CREDIT:,}",
        f"up to {mux.SHORT:,} bytes waiting",
        f"up to {f.MAX_QUERY} instances",
        f"{rates.NOTICE_RATE} frames a second, after a burst of {rates.NOTICE_BURST:,}",
        f"{mux.WASTE_RATE:,} opens a second, after a burst of {mux.WASTE_BURST:,}",
        f"| {liveness.PONG_AFTER} s from receiving",
        f"| {liveness.PING_AFTER_FLOW} s from the last byte",
        f"or {liveness.DEFAULT_HEARTBEAT:g} s if neither",
        f"at least {SHORTEST_HEARTBEAT} s. The noninitiator waits {NONINITIATOR_LAG} times",
        f"up to {MAX_BACKOFF} times",
        f"| {HANDSHAKE_TIMEOUT:g} s from accepting",
        f"it is {SETTINGS.patience / DAY:g} days",
        f"is {liveness.SILENCE_MARGIN} s + SRTT",
        f"after {rates.FIRST_DELAY} s, doubling to {rates.QUICK_DELAY:g} s",
        f"grows to {rates.SLOW_DELAY:g} s, or to {rates.URGENT_DELAY:g} s",
        f"at most {MAX_HOST} characters",
        f"at most {MAX_CANDIDATES} in all",
    ],
)
def test_a_figure_is_that_of_the_code(phrase):
    assert phrase in " ".join(PAGE.split())


# The example

NOW, ROUND_TRIP, ROOM = 0.0, 0.04, 1 << 16


def window(size):
    return Window.create(size, SETTINGS.max_window, Share(Budget(0)), NOW)


class End:
    """A session and its multiplexer, joined as `Connection` joins them, but step by step."""

    def __init__(self, transcript, *, initiator):
        parameters = Parameters(b"\x55" * 16, initiator, SETTINGS.wrap, SETTINGS.patience)
        self.session = session.Session(parameters, window(2 * SETTINGS.window))
        self.mux = mux.Mux(initiator)
        self.stream = StreamState(b"\x77" * 16, "test", initiator, window(SETTINGS.window))
        self.got = b""
        self._transcript, self._arrow = transcript, ">" if initiator else "<"

    def write(self, data):
        self.stream.write(data)
        self.mux.wrote(self.stream)

    def write_eof(self):
        self.stream.write_eof()
        self.mux.changed(self.stream)

    def speak(self, *first, flush=False):
        if self.mux.has_output:
            self.session.write(self.mux.transmit(ROOM))
        if flush:
            self.session.flush()
        if self.session.checkpoint_is_due:
            self.mux.acknowledge()
            self.session.write(self.mux.transmit(0), lazily=True)
        frames = [*first, *self.session.transmit(NOW, ROOM)]
        for frame in frames:
            name = "data" if isinstance(frame, codec.Chunk) else name_of(type(frame))
            self._transcript.append((self._arrow, name, f.SESSION.encode([frame])))
        return [bytes(frame) if isinstance(frame, codec.Chunk) else frame for frame in frames]

    def hear(self, link, frames):
        self.session.received(link, frames, NOW)
        for event in taken(self.session.events):
            if isinstance(event, bytes):
                self.mux.receive(event)
                while request := self.mux.next_request(NOW, ROUND_TRIP):
                    self.mux.accept(request, self.stream)
        while data := self.stream.read(NOW, ROUND_TRIP):
            self.got += data


def connect(client, server, link):
    greeting = client.session.dialled(link, NOW, ROUND_TRIP)
    _, _, *early = client.speak(f.SESSION.hello, greeting)
    server.session.accepted(link, greeting, NOW, ROUND_TRIP)
    server.hear(link, early)
    _, *answer = server.speak(f.SESSION.hello)
    client.hear(link, answer)


def tell_the_example():
    transcript = []
    client, server = End(transcript, initiator=True), End(transcript, initiator=False)
    client.mux.open(client.stream)
    client.write(b"hello")
    connect(client, server, 1)

    server.hear(1, client.speak(flush=True))
    client.hear(1, server.speak())
    assert client.stream.delivered == 5

    client.write(b"world")
    [data] = client.speak()
    server.hear(1, [data[:-2]])
    assert server.got == b"hellowor"
    connect(client, server, 2)
    assert server.got == b"helloworld"

    client.write_eof()
    server.hear(2, client.speak())
    server.write_eof()
    client.hear(2, server.speak())
    client.session.write(client.mux.transmit(0))
    client.session.close(Loss(Reason.SHUTDOWN, by_peer=False), drain=True)
    server.hear(2, client.speak())
    client.hear(2, server.speak())
    for end in client, server:
        assert end.stream.over and not end.stream.loss
        assert end.session.state is session.Lifecycle.CLOSED
    return transcript


def test_the_hex_example_is_what_two_ends_send():
    shown = []
    for block in re.findall(r"(?s)```hex\n(.*?)```", PAGE):
        for arrow, text in re.findall(r"(?m)^([<>])(.*\n(?: .*\n)*)", block):
            name = re.search(r"# (\w+)", text)[1]
            shown.append((arrow, name, bytes.fromhex(re.sub("#.*", "", text))))
    assert shown == tell_the_example()
