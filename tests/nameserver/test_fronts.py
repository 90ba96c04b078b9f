"""Whose PROXY headers the nameserver believes, and what it does with them."""

import asyncio
import logging

import pytest
from click.testing import CliRunner

from mobistream import Identity, log
from mobistream.discovery import messages as m
from mobistream.links.acceptor import FAILURE_RATE
from mobistream.links.link import HANDSHAKE_TIMEOUT
from mobistream.links.tls import TlsContext
from mobistream.protocol.addresses import Address
from mobistream.protocol.frames import Ping, Pong
from mobistream.system.lifecycle import max_strangers
from nameserver.fronts import HEADER_TIMEOUT, Fronts
from nameserver.main import main
from tests.fuzz.proxy_protocol import LOCAL, UNKNOWN, v1, v2
from tests.limits.rogue import Tap
from tests.nameserver.support import ask, now, publish

pytestmark = pytest.mark.virtual

ROBOT = Identity.generate()
CLIENT, FLOODER = "198.51.100.7", "203.0.113.9"
MOST = max_strangers()


class Prefixed:
    """A host whose connections begin with `header`."""

    def __init__(self, machine, header):
        self._machine, self._header = machine, header

    async def connect(self, address, link):
        self._link = link
        await self._machine.connect(address, self)

    def connection_made(self, transport):
        transport.write(self._header)
        self._link.connection_made(transport)

    def __getattr__(self, event):
        return getattr(self._link, event)


@pytest.fixture
async def front(world):
    machine = world.network.machine()
    await world.start_nameserver(front=machine.ips[0])
    return machine


async def tap(world, machine, data):
    return await Tap().dial(Prefixed(machine, data), world.nameserver.contact.partition("@")[2])


async def crowd(world, machine, data, count):
    return await asyncio.gather(*(tap(world, machine, data) for _ in range(count)))


def still_open(taps):
    return sum(not each.closed.is_set() for each in taps)


def client_hello():
    tls = TlsContext(ROBOT).start(dialling=True)
    tls.shake_hands()
    return tls.output()


async def recorded(world, host):
    await world.published(ROBOT, host, addresses=["192.168.1.5:7401"], port=7401)
    [record] = await world.lookup(ROBOT.id)
    return [address.host for address in record.addresses]


@pytest.mark.parametrize("header", [v1, v2])
@pytest.mark.parametrize("ip", [CLIENT, "2001:db8::7"])
async def test_a_record_has_the_address_that_the_front_names(world, front, header, ip):
    assert await recorded(world, Prefixed(front, header(ip))) == [ip, "192.168.1.5"]


@pytest.mark.parametrize("header", [b"", UNKNOWN, LOCAL])
async def test_a_front_that_names_no_client_is_served_and_kept_out_of_records(world, front, header):
    assert await recorded(world, Prefixed(front, header)) == ["192.168.1.5"]


async def test_a_client_that_bypasses_the_front_is_seen_at_its_own_address(world, front):
    machine = world.network.machine()
    assert await recorded(world, machine) == [machine.ips[0], "192.168.1.5"]


async def test_the_log_names_the_client(world, front, caplog):
    caplog.set_level(logging.INFO, "mobistream")
    await world.start_nameserver(front=front.ips[0], allow=lambda id: False)
    link = await world.dial(ROBOT, Prefixed(front, v1(CLIENT)))
    assert isinstance(await ask(link, publish()), m.Denied)
    assert f"source='{CLIENT}:5000'" in caplog.text


async def test_a_client_cannot_add_a_header_of_its_own(world, front):
    with pytest.raises(ConnectionError):
        await world.dial(ROBOT, Prefixed(front, v1(FLOODER) + v1(CLIENT)))


@pytest.mark.parametrize("header", [v1(CLIENT), v2(CLIENT), LOCAL])
async def test_a_header_from_elsewhere_is_refused_and_a_few_lines_name_the_cure(
    world, front, caplog, header
):
    other = world.network.machine()
    for _ in range(20):
        with pytest.raises(ConnectionError):
            await world.dial(ROBOT, Prefixed(other, header))
    assert caplog.text.count(f"--front {other.ips[0]}") == log.LINES_A_MINUTE_PER_PEER
    assert CLIENT not in caplog.text


@pytest.mark.parametrize("header", [b"PROXY TCP4 oops\r\n", b"PROXY " + bytes(50_000)], ids=len)
async def test_a_bad_header_is_refused_at_once_and_logged_only_for_a_front(
    world, front, caplog, header
):
    for machine, lines in (world.network.machine(), 0), (front, 1):
        bad = await tap(world, machine, header)
        await asyncio.sleep(2 * world.network.round_trip)
        assert bad.closed.is_set()
        assert caplog.text.count("header refused") == lines


async def test_a_header_may_come_in_pieces(world, front):
    header = v2(CLIENT)
    slow = await tap(world, front, b"")
    for piece in header[:3], header[3:14], header[14:] + client_hello():
        slow.transport.write(piece)
        await asyncio.sleep(HEADER_TIMEOUT / 4)
    await asyncio.sleep(HEADER_TIMEOUT)
    assert slow.heard and not slow.closed.is_set()


async def test_a_drip_does_not_prolong_a_header(world, front, caplog):
    slow, start = await tap(world, front, b"PROXY "), now()
    while not slow.closed.is_set():
        slow.transport.write(b"x")
        await asyncio.sleep(0.1)
    assert now() - start == pytest.approx(HEADER_TIMEOUT, abs=0.2)
    assert "took more than 2 s" in caplog.text


async def test_a_silent_connection_from_a_front_has_a_strangers_time(world, front):
    silent, start = await tap(world, front, b""), now()
    await silent.closed.wait()
    assert now() - start == pytest.approx(HANDSHAKE_TIMEOUT, abs=1)


async def test_unfinished_headers_count_as_strangers_and_keep_no_client_out(world, front):
    flood = await crowd(world, front, b"PROXY ", 2 * MOST)
    await asyncio.sleep(0.1)
    assert still_open(flood) == MOST
    assert await ask(await world.dial(ROBOT, Prefixed(front, v1(CLIENT))), Ping()) == Pong()


@pytest.mark.parametrize("header", [v1, v2])
async def test_a_flood_through_a_front_crowds_out_only_its_own_client(world, front, header):
    flood = await crowd(world, front, header(FLOODER), MOST)
    slow = await tap(world, front, header(CLIENT))
    for _ in range(2 * MOST // 16):
        flood += await crowd(world, front, header(FLOODER), 16)
    await asyncio.sleep(0.1)
    assert not slow.closed.is_set()
    assert still_open(flood) == MOST - 1


async def test_a_flood_through_a_front_without_headers_spares_other_addresses(world, front):
    flood = await crowd(world, front, b"\x16", MOST)
    slow = await tap(world, world.network.machine(), b"")
    flood += await crowd(world, front, b"\x16", MOST)
    await asyncio.sleep(0.1)
    assert not slow.closed.is_set()
    assert still_open(flood) == MOST - 1
    assert await ask(await world.dial(ROBOT, front), Ping()) == Pong()


async def test_hellos_that_come_with_headers_wait_their_turn_by_client(world, front):
    opening = v2(FLOODER) + client_hello()
    for each in await crowd(world, front, opening, MOST):  # uses up the burst
        each.transport.write_eof()
    await asyncio.sleep(0.05)
    flood = await crowd(world, front, opening, 200)
    assert await ask(await world.dial(ROBOT, Prefixed(front, v2(CLIENT))), Ping()) == Pong()
    assert sum(bool(each.heard) for each in flood) < 0.25 * FAILURE_RATE
    await asyncio.sleep(200 / FAILURE_RATE)
    assert all(each.heard for each in flood)


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ("10.0.0.5", "10.0.0.5", "10.0.0.4"),
        ("10.0.0.0/24", "10.0.0.255", "10.0.1.0"),
        ("::ffff:10.0.0.5", "10.0.0.5", "::5"),
        ("FD00::/64", "fd00::9", "10.0.0.5"),
    ],
)
def test_a_front_is_an_address_or_a_network(text, inside, outside):
    fronts = Fronts(["192.0.2.1", text])
    assert Address(inside, 1) in fronts and Address(outside, 1) not in fronts


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("proxy.example", "expected IP or IP/PREFIX"),
        ("127.0.0.1:443", "expected IP or IP/PREFIX"),
        ("10.0.0.0/33", "expected IP or IP/PREFIX"),
        ("10.0.0.5/24", "use 10.0.0.5 or 10.0.0.0/24"),
        ("0.0.0.0/0", "name the address that the proxy connects from"),
        ("::", "name the address that the proxy connects from"),
    ],
)
def test_the_command_refuses_a_bad_front_with_the_cause(text, cause):
    options = ["--open", "--listen", "127.0.0.1:0", "--store", "memory:", "--front", text]
    result = CliRunner().invoke(main, options)
    assert result.exit_code and cause in result.output
