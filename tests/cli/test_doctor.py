import asyncio
import errno
import socket
import threading

import pytest
from click.testing import CliRunner

from mobistream import ANYONE, Identity, Settings, StreamLost
from mobistream.cli import doctor
from mobistream.cli.doctor import examine, probe
from mobistream.cli.doctor.probe import Finding, Verdict
from mobistream.cli.main import main
from mobistream.config import Home
from mobistream.ids import Contact
from mobistream.links.link import Link
from mobistream.links.tls import TlsContext
from mobistream.protocol.addresses import Address
from mobistream.protocol.frames import SESSION
from mobistream.system.locks import runtime_folder
from mobistream.testing import World
from tests.loopback import contact, endpoint

virtual = pytest.mark.virtual
STRANGER = Identity.generate().id


class Site:
    """Our machine in a simulated world, with a config that names its nameserver."""

    def __init__(self, world):
        self.world = world
        self.machine = world.network.machine()
        self.id = Home().identity().id
        self.nameserver = Contact.parse(world.nameserver.contact)
        self.streams = []
        Home().add_nameserver(self.nameserver)

    def use_nameserver(self, text):
        Home().remove_nameserver(self.nameserver.id)
        if text:
            Home().add_nameserver(Contact.parse_nameserver(text))

    async def peer(self, *, nat=False, allow=ANYONE, service="ssh", **options):
        peer = await self.world.endpoint(self.world.network.machine(nat=nat), **options)
        await peer.start_server(lambda *end: self.streams.append(end), service, allow=allow)
        await asyncio.sleep(1)
        return peer

    async def examine(self, peer=None, service=None):
        self.findings, loop = [], asyncio.get_running_loop()
        start = loop.time()
        healthy = await examine(self.machine, peer, service, self.findings.append)
        assert loop.time() - start < 10
        return healthy

    async def failure(self, peer=None, service=None):
        """The first step that fails, as one text."""
        assert not await self.examine(peer, service)
        first = next(each for each in self.findings if each.verdict is Verdict.FAIL)
        assert first.cure
        return f"{first.step}: {first.outcome} -> {first.cure}"

    def verdicts(self):
        return {finding.step: finding.verdict for finding in self.findings}


@pytest.fixture
async def site():
    async with World() as world:
        yield Site(world)


def says(text, step, *parts):
    return text.startswith(f"{step}: ") and all(part in text for part in parts)


@virtual
async def test_every_step_passes_and_the_application_sees_nothing(site):
    peer = await site.peer()
    Home().add_peer("robot", Contact(peer.id))
    assert await site.examine("robot")
    passed = [step for step, verdict in site.verdicts().items() if verdict is Verdict.OK]
    assert ", ".join(passed) == (
        "config folder, key, key mode, config file, runtime folder, addresses, fleet, uplinks, "
        "LAN, peer, nameserver TCP, nameserver key, admission, record, services, direct, relay, "
        "handshake"
    )
    assert site.verdicts()["allowed"] is Verdict.SKIP
    assert site.streams == []


@virtual
async def test_a_named_service_gets_one_stream_which_is_aborted(site):
    peer = await site.peer(allow=[site.id])
    assert await site.examine(peer.id, "ssh")
    ((reader, _),) = site.streams
    with pytest.raises(StreamLost, match="doctor"):
        await reader.read()
    assert peer.streams == []


@virtual
async def test_a_service_of_datagrams_is_healthy_for_those_that_it_allows(site):
    peer = await site.peer()
    await peer.create_datagram_server(pytest.fail, "drive", allow=[site.id])
    await peer.create_datagram_server(pytest.fail, "arm", allow=[])
    await asyncio.sleep(1)
    assert await site.examine(peer.id, "drive") and not await site.examine(peer.id, "arm")


@virtual
async def test_a_peer_behind_a_nat_is_reached_by_the_relay(site):
    assert await site.examine((await site.peer(nat=True)).id, "ssh")
    assert (site.verdicts()["direct"], site.verdicts()["relay"]) == ("warn", "ok")


@virtual
async def test_a_peer_with_an_address_is_reached_though_the_nameserver_is_down(site):
    peer = await site.peer()
    site.world.network.names["robot.test"] = site.world.machine_of(peer).ips
    await site.world.stop_nameserver()
    assert await site.examine(f"{peer.id}@robot.test:{peer.port}", "ssh")
    assert (site.verdicts()["nameserver TCP"], site.verdicts()["peer DNS"]) == ("FAIL", "ok")


@virtual
async def test_one_dead_address_of_a_nameserver_is_only_a_warning(site):
    network = site.world.network
    network.names["ns.test"] = [network.new_address(), site.nameserver.address.host]
    site.use_nameserver(f"{site.nameserver.id}@ns.test")
    assert await site.examine()
    assert [each.step for each in site.findings if each.verdict != "ok"] == ["nameserver TCP"]


@virtual
@pytest.mark.parametrize("dead", ["10.9.9.9", "typo.test"])
async def test_a_dead_second_address_of_a_nameserver_is_only_a_warning(site, dead):
    Home().add_nameserver(Contact.parse_nameserver(f"{site.nameserver.id}@{dead}"))
    assert await site.examine()
    assert [each.verdict for each in site.findings if each.verdict != "ok"] == ["warn"]


@virtual
async def test_every_broken_line_of_the_config_is_named_and_the_peer_is_still_examined(site):
    Home().add_peer("robot", Contact((await site.peer()).id))
    Home().config_file.write_text(f"oops\n{Home().config_file.read_text()}peer a b\n")
    assert await site.examine("robot")
    first, second = (each.outcome for each in site.findings if each.verdict is Verdict.FAIL)
    assert "line 1: expected" in first and "line 5: 'b' is no id" in second


@virtual
async def test_each_fault_on_this_machine_is_named(site, monkeypatch):
    home = Home()
    runtime_folder().chmod(0o777)
    assert says(await site.failure(), "runtime folder", "MOBISTREAM_RUNTIME_DIR")
    home.config_file.write_text("version 1\nnonsense\n")
    assert says(await site.failure(), "config file", "line 2")
    home.identity_file.chmod(0o644)
    assert says(await site.failure(), "key mode", "0644", "chmod 600")
    home.identity_file.write_text("oops")
    assert says(await site.failure(), "key", "backup")
    monkeypatch.setenv("MOBISTREAM_HOME", str(home.config_file))
    assert says(await site.failure(), "config folder", "no folder")


@virtual
async def test_a_machine_without_a_network_is_told_so(site):
    site.machine.unplug()
    assert says(await site.failure(), "nameserver TCP", "no route")
    assert site.verdicts()["addresses"] is Verdict.WARN


@virtual
async def test_a_peer_that_cannot_be_looked_for_is_named(site):
    assert says(await site.failure("robot"), "peer", "peer add robot")
    site.use_nameserver(None)
    assert says(await site.failure(STRANGER), "peer", "nameserver add")


@virtual
@pytest.mark.parametrize(
    "nameserver, expected",
    [
        ("{id}@typo.test", ["nameserver DNS", "spelling"]),
        ("{id}@{host}:9", ["nameserver TCP", "refused", "start `mobistream-nameserver`"]),
        ("{id}@10.9.9.9", ["nameserver TCP", "no answer", "firewall"]),
        ("{stranger}@{host}", ["nameserver key", "wrong key", "compare the id"]),
        ("{peer}", ["admission", "it speaks", "on that port"]),
    ],
)
async def test_each_fault_on_the_way_to_a_nameserver_is_named(site, nameserver, expected):
    id, host = site.nameserver.id, site.nameserver.address.host
    peer = contact(await site.peer())
    site.use_nameserver(nameserver.format(id=id, host=host, stranger=STRANGER, peer=peer))
    assert says(await site.failure(), *expected)


@virtual
async def test_a_nameserver_that_does_not_admit_us_is_quoted(site):
    await site.world.start_nameserver(allow=lambda id: False)
    assert says(await site.failure(STRANGER), "admission", f"add {site.id}")


@virtual
async def test_a_missing_record_or_service_is_named(site):
    assert says(await site.failure(STRANGER), "record", "same nameserver")
    peer = await site.peer()
    assert says(await site.failure(peer.id, "web"), "services", "serves ssh, but not web")
    idle = await site.world.endpoint()
    await asyncio.sleep(1)
    assert says(await site.failure(idle.id), "services", "serves nothing")


@virtual
async def test_each_fault_on_the_way_to_an_address_is_named(site):
    site.use_nameserver(None)
    peer = await site.peer()
    address = Address.parse(peer.addresses[0])
    assert says(await site.failure(f"{peer.id}@typo.test"), "peer DNS", "spelling")
    assert says(await site.failure(f"{peer.id}@{address.host}:9"), "direct", "nothing listens")
    assert says(await site.failure(f"{STRANGER}@{address}"), "direct", "wrong key")
    assert says(await site.failure(contact(peer), "web"), "allowed", "serve web=TARGET")
    assert says(await site.failure(str(site.nameserver)), "handshake", "it speaks")
    site.machine.dial_error = errno.EPERM
    assert says(await site.failure(contact(peer)), "direct", "firewall")


@virtual
async def test_a_nat_without_a_relay_is_named(site):
    await site.world.start_nameserver(relay=False)
    assert says(await site.failure((await site.peer(nat=True)).id), "direct", "NAT")
    assert "--relay" in site.findings[-1].outcome
    assert "option" in site.findings[-1].cure


@virtual
@pytest.mark.parametrize("service", [None, "ssh"])
@pytest.mark.parametrize("nat", [False, True])
async def test_a_peer_that_does_not_allow_us_gets_the_option_to_add(site, nat, service):
    assert not await site.examine((await site.peer(nat=nat, allow=[])).id, service)
    last = site.findings[-1]
    assert (last.verdict, last.step) == ("FAIL", "relay" if nat else "allowed")
    assert f"--allow {site.id}" in last.cure


@virtual
async def test_a_peer_at_its_limit_is_named(site):
    peer = await site.peer(settings=Settings(max_streams=1))
    await (await site.world.endpoint()).open_connection(peer.id, "ssh")
    assert says(await site.failure(peer.id, "ssh"), "allowed", "limit of streams")


@virtual
async def test_it_ends_in_time_when_everything_is_a_black_hole(site):
    peer = await site.peer()
    with site.machine.outage():
        assert says(await site.failure(contact(peer), "ssh"), "nameserver TCP", "no answer")
    assert site.verdicts()["direct"] is Verdict.FAIL


@virtual
async def test_it_ends_in_time_when_every_stage_is_as_slow_as_can_be(site):
    network, mute = site.world.network, site.world.identity()
    machine = network.machine()
    await machine.listen(Address("", 7401), lambda: Link(TlsContext(mute), SESSION))
    network.names["mute.test"] = [network.new_address(), *machine.ips]
    site.use_nameserver(f"{STRANGER}@{network.new_address()}")
    assert not await site.examine(f"{mute.id}@mute.test")
    assert site.findings[-1].step == "handshake"
    assert "no answer" in site.findings[-1].outcome


def invoke(*arguments):
    return CliRunner().invoke(main, ["doctor", *arguments], catch_exceptions=False)


@pytest.fixture
def in_any_thread(monkeypatch):
    monkeypatch.setattr(doctor, "run", asyncio.run)  # signals belong to the main thread


@pytest.mark.one_loop
async def test_the_exit_status_says_whether_the_peer_can_be_reached(in_any_thread):
    async with endpoint() as peer:
        await peer.start_server(lambda reader, _: reader.read(), "open", allow=ANYONE)
        await peer.start_server(print, "shut", allow=[])
        reached = await asyncio.to_thread(invoke, contact(peer), "open")
        refused = await asyncio.to_thread(invoke, contact(peer), "shut")
    assert (reached.exit_code, refused.exit_code) == (0, 1)
    failure, cure, _ = refused.stdout.splitlines()[-3:]
    assert failure.startswith("FAIL  allowed") and f"--allow {Home().identity().id}" in cure


def test_a_new_machine_passes_and_is_told_that_its_key_is_new():
    result = invoke()
    assert result.exit_code == 0
    assert "made just now" in result.stdout


def test_a_bad_service_name_is_a_one_line_error():
    result = invoke(STRANGER, "no good")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "is no service name" in result.stderr


def test_a_look_up_that_never_returns_does_not_hold_up_the_exit(monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: over.wait() and [])
    monkeypatch.setattr(probe, "TIME_LIMIT", 0.05)
    try:
        assert "robot.test: no answer" in invoke(f"{STRANGER}@robot.test").stdout
    finally:
        over.set()


def test_another_machine_s_words_stay_text(capsys):
    doctor.show(Finding(Verdict.FAIL, "admission", "\x1b]0;title\x07\nok  handshake"))
    assert capsys.readouterr().out == "FAIL  admission       ?]0;title??ok  handshake\n"


@virtual
async def test_two_machines_that_serve_one_name_under_one_id_are_named(site):
    peer = await site.peer()
    await site.peer(identity=peer.identity)
    await site.examine(peer.id, "ssh")
    assert any("two machines serve ssh" in finding.outcome for finding in site.findings)
