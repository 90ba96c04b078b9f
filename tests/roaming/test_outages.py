"""Outages, slow paths and restarts, on a virtual clock."""

import asyncio
import errno
import logging

import pytest

from mobistream import ANYONE, Reason, Settings, State, StreamLost
from mobistream.links import tls
from mobistream.system import interfaces
from tests.roaming.support import (
    DAY,
    HOUR,
    MINUTE,
    ROUND_TRIP,
    connected,
    now,
    one_way,
    there_and_back,
)
from tests.traffic import echo, payload, round_trip, send, small, stream_of

pytestmark = pytest.mark.virtual


async def test_a_night_long_outage_logs_one_line_for_each_change(world, caplog):
    pair = await connected(world)
    with caplog.at_level(logging.INFO, "mobistream"):
        with pair.outage():
            pair.client.writer.write(b"x")
            await asyncio.sleep(8 * HOUR)
        assert await pair.server.reader.readexactly(1) == b"x"
        await asyncio.sleep(MINUTE)
    events = sorted(record.msg.name for record in caplog.records)
    changes = 2 * pair.client.stream.stats.resumes  # the relay may win the race, for a moment
    assert changes <= 4
    link_events = [*changes * ["link down"], *changes * ["link up"]]
    assert events == [*link_events, "nameserver lost", "nameserver reached"]


async def test_retries_slow_down_and_are_shared_by_a_peer_s_streams(world):
    pair = await connected(world, nameserver=[])
    client, server = pair.client.endpoint, pair.server.endpoint
    await server.start_server(echo, "echo", allow=ANYONE)
    ends = [
        await client.open_connection(f"{server.id}@{server.addresses[0]}", "echo")
        for _ in range(50)
    ]
    with pair.outage():
        await asyncio.sleep(10 * MINUTE)
        before = pair.client.machine.dials
        await asyncio.sleep(HOUR)
        assert pair.client.machine.dials - before < 25
    pair.client.machine.notify()
    async with asyncio.timeout(10 * ROUND_TRIP):
        await asyncio.gather(*(round_trip(*end) for end in ends))


async def test_a_write_makes_retries_quick_again(world):
    pair = await connected(world, nameserver=[])
    with pair.outage():
        await asyncio.sleep(DAY)
    assert await there_and_back(pair) < 1.5


async def test_the_shorter_patience_wins_at_both_ends(world):
    client = await world.endpoint(settings=Settings(patience=HOUR))
    pair = await world.connect(client, await world.endpoint())
    with pair.outage():
        await asyncio.sleep(HOUR - 1)
        assert pair.server.stream.state is State.RESUMING
        await asyncio.sleep(30)
        for end in (pair.client, pair.server):
            with pytest.raises(StreamLost) as caught:
                await end.reader.read()
            assert caught.value.reason is Reason.PATIENCE


async def test_six_days_away_are_within_the_default_patience(world):
    pair = await connected(world, nameserver=[])
    pair.client.machine.unplug()
    await asyncio.sleep(6 * DAY)
    pair.client.machine.move()
    assert await there_and_back(pair) <= 4.5 * ROUND_TRIP


@pytest.mark.parametrize("code", ["ETIMEDOUT", "EHOSTUNREACH", "ENETUNREACH", "ENETDOWN"])
async def test_a_spell_of_network_errors_is_never_raised(world, code):
    pair = await connected(world, nat=["client"])
    pair.client.machine.dial_error = getattr(errno, code)
    pair.client.machine.cut(getattr(errno, code))
    await asyncio.sleep(20)
    pair.client.machine.dial_error = None
    assert await there_and_back(pair) < 1.5


async def test_a_backlog_crosses_a_slow_link_that_is_cut_every_few_seconds(world):
    world.network.rate = 5000
    pair = await connected(world, settings=small(wrap=100_003, window=100_000, max_window=100_000))
    sending = asyncio.create_task(send(pair.client.writer, data := payload(300_000)))
    reading = asyncio.create_task(pair.server.reader.read())
    for _ in range(100):
        if (await asyncio.wait([reading], timeout=3))[0]:
            break
        pair.client.machine.cut()
    assert reading.result() == data
    await sending


@pytest.mark.parametrize("rate", [1200, 10_000, 100_000])
@pytest.mark.parametrize("both_ways", [False, True])
async def test_a_saturated_slow_link_is_not_taken_for_dead(world, rate, both_ways):
    world.network.rate = rate
    client, server = await world.endpoint(), await world.endpoint()
    pair = await world.connect(client, server)
    await asyncio.sleep(20)
    resumes, data = pair.client.stream.stats.resumes, payload(min(rate * 60, 1_000_000))
    pair.server.writer.write(data if both_ways else b"")
    pair.client.writer.write(data)
    assert await pair.server.reader.readexactly(len(data)) == data
    assert pair.client.stream.stats.resumes == resumes


@pytest.mark.parametrize("power_cut", [False, True])
@pytest.mark.parametrize("nat", [[], ["client", "server"]])
async def test_a_restarted_server_is_a_loss_within_seconds(world, power_cut, nat):
    client, server = [await world.endpoint(world.network.machine(nat=bool(nat))) for _ in range(2)]
    await server.start_server(echo, "echo", allow=ANYONE)
    reader, writer = await client.open_connection(server.id, "echo")
    machine = world.machine_of(server)
    machine.silenced = power_cut
    successor = await world.endpoint(machine.crash(), server.identity)
    await successor.start_server(echo, "echo", allow=ANYONE)
    started = now()
    with pytest.raises(StreamLost) as caught:
        await reader.read()
    assert caught.value.reason is Reason.RESTARTED
    assert now() - started < 3
    await round_trip(*await client.open_connection(server.id, "echo"))
    assert stream_of(writer).state is State.LOST


async def test_a_sibling_process_cannot_declare_a_stream_lost(world):
    pair = await connected(world)
    server = pair.server.endpoint
    sibling = await world.endpoint(pair.server.machine, server.identity)
    await sibling.start_server(echo, "echo", allow=ANYONE)
    await round_trip(*await pair.client.endpoint.open_connection(server.id, "echo"))
    pair.move()
    assert await there_and_back(pair) < 1


@pytest.mark.parametrize("nameserver", [True, False])
async def test_a_clone_cannot_end_a_stream_during_the_real_peer_s_outage(world, caplog, nameserver):
    options = {"listen": ":7401"} | ({} if nameserver else {"nameserver": []})
    client, server = await world.endpoint(**options), await world.endpoint(**options)
    await server.start_server(echo, "echo", allow=ANYONE)
    world.network.names["robot"] = world.machine_of(server).ips
    end = await client.open_connection(f"{server.id}@robot", "echo")
    clone = await world.endpoint(identity=server.identity, **options)
    await clone.start_server(echo, "echo", allow=ANYONE)
    world.network.names["robot"] = world.machine_of(server).ips + world.machine_of(clone).ips
    with world.machine_of(server).outage():
        end[1].write(b"anyone there?")
        await asyncio.sleep(10)
    assert await end[0].readexactly(13) == b"anyone there?"
    assert "another process of the peer answered (two machines hold one id)" in caplog.text
    warnings = [record for record in caplog.records if record.msg.name.startswith("two machines")]
    assert len(warnings) == 2 * nameserver  # the nameserver's, and the client's


async def test_a_reboot_ends_a_stream_in_seconds_and_is_not_taken_for_a_clone(world, caplog):
    pair = await connected(world)
    with pair.server.machine.outage():
        rebooted = pair.server.machine.crash()
    successor = await world.endpoint(rebooted, pair.server.endpoint.identity)
    await successor.start_server(echo, pair.server.stream.service, allow=ANYONE)
    pair.client.writer.write(b"hello")
    with pytest.raises(StreamLost, match="restarted"):
        await asyncio.wait_for(pair.client.reader.read(), 5)
    assert "two machines" not in caplog.text


async def test_a_relayed_user_whom_the_nameserver_removes_is_told_why(world, caplog):
    removed = set()
    await world.start_nameserver(allow=lambda id: id not in removed)
    pair = await connected(world, nat=["client", "server"])
    removed.add(pair.client.endpoint.id)
    world.nameserver.check_access()
    await asyncio.sleep(2)
    assert "waiting for peer" in caplog.text
    await asyncio.sleep(HOUR)
    (told,) = [record for record in caplog.records if record.msg.name == "waiting for peer"]
    assert pair.client.machine.dials < HOUR / 2
    assert "this id is not admitted" in told.msg.fields["cause"]


@pytest.mark.parametrize("nat", [(), ("client", "server")])
async def test_a_link_is_replaced_before_its_tls_keys_are_used_up(world, monkeypatch, nat):
    pair = await connected(world, nat=nat)
    monkeypatch.setattr(tls, "MAX_RECORDS", 50)
    for _ in range(200):
        await one_way(pair.client, pair.server)
    assert pair.client.stream.stats.resumes >= 4


async def test_a_longer_heartbeat_sends_less(world):
    async def sent_in_an_hour(heartbeat):
        pair = await connected(world, settings=Settings(heartbeat=heartbeat))
        before = sum(end.sent for end in pair.client.machine.connections)
        await asyncio.sleep(HOUR)
        assert await one_way(pair.server, pair.client) < ROUND_TRIP
        return sum(end.sent for end in pair.client.machine.connections) - before

    assert 15 * await sent_in_an_hour(300) < await sent_in_an_hour(None)


@pytest.mark.parametrize("step", [8 * HOUR, -56 * 365 * DAY])
async def test_a_jump_of_the_wall_clock_counts_as_waking(monkeypatch, step):
    offset, wakes = 0, []
    monkeypatch.setattr(interfaces.time, "time", lambda: now() + offset)
    watcher = interfaces.Watcher(list, lambda: None, lambda: wakes.append(now()))
    await asyncio.sleep(10.5)
    offset = step
    await asyncio.sleep(10)
    watcher.close()
    assert wakes == [11]


async def test_an_outage_that_a_link_survives_does_not_slow_the_noticing_of_the_next(world):
    pair = await connected(world, nameserver=[], nat=["client"])
    pair.client.machine.dial_error = errno.ENETUNREACH  # so that only the old link can recover
    with pair.outage():
        pair.client.writer.write(b"x")
        flushing = asyncio.create_task(pair.client.stream.flush())
        await asyncio.sleep(5 * MINUTE)
    await flushing
    assert await pair.server.reader.readexactly(1) == b"x"
    assert pair.client.stream.stats.resumes == 0
    pair.client.machine.dial_error = None
    pair.client.machine.rebind()
    assert await there_and_back(pair) < 3
