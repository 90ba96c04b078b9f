"""Who can't do what to a stream, tried on our own endpoints."""

import asyncio
import contextlib

import pytest
from OpenSSL import SSL, crypto

from mobistream import Identity, PeerUnreachable, Reason
from mobistream.discovery import messages as m
from mobistream.discovery.relay import Tunnel
from mobistream.links import tls
from mobistream.links.link import Link
from mobistream.protocol import frames as f
from mobistream.protocol import mux_frames as mux
from mobistream.protocol.addresses import Address
from mobistream.testing import World
from mobistream.testing.pipe import PipeEnd
from nameserver.relay import CircuitEnd
from tests.limits.rogue import (
    Liar,
    RawSession,
    Rogue,
    Tap,
    expect,
    fresh_state,
    serve,
    stream_bytes,
)

pytestmark = pytest.mark.virtual

SECRET = b"the launch code is 0000"


@pytest.fixture
async def world():
    async with World() as world:
        yield world


def overhear(monkeypatch, kind, method):
    """Give a list that gains the arguments of each call."""
    calls, original = [], getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *given: calls.append(given) or original(*given))
    return calls


def start_and_instances(sends):
    """From overheard calls of `Link.send`: the one session's start, and each id's instance."""
    (start,) = (frame for _, frames in sends for frame in frames if type(frame) is f.Start)
    return start, {link.peer_id: link.peer_instance for link, _ in sends}


async def carries(pair):
    for source, sink in (pair.client, pair.server), (pair.server, pair.client):
        source.writer.write(SECRET)
        assert await sink.reader.readexactly(len(SECRET)) == SECRET
    return True


# Other peers


@pytest.mark.parametrize("role", ["server", "client"])
async def test_another_allowed_identity_can_neither_resume_nor_abort_a_stream(
    world, monkeypatch, role
):
    sends = overhear(monkeypatch, Link, "send")
    client, server = await world.endpoint(), await world.endpoint()
    mine, accepted = Identity.generate(), []
    await server.start_server(lambda *end: accepted.append(end), "ssh", allow=[client.id, mine.id])
    reader, writer = await client.open_connection(server.id, "ssh")
    # It is given every token that the two ends exchanged.
    start, instances = start_and_instances(sends)
    victim, posed = (server, client) if role == "server" else (client, server)
    rogue = Rogue(world.network.machine(), victim, mine, instances[posed.id])
    forged = f.Seek(0), stream_bytes(1, b"forged"), f.Close(Reason.ABORTED)
    resume = f.Resume(start.session, role == "server", fresh_state(9))
    assert (await rogue.ask(resume, *forged))[1] == f.Close(Reason.UNKNOWN_STREAM)
    await rogue.ask(f.Start(start.session, start.wrap, fresh_state(9)), *forged)
    await rogue.ask(f.Start(bytes(16), start.wrap, fresh_state()), f.Dead((instances[posed.id],)))
    writer.write(SECRET)
    accepted[0][1].write(SECRET)
    assert await accepted[0][0].read(100) == await reader.read(100) == SECRET
    assert writer.get_extra_info("stream").stats.resumes == 0


async def test_another_process_of_the_same_identity_cannot_resume_a_session(world):
    server = await serve(await world.endpoint())
    first = Rogue(world.network.machine(), server)
    session, sibling = await first.open("echo"), Rogue(first.host, server, first.identity)
    _, answer = await sibling.ask(f.Resume(session.id, True, fresh_state(2)))
    assert answer == f.Close(Reason.UNKNOWN_STREAM)
    assert server.streams[0].stats.resumes == 0


@pytest.mark.parametrize("liar", ["another identity", "another machine"])
async def test_only_its_own_machine_and_identity_can_call_an_instance_dead(
    world, monkeypatch, liar
):
    sends = overhear(monkeypatch, Link, "send")
    server = await serve(await world.endpoint())
    pair = await world.connect(client := await world.endpoint(), server)
    instance = start_and_instances(sends)[1][client.id]
    same_machine = instance[:-1] + bytes([instance[-1] ^ 1])
    pose = (None, same_machine) if liar == "another identity" else (client.identity, None)
    with pair.outage():
        pair.server.machine.cut()
        session = await Rogue(world.network.machine(), server, *pose).open("echo")
        session.link.send([f.Dead((instance,))])
        await session.sync()
    assert await carries(pair)


async def test_a_peer_that_repeats_its_own_start_gets_no_second_stream(world):
    server = await serve(await world.endpoint())
    rogue = Rogue(world.network.machine(), server)
    opening = stream_bytes(1, mux.Open("echo", 0, bytes(16)))
    first, again = (
        (f.Start(bytes(16), 99, fresh_state(number)), f.Seek(0), opening) for number in (1, 2)
    )
    await rogue.ask(*first)
    with pytest.raises(ConnectionResetError):
        await rogue.ask(*first)
    link, answer = await rogue.ask(*again)  # as after a lost answer
    assert isinstance(answer, f.ResumeOk)
    assert len(server.streams) == 1
    link.send([f.Close(Reason.ABORTED)])
    assert (await rogue.ask(*again))[1] == f.Close(Reason.UNKNOWN_STREAM)
    assert not server.streams


# The network


async def test_a_recorded_connection_does_nothing_when_it_is_replayed(world, monkeypatch):
    writes = overhear(monkeypatch, PipeEnd, "write")
    client, server = await world.endpoint(nameserver=[]), await world.endpoint(nameserver=[])
    pair = await world.connect(client, server, f"{server.id}@{server.addresses[0]}")
    assert await carries(pair)
    (pipe,) = pair.client.machine.connections
    recording = [data for end, data in writes if end is pipe]
    assert SECRET not in b"".join(data for _, data in writes)

    tap = await Tap().dial(world.network.machine(), server.addresses[0])
    for data in recording:
        tap.transport.write(data)
        await asyncio.sleep(0.01)
    assert tap.heard and tap.closed.is_set()
    assert server.streams == [pair.server.stream]
    assert pair.server.stream.stats.resumes == 0

    pipe.write(recording[-1])  # into the very link that it came from, which only that link suffers
    await asyncio.sleep(1)
    assert await carries(pair)
    stats = pair.server.stream.stats
    assert (stats.received, stats.resumes) == (2 * len(SECRET), 1)


# Nameservers


async def test_the_relay_sees_no_plaintext(world, monkeypatch):
    # This has the daemon's own TLS taken off.
    relayed = overhear(monkeypatch, CircuitEnd, "on_frames")
    ends = [await world.endpoint(world.network.machine(nat=True)) for _ in range(2)]
    pair = await world.connect(*ends)
    assert await carries(pair)
    seen = b"".join(data for *_, frames in relayed for data in frames if type(data) is bytes)
    assert pair.client.stream.stats.path == "relay" and len(seen) > 1000
    stream = pair.client.stream
    for secret in SECRET, stream.service.encode(), bytes.fromhex(stream.id):
        assert secret not in seen


def record(id, *addresses, instance=bytes(16), moves=0):
    # Not by `Address.parse`, which refuses some of what a liar can send.
    parts = (address.rpartition(":") for address in addresses)
    where = tuple(Address(host.strip("[]"), int(port)) for host, _, port in parts)
    return m.Records(id, (m.Record(instance, 1 + moves, moves, ("echo",), where, True),))


@pytest.fixture
async def liar(world):
    return await Liar(world.network.machine()).start()


def inside(outer, inner):
    inner.connection_made(tunnel := Tunnel(outer, inner))
    outer.attach(tunnel)
    return inner


async def test_a_lying_nameserver_cannot_pass_another_off_as_the_peer(world, liar):
    impostor, peer = await serve(await world.endpoint()), world.identity().id
    client = await world.endpoint(nameserver=liar.contact)
    link, opening = await liar.attach(), asyncio.create_task(client.open_connection(peer, "echo"))
    await expect(link, m.Watch)
    link.send([record(peer, *impostor.addresses)])
    outer = await liar.links.get()  # it also answers the relayed connection itself
    await expect(outer, m.Relay)
    outer.send([m.Spliced()])
    inner = inside(outer, Link(tls.TlsContext(liar.identity), f.SESSION))
    with pytest.raises(ConnectionError):
        await inner.receive()
    assert not inner.peer_id  # the client did not even show its key
    with pytest.raises(PeerUnreachable, match="wrong key"):
        await opening
    assert not impostor.streams


async def test_a_lying_nameserver_cannot_pass_itself_off_as_an_allowed_caller(world, liar):
    server, friend = await world.endpoint(nameserver=liar.contact), world.identity().id
    await server.start_server(print, "ssh", allow=[friend])
    (await liar.attach()).send([m.Incoming(friend, bytes(16))])
    outer = await liar.links.get()
    await expect(outer, m.AcceptRelay)
    outer.send([m.Spliced()])
    inner = inside(outer, Link(tls.TlsContext(liar.identity), f.SESSION, expect=server.id))
    await inner.secured()
    assert await RawSession(inner, fresh_state()).try_open("ssh") == mux.Refuse(Reason.NOT_ALLOWED)


async def test_a_lying_nameserver_cannot_end_a_stream(world, liar, monkeypatch):
    sends = overhear(monkeypatch, Link, "send")
    client, server = await world.endpoint(nameserver=liar.contact), await world.endpoint()
    link = await liar.attach()
    pair = await world.connect(client, server, f"{server.id}@{server.addresses[0]}")
    instance = start_and_instances(sends)[1][server.id]
    impostor = await serve(await world.endpoint())
    with pair.server.machine.outage():
        for lie in (
            record(server.id, *impostor.addresses, instance=instance, moves=9),
            record(server.id, *impostor.addresses),
            m.Records(server.id, ()),
            m.Denied("go away"),
        ):
            link.send([lie])
            await asyncio.sleep(5)
    assert await carries(pair)


async def test_a_lying_nameserver_cannot_aim_us_at_our_own_machine(world, liar, monkeypatch):
    client, peer = await world.endpoint(nameserver=liar.contact), world.identity().id
    link, machine = await liar.attach(), world.machine_of(client)
    dials = overhear(monkeypatch, machine, "connect")  # of the simulated network
    hosts = "127.0.0.1", "[::1]", "[::ffff:127.0.0.1]", "0.0.0.0", "[::]", "localhost", "127.1"
    opening = asyncio.create_task(client.open_connection(peer, "echo"))
    await expect(link, m.Watch)
    link.send([record(peer, *(f"{host}:22" for host in [*hosts, "[fe80::1]", "10.9.9.9"]))])
    with pytest.raises(PeerUnreachable):
        await opening
    assert {address.host for address, *_ in dials} == {"10.9.9.9", liar.machine.ips[0]}


# TLS


def context_for(identity):
    context = SSL.Context(SSL.TLS_METHOD)
    context.use_certificate(certificate_of(identity))
    context.use_privatekey(identity.private_key)
    return context


def certificate_of(identity):
    """As anyone can get it, by dialling."""
    connection = SSL.Connection(SSL.Context(SSL.TLS_METHOD))
    with contextlib.suppress(tls.TlsError):
        shake_hands(tls.TlsContext(identity), connection, dialling=False)
    return connection.get_peer_certificate(as_cryptography=True)


def shake_hands(tls_context, connection, *, dialling):
    """Give the id that our end believes in, after a handshake with a bare OpenSSL connection."""
    (connection.set_accept_state if dialling else connection.set_connect_state)()
    ours, peer = tls_context.start(dialling=dialling), None
    for _ in range(4):
        with contextlib.suppress(SSL.Error):
            connection.recv(1)
        with contextlib.suppress(SSL.WantReadError):
            ours.feed(connection.bio_read(1 << 16))
        peer = peer or ours.shake_hands()
        if output := ours.output():
            connection.bio_write(output)
    return peer and peer[0]


def context_without_the_key(identity):
    """OpenSSL won't load a certificate with another key, so the certificate is changed after."""
    thief = Identity.generate()
    context, loaded = (
        SSL.Context(SSL.TLS_METHOD),
        crypto.X509.from_cryptography(certificate_of(thief)),
    )
    assert SSL._lib.SSL_CTX_use_certificate(context._context, loaded._x509)
    context.use_privatekey(thief.private_key)
    loaded.set_pubkey(crypto.PKey.from_cryptography_key(certificate_of(identity).public_key()))
    return context


OURS, THEIRS = tls.TlsContext(Identity.generate()), Identity.generate()
BOTH_WAYS = pytest.mark.parametrize("dialling", [False, True], ids=["dialled", "dialling"])


@BOTH_WAYS
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # only pyOpenSSL's old API can forge
def test_a_certificate_is_no_use_without_its_key(dialling):
    with pytest.raises(tls.TlsError, match="signature"):
        shake_hands(OURS, SSL.Connection(context_without_the_key(THEIRS)), dialling=dialling)


@BOTH_WAYS
def test_tls_below_1_3_is_refused(dialling):
    assert shake_hands(OURS, SSL.Connection(context_for(THEIRS)), dialling=dialling) == THEIRS.id
    context = context_for(THEIRS)
    context.set_max_proto_version(SSL.TLS1_2_VERSION)
    with pytest.raises(tls.TlsError, match="protocol"):
        shake_hands(OURS, SSL.Connection(context), dialling=dialling)


def test_a_dialler_without_a_certificate_is_refused():
    with pytest.raises(tls.TlsError, match="certificate"):
        shake_hands(OURS, SSL.Connection(SSL.Context(SSL.TLS_METHOD)), dialling=False)


def test_a_session_cannot_be_resumed():
    context = context_for(THEIRS)
    context.set_session_cache_mode(SSL.SESS_CACHE_CLIENT)
    first = SSL.Connection(context)
    assert shake_hands(OURS, first, dialling=False) == THEIRS.id
    # A resumed handshake shows no certificate, so it would not be asked to judge one.
    second, judged = SSL.Connection(context), []
    second.set_verify(SSL.VERIFY_PEER, lambda *_: judged.append(True) or True)
    second.set_session(first.get_session())
    assert shake_hands(OURS, second, dialling=False) == THEIRS.id
    assert judged
