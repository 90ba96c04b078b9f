"""A library server under `ulimit -n 1024`, on real sockets."""

import asyncio
import resource
import socket

import pytest

from mobistream import PeerRefused, Reason
from mobistream.links.acceptor import FAILURE_RATE
from mobistream.protocol import mux_frames as mux
from mobistream.protocol.addresses import Address, AddressUpdate
from mobistream.system.host import Host
from tests import loopback, needs
from tests.limits.limited import limited_server
from tests.limits.rogue import Rogue, contact, echo_time, now
from tests.needs import slow
from tests.traffic import round_trip, stream_of, until

pytestmark = pytest.mark.one_loop

LIMIT, DIALS, STRANGERS = 1024, 64, 128


@pytest.fixture
async def server():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needs.require(not 0 < hard < 2 * LIMIT, f"needs {2 * LIMIT} file descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * LIMIT), hard))
    async with limited_server(loop=asyncio, RLIMIT_NOFILE=LIMIT) as server:
        yield server
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture
async def visit(server):
    """Gives that many sessions, each with the answer to one open."""

    async def one():
        sessions.append(session := await rogue.start())
        return session, await session.try_open("ignore")

    async def visit(count):
        return [each for _ in range(count // 20) for each in await gather(one, 20)]

    rogue, sessions = Rogue(Host(), server), []
    yield visit
    for session in sessions:
        session.link.drop()


@pytest.fixture
def black_hole():
    """An address that takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=LIMIT) as sock:
        yield Address(*sock.getsockname())


def gather(work, count):
    return asyncio.gather(*(work() for _ in range(count)))


async def vanish(sessions, address):
    for session in sessions:
        session.link.send([AddressUpdate(0, (address,), None)])
    await asyncio.gather(*(session.sync() for session in sessions))
    for session in sessions:
        session.link.drop()


@slow
async def test_a_full_server_says_busy_and_still_resumes_its_streams(server, visit):
    async with loopback.endpoint(listen=None) as client:
        reader, writer = await client.open_connection(contact(server), "echo")
        answers = [answer for _, answer in await visit(LIMIT + 100)]  # and the refused stay
        accepted = sum(isinstance(answer, mux.Accept) for answer in answers)
        assert 700 < accepted < LIMIT - 2 * DIALS - STRANGERS
        assert {getattr(answer, "reason", None) for answer in answers} == {None, Reason.BUSY}
        assert server.process.num_fds() < LIMIT - DIALS
        await client.migrate()
        await round_trip(reader, writer)
        assert stream_of(writer).stats.resumes == 1
        async with loopback.endpoint() as late:
            with pytest.raises(PeerRefused, match="too few file descriptors"):
                await echo_time(late, server)
        writer.close()


@slow
async def test_vanished_clients_take_few_descriptors_for_dials(server, visit, black_hole):
    before = server.process.num_fds()
    await vanish([session for session, _ in await visit(400)], black_hole)
    await until(lambda: before + DIALS <= server.process.num_fds() <= before + DIALS + 4)
    for _ in range(10):
        async with loopback.endpoint() as client:
            await echo_time(client, server)
        assert server.process.num_fds() < before + DIALS + 10
        await asyncio.sleep(0.1)


@slow
async def test_strangers_get_only_so_many_handshakes_while_streams_go_on(server):
    async def knock():
        (await stranger.dial()).drop()

    stranger, start = Rogue(Host(), server), now()
    async with loopback.endpoint(listen=None) as client:
        reader, writer = await client.open_connection(contact(server), "echo")
        for _ in range(20):
            await asyncio.gather(gather(knock, 20), client.migrate(), round_trip(reader, writer))
        writer.close()
    assert now() - start > (400 - STRANGERS - 1) / FAILURE_RATE
