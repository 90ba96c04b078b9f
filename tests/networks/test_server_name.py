import contextlib

import pytest
from OpenSSL import SSL

from mobistream.links.tls import TlsContext
from tests.loopback import endpoint
from tests.nameserver.support import echoes, serve_echo
from tests.networks.proxies import ESTABLISHED, Isolated, Scripted, carry_to, nameserver

pytestmark = pytest.mark.one_loop


def server_names(hellos):
    """The names that a TLS server finds in these first flights, with None for no name."""
    names = []
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_tlsext_servername_callback(lambda tls: names.append(tls.get_servername()))
    for hello in hellos:
        tls = SSL.Connection(context)
        tls.set_accept_state()
        tls.bio_write(hello)
        with contextlib.suppress(SSL.Error):  # it has no certificate
            tls.do_handshake()
    assert len(names) == len(hellos)
    return set(names)


class Fronted(Isolated):
    """It can dial only one port, so that no link goes to an address that the peer has told it."""

    def __init__(self, port, name, proxy=None):
        super().__init__(direct=not proxy, names=[name], https_proxy=proxy or "")
        self._port = port

    async def connect(self, address, link, options=None):
        if address.port != self._port:
            raise ConnectionRefusedError
        await super().connect(address, link, options)


@pytest.mark.parametrize("proxied", [False, True])
@pytest.mark.parametrize(
    ("host", "sent"),
    [
        ("Robot.Test", b"robot.test"),
        ("robot.test.", b"robot.test"),
        ("bücher.test", b"xn--bcher-kva.test"),
        ("127.0.0.1", None),
    ],
)
async def test_an_opening_and_a_resume_send_the_name_that_was_dialled(
    host, sent, proxied, server, monkeypatch
):
    monkeypatch.setattr("mobistream.links.dialler.PROXY_DELAY", 0.0)
    await serve_echo(server)
    hellos = []
    async with Scripted(*[ESTABLISHED] * proxied, then=carry_to(server.port, hellos)) as front:
        machine = Fronted(front.port, host.lower(), front.address if proxied else None)
        async with endpoint(listen=None, host=machine) as client:
            reader, writer = await client.open_connection(
                f"{server.id}@{host}:{front.port}", "echo"
            )
            await client.migrate()
            assert await echoes(reader, writer, within=30)
            writer.close()
    assert len(hellos) >= 2 and server_names(hellos) == {sent}
    assert not any(end.id.encode() in hello for hello in hellos for end in (client, server))


async def test_a_nameserver_and_its_relay_get_its_name_and_the_link_inside_has_none(monkeypatch):
    hellos, started, start = [], [], TlsContext.start

    def note(context, *, dialling, address=None):
        tls = start(context, dialling=dialling, address=address)
        if dialling:
            started.append(address and address.host)
        return tls

    monkeypatch.setattr(TlsContext, "start", note)
    async with nameserver() as ns, Scripted(then=carry_to(ns.port, hellos)) as front:
        options = {"listen": None, "nameserver": f"{ns.id}@ns.test:{front.port}"}
        async with (
            endpoint(host=Fronted(front.port, "ns.test"), **options) as server,
            endpoint(host=Fronted(front.port, "ns.test"), **options) as client,
        ):
            await serve_echo(server)
            reader, writer = await client.open_connection(server.id, "echo")
            assert await echoes(reader, writer, within=30)
            assert writer.get_extra_info("stream").stats.path == "relay"
            writer.close()
    assert len(hellos) >= 4 and server_names(hellos) == {b"ns.test"}
    assert set(started) == {"ns.test", None}
