"""`doctor` on the awkward networks that an endpoint gets through."""

import asyncio
import contextlib
import datetime
import socket
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from mobistream import ANYONE, Identity
from mobistream.cli.doctor import examine
from mobistream.config import Home
from mobistream.ids import Contact
from mobistream.system import commands
from mobistream.system.host import Host
from mobistream.testing import World
from nameserver.daemon import Nameserver
from tests.cli.test_doctor import STRANGER, Site, invoke, says, virtual
from tests.loopback import contact, endpoint

real = pytest.mark.one_loop


@pytest.fixture
async def site():
    async with World() as world:
        yield Site(world)


def lines(findings, step, verdict):
    chosen = (each for each in findings if (each.step, each.verdict) == (step, verdict))
    return [f"{each.outcome} -> {each.cure}" for each in chosen]


def only(findings, step, verdict):
    (line,) = lines(findings, step, verdict)
    return line


@virtual
@pytest.mark.parametrize("mtu, size", [(1492, 1200), (1400, 1200), (1280, 1200), (576, 536)])
async def test_a_path_that_drops_large_packets_is_passed_and_named_once(site, mtu, size):
    peer = await site.peer()
    site.machine.mtu = mtu
    assert await site.examine(peer.id, "ssh")
    assert f"large packets, so TCP segments of {size}" in only(site.findings, "packet size", "warn")
    assert (site.verdicts()["direct"], site.verdicts()["relay"]) == ("ok", "ok")


@virtual
async def test_large_packets_that_vanish_near_the_peer_are_blamed_on_that_path(site):
    peer = await site.peer()
    site.world.machine_of(peer).mtu = 1280
    assert await site.examine(peer.id)
    assert f"path to {peer.addresses[0]}" in only(site.findings, "packet size", "warn")


@virtual
@pytest.mark.parametrize("nat", [False, True])
async def test_a_silent_preferred_uplink_is_named_with_the_one_that_works(site, nat):
    peer = await site.peer(nat=nat)
    site.machine.add_modem()
    site.machine.dead_uplinks.add("eth0")
    assert await site.examine(peer.id, "ssh")
    line = only(site.findings, "uplinks", "warn")
    assert "eth0 (preferred) is silent" in line and "wwan0 works" in line
    assert "on wwan0" in only(site.findings, "relay", "ok")
    assert len(lines(site.findings, "direct", "ok")) == (0 if nat else 1)


@virtual
async def test_it_ends_in_time_when_every_uplink_is_silent(site):
    site.machine.add_modem()
    site.machine.dead_uplinks |= {"eth0", "wwan0"}
    assert not await site.examine(f"{STRANGER}@10.9.9.9")
    assert "on wwan0: no answer" in lines(site.findings, "direct", "FAIL")[1]


@virtual
async def test_uplinks_are_listed_and_a_backup_carries_nothing_while_the_first_works(site):
    peer = await site.peer(nat=True)
    assert await site.examine()
    assert "only eth0, so --standby has nothing" in only(site.findings, "uplinks", "ok")
    site.machine.add_modem()
    assert await site.examine(peer.id)
    assert "eth0 (preferred), wwan0, so --standby has one" in only(site.findings, "uplinks", "ok")
    assert site.machine.dials_on["wwan0"] == 0


@virtual
@pytest.mark.parametrize("every, own, warns", [(1, 0, True), (0, 1, True), (1, 2, 0), (0, 0, 0)])
async def test_a_strict_filter_on_a_backup_is_named(site, monkeypatch, tmp_path, every, own, warns):
    for name, value in {"all": every, "eth0": 1, "wwan0": own}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "rp_filter").write_text(f"{value}\n")
    monkeypatch.setattr(commands, "IPV4_SETTINGS", tmp_path)
    site.machine.add_modem()
    assert await site.examine()
    cures = [each.cure for each in site.findings if each.verdict == "warn"]
    assert cures == ["sysctl net.ipv4.conf.wwan0.rp_filter=2"] * warns


@virtual
async def test_a_bad_advertised_address_is_named(site, monkeypatch):
    monkeypatch.setenv("MOBISTREAM_ADVERTISE", "0.0.0.0:7401")
    assert says(await site.failure(), "advertise", "MOBISTREAM_ADVERTISE", "no other machine")
    monkeypatch.setenv("MOBISTREAM_ADVERTISE", ":7401, home.test:7401")
    assert says(await site.failure(), "advertise", "home.test", "spelling")
    site.world.network.names["home.test"] = ["10.9.9.9"]
    assert await site.examine()


@virtual
async def test_a_published_address_that_is_unreachable_is_named(site):
    assert await site.examine((await site.peer(nat=True, advertise="10.9.9.9:8000")).id)
    warnings = lines(site.findings, "direct", "warn")
    assert "10.9.9.9:8000, which the peer publishes: no answer -> " in warnings
    assert "relay" in warnings[-1] and "--advertise" in warnings[-1]


# On real sockets


class Loopback(Host):
    """It has only this environment, knows only these names, and dials only on loopback."""

    environment = None

    def __init__(self, **environment):
        self.environment = environment

    async def resolve(self, name):
        if name not in ("proxy.test", "front.test"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return ["127.0.0.1"]


async def findings_of(peer=None, *, proxy=None, healthy=True, **environment):
    findings = []
    assert await examine(Loopback(**environment), peer, None, findings.append, proxy) == healthy
    assert "s3cret" not in repr(findings)
    return findings


@contextlib.asynccontextmanager
async def http_proxy(*, ports=None, status=None):
    """It takes every name for loopback, and allows only `ports`. `status` is its only answer."""

    async def carry(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def serve(reader, writer):
        port = int((await reader.readuntil(b"\r\n\r\n")).split()[1].rpartition(b":")[2])
        with contextlib.closing(writer):
            refusal = status or (ports and port not in ports and "403 Forbidden")
            writer.write(f"HTTP/1.1 {refusal or '200 OK'}\r\n\r\n".encode())
            if not refusal:
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
                await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://me:s3cret@proxy.test:{server.sockets[0].getsockname()[1]}"


@pytest.fixture
async def peer():
    async with endpoint() as peer:
        await peer.start_server(print, "ssh", allow=ANYONE)
        yield peer


@real
async def test_a_name_that_only_the_proxy_knows_is_reached_through_it(peer):
    async with http_proxy() as url:
        findings = await findings_of(f"{peer.id}@inside.test:{peer.port}", HTTPS_PROXY=url)
    setting, needed = lines(findings, "proxy", "ok")
    assert "http://proxy.test:" in setting and "from HTTPS_PROXY" in setting
    assert "only the proxy leads to inside.test" in needed
    assert not [each for each in findings if each.verdict == "FAIL"]


@real
async def test_a_proxy_that_allows_only_the_nameserver_s_port_leads_to_the_relay():
    class OnlyToTheProxy(Loopback):
        async def connect(self, address, link, options=None):
            if not options.proxy:
                raise PermissionError
            await super().connect(address, link, options)

    findings = []
    nameserver = Nameserver(Identity.generate(), listen="127.0.0.1:0", allow=ANYONE, relay=True)
    async with nameserver, endpoint(nameserver=nameserver.contact) as peer:
        await peer.start_server(print, "ssh", allow=ANYONE)
        async with endpoint(nameserver=nameserver.contact) as other:  # until it is published
            _, writer = await other.open_connection(peer.id, "ssh")
            writer.transport.abort()
        Home().add_nameserver(Contact.parse(nameserver.contact))
        async with http_proxy(ports=[nameserver.port]) as url:
            assert await examine(OnlyToTheProxy(), peer.id, None, findings.append, url)
        assert "through http://" in only(findings, "relay", "ok")
        refusal = only(findings, "proxy", "warn")
        assert "403 Forbidden" in refusal and f"allows port {peer.port}" in refusal


@real
@pytest.mark.parametrize(
    "status, cure", [("407 Who", "login in --proxy"), ("403 Forbidden", "allows port 7400")]
)
async def test_a_proxy_s_refusal_is_named_with_its_cure(status, cure):
    Home().add_nameserver(Contact.parse_nameserver(f"{STRANGER}@inside.test:7400"))
    async with http_proxy(status=status) as url:
        line = only(await findings_of(proxy=url, healthy=False), "proxy", "FAIL")
    assert f"answered {status}" in line and cure in line


@real
@pytest.mark.parametrize(
    "host, cause", [("127.0.0.1", "Connection refused"), ("typo.test", "not known")]
)
async def test_a_stale_proxy_is_harmless_where_a_plain_dial_works(peer, host, cause):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"socks5://me:s3cret@{host}:{closed.getsockname()[1]}"
        line = only(await findings_of(contact(peer), all_proxy=url), "proxy", "warn")
        assert cause in line and "harmless" in line
        exempt = await findings_of(contact(peer), all_proxy=url, no_proxy="127.0.0.0/8")
    assert "except for no_proxy: 127.0.0.0/8" in only(exempt, "proxy", "ok")
    assert not lines(exempt, "proxy", "warn")


@real
async def test_a_proxy_that_works_and_is_not_needed_takes_one_line(peer):
    Home().identity()
    plain = await findings_of(contact(peer))
    async with http_proxy() as url:
        assert len(await findings_of(contact(peer), https_proxy=url)) == len(plain) + 1


@real
async def test_a_variable_that_is_ignored_is_named_with_the_reason():
    line = only(await findings_of(https_proxy="ftp://me:s3cret@proxy.test"), "proxy", "warn")
    assert "ignoring https_proxy" in line and "not ftp://" in line
    findings = await findings_of(http_proxy="http://me:s3cret@proxy.test")
    assert "ignoring http_proxy" in only(findings, "proxy", "skip")


def test_a_bad_proxy_option_is_a_one_line_error_without_the_password():
    result = invoke("--proxy", "http://me:s3cret@proxy.test:99999")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "port up to 65535" in result.stderr and "s3cret" not in result.stderr


@pytest.fixture
async def web_port(tmp_path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=www.test")
    dates = datetime.datetime(2020, 1, 1), datetime.datetime(2100, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (file := tmp_path / "web.pem").write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    async with await asyncio.start_server(print, "127.0.0.1", 0, ssl=context) as server:
        yield server.sockets[0].getsockname()[1]


@real
@pytest.mark.parametrize(
    "host, cure", [("127.0.0.1", "not by IP"), ("front.test", "pass front.test through")]
)
async def test_a_front_s_own_certificate_is_named(web_port, host, cure):
    Home().add_nameserver(Contact.parse_nameserver(there := f"{STRANGER}@{host}:{web_port}"))
    findings = await findings_of(there, healthy=False)
    for step in "nameserver key", "direct":
        line = only(findings, step, "FAIL")
        assert "another TLS server" in line and cure in line
