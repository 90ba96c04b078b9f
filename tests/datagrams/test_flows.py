"""Opening, allowing and ending a flow, and asyncio's conventions."""

import asyncio
import errno

import pytest

from mobistream import ANYONE, PeerRefused, Reason, State, StreamLost
from mobistream.peers import table
from mobistream.protocol.frames import MAX_DATAGRAM
from tests.datagrams.support import Noting, drive
from tests.internals import leftovers_of
from tests.roaming.support import DAY, HOUR
from tests.traffic import echo

pytestmark = pytest.mark.virtual


async def test_asyncio_s_own_echo_example_works_with_the_first_datagram(world):
    class Echo(asyncio.DatagramProtocol):
        def connection_made(self, transport):
            self.transport = transport
            transport.sendto(b"welcome")

        def datagram_received(self, data, addr):
            self.transport.sendto(data, addr)

    class Greeting(Noting):
        def connection_made(self, transport):
            super().connection_made(transport)
            for data in b"", bytearray(b"two"), memoryview(bytes(MAX_DATAGRAM)):
                transport.sendto(data)

    client, server = await world.endpoint(), await world.endpoint()
    await server.create_datagram_server(Echo, "echo", allow=[client.id])
    transport, protocol = await client.create_datagram_endpoint(Greeting, server.id, "echo")
    assert isinstance(transport, asyncio.DatagramTransport) and transport.get_protocol() is protocol
    await asyncio.sleep(1)
    assert protocol.got == [b"welcome", b"", b"two", bytes(MAX_DATAGRAM)]
    with pytest.raises(ValueError, match="Invalid address"):
        transport.sendto(b"x", ("192.0.2.1", 1))
    with pytest.raises(TypeError):
        transport.sendto("text")


async def test_an_oversized_datagram_gets_an_error_that_names_the_limit(world):
    flow = await drive(world)
    for size in MAX_DATAGRAM + 1, 1:
        flow.desk.transport.sendto(bytes(size))
    await asyncio.sleep(1)
    (error,) = flow.desk.errors
    assert error.errno == errno.EMSGSIZE and "65,507" in str(error)
    assert flow.robot.got == [b"\0"] and (flow.desk.counts.sent, flow.desk.counts.dropped) == (2, 1)


@pytest.mark.parametrize("closer", ["desk", "robot"])
async def test_what_was_sent_before_a_close_arrives_and_is_counted(world, closer):
    flow = await drive(world)
    near, far = (flow.desk, flow.robot) if closer == "desk" else (flow.robot, flow.desk)
    for number in range(40):
        near.transport.sendto(bytes([number]) * 1000)
    near.transport.close()
    assert near.transport.is_closing()
    near.transport.sendto(b"too late")
    assert await near.ended is await far.ended is None
    assert [data[0] for data in far.got] == list(range(40))
    assert (near.counts.sent, near.counts.delivered, far.stream.stats.received) == (40, 40, 40_000)
    assert not (leftovers_of(flow.client) or leftovers_of(flow.server))


async def test_an_abort_is_a_loss_for_the_peer(world):
    flow = await drive(world)
    flow.desk.transport.abort()
    assert await flow.desk.ended is None and (await flow.robot.ended).reason is Reason.ABORTED


async def test_a_handler_s_bug_is_reported_and_ends_nothing(world, loop_errors):
    flow = await drive(world)
    received = flow.robot.datagram_received
    flow.robot.datagram_received = lambda data, addr: received(bytes([1 // data[0]]), addr)
    for data in b"\0", b"\1":
        flow.desk.transport.sendto(data)
    await asyncio.sleep(1)
    assert flow.robot.got == [b"\1"] and loop_errors.pop().exc_info[0] is ZeroDivisionError


async def test_a_flow_outlives_an_outage_as_a_stream_does(world):
    flow = await drive(world)
    with world.machine_of(flow.server).outage():
        await flow.desk.send(DAY, rate=1 / HOUR)
        assert flow.desk.stream.state is State.RESUMING and flow.desk.counts.dropped >= 22
    await flow.desk.send(10)
    assert len(flow.robot.got) > 150 and flow.desk.stream.state is State.CONNECTED


async def test_access_is_checked_at_the_start_and_when_it_changes(world):
    client, server, made = await world.endpoint(), await world.endpoint(), Noting()
    serving = await server.create_datagram_server(lambda: made, "drive", allow=lambda id: allowed)
    allowed = False
    with pytest.raises(PeerRefused, match="does not allow"):
        await client.create_datagram_endpoint(Noting, server.id, "drive")
    allowed = True
    _, desk = await client.create_datagram_endpoint(Noting, server.id, "drive")
    await desk.send(1)
    desk.transport.sendto(b"on its way")
    allowed = False
    serving.check_access()
    assert isinstance(error := await desk.ended, StreamLost) and error.reason is Reason.NOT_ALLOWED
    assert len(made.got) == 20


async def test_streams_and_datagrams_are_not_taken_for_each_other(world):
    flow = await drive(world)
    await flow.server.start_server(echo, "echo", allow=ANYONE)
    with pytest.raises(PeerRefused, match="carries datagrams, not streams") as caught:
        await flow.client.open_connection(flow.server.id, "drive")
    assert caught.value.reason is Reason.WRONG_KIND
    with pytest.raises(RuntimeError, match="on a flow of datagrams"):
        flow.desk.stream.transport.write(b"bytes")
    with pytest.raises(PeerRefused, match="carries streams, not datagrams"):
        await flow.client.create_datagram_endpoint(Noting, flow.server.id, "echo")
    await flow.desk.send(1)
    assert len(flow.robot.got) == 20


async def test_a_peer_without_datagrams_is_named_and_sees_nothing(world, monkeypatch):
    def add_session(self, *arguments, **options):
        driver = real(self, *arguments, **options)
        if self.own_id == old.id:
            driver.connection.parameters.extensions = ()
        return driver

    real, client, old = table.Table.add_session, await world.endpoint(), await world.endpoint()
    monkeypatch.setattr(table.Table, "add_session", add_session)
    await old.start_server(lambda *ends: pytest.fail("it was opened"), "drive", allow=ANYONE)
    for _ in "on a new session", "on the same":
        with pytest.raises(PeerRefused, match="no datagrams: upgrade") as caught:
            await client.create_datagram_endpoint(Noting, old.id, "drive")
        assert caught.value.reason is Reason.VERSION
    assert not leftovers_of(client)
    await client.create_datagram_server(Noting, "drive", allow=ANYONE)
    with pytest.raises(PeerRefused, match="carries datagrams: upgrade") as caught:
        await old.open_connection(client.id, "drive")
    assert caught.value.reason is Reason.VERSION


async def test_flows_take_turns(world):
    world.network.rate = 50_000
    flow = await drive(world)
    _, second = await flow.client.create_datagram_endpoint(Noting, flow.server.id, "drive")
    flooding = asyncio.create_task(flow.desk.send(15, rate=300, size=1000))
    await asyncio.sleep(3)  # The pacer overshoots as it first finds the rate.
    await second.send(10)
    await flooding
    assert second.counts.delivered == 200 and flow.desk.counts.delivered > 600


async def test_an_idle_flow_costs_little_more_than_an_idle_stream(world):
    flow = await drive(world)
    await asyncio.sleep(10)
    before = (machine := world.machine_of(flow.server)).traffic
    await asyncio.sleep(HOUR)
    assert machine.traffic - before < 130_000
