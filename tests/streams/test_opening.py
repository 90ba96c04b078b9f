"""Who gets in, and what the others are told."""

import asyncio
import errno
import pickle

import pytest

import mobistream
from mobistream import ANYONE, Endpoint, Identity, PeerRefused, PeerUnreachable, Reason, Settings
from mobistream.config import Home
from mobistream.ids import Contact
from mobistream.links.link import Link
from mobistream.links.tls import TlsContext
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import Codec, Hello
from mobistream.protocol.frames import SESSION, Close
from mobistream.system.host import Host
from tests.loopback import connect, connected, contact, endpoint
from tests.traffic import echo, echoed, round_trip, settle, stream_of, until


async def test_the_default_endpoint_uses_the_config_folder(server):
    Home().add_peer("robot", Contact.parse(contact(server)))
    async with Endpoint() as client:
        await server.start_server(echo, "echo", allow=[client.id])
        reader, writer = await client.open_connection("Robot", "echo")
        await round_trip(reader, writer)
        assert client.id == Home().identity().id
        assert client.streams == [stream_of(writer)]
        assert stream_of(writer).peer_id == server.id


async def test_an_endpoint_with_its_own_identity_reads_no_config(monkeypatch):
    monkeypatch.setenv("MOBISTREAM_NAMESERVER", "nonsense")
    async with endpoint(listen=None) as client:
        assert client.port is None
    assert not Home().path.exists()


@pytest.mark.parametrize("kind", ["ids", "upper case", "predicate", "anyone"])
async def test_allow_takes_peers_or_a_predicate(server, client, kind):
    allow = {
        "ids": {client.id},
        "upper case": [f" {client.id.upper()} "],
        "predicate": lambda id: id == client.id,
        "anyone": ANYONE,
    }[kind]
    await server.start_server(echo, "echo", allow=allow)
    await round_trip(*await client.open_connection(contact(server), "echo"))


async def test_allow_refuses_what_would_let_everyone_in_by_mistake(server):
    async def asynchronous(id):
        return False

    for allow in (server.id, asynchronous, None, True):
        with pytest.raises(TypeError, match="allow"):
            await server.start_server(echo, "echo", allow=allow)
    with pytest.raises(TypeError):
        await server.start_server(echo, "echo")


async def test_a_stranger_is_refused_and_told_its_own_id(server, client):
    await server.start_server(echo, "echo", allow=[])
    with pytest.raises(ConnectionRefusedError, match=client.id) as caught:
        await client.open_connection(contact(server), "echo")
    assert isinstance(caught.value, PeerRefused)
    assert pickle.loads(pickle.dumps(caught.value)).reason is Reason.NOT_ALLOWED
    assert not server.streams


async def test_allow_is_asked_again_on_each_resume(server, client):
    await server.start_server(echo, "echo", allow=(allowed := {client.id}))
    reader, writer = await client.open_connection(contact(server), "echo")
    allowed.clear()
    await round_trip(reader, writer)
    await client.migrate()
    with pytest.raises(mobistream.StreamLost) as caught:
        await reader.read()
    assert caught.value.reason is Reason.NOT_ALLOWED


async def test_opening_waits_for_a_service_that_starts_later(server, client):
    opening = asyncio.create_task(client.open_connection(contact(server), "echo"))
    await client.open_connection(
        contact(server), (await server.start_server(echo, "other", allow=ANYONE)).service
    )
    assert not opening.done()
    await server.start_server(echo, "echo", allow=ANYONE)
    await round_trip(*await opening)


async def test_a_cancelled_open_leaves_no_stream(server, client):
    await server.start_server(echo, "echo", allow=ANYONE)
    for turns in range(0, 40, 2):
        opening = asyncio.create_task(client.open_connection(contact(server), "echo"))
        for _ in range(turns):
            await asyncio.sleep(0)
        if not opening.cancel():
            opening.result()[1].close()
    await round_trip(*await client.open_connection(contact(server), "echo"))
    await until(lambda: len(client.streams) == len(server.streams) == 1)


async def test_two_ends_that_open_to_each_other_get_two_streams(server, client):
    for end in (server, client):
        await end.start_server(echo, "echo", allow=ANYONE)
    ends = await asyncio.gather(
        client.open_connection(contact(server), "echo"),
        server.open_connection(contact(client), "echo"),
    )
    for end in ends:
        await round_trip(*end)
    assert len(server.streams) == len(client.streams) == 2


async def test_an_endpoint_can_open_a_stream_to_itself(server):
    near, far = await connect(server, server)
    await server.migrate()
    near.writer.write(b"me")
    assert await far.reader.readexactly(2) == b"me"


async def test_a_name_is_served_once_on_a_machine(server):
    first = await server.start_server(echo, "echo", allow=ANYONE)
    async with endpoint(identity=server.identity) as twin:
        with pytest.raises(OSError, match="address in use") as caught:
            await twin.start_server(echo, "echo", allow=ANYONE)
        assert caught.value.errno == errno.EADDRINUSE
        first.close()
        await twin.start_server(echo, "echo", allow=ANYONE)


async def test_a_closed_server_keeps_its_streams(server, client):
    async with await server.start_server(echo, "echo", allow=ANYONE) as service:
        reader, writer = await client.open_connection(contact(server), "echo")
    assert not service.is_serving()
    await client.migrate()
    await round_trip(reader, writer)


async def test_a_full_server_says_so(client):
    async with endpoint(Settings(max_streams_per_peer=1)) as server:
        await server.start_server(echo, "echo", allow=ANYONE)
        _, writer = await client.open_connection(contact(server), "echo")
        with pytest.raises(PeerRefused, match="limit of streams"):
            await client.open_connection(contact(server), "echo")
        writer.close()
        await writer.wait_closed()


async def test_bad_arguments_name_their_cause(server, client):
    cases = {
        ("robot", "echo"): "neither a known nickname nor an id",
        (server.id[:-1] + ("a" if server.id[-1] != "a" else "b"), "echo"): "checksum",
        (f"{server.id}@", "echo"): "can't be dialled",
        (f"{server.id}@127.0.0.1:99999", "echo"): "65535",
        (contact(server), "no spaces"): "no service name",
    }
    for arguments, cause in cases.items():
        with pytest.raises(ValueError, match=cause):
            await client.open_connection(*arguments)
    with pytest.raises(PeerUnreachable, match="add a nameserver"):
        await client.open_connection(server.id, "echo")
    with pytest.raises(OSError, match=r"cannot listen on 127\.0\.0\.1"):
        await endpoint(listen=server.addresses[0]).__aenter__()
    with pytest.raises(RuntimeError, match="async with"):
        await endpoint().open_connection(contact(server), "echo")
    with pytest.raises(ValueError, match="patience"):
        Settings(patience=-1)
    with pytest.raises(TypeError, match="patience"):
        Settings(patience="3d")


async def test_another_protocol_version_is_a_clear_error(client):
    older = Codec(Hello("mobistream", 1), SESSION.messages)
    identity, links = Identity.generate(), []

    def accept():
        links.append(Link(TlsContext(identity), older))
        return links[-1]

    listener = await Host().listen(Address("127.0.0.1", 0), accept)
    with pytest.raises(PeerRefused, match=r"version 1.*version 2") as caught:
        await client.open_connection(f"{identity.id}@{listener.address}", "echo")
    assert caught.value.reason is Reason.VERSION
    listener.close()
    for link in links:
        link.drop()
    await settle()


async def test_nonsense_on_the_port_disturbs_nobody(server, client):
    await server.start_server(echo, "echo", allow=ANYONE)
    end = await client.open_connection(contact(server), "echo")
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(b"GET / HTTP/1.1\r\n\r\n")
    with pytest.raises(ConnectionResetError):
        await reader.read()
    writer.close()

    link = Link(TlsContext(Identity.generate()), SESSION, expect=server.id)
    await Host().connect(Address("127.0.0.1", server.port), link)
    await link.secured()
    link.send([b"data before any handshake"])
    assert await link.receive() == Close(Reason.PROTOCOL_ERROR, "expected start or resume")
    link.drop()
    await round_trip(*end)


async def test_a_cache_folder_that_cannot_be_written_costs_only_the_cache(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    async with connected() as (near, far):
        near.writer.write(b"hello")
        assert await far.reader.readexactly(5) == b"hello"


async def test_a_new_program_reaches_a_peer_by_its_id_at_its_last_address(server):
    await server.start_server(echo, "echo", allow=ANYONE)
    for peer in contact(server), server.id:
        async with endpoint() as client:
            assert await echoed(*await client.open_connection(peer, "echo"), b"hello") == b"hello"
