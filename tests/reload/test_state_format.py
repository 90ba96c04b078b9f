"""A state that an earlier release saved is read, and its streams go on exactly."""

import socket
import struct
from dataclasses import replace
from pathlib import Path

import msgpack
import pytest

from mobistream.saved import FORMAT
from mobistream.system import local
from tests.reload.in_process import rigged
from tests.reload.states import decode, encode
from tests.traffic import payload

DATA = Path(__file__).parents[1] / "data"
SERVE = (DATA / "state-1" / "serve").read_bytes()
HEADER, BODY = SERVE[:20], SERVE[20:]
UP, DOWN = payload(200_000, 1), payload(200_000, 2)
EOF, RESET = "end of file", "reset"

# What each program has yet to get, in the order of the bridges that have a socket.
FOR_TARGETS = {
    "idle": (b"", EOF),
    "stalled": (UP[10_525:36_000], EOF),
    "half-closed": (b"", EOF),
    "lost": (UP[11_104:20_000], RESET),
    "in flight": (UP[:20_000], EOF),
    "closing": (UP[:300], EOF),
}
FOR_CLIENTS = {
    "idle": (b"", EOF),
    "stalled": (b"", EOF),
    "half-closed": (b"", EOF),
    "in flight": (DOWN[:5000], EOF),
    "closing": (DOWN[:400], EOF),
    "connecting": (b"hello", EOF),
    "unanswered": (b"hello", EOF),
    "waiting": (b"hello", EOF),
    "unasked": (b"hello", EOF),
}
FOR_NEW_TARGETS = {(UP[:size], EOF) for size in (200, 500, 600, 0)}  # the last four clients'


async def restore(rig, side, path):
    """With new sockets in place of those that were saved. Give their programs."""
    saved = decode(path.read_bytes())
    bridges, programs = [], []
    for bridge in saved.bridges:
        if bridge.descriptor is None:
            bridges.append(replace(bridge, target=rig.target))
            continue
        ours, theirs = local.pair()
        if bridge.output_over:
            ours.shutdown(socket.SHUT_WR)
        theirs.shutdown(socket.SHUT_WR)
        programs.append(rig.program(theirs))
        bridges.append(replace(bridge, descriptor=ours.detach()))
    await side.start(replace(saved, bridges=tuple(bridges)))
    return programs


@pytest.mark.parametrize("folder", sorted(DATA.glob("state-*")), ids=lambda path: path.name)
async def test_the_streams_in_a_stored_state_go_on_exactly(folder):
    async def new_target():
        target = await rig.accept()
        await target.send(b"hello", eof=True)
        return await target.rest()

    async def rests(names, programs):
        return {name: await each.rest() for name, each in zip(names, programs, strict=True)}

    async with rigged() as rig:
        rig.serve.targets = dict.fromkeys(["idle", "waiting", "unasked"], rig.target)
        targets = await restore(rig, rig.serve, folder / "serve")
        clients = await restore(rig, rig.forward, folder / "forward")
        assert await rests(FOR_TARGETS, targets) == FOR_TARGETS
        assert {await new_target() for _ in FOR_NEW_TARGETS} == FOR_NEW_TARGETS
        assert await rests(FOR_CLIENTS, clients) == FOR_CLIENTS
        await rig.nothing_is_left()


def test_there_is_a_stored_state_of_each_format():
    stored = {path.name for path in DATA.glob("state-*")}
    assert stored == {f"state-{number}" for number in range(1, FORMAT + 1)}


def test_encoding_copies_no_buffer_and_an_outline_holds_none():
    saved = decode(SERVE)
    buffers = [chunk for each in saved.runtime.channels for chunk in each.state.unread.chunks]
    assert buffers and {*map(id, buffers)} <= {*map(id, saved.pieces())}
    assert decode(encode(saved)) == saved
    assert not any(each.state.unread for each in decode(saved.outline()).runtime.channels)


def test_a_newer_format_is_refused_by_its_number():
    with pytest.raises(ValueError, match=f"has format {FORMAT + 1}, which needs a newer"):
        decode(HEADER[:16] + struct.pack("!I", FORMAT + 1) + BODY)


def test_a_truncated_state_is_refused_wherever_it_ends():
    for length in [*range(400), *range(400, len(SERVE), 97), len(SERVE) - 1]:
        with pytest.raises(ValueError, match="the saved state can't be read"):
            decode(SERVE[:length])


def test_fields_that_a_later_release_has_added_are_ignored():
    saved = decode(SERVE)
    header, body = encode(saved)[:20], encode(saved)[20:]
    _, runtime, bridges, *_ = state = msgpack.unpackb(body)
    driver, channel = runtime[5][0], runtime[7][0]
    for record in state, runtime, bridges[0], driver, *driver[2:], channel, channel[1]:
        record += [{"new": 1}, b"newer"]
    assert decode(header + msgpack.packb(state)) == saved
