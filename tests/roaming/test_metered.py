"""What a robot spends on dials while it is in a state that it can't mend."""

import asyncio
import contextlib
import errno
import itertools

import pytest

from mobistream import ANYONE, PeerUnreachable, Settings
from mobistream.discovery import messages as m
from mobistream.fleet import joining
from mobistream.ids import short
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.tls import TlsContext
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import Codec, Hello
from mobistream.system.proxy import ProxyError
from mobistream.testing.network import Machine
from nameserver.limits import Limits
from tests.fleet.conftest import syncs  # noqa: F401
from tests.fleet.support import Site
from tests.needs import slow
from tests.roaming.support import HOUR, MINUTE, connected, there_and_back
from tests.roaming.test_moves import Portal
from tests.traffic import echo

pytestmark = pytest.mark.virtual

GOAL, NEAR_IDLE = 300_000, 200_000  # bytes an hour
STATES = []


def state(function):
    """It takes a `Scene`, and gives the robot's machine."""
    STATES.append(function)
    return function


class Scene:
    def __init__(self, world, folder, monkeypatch):
        self.world, self.folder, self.monkeypatch = world, folder, monkeypatch
        self.tasks = []
        self.pairs = []  # a stream closes when its writer is dropped
        self.nameserver_port = world.nameserver.port
        # A metered uplink may look like a LAN, as a tethered phone does.
        monkeypatch.setattr(Machine, "is_lan", lambda _, interface: interface == "eth0")

    def start(self, coroutine):
        self.tasks.append(task := asyncio.create_task(coroutine))
        return task

    def every(self, seconds, action):
        async def repeat():
            while True:
                await asyncio.sleep(seconds)
                action()

        self.start(repeat())

    async def robot(self, *, nat=False, **options):
        robot = await self.world.endpoint(self.world.network.machine(nat=nat), **options)
        await robot.start_server(echo, "echo", allow=ANYONE)
        await asyncio.sleep(1)
        return robot

    async def connected(self, **options):
        self.pairs.append(pair := await connected(self.world, **options))
        return pair

    async def lone_machine(self, **options):
        return self.world.machine_of(await self.robot(**options))

    async def replace_nameserver(self, accept):
        await self.world.stop_nameserver()
        await self.world.nameserver_machine.listen(Address("", self.nameserver_port), accept)

    async def site(self):
        await (site := Site(self.world, self.folder)).found()
        return site

    async def kill_clients(self, count, *, output, power_cut=False):
        robot = await self.robot()
        for _ in range(count):
            pair = await self.world.connect(await self.world.endpoint(), robot)
            await asyncio.sleep(1)
            pair.client.machine.silenced = power_cut
            pair.client.machine.crash().silenced = power_cut
            pair.server.writer.write(output)
            self.pairs.append(pair)
        return self.world.machine_of(robot)

    def join(self, site, token):
        links = LinkManager(self.world.network.machine(), site.home("new").identity())

        async def join():
            async with contextlib.aclosing(links):
                await joining.join(site.home("new"), links, token, "new", wait=True)

        return links.host, self.start(join())


@pytest.fixture
async def scene(world, tmp_path, syncs, monkeypatch):  # noqa: F811
    monkeypatch.delenv("MOBISTREAM_LISTEN")  # the machines are simulated
    yield (scene := Scene(world, tmp_path, monkeypatch))
    for task in scene.tasks:
        task.cancel()
    await asyncio.gather(*scene.tasks, return_exceptions=True)


def holder_of(identity):
    context = TlsContext(identity)
    return lambda: Link(context, m.AS_NAMESERVER)


class HangingUp(Portal):
    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.transport.abort()


@state
async def removed(scene):
    site = await scene.site()
    await site.add("rover", "robots")
    robot = await site.start("rover")
    await site.edit("remove", "rover")
    return scene.world.machine_of(robot)


@state
async def unknown_to_a_nameserver_that_cannot_take_the_roster_back(scene):
    site = await scene.site()
    await site.add("rover", "robots")
    await site.start_nameserver(keep=1)
    scene.monkeypatch.setattr("mobistream.fleet.screening.MAX_ENTRIES", 1)
    return scene.world.machine_of(await site.start("rover"))


@state
async def not_admitted(scene):
    await scene.world.start_nameserver(allow=lambda id: False)
    return await scene.lone_machine()


@state
async def not_admitted_at_either_of_two_addresses(scene):
    scene.world.nameserver_machine.move(ipv6=True)
    await scene.world.start_nameserver(allow=lambda id: False)
    scene.world.network.names["ns"] = scene.world.nameserver_machine.ips
    (machine := scene.world.network.machine()).move(ipv6=True)
    await scene.world.endpoint(machine, nameserver=f"{scene.world.nameserver.id}@ns")
    return machine


@state
async def attached_and_then_denied_for_a_limit(scene):
    await scene.world.start_nameserver(limits=Limits(watches=1))
    robot = await scene.robot(settings=Settings(open_timeout=None))
    for _ in range(2):
        scene.start(robot.open_connection(scene.world.identity().id, "echo"))
    return scene.world.machine_of(robot)


@state
async def nameserver_has_another_key(scene):
    await scene.replace_nameserver(holder_of(scene.world.identity()))
    return await scene.lone_machine()


@state
async def nameserver_has_another_version(scene):
    context = TlsContext(identity := scene.world.identity())
    codec = Codec(Hello("mobistream-nameserver", m.VERSION + 1), {})
    await scene.replace_nameserver(lambda: Link(context, codec))
    return await scene.lone_machine(
        nameserver=f"{identity.id}@{scene.world.nameserver_machine.ips[0]}"
    )


@state
async def nameserver_is_full(scene):
    await scene.replace_nameserver(lambda: HangingUp(b""))
    return await scene.lone_machine()


@state
async def nameserver_refuses(scene):
    pair = await scene.connected()
    await scene.world.stop_nameserver()
    return pair.server.machine


@state
async def nameserver_with_a_dns_name_is_silent(scene):
    scene.world.network.names["ns"] = scene.world.nameserver_machine.ips
    pair = await scene.connected(nameserver=f"{scene.world.nameserver.id}@ns")
    scene.world.nameserver_machine.silenced = True
    return pair.server.machine


@state
async def web_server_in_place_of_the_nameserver(scene):
    await scene.replace_nameserver(lambda: Portal(b"HTTP/1.1 400 Bad Request\r\n\r\n"))
    return await scene.lone_machine()


@state
async def portal_accepts_and_is_silent(scene):
    await scene.replace_nameserver(lambda: Portal(b""))
    return await scene.lone_machine()


@state
async def proxy_refuses(scene):
    async def connect(address, link, options):
        if not options.proxy:
            raise OSError(errno.ENETUNREACH, "Network is unreachable")
        machine.traffic += 4500  # with an error page
        raise ProxyError("the proxy answered 403 Forbidden")

    machine = scene.world.network.machine()
    machine.connect = connect
    await scene.world.endpoint(machine, proxy="http://10.9.9.9:3128")
    return machine


@state
async def client_killed(scene):
    return await scene.kill_clients(1, output=b"")


@state
async def client_killed_with_output_waiting(scene):
    return await scene.kill_clients(1, output=b"logout")


@state
async def ten_clients_killed(scene):
    return await scene.kill_clients(10, output=b"logout")


@state
async def ten_clients_lose_power(scene):
    return await scene.kill_clients(10, output=b"logout", power_cut=True)


@state
async def client_killed_and_output_goes_on(scene):
    machine = await scene.kill_clients(1, output=b"", power_cut=True)
    scene.every(1, lambda: scene.pairs[0].server.writer.write(b"."))
    return machine


async def address_taken(scene, *, same_key):
    pair = await scene.connected(listen=":7401")
    successor = pair.client.machine.crash()
    if same_key:  # on another machine, which can't say that the first is dead
        pair.client.machine.network.reassign(successor, successor.ips, [])
        (clone := scene.world.network.machine()).ips = successor.ips
        clone.rebind()
        successor = clone
    identity = pair.client.endpoint.identity if same_key else None
    await scene.world.endpoint(successor, identity, listen=":7401", nameserver=[])
    pair.server.writer.write(b"logout")
    return pair.server.machine


@state
async def another_key_at_the_peer_s_address(scene):
    return await address_taken(scene, same_key=False)


@state
async def another_instance_at_the_peer_s_address(scene):
    return await address_taken(scene, same_key=True)


@state
async def relayed_with_no_direct_path(scene):
    return (await scene.connected(nat=["client", "server"])).server.machine


async def open_for_ever(scene, peer, service="echo"):
    robot = await scene.robot(settings=Settings(open_timeout=None))
    scene.start(robot.open_connection(peer, service))
    return scene.world.machine_of(robot)


@state
async def relay_is_off(scene):
    await scene.world.start_nameserver(relay=False)
    return await open_for_ever(scene, (await scene.robot(nat=True)).id)


@state
async def relay_is_declined(scene):
    peer = await scene.world.endpoint(scene.world.network.machine(nat=True))
    await peer.start_server(echo, "echo", allow=[scene.world.identity().id])
    return await open_for_ever(scene, peer.id)


@state
async def open_to_a_silent_address(scene):
    return await open_for_ever(scene, f"{scene.world.identity().id}@10.9.9.9")


@state
async def open_to_a_service_that_the_peer_lacks(scene):
    peer = await scene.robot()
    return await open_for_ever(scene, f"{peer.id}@{peer.addresses[0]}", "ssh")


@state
async def open_to_a_service_that_a_connected_peer_lacks(scene):
    pair = await scene.connected(settings=Settings(open_timeout=None))
    peer = pair.server.endpoint
    scene.start(pair.client.endpoint.open_connection(f"{peer.id}@{peer.addresses[0]}", "ssh"))
    return pair.client.machine


@state
async def standby_link_cannot_be_made(scene):
    (machine := scene.world.network.machine()).add_modem()
    machine.dead_uplinks = {"wwan0"}
    robot = await scene.world.endpoint(machine, settings=Settings(standby=True))
    scene.pairs.append(await scene.world.connect(robot, await scene.world.endpoint()))
    return machine


@state
async def join_is_refused(scene):
    site = await scene.site()
    token = await site.invite("robots")
    await scene.world.start_nameserver()
    return scene.join(site, token)[0]


@state
async def join_meets_another_key(scene):
    site = await scene.site()
    token = await site.invite("robots")
    await scene.replace_nameserver(holder_of(scene.world.identity()))
    return scene.join(site, token)[0]


@state
async def not_admitted_and_moving(scene):
    scene.every(10 * MINUTE, (machine := await not_admitted_at_either_of_two_addresses(scene)).move)
    return machine


@state
async def nameserver_has_another_key_and_the_robot_moves(scene):
    scene.every(10 * MINUTE, (machine := await nameserver_has_another_key(scene)).move)
    return machine


@state
async def nameserver_link_is_reset_every_two_seconds(scene):
    scene.every(2, (machine := await scene.lone_machine()).cut)
    return machine


@state
async def link_to_a_nameserver_with_two_addresses_is_reset_every_35_seconds(scene):
    scene.world.nameserver_machine.move(ipv6=True)
    scene.world.network.names["ns"] = scene.world.nameserver_machine.ips
    (machine := scene.world.network.machine()).move(ipv6=True)
    await scene.world.endpoint(machine, nameserver=f"{scene.world.nameserver.id}@ns")
    scene.every(35, machine.cut)
    return machine


async def writing_behind_a_portal(scene):
    pair = await scene.connected(nat=["server"])
    machine, portal = pair.server.machine, scene.world.network.machine()
    await portal.listen(Address("", 80), lambda: Portal(b"HTTP/1.1 302 Found\r\n\r\n"))
    machine.portal = Address(portal.ips[0], 80)
    machine.move()
    scene.every(1, lambda: pair.server.writer.write(b"."))
    return machine


async def hourly(machine, seconds):
    before = machine.traffic
    await asyncio.sleep(seconds)
    return (machine.traffic - before) * HOUR / seconds


COMMON = removed, nameserver_has_another_key, client_killed_with_output_waiting


@pytest.mark.parametrize(
    "enter", [each if each in COMMON else pytest.param(each, marks=slow) for each in STATES]
)
async def test_a_state_that_does_not_mend_costs_little_after_three_minutes(scene, enter):
    machine = await enter(scene)
    await asyncio.sleep(3 * MINUTE)
    early = await hourly(machine, 2 * MINUTE)
    await asyncio.sleep(10 * MINUTE)
    late = await hourly(machine, 30 * MINUTE)
    assert early <= GOAL
    assert late <= NEAR_IDLE


async def retry_against_a_nameserver_that_refuses(scene):
    await scene.world.start_nameserver(allow=lambda id: False)
    return scene.world.identity().id


async def retry_against_a_wrong_key(scene):
    return f"{scene.world.identity().id}@{(await scene.robot()).addresses[0]}"


async def retry_against_a_peer_that_declines_the_relay(scene):
    peer = await scene.world.endpoint(scene.world.network.machine(nat=True))
    await peer.start_server(echo, "echo", allow=[scene.world.identity().id])
    return peer.id


@pytest.mark.parametrize(
    "find_peer",
    [
        retry_against_a_nameserver_that_refuses,
        retry_against_a_wrong_key,
        retry_against_a_peer_that_declines_the_relay,
    ],
)
async def test_an_open_that_keeps_failing_costs_about_one_round_each_time(scene, find_peer):
    peer, robot = await find_peer(scene), await scene.robot()
    machine, costs = scene.world.machine_of(robot), []
    for _ in range(10):
        before = machine.traffic
        with pytest.raises(PeerUnreachable):
            await robot.open_connection(peer, "echo")
        await asyncio.sleep(30)
        costs.append(machine.traffic - before)
    assert max(costs[3:]) < 7500  # which is less than two handshakes


async def test_an_open_that_has_kept_failing_succeeds_at_once_after_the_cure(scene):
    robot, allowed = await scene.robot(nat=True), set()
    peer = await scene.world.endpoint(scene.world.network.machine(nat=True))
    await peer.start_server(echo, "echo", allow=allowed.__contains__)
    for _ in range(8):
        with pytest.raises(PeerUnreachable):
            await robot.open_connection(peer.id, "echo")
    allowed.add(robot.id)
    async with asyncio.timeout(1):
        await robot.open_connection(peer.id, "echo")


@pytest.mark.parametrize("output", [b"", b"logout"])
@pytest.mark.parametrize("dead", [3, 10])
async def test_dead_clients_do_not_hold_up_a_live_one_that_cannot_find_us(scene, dead, output):
    world, robot = scene.world, await scene.robot(nameserver=[])
    contact = f"{robot.id}@{robot.addresses[0]}"
    for _ in range(dead + 1):
        scene.pairs.append(await world.connect(await world.endpoint(nameserver=[]), robot, contact))
    await asyncio.sleep(1)
    *others, live = scene.pairs
    for pair in others:
        pair.client.machine.silenced = True
        pair.client.machine.crash().silenced = True
        pair.server.writer.write(output)
    with live.client.machine.outage():
        world.machine_of(robot).move()
        await asyncio.sleep(15 * MINUTE)
    assert await there_and_back(live) < 5 * MINUTE  # the longest gap between rounds


async def test_a_robot_that_keeps_writing_behind_a_portal_stays_within_the_goal(scene):
    machine = await writing_behind_a_portal(scene)
    await asyncio.sleep(3 * MINUTE)
    assert await hourly(machine, 2 * MINUTE) <= GOAL
    assert await hourly(machine, 30 * MINUTE) <= GOAL


@pytest.mark.parametrize("minutes", [4, 5, 6])
async def test_a_robot_that_keeps_writing_resumes_soon_after_a_portal_opens(scene, minutes):
    machine = await writing_behind_a_portal(scene)
    await asyncio.sleep(minutes * MINUTE)
    machine.portal = None
    await asyncio.wait_for(scene.pairs[0].client.reader.read(1), 45)


async def test_a_nameserver_that_has_hung_up_for_minutes_is_soon_reached_again(scene):
    await scene.robot()
    await scene.world.stop_nameserver()
    address = Address("", scene.nameserver_port)
    front = await scene.world.nameserver_machine.listen(address, lambda: HangingUp(b""))
    await asyncio.sleep(3 * MINUTE)
    front.close()
    await scene.world.start_nameserver()
    await asyncio.sleep(45)
    assert scene.world.nameserver.gauges.links == 1


async def test_frequent_moves_do_not_slow_the_return_to_the_nameserver(scene):
    machine = await scene.lone_machine(nat=True)
    for _ in range(30):
        await asyncio.sleep(10)
        machine.move()
        dials = machine.dials
        await asyncio.sleep(0.2)
        assert machine.dials == dials + 1


async def shut_out(scene):
    """A robot whose nameserver has just begun to admit it, and which is not due to dial."""
    admitted = set()
    await scene.world.start_nameserver(allow=admitted.__contains__)
    robot, peer = await scene.robot(), await scene.robot()
    await asyncio.sleep(10 * MINUTE)
    dials = (machine := scene.world.machine_of(robot)).dials
    while machine.dials == dials:
        await asyncio.sleep(1)
    await asyncio.sleep(5)
    admitted |= {robot.id, peer.id}
    scene.world.machine_of(peer).move()
    await asyncio.sleep(1)
    assert scene.world.nameserver.gauges.links == 1
    return robot, peer


@pytest.mark.parametrize("event", ["move", "notify", "wake"])
async def test_a_network_event_still_dials_at_once(scene, event):
    robot, _ = await shut_out(scene)
    getattr(scene.world.machine_of(robot), event)()
    await asyncio.sleep(0.2)
    assert scene.world.nameserver.gauges.links == 2


async def test_a_user_s_request_still_dials_at_once(scene):
    robot, peer = await shut_out(scene)
    async with asyncio.timeout(0.5):
        await robot.open_connection(peer.id, "echo")


async def test_a_new_stream_dials_at_once_while_an_old_one_waits(scene):
    robot = await scene.robot(settings=Settings(open_timeout=None), nameserver=[])
    machine, identity = scene.world.network.machine(), scene.world.identity()
    stranger = await scene.world.endpoint(machine, listen=":7401")
    contact = f"{identity.id}@{machine.ips[0]}"
    scene.start(robot.open_connection(contact, "echo"))
    await asyncio.sleep(10 * MINUTE)
    await scene.world.stop(stranger)
    peer = await scene.world.endpoint(machine, identity, listen=":7401")
    await peer.start_server(echo, "echo", allow=ANYONE)
    async with asyncio.timeout(0.5):
        await robot.open_connection(contact, "echo")


async def test_a_robot_that_is_admitted_again_returns_unprompted(scene):
    await shut_out(scene)
    await asyncio.sleep(5 * MINUTE + 10)
    assert scene.world.nameserver.gauges.links == 2


async def longest_gap(times):
    """In three hours, once the pauses are full."""
    await asyncio.sleep(15 * MINUTE)
    times.clear()
    await asyncio.sleep(3 * HOUR)
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def timed(accept, times):
    def accept_and_note():
        times.append(asyncio.get_running_loop().time())
        return accept()

    return accept_and_note


async def test_a_handshake_is_tried_every_five_minutes_though_no_write_waits(scene):
    pair, times = await scene.connected(listen=":7401", nameserver=[]), []
    await pair.server.machine.crash().listen(
        Address("", 7401), timed(holder_of(scene.world.identity()), times)
    )
    assert await longest_gap(times) <= 5 * MINUTE + 1


async def test_the_route_with_the_right_key_gets_every_other_turn(scene):
    world, times, others = scene.world, [], []
    machines = [world.network.machine() for _ in range(4)]
    context = TlsContext(identity := world.identity())

    def deny(link):
        async def answer():
            await link.receive()
            link.send([m.Denied("not admitted")])
            link.finish()

        scene.start(answer())

    address = Address("", scene.nameserver_port)
    await machines[0].listen(
        address, timed(lambda: Link(context, m.AS_NAMESERVER, on_connected=deny), times)
    )
    await machines[1].listen(address, timed(holder_of(world.identity()), others))
    for machine in machines[2:]:
        await machine.listen(address, holder_of(world.identity()))
    world.network.names["ns"] = [machine.ips[0] for machine in machines]
    await scene.robot(nameserver=f"{identity.id}@ns")
    gaps = await asyncio.gather(longest_gap(times), longest_gap(others))
    assert gaps == pytest.approx([10 * MINUTE, 30 * MINUTE], abs=5)


async def test_network_events_that_change_nothing_do_not_keep_dials_quick(scene):
    machine = await not_admitted(scene)
    scene.every(10, machine.notify)
    await asyncio.sleep(3 * MINUTE)
    assert await hourly(machine, HOUR) <= NEAR_IDLE


@slow
@pytest.mark.parametrize("nat", [[], ["server"]])
@pytest.mark.parametrize("seed", range(8))
async def test_a_write_gets_through_soon_after_a_long_stay_behind_a_portal(world, nat, seed):
    world.network.random.seed(seed + 1)
    pair = await connected(world, nat=nat)
    await (portal := world.network.machine()).listen(Address("", 80), lambda: HangingUp(b""))
    pair.client.machine.portal, pair.client.machine.nat = Address(portal.ips[0], 80), True
    pair.client.machine.move()
    await asyncio.sleep(20 * MINUTE)
    pair.client.machine.portal = None
    assert await there_and_back(pair) < 1.5


@pytest.mark.parametrize("minutes", [2, 5, 60])
async def test_a_silent_nameserver_is_found_again_within_twenty_seconds(scene, minutes):
    with scene.world.nameserver_machine.outage():
        await scene.robot()
        await asyncio.sleep(minutes * MINUTE)
    await asyncio.sleep(20)
    assert scene.world.nameserver.gauges.links == 1


async def test_a_move_ends_the_wait_to_join(scene):
    site = await scene.site()
    token = await site.invite("robots")
    await scene.world.start_nameserver()
    machine, joined = scene.join(site, token)
    await asyncio.sleep(10 * MINUTE)
    await site.start_nameserver()
    machine.move()
    await asyncio.wait_for(joined, 1)


async def test_the_log_names_a_nameserver_s_wrong_key_once(scene, caplog):
    await scene.replace_nameserver(holder_of(other := scene.world.identity()))
    await scene.robot()
    await asyncio.sleep(HOUR)
    (told,) = [each.msg for each in caplog.records if each.msg.name == "nameserver unusable"]
    keys = short(other.id), short(scene.world.nameserver.id)
    assert told.fields["cause"] == "wrong key: {} answered, and {} was expected".format(*keys)
