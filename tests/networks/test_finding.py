"""Reaching a peer without the nameserver: at its last address, on the LAN, and through NAT64."""

import asyncio
import os

import pytest

from mobistream import ANYONE, Endpoint, PeerUnreachable, Reason, Settings, StreamLost
from mobistream.cli.doctor import examine
from mobistream.discovery import lan
from mobistream.ids import key_of
from mobistream.links.cache import PEERS, last_addresses, last_ips
from mobistream.links.nat64 import translate
from mobistream.protocol.addresses import Address
from mobistream.system.host import Host
from tests import loopback
from tests.roaming.support import HOUR, ROUND_TRIP, connected, now, there_and_back
from tests.traffic import echo, round_trip, stream_of

pytestmark = pytest.mark.virtual

either_family = pytest.mark.parametrize("ipv6", [False, True], ids=["IPv4", "IPv6"])


async def serving(world, machine=None, identity=None, service="echo", **options):
    robot = await world.endpoint(machine, identity, **options)
    await robot.start_server(echo, service, allow=ANYONE)
    await asyncio.sleep(1)
    return robot


async def visit(world, machine, peer, service="echo", **options):
    """Run a new program, and give how it found the peer, and how long its first echo took."""
    started, endpoint = now(), await world.endpoint(machine, **options)
    try:
        reader, writer = await endpoint.open_connection(peer, service, wait=False)
        await round_trip(reader, writer)
        result = stream_of(writer).stats.found, now() - started
        await asyncio.sleep(1)
        return result
    finally:
        await world.stop(endpoint)


def on_site(machine, *, ipv6=False):
    machine.move(ipv4=not ipv6, ipv6=ipv6, lan="site", gateway=False)
    return machine


# Last addresses


@pytest.mark.parametrize("nameserver", ["stopped", "silent", "not set"])
async def test_a_peer_that_has_not_moved_is_reached_without_the_nameserver(world, nameserver):
    robot, laptop = await serving(world), world.network.machine()
    assert (await visit(world, laptop, robot.id))[0] == "nameserver"
    if nameserver == "stopped":
        await world.stop_nameserver()
    world.nameserver_machine.silenced = nameserver == "silent"
    options = {"nameserver": []} if nameserver == "not set" else {}
    found, took = await visit(world, laptop, robot.id, **options)
    assert found == "cache" and took < 3.1 * ROUND_TRIP


async def test_a_stale_last_address_costs_no_time_and_is_replaced(world):
    robot, laptop = await serving(world), world.network.machine()
    _, first = await visit(world, laptop, robot.id)
    world.machine_of(robot).move()
    await asyncio.sleep(1)
    assert await visit(world, laptop, robot.id) == ("nameserver", pytest.approx(first, abs=0.01))
    assert list(map(str, last_addresses(laptop, robot.id))) == robot.addresses


async def test_each_program_of_one_id_is_reached_at_its_own_last_address(world):
    machine, identity, laptop = world.network.machine(), world.identity(), world.network.machine()
    for service in "ssh", "web":
        await serving(world, machine, identity, service)
        await visit(world, laptop, identity.id, service)
    await world.stop_nameserver()
    for service in "ssh", "web", "ssh":
        assert (await visit(world, laptop, identity.id, service))[0] == "cache"


@pytest.mark.parametrize("dns", ["failing", "silent"])
async def test_a_robot_whose_dns_is_broken_at_boot_reaches_its_nameserver(world, dns):
    world.network.names["ns.example"] = world.nameserver_machine.ips
    options = {"nameserver": f"{world.nameserver.id}@ns.example"}
    await world.stop(await serving(world, machine := world.network.machine(nat=True), **options))
    machine = machine.crash()
    machine.has_dns = False
    if dns == "silent":
        machine.resolve = lambda name: asyncio.Future()
    robot = await serving(world, machine, **options)
    assert (await visit(world, world.network.machine(), robot.id))[1] < 1


async def test_only_an_answer_that_led_to_the_right_key_is_remembered(world):
    names, machine = world.network.names, world.network.machine()
    for ips in world.nameserver_machine.ips, world.network.machine().ips:  # The second is a lie.
        names["ns.example"] = ips
        options = {"nameserver": f"{world.nameserver.id}@ns.example"}
        await world.stop(await serving(world, machine, **options))
    assert last_ips(machine, "ns.example") == world.nameserver_machine.ips


async def test_a_name_s_new_address_goes_before_its_last_one_that_still_answers(world):
    identity, laptop = world.identity(), world.network.machine()
    for _ in range(2):
        robot = await serving(world, None, identity, nameserver=[], listen=":7401")
        world.network.names["robot.example"] = ips = world.machine_of(robot).ips
        await visit(world, laptop, f"{identity.id}@robot.example", nameserver=[])
        assert last_ips(laptop, "robot.example")[:1] == ips


@pytest.mark.parametrize("then", ["dies", "goes on lying"])
async def test_a_lie_of_dns_does_not_hide_the_last_address(world, then):
    names, machine = world.network.names, world.network.machine()
    names["ns.example"] = world.nameserver_machine.ips
    options = {"nameserver": f"{world.nameserver.id}@ns.example"}
    await world.stop(await serving(world, machine, **options))
    names["ns.example"] = world.network.machine().ips
    await world.endpoint(machine, **options)
    await asyncio.sleep(ROUND_TRIP)
    machine.has_dns = then != "dies"
    await asyncio.sleep(2)
    assert world.nameserver.gauges.links == 1


async def test_a_name_s_new_address_is_remembered_beside_one_that_has_stayed(world):
    machine, options = world.network.machine(), {"nameserver": f"{world.nameserver.id}@ns.example"}
    for other in "10.9.9.1", "10.9.9.2":
        world.network.names["ns.example"] = [other, *world.nameserver_machine.ips]
        await world.stop(await serving(world, machine, **options))
        assert other in last_ips(machine, "ns.example")


async def test_a_peer_that_keeps_moving_does_not_wear_our_disk(world):
    pair, writes = await connected(world), []
    pair.client.machine.remember = lambda folder, *given: folder == PEERS and writes.append(given)
    for _ in range(100):
        pair.server.machine.move()
        await there_and_back(pair)
    assert 0 < len(writes) <= 12


def test_the_cache_is_written_only_when_it_changes(monkeypatch):
    writes, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: writes.append(paths) or replace(*paths))
    for addresses in ["a", "b"], ["b", "a"], ["a", "b"], ["c"]:
        Host().remember(PEERS, "key", addresses)
    assert len(writes) == 2


def test_a_damaged_cache_file_gives_what_can_be_read():
    Host().remember(
        PEERS, "id", ["\0\xff", "192.0.2.1", "name.example:1", "192.0.2.1:7401", "[::1]:0"]
    )
    assert last_addresses(Host(), "id") == (Address("192.0.2.1", 7401),)


# The LAN


@either_family
@pytest.mark.parametrize("nameserver", [True, False], ids=["out of reach", "not set"])
async def test_an_id_is_enough_on_a_lan_with_no_gateway(world, ipv6, nameserver):
    options = {} if nameserver else {"nameserver": []}
    robot = await serving(world, on_site(world.network.machine(), ipv6=ipv6), **options)
    laptop = on_site(world.network.machine(), ipv6=ipv6)
    found, took = await visit(world, laptop, robot.id, **options)
    assert found == "lan" and took < 1


@either_family
@pytest.mark.parametrize("later", ["client", "server"])
@pytest.mark.parametrize("nat", [[], ["client", "server"]], ids=["direct", "relay"])
async def test_an_open_stream_resumes_once_both_ends_are_on_one_lan(world, ipv6, later, nat):
    pair = await connected(world, nat=nat)
    ends = [pair.client, pair.server][:: 1 if later == "server" else -1]
    on_site(ends[0].machine, ipv6=ipv6)
    await asyncio.sleep(HOUR)
    on_site(ends[1].machine, ipv6=ipv6)
    assert await there_and_back(pair) < 1


async def test_a_restart_is_noticed_on_the_lan(world):
    identity, machine = world.identity(), on_site(world.network.machine())
    robot = await serving(world, machine, identity, nameserver=[])
    laptop = await world.endpoint(on_site(world.network.machine()), nameserver=[])
    reader, _ = await laptop.open_connection(robot.id, "echo")
    await serving(world, on_site(machine.crash()), identity, nameserver=[])
    with pytest.raises(StreamLost) as caught:
        await asyncio.wait_for(reader.read(), 5)
    assert caught.value.reason is Reason.RESTARTED


async def test_the_right_one_of_several_programs_gets_the_stream(world):
    identity, machine = world.identity(), on_site(world.network.machine())
    for service in "ssh", *"abcdefghijklmn", "web", "db":
        await serving(world, machine, identity, service, nameserver=[])
    for service in "ssh", "web", "db":
        laptop = on_site(world.network.machine())
        assert (await visit(world, laptop, identity.id, service, nameserver=[]))[1] < 2


async def test_with_no_nameserver_and_nobody_on_the_lan_the_error_soon_says_both(world):
    started, machine = now(), on_site(world.network.machine())
    both = r"no nameserver is set; nobody answered on the LAN \(eth0\): give its address"
    with pytest.raises(PeerUnreachable, match=both):
        await visit(world, machine, world.identity().id, nameserver=[])
    assert now() - started < 5


async def test_each_open_gets_the_whole_of_that_time(world):
    laptop = await world.endpoint(on_site(world.network.machine()), nameserver=[])
    nobody = world.identity().id

    async def time_to_fail(after):
        await asyncio.sleep(after)
        started = now()
        with pytest.raises(PeerUnreachable):
            await laptop.open_connection(nobody, "echo")
        return now() - started

    assert await asyncio.gather(time_to_fail(0), time_to_fail(2.9)) == pytest.approx(
        [3, 3], abs=0.2
    )


async def test_a_slow_last_address_that_answers_is_waited_for(world):
    robot, laptop = await serving(world), world.network.machine()
    await visit(world, laptop, robot.id)
    world.network.round_trip = 1.6
    assert (await visit(world, laptop, robot.id, nameserver=[]))[0] == "cache"


async def test_a_peer_is_found_while_hundreds_of_others_are_sought(world):
    settings, identity = Settings(open_timeout=None), world.identity()
    base = await world.endpoint(on_site(world.network.machine()), nameserver=[], settings=settings)
    for _ in range(200):
        await base.open_connection(world.identity().id, "echo", wait=False)
    ends = await base.open_connection(identity.id, "echo", wait=False)
    await asyncio.sleep(20)
    await serving(world, on_site(world.network.machine()), identity, nameserver=[])
    await asyncio.wait_for(round_trip(*ends), 20)


async def test_what_the_lan_says_costs_a_modem_nothing(world):
    robot = await serving(world, machine := on_site(world.network.machine()), nameserver=[])
    laptop = on_site(world.network.machine())
    laptop.add_modem()
    laptop._reach = lambda *_: None  # Only UDP gets through.
    with pytest.raises(PeerUnreachable, match=machine.ips[0]):
        await visit(world, laptop, robot.id, nameserver=[])
    assert laptop.dials_on["eth0"] and not laptop.dials_on["wwan0"]


async def test_a_wait_for_a_nameserver_that_is_down_is_explained_within_seconds(world, caplog):
    laptop = await world.endpoint(on_site(world.network.machine()))
    opening = asyncio.create_task(laptop.open_connection(world.identity().id, "echo"))
    await asyncio.sleep(5)
    both = r"nameserver .*: timed out; nobody answered on the LAN"
    assert [
        r for r in caplog.messages if "waiting for peer" in r and "LAN" in r and "nameserver" in r
    ]
    with pytest.raises(PeerUnreachable, match=both):
        await opening


@pytest.mark.parametrize("timeout", [None, 300])
async def test_a_longer_open_timeout_waits_for_the_peer_to_come(world, timeout):
    identity, settings = world.identity(), Settings(open_timeout=timeout)
    laptop = on_site(world.network.machine())
    visiting = asyncio.create_task(
        visit(world, laptop, identity.id, nameserver=[], settings=settings)
    )
    await asyncio.sleep(100)
    await serving(world, on_site(world.network.machine()), identity, nameserver=[])
    assert (await visiting)[0] == "lan"


async def test_a_peer_on_the_lan_that_lacks_the_service_is_said_to(world):
    robot = await serving(world, on_site(world.network.machine()), nameserver=[])
    with pytest.raises(PeerUnreachable, match="'typo'") as caught:
        await visit(world, on_site(world.network.machine()), robot.id, "typo", nameserver=[])
    assert "nobody answered" not in str(caught.value)


@pytest.mark.parametrize("end", ["robot", "laptop"])
async def test_an_end_that_has_it_turned_off_sends_nothing_to_the_lan(world, end):
    machines = {name: on_site(world.network.machine()) for name in ("robot", "laptop")}
    options = {name: {"settings": Settings(lan=name != end)} for name in machines}
    robot = await serving(world, machines["robot"], **options["robot"])
    with pytest.raises(PeerUnreachable):
        await visit(world, machines["laptop"], robot.id, **options["laptop"])
    assert machines[end].multicasts == []


@pytest.mark.parametrize(("text", "lan"), [("0", False), (" Off ", False), ("1", True), ("", True)])
def test_the_variable_turns_it_off(monkeypatch, text, lan):
    monkeypatch.setenv("MOBISTREAM_LAN", text)
    assert loopback.endpoint().settings.lan is lan


def test_a_mistyped_variable_is_refused(monkeypatch):
    monkeypatch.setenv("MOBISTREAM_LAN", "of")
    with pytest.raises(ValueError, match="MOBISTREAM_LAN: 'of' is neither 0 nor 1"):
        Endpoint()


async def test_nothing_is_asked_while_a_known_route_answers(world):
    pair = await connected(world)
    for end in pair.client, pair.server:
        end.machine.move(lan="office")
        await there_and_back(pair)
    await asyncio.sleep(HOUR)
    assert pair.client.machine.multicasts == pair.server.machine.multicasts == []


async def test_packets_on_the_lan_show_no_id_and_have_nothing_in_common(world):
    robot = await serving(world, on_site(world.network.machine()), nameserver=[])
    laptops = [on_site(world.network.machine()) for _ in range(3)]
    for laptop in laptops:
        await visit(world, laptop, robot.id, nameserver=[])
    for packets in [each.multicasts[0] for each in laptops], world.machine_of(robot).multicasts:
        pieces = [each[at : at + 4] for each in packets for at in range(4, len(each) - 3)]
        assert len(packets) == 3 and len(set(pieces)) == len(pieces)
        assert not any(piece in key_of(robot.id) + robot.id.encode() for piece in pieces)


async def test_a_flood_of_replayed_questions_gets_a_bounded_number_of_answers(world):
    robot = await serving(world, machine := on_site(world.network.machine()), nameserver=[])
    await visit(world, laptop := on_site(world.network.machine()), robot.id, nameserver=[])
    sock = laptop.open_multicast(lambda *_: None, lambda *_: None)
    for _ in range(5000):
        sock.send_to_group(laptop.multicasts[0], laptop.local_addresses())
        await asyncio.sleep(0.002)
    assert 9 * lan.SEND_RATE < len(machine.multicasts) <= 2 + lan.SEND_BURST + 10 * lan.SEND_RATE


async def test_doctor_says_how_it_found_the_peer(world):
    async def findings():
        found = []
        assert await examine(laptop, robot.id, "echo", found.append)
        return " ".join(each.outcome for each in found if each.step == "direct")

    robot = await serving(world, on_site(world.network.machine()), nameserver=[])
    laptop = on_site(world.network.machine())
    assert "which it gave on the LAN, leads to" in await findings()
    await visit(world, laptop, robot.id, nameserver=[])
    laptop.is_lan = lambda interface: False
    assert "where it was last, leads to" in await findings()


async def test_doctor_gets_past_dns_that_hangs(world, monkeypatch):
    world.network.names["ns.example"] = world.nameserver_machine.ips
    robot, laptop, found = await serving(world), world.network.machine(), []
    monkeypatch.setenv("MOBISTREAM_NAMESERVER", nameserver := f"{world.nameserver.id}@ns.example")
    await visit(world, laptop, robot.id, nameserver=nameserver)
    laptop.resolve = lambda name: asyncio.Future()
    assert await examine(laptop, robot.id, "echo", found.append)
    assert [each.verdict for each in found if each.step == "nameserver DNS"] == ["warn", "ok"]
    assert [each.verdict for each in found if each.step == "nameserver TCP"] == ["ok"]


async def test_an_answer_comes_from_whichever_listener_is_on_the_lan(world):
    (machine := on_site(world.network.machine())).add_modem()
    listen = [f"{machine.modem}:7401", f"{machine.ips[0]}:7402"]
    robot = await serving(world, machine, nameserver=[], listen=listen)
    laptop = on_site(world.network.machine())
    assert (await visit(world, laptop, robot.id, nameserver=[]))[0] == "lan"


# NAT64


@pytest.mark.parametrize(
    ("answer", "ipv6"),  # These are the examples of RFC 6052.
    [
        ("2001:db8:c000:aa::", "2001:db8:c000:221::"),
        ("2001:db8:1c0:0:aa::", "2001:db8:1c0:2:21::"),
        ("2001:db8:122:c000:0:aa00::", "2001:db8:122:c000:2:2100::"),
        ("2001:db8:122:3c0:0:aa::", "2001:db8:122:3c0:0:221::"),
        ("2001:db8:122:344:c0:0:ab00:0", "2001:db8:122:344:c0:2:2100:0"),
        ("2001:db8:122:344::c000:aa", "2001:db8:122:344::c000:221"),
        ("2001:db8::1", None),
    ],
)
def test_a_prefix_of_each_length_is_understood(answer, ipv6):
    assert translate("192.0.2.33", answer) == ipv6


@pytest.mark.parametrize("answer", ["192.0.0.170", "64:ff9b::c000:aa"])
def test_the_usual_prefix_is_guessed_and_takes_only_public_addresses(answer):
    assert (translate("8.8.4.4", answer), translate("10.0.0.1", answer)) == (
        "64:ff9b::808:404",
        None,
    )


@pytest.mark.parametrize("way", ["address", "name", "nameserver", "relay"])
async def test_an_ipv6_only_carrier_reaches_ipv4_through_nat64(world, way):
    world.network.nat64 = "fd64::"
    robot = await serving(world, machine := world.network.machine(nat=way == "relay"))
    world.network.names["robot.example"] = [f"::ffff:{machine.ips[0]}", *machine.ips]
    places = {"address": f"@{robot.addresses[0]}", "name": f"@robot.example:{robot.port}"}
    (phone := world.network.machine(nat=True)).move(ipv4=False, ipv6=True)
    options = {"nameserver": []} if way in places else {}
    assert (await visit(world, phone, robot.id + places.get(way, ""), **options))[1] < 1
    phone.has_dns = False  # The prefix is remembered too.
    assert (await visit(world, phone, robot.id + places.get(way, ""), **options))[1] < 1


async def test_a_stream_moves_onto_such_a_carrier_and_back(world):
    world.network.nat64 = "fd64::"
    pair = await connected(world, nat=["client"], nameserver=[])
    for ipv6 in True, False, True:
        pair.client.machine.move(ipv4=not ipv6, ipv6=ipv6)
        assert await there_and_back(pair) < 0.5
        assert pair.client.stream.stats.remote_address == pair.server.endpoint.addresses[0]


async def test_a_link_local_ipv4_address_does_not_hide_nat64(world):
    world.network.nat64, robot = "fd64::", await serving(world)
    (phone := world.network.machine(nat=True)).move(ipv4=False, ipv6=True)
    source_for, connect = phone.source_for, phone.connect
    phone.source_for = lambda ip: source_for(ip) or "169.254.3.4"
    phone.connect = lambda to, *rest: connect(to, *rest) if ":" in to.host else asyncio.Future()
    assert (await visit(world, phone, f"{robot.id}@{robot.addresses[0]}", nameserver=[]))[1] < 1


async def test_a_machine_with_ipv4_never_asks_for_the_prefix(world):
    robot, laptop, asked = await serving(world), world.network.machine(), []
    laptop.move(ipv6=True)
    laptop.resolve = asked.append
    await visit(world, laptop, robot.id)
    assert asked == []
