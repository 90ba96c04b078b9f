"""Each state that a bridge can be saved in, and a failure at each step of restoring."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from mobistream import Reason, StreamLost
from mobistream.system import local
from tests.internals import drivers_of, report_of, streams_of
from tests.needs import slow
from tests.reload.in_process import rigged, until
from tests.traffic import payload

pytestmark = pytest.mark.one_loop

EOF, RESET = "end of file", "reset"
DATA = payload(600_000)
either_or_both = pytest.mark.parametrize("who", ["serve", "forward", "serve forward"])


@pytest.fixture
async def rig():
    async with rigged() as rig:
        for side in rig.sides:
            await side.start()
        yield rig


async def reload(rig, who):
    for name in who.split():
        await getattr(rig, name).reload()


@either_or_both
async def test_transfers_both_ways_are_exact_through_many_reloads(rig, who):
    client, target = await rig.connection()
    sending = asyncio.gather(client.send(DATA, eof=True), target.send(DATA[::-1], eof=True))
    got = [b"", b""]
    for _ in range(5):
        got = [got[0] + await target.read(50_000), got[1] + await client.read(50_000)]
        await reload(rig, who)
    rests = await asyncio.gather(target.rest(), client.rest())
    assert got == [DATA[:250_000], DATA[::-1][:250_000]]
    assert rests == [(DATA[250_000:], EOF), (DATA[::-1][250_000:], EOF)]
    await sending
    await rig.nothing_is_left()


@either_or_both
@slow
async def test_a_stalled_stream_goes_on_when_its_target_reads(rig, who):
    client, target = await rig.connection()
    data = DATA * 12  # more than the kernel's buffers grow to
    sending = asyncio.create_task(client.send(data, eof=True))
    (state,) = rig.serve.states
    await until(lambda: state.unread and state.received == state.granted)
    await reload(rig, who)
    await reload(rig, who)
    assert await target.rest() == (data, EOF)
    await target.send(b"thanks", eof=True)
    assert await client.rest() == (b"thanks", EOF)
    await sending
    await rig.nothing_is_left()


@either_or_both
@pytest.mark.parametrize("order", [1, -1], ids=["client first", "target first"])
@pytest.mark.parametrize("arrived", [True, False], ids=["arrived", "in an outage"])
async def test_a_half_closed_stream_stays_open_the_other_way(rig, who, order, arrived):
    first, second = (await rig.connection())[::order]
    rig.forward.machine.silenced = not arrived
    await first.send(b"question", eof=True)
    await until(lambda: any(state.ending for side in rig.sides for state in side.states))
    if arrived:
        assert await second.rest() == (b"question", EOF)
    await reload(rig, who)
    rig.forward.machine.silenced = False
    rig.forward.machine.cut()  # or it would wait for a heartbeat to find its link dead
    assert await second.rest() == (b"" if arrived else b"question", EOF)
    await second.send(b"answer", eof=True)
    assert await first.rest() == (b"answer", EOF)
    await rig.nothing_is_left()


async def test_a_lost_stream_keeps_its_place_until_its_bytes_are_read_and_then_resets(rig):
    client, target = await rig.connection()
    rig.serve.endpoint.streams[0].transport.pause_reading()  # as when the target's socket is full
    await client.send(DATA[:10_000])
    (state,) = rig.serve.states
    await until(lambda: state.received == 10_000)
    next(iter(rig.forward.runtime.bridges)).abort()
    await until(lambda: state.over)
    await rig.serve.reload()
    assert rig.serve.leftovers()["places"] == 1
    assert await target.rest() == (DATA[:10_000], RESET)
    await rig.nothing_is_left()


@pytest.mark.parametrize("turns", [0, 1, 2, "answered"])
async def test_a_connection_is_carried_once_however_far_its_opening_had_got(rig, turns):
    await rig.connection()  # so that there is a session
    client = await rig.client()
    await client.send(b"early", eof=True)
    if turns == "answered":
        await until(lambda: len(rig.serve.states) == 2)
    else:
        for _ in range(turns):
            await asyncio.sleep(0)
    await rig.forward.reload()
    target = await rig.accept()
    assert await target.rest() == (b"early", EOF)
    await target.send(b"late", eof=True)
    assert await client.rest() == (b"late", EOF)
    await until(lambda: len(streams_of(rig.serve.endpoint)) == 1)


async def test_an_opening_that_waits_for_its_peer_keeps_its_bytes(rig):
    rig.forward.machine.silenced = True
    client = await rig.client()
    await client.send(b"early", eof=True)
    await until(lambda: any(state.ending for state in rig.forward.states))
    rig.forward.machine.silenced = False
    await rig.forward.reload()
    assert await (await rig.accept()).rest() == (b"early", EOF)


async def test_an_opening_that_is_stuck_after_a_reload_reports_the_routes_tried(rig):
    await rig.connection()
    rig.serve.machine.silenced = True
    await rig.client()
    await until(lambda: len(rig.forward.states) == 2)
    await rig.forward.reload()
    endpoint = rig.forward.endpoint
    (stream,) = (each for each in streams_of(endpoint) if not each.core.accepted)
    await until(lambda: ":7401: no answer" in report_of(endpoint, stream))


async def test_a_target_that_was_being_connected_to_gets_all_that_had_arrived(rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(local, "connect", lambda place: asyncio.Future())
        await (await rig.client()).send(b"early", eof=True)
        await until(lambda: any(state.heard_eof for state in rig.serve.states))
    await rig.serve.reload()
    assert await (await rig.accept()).rest() == (b"early", EOF)


async def test_a_saved_target_is_a_path_even_if_a_user_could_not_type_it(rig, monkeypatch):
    asked, path = [], "localhost:8080/api"
    monkeypatch.setattr(local, "connect", lambda place: asked.append(place) or asyncio.Future())
    await rig.client()
    await until(lambda: asked)
    await rig.serve.reload(lambda s: replace(s, bridges=(replace(s.bridges[0], target=path),)))
    await until(lambda: path in asked)


async def test_a_stream_that_was_aborted_in_the_same_turn_is_reset_once(rig):
    (client, target), (_, other_target) = await rig.connection(), await rig.connection()
    streams_of(rig.forward.endpoint)[1].lose(Reason.PATIENCE)
    assert [each.driver for each in rig.forward.endpoint.save(1).runtime.channels] == [0, None]
    await rig.forward.reload()
    assert await other_target.rest() == (b"", RESET)
    await client.send(b"still here", eof=True)
    assert await target.rest() == (b"still here", EOF)


async def test_a_stream_without_a_socket_is_lost_and_not_ended(rig):
    peer = f"{rig.serve.identity.id}@serve.test"
    _, writer = await rig.forward.endpoint.open_connection(peer, "test")
    target = await rig.accept()
    await target.send(b"", eof=True)
    await rig.forward.reload()
    assert await target.rest() == (b"", RESET)
    writer.transport.abort()


async def test_resumes_are_counted_across_reloads(rig):
    client, target = await rig.connection()
    for count in 1, 2, 3:
        await rig.forward.reload()
        await client.send(b"?")
        await target.read(1)
        await target.send(b"!")
        await client.read(1)
        assert [side.endpoint.streams[0].stats.resumes for side in rig.sides] == [count, count]


async def test_a_strangers_ended_session_is_remembered_through_reloads(rig):
    """Its opener may try again only if it is told that nobody took its first bytes."""
    await rig.client("absent")
    await until(lambda: drivers_of(rig.serve.endpoint))
    rig.forward.machine.silenced = True
    await reload(rig, "serve serve")
    (ending,) = rig.serve.endpoint.save(1).runtime.endings
    assert (ending.reason, ending.stranger) == (Reason.IDLE, True)


def changed(value, path, new):
    """A copy of `value`, with `new` at the end of a path of names and indexes."""
    if not path:
        return new
    step, *rest = path
    if isinstance(step, int):
        return (*value[:step], changed(value[step], rest, new), *value[step + 1 :])
    return replace(value, **{step: changed(getattr(value, step), rest, new)})


DAMAGE = {
    "session": (["runtime", "drivers", 0, "session", "state"], 99),
    "second stream": (["runtime", "channels", 1, "driver"], 99),
    "multiplexer": (["runtime", "drivers", 0, "mux", "waiting"], (99,)),
    "first bridge": (["bridges", 0, "channel"], 99),
    "second bridge": (["bridges", 1, "channel"], 99),
}


@pytest.mark.parametrize("who", ["serve", "forward"])
@pytest.mark.parametrize("step", DAMAGE)
async def test_a_failure_to_restore_resets_every_socket_at_both_ends(rig, who, step):
    """Only `forward` can dial, so when it fails, it has to go and tell `serve`."""
    programs = [program for _ in range(3) for program in await rig.connection()]
    other = rig.forward if who == "serve" else rig.serve
    streams = streams_of(other.endpoint)
    with pytest.raises((ValueError, LookupError)):
        await getattr(rig, who).reload(lambda saved: changed(saved, *DAMAGE[step]))
    assert [await program.rest() for program in programs] == 6 * [(b"", RESET)]
    for stream in streams:
        assert isinstance(stream.error, StreamLost)
        assert stream.error.reason is Reason.UNKNOWN_STREAM
    client, target = await rig.connection()
    for program in client, target:
        await program.send(b"", eof=True)
    await rig.nothing_is_left()


async def test_an_opening_that_waited_is_not_made_after_a_failure_to_restore(rig):
    rig.forward.machine.silenced = True
    client = await rig.client()
    await client.send(b"half")
    await until(lambda: any(state.written for state in rig.forward.states))
    with contextlib.suppress(IndexError):
        await rig.forward.reload(lambda saved: changed(saved, *DAMAGE["first bridge"]))
    assert await client.rest() == (b"", RESET)
    assert rig.forward.leftovers() == {}
