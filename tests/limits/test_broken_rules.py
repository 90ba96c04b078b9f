"""A peer that breaks a rule or floods us loses its session at once, and nobody else notices."""

import asyncio

import pytest

from mobistream import Reason, Settings
from mobistream.protocol import frames as f
from mobistream.protocol import mux_frames as mux
from mobistream.protocol.addresses import AddressUpdate
from mobistream.protocol.codec import MAX_CONTROL
from mobistream.protocol.mux import MAX_UNANSWERED, WASTE_BURST
from mobistream.protocol.rates import NOTICE_BURST
from tests.limits.rogue import Rogue, contact, echo_time, fresh_state, now, serve, stream_bytes
from tests.needs import slow
from tests.traffic import round_trip

pytestmark = pytest.mark.virtual

OPEN, UNSERVED = (mux.Open(service, 0, bytes(16)) for service in ("ignore", "none"))
RESET = mux.Reset(Reason.ABORTED, "", 0)
START = f.Checkpoint(0, 0, 0)

# Each follows the accept of stream 1. Beside it is a part of the refusal's detail.
BROKEN_RULES = {
    "an open with our number": (stream_bytes(2, OPEN), "not its turn"),
    "a number used again": (stream_bytes(1, OPEN), "not its turn"),
    "a number that goes back": (stream_bytes(5, OPEN) + stream_bytes(3, OPEN), "not its turn"),
    "stream 0": (stream_bytes(0, b"x"), "never opened"),
    "data before its open": (stream_bytes(3, b"x"), "never opened"),
    "a reset before its open": (stream_bytes(3, RESET), "never opened"),
    "an answer to no open": (stream_bytes(2, mux.Accept(0)), "never opened"),
    "an answer to its own open": (stream_bytes(1, mux.Accept(0)), "out of turn"),
    "data beyond credit": (stream_bytes(1, bytes(3 * Settings.window)), "beyond the credit"),
    "data after end of file": (stream_bytes(1, mux.Eof(), b"x"), "after end of file"),
    "a second end of file": (stream_bytes(1, mux.Eof(), mux.Eof()), "out of turn"),
    "a second stop": (stream_bytes(1, mux.Stop(0), mux.Stop(0)), "out of turn"),
    "a count of unsent bytes": (stream_bytes(1, mux.WindowUpdate(1, 0)), "a count of 1"),
    "a release of too much": (stream_bytes(1, mux.Release(1 << 30)), "out of turn"),
    "empty data on a stream": (stream_bytes(1, b""), "with 0 bytes"),
    "an unknown frame": (mux.HEADER.pack(99 << 24, 1), "type 99"),
    "an oversized frame": (mux.HEADER.pack(1 << 24 | MAX_CONTROL + 1, 3), "4097 bytes"),
    "a malformed frame": (mux.HEADER.pack(1 << 24 | 1, 3) + b"\xc1", "malformed Open"),
    "empty data": (b"", "empty data"),
    "a second start": (f.Start(bytes(16), 99, fresh_state(2)), "in the middle of a link"),
    "a seek past what has come": (f.Seek(1 << 20), "impossible position"),
    "a request out of turn": (f.Request(START), "out of turn"),
    "a reply to no request": (f.Reply(1, idle=True), "not requested"),
}


def each_new_stream(session, count, *frames):
    return [b"".join(stream_bytes(next(session.numbers), *frames) for _ in range(count))]


# Each gives one round of a flood, and how many rounds may pass.
FLOODS = {
    "opens at once": (lambda session: each_new_stream(session, 2 * MAX_UNANSWERED, UNSERVED), 1),
    "refused opens": (lambda session: each_new_stream(session, WASTE_BURST // 8, UNSERVED), 10),
    "opens and resets": (lambda each: each_new_stream(each, WASTE_BURST // 8, OPEN, RESET), 12),
    "pings": (lambda _: [f.Ping()] * NOTICE_BURST, 2),
    "pongs": (lambda _: [f.Pong()] * NOTICE_BURST, 2),
    "addresses": (lambda _: [AddressUpdate(0, (), None)] * NOTICE_BURST, 2),
    "queries": (lambda _: [f.Query(())] * NOTICE_BURST, 2),
    "empty frames": (lambda _: [b""] * 10_000, 1),
}


@pytest.fixture
async def server(world):
    """Another peer echoes all through the test, and each echo must take one round trip."""

    async def bystand():
        while True:
            start = now()
            await round_trip(*end)
            times.append(now() - start)

    server, times = await serve(await world.endpoint(nameserver=[])), []
    end = await (await world.endpoint()).open_connection(contact(server), "echo")
    bystander = asyncio.create_task(bystand())
    yield server
    assert not bystander.done()
    bystander.cancel()
    assert max(times) == pytest.approx(world.network.round_trip, abs=0.001)


@pytest.fixture
async def session(world, server):
    return await Rogue(world.network.machine(), server).open("ignore")


async def is_gone(world, server, session):
    """Its link ends though it never says `close`, and others are still let in."""
    assert (await asyncio.wait_for(session.ended(), 1)).reason is Reason.PROTOCOL_ERROR
    assert await echo_time(await world.endpoint(), server) < 0.1
    await asyncio.sleep(0.1)
    return len(server.streams) == 1


@pytest.mark.parametrize("rule", BROKEN_RULES)
async def test_a_broken_rule_is_refused_in_one_round_trip(world, server, session, rule):
    (frame, cause), start = BROKEN_RULES[rule], now()
    session.link.send([frame])
    await session.until(lambda: session.close)
    assert now() - start == pytest.approx(world.network.round_trip)
    assert cause in session.close.detail
    assert await is_gone(world, server, session)


@pytest.mark.parametrize("flood", FLOODS)
@slow
async def test_a_flood_is_refused_within_its_limit(world, server, session, flood):
    make_round, rounds = FLOODS[flood]
    for _ in range(rounds):
        session.link.send(make_round(session))
        await session.sync()
    assert await is_gone(world, server, session)


async def test_a_revoked_peer_cannot_keep_its_link_by_never_saying_close(world):
    server = await world.endpoint()
    rogue = Rogue(world.network.machine(), server)
    allowed = {rogue.identity.id}
    service = await server.start_server(lambda _, w: w.write(b"secret"), "s", allow=allowed)
    session = await rogue.open("s")
    await session.until(lambda: session.received[1])
    allowed.clear()
    service.check_access()
    assert (await asyncio.wait_for(session.ended(), 100)).reason is Reason.NOT_ALLOWED
