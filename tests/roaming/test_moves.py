"""Moves that nobody announces. Times are those of a virtual clock, so they count round trips."""

import asyncio
import errno
import itertools

import pytest

from mobistream import PeerUnreachable, Settings, State
from mobistream.links.link import Link
from mobistream.protocol.addresses import Address
from tests.needs import slow
from tests.roaming.support import HOUR, ROUND_TRIP, connected, now, one_way, there_and_back
from tests.traffic import echo, round_trip

pytestmark = pytest.mark.virtual


@pytest.mark.parametrize(
    ("movers", "nat", "round_trips"),
    [
        (["client"], [], 4),
        (["server"], [], 4),
        (["client"], ["client"], 4),
        (["server"], ["client"], 7),
        (["client"], ["server"], 7),
        (["client", "server"], [], 7),
        (["client", "server"], ["client"], 7.5),
    ],
)
async def test_an_echo_after_a_move_takes_a_few_round_trips(world, movers, nat, round_trips):
    pair = await connected(world, nat=nat)
    for _ in range(5):
        for mover in movers:
            getattr(pair, mover).machine.move()
        assert await there_and_back(pair) <= (round_trips + 0.5) * ROUND_TRIP
        await asyncio.sleep(3)
        assert pair.client.stream.stats.path == "direct"


@pytest.mark.parametrize("nat", [[], ["client"], ["server"], ["client", "server"]])
@pytest.mark.parametrize("order", list(itertools.product(["client", "server"], repeat=2)))
@slow
async def test_a_second_move_may_come_at_any_moment_of_the_recovery(world, nat, order):
    pair = await connected(world, nat=nat)
    for gap in range(24):
        getattr(pair, order[0]).machine.move()
        await asyncio.sleep(gap * ROUND_TRIP / 3)
        getattr(pair, order[1]).machine.move()
        assert await there_and_back(pair) < 1.5, gap
        await asyncio.sleep(2)


async def test_an_idle_stream_is_ready_when_it_is_next_used(world):
    pair = await connected(world)
    for _ in range(3):
        pair.move()
        await asyncio.sleep(HOUR)
        assert await there_and_back(pair) < 1.1 * ROUND_TRIP


@pytest.mark.parametrize("mover", ["client", "server"])
@pytest.mark.parametrize("nameserver", ["down", "silent", "none"])
async def test_one_end_can_move_without_a_nameserver(world, mover, nameserver):
    pair = await connected(world, **({"nameserver": []} if nameserver == "none" else {}))
    if nameserver == "down":
        await world.stop_nameserver()
    world.nameserver_machine.silenced = nameserver == "silent"
    for end in (mover, {"client": "server", "server": "client"}[mover], mover):
        getattr(pair, end).machine.move()
        assert await there_and_back(pair) <= 4.5 * ROUND_TRIP


async def test_two_ends_that_moved_while_the_nameserver_was_down_meet_when_it_is_back(world):
    pair = await connected(world)
    await world.stop_nameserver()
    pair.move()
    await asyncio.sleep(HOUR)
    await world.start_nameserver()
    assert await there_and_back(pair) < 12


@pytest.mark.parametrize("nat", [["client"], ["client", "server"]])
async def test_a_nat_that_rebinds_in_silence_is_noticed_by_the_silence(world, nat):
    pair = await connected(world, nat=nat)
    pair.client.machine.rebind()
    assert await there_and_back(pair) < 2
    await asyncio.sleep(2)
    pair.client.machine.rebind()  # now only the heartbeat can tell the client
    assert await one_way(pair.server, pair.client) < 17


async def test_waking_from_sleep_probes_at_once(world):
    pair = await connected(world, nat=["client"])
    pair.client.machine.rebind()  # the NAT has forgotten us, and our own clock saw no time pass
    pair.server.writer.write(b"news")
    pair.client.machine.wake()
    async with asyncio.timeout(5 * ROUND_TRIP):
        assert await pair.client.reader.readexactly(4) == b"news"


async def test_a_false_alarm_of_sleep_disturbs_nothing(world):
    pair = await connected(world)
    pair.client.machine.wake()
    await asyncio.sleep(5)
    assert await there_and_back(pair) < 1.1 * ROUND_TRIP
    assert pair.client.stream.stats.resumes == 0


async def test_a_device_that_boots_offline_is_reachable_once_it_has_a_network(world):
    machine = world.network.machine()
    machine.unplug()
    robot, laptop = (
        await world.endpoint(machine),
        await world.endpoint(settings=Settings(open_timeout=None)),
    )
    await robot.start_server(echo, "echo", allow=[laptop.id])
    opening = asyncio.create_task(laptop.open_connection(robot.id, "echo"))
    await asyncio.sleep(HOUR)
    machine.move()
    async with asyncio.timeout(8 * ROUND_TRIP):
        await round_trip(*await opening)


async def test_a_stream_follows_its_ends_from_one_ip_version_to_the_other(world):
    world.nameserver_machine.move(ipv6=True)
    world.network.names["ns.example"] = world.nameserver_machine.ips
    await world.start_nameserver(relay=False)
    pair = await connected(world, nameserver=f"{world.nameserver.id}@ns.example")
    pair.server.machine.move(ipv6=True)
    for ipv6 in (True, False, True):
        pair.client.machine.move(ipv4=not ipv6, ipv6=ipv6)
        assert await there_and_back(pair) < 0.5
        assert pair.client.stream.stats.local_address.startswith("[") == ipv6
    pair.server.machine.move()  # no family in common
    await asyncio.sleep(120)
    assert pair.client.stream.state is State.RESUMING
    pair.server.machine.move(ipv4=False, ipv6=True)
    assert await there_and_back(pair) < 0.5


class Portal(Link):
    """Answers every connection with `page`."""

    def __init__(self, page):
        self.page = page

    def connection_made(self, transport):
        transport.write(self.page)

    def data_received(self, data):
        pass

    def eof_received(self):
        pass

    def connection_lost(self, error):
        pass


@pytest.mark.parametrize("answer", ["http", "wrong certificate", "silence"])
async def test_a_captive_portal_only_delays(world, answer):
    pair = await connected(world)
    machine = world.network.machine()
    if answer == "wrong certificate":
        await world.endpoint(machine, listen=":80", nameserver=[])
    else:
        page = b"HTTP/1.1 302 Found\r\n\r\n" if answer == "http" else b""
        await machine.listen(Address("", 80), lambda: Portal(page))
    pair.client.machine.portal = Address(machine.ips[0], 80)
    pair.client.machine.nat = True
    pair.client.machine.move()
    await asyncio.sleep(45)
    assert pair.client.stream.state is State.RESUMING
    pair.client.machine.portal = None  # and no event says so
    assert await there_and_back(pair) < 1.5


async def test_a_route_that_changes_with_no_address_is_followed(world):
    pair = await connected(world)
    machine = pair.client.machine
    machine.bridges = list(machine.ips)  # the old address stays, and no longer leads anywhere
    machine.move()
    assert await there_and_back(pair) <= 4.5 * ROUND_TRIP


async def test_bridges_delay_no_dial_and_their_events_cause_no_resume(world):
    machine = world.network.machine()
    machine.bridges = [f"172.{16 + number}.0.1" for number in range(10)]
    client, server = await world.endpoint(), await world.endpoint(machine)
    await asyncio.sleep(1)
    started = now()
    pair = await world.connect(client, server)
    assert now() - started < 4.5 * ROUND_TRIP
    for number in range(30):
        machine.bridges = [f"172.{16 + number % 12}.0.1", *machine.bridges[: number % 10]]
        machine.notify()
        assert await there_and_back(pair) < 1.1 * ROUND_TRIP
        await asyncio.sleep(number / 100)
    assert pair.client.stream.stats.resumes == 0


async def test_a_peer_s_name_is_resolved_again_on_each_round(world):
    client = await world.endpoint(nameserver=[], listen=None)
    server = await world.endpoint(nameserver=[], listen=":7401")
    world.network.names["robot.example"] = world.machine_of(server).ips
    pair = await world.connect(client, server, f"{server.id}@robot.example")
    pair.server.machine.move()
    await asyncio.sleep(30)
    world.network.names["robot.example"] = pair.server.machine.ips
    assert await there_and_back(pair) < 1.5


async def test_a_nameserver_s_name_is_resolved_again_on_each_round(world):
    world.network.names["ns.example"] = world.nameserver_machine.ips
    pair = await connected(world, nameserver=f"{world.nameserver.id}@ns.example")
    world.nameserver_machine.move()
    pair.move()
    await asyncio.sleep(30)
    world.network.names["ns.example"] = world.nameserver_machine.ips
    assert await there_and_back(pair) < 2


async def test_an_unreachable_peer_is_reported_with_what_was_tried(world):
    client, server = await world.endpoint(), await world.endpoint()
    with pytest.raises(PeerUnreachable, match=r"in 30 s.*does not serve 'echo'"):
        await client.open_connection(server.id, "echo")
    with pytest.raises(PeerUnreachable, match="no record of the peer"):
        await client.open_connection(world.identity().id, "echo")
    with pytest.raises(PeerUnreachable, match=f"{client.addresses[0]}: wrong key"):
        await client.open_connection(f"{server.id}@{client.addresses[0]}", "echo")
    with pytest.raises(PeerUnreachable, match=r"nowhere\.example:7401: Name or service not known"):
        await client.open_connection(f"{server.id}@nowhere.example", "echo")
    world.machine_of(client).dial_error = errno.EHOSTUNREACH
    with pytest.raises(PeerUnreachable, match="No route to host"):
        await client.open_connection(f"{server.id}@10.9.9.9", "echo")


async def test_two_ends_behind_nats_are_relayed_until_they_can_go_direct(world):
    pair = await connected(world, nat=["client", "server"])
    assert await there_and_back(pair) < 2.1 * ROUND_TRIP
    assert pair.client.stream.stats.path == pair.server.stream.stats.path == "relay"
    await asyncio.sleep(HOUR)
    assert pair.client.stream.stats.resumes == 0
    pair.server.machine.nat = False
    pair.server.machine.move()
    await asyncio.sleep(2)
    assert pair.client.stream.stats.path == pair.server.stream.stats.path == "direct"
    await there_and_back(pair)


async def test_a_relayed_stream_goes_direct_when_a_firewall_opens_in_silence(world):
    pair = await connected(world, nat=["client", "server"])
    await asyncio.sleep(HOUR)
    pair.server.machine.nat = False
    await asyncio.sleep(310)
    assert pair.client.stream.stats.path == "direct"


async def test_a_stranger_who_is_not_relayed_is_logged_and_told(world, caplog):
    client, server = [await world.endpoint(world.network.machine(nat=True)) for _ in range(2)]
    await server.start_server(echo, "echo", allow=[])
    with pytest.raises(PeerUnreachable, match="the peer declined"):
        await client.open_connection(server.id, "echo")
    assert caplog.records[0].msg.fields == {"peer": client.id}
