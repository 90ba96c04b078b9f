"""`udp:` in `serve` and `forward`, on real sockets."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import time

import pytest

from mobistream import ANYONE
from mobistream.bridge import udp
from mobistream.config import Home, parse_place
from mobistream.protocol.addresses import LOOPBACK, UdpAddress
from mobistream.system import local
from tests import needs
from tests.cli.processes import Command, contact_of, until
from tests.gateway.test_command import free_port, run
from tests.internals import runtime_of
from tests.loopback import contact

on_linux = pytest.mark.skipif(not local.TELLS_USERS, reason="only Linux tells a socket's user")


class Udp(socket.socket):
    def __init__(self, family=socket.AF_INET):
        super().__init__(family, socket.SOCK_DGRAM)
        self.setblocking(False)

    @classmethod
    def server(cls):
        (sock := cls()).bind((LOOPBACK, 0))
        return sock

    @property
    def target(self):
        return f"udp:{self.getsockname()[1]}"

    def waiting(self):
        with contextlib.suppress(BlockingIOError):
            return self.recvfrom(1 << 16)
        return None

    async def next(self):
        return await until(self.waiting)


@contextlib.asynccontextmanager
async def forwarded(client, server, listen="udp:0", **options):
    with Udp.server() as target:
        await server.expose(target.target, "drive", allow=ANYONE)
        async with client.forward(contact(server), "drive", listen, **options) as address:
            yield target, address


@pytest.mark.parametrize("text", ["udp:9", "9/udp", "UDP: 9", "udp://127.0.0.1:9", "'udp:9/udp'"])
def test_a_udp_port_reads_as_people_type_it(text):
    assert parse_place(text) == UdpAddress(LOOPBACK, 9) != parse_place("9")


@pytest.mark.parametrize("text", ["udp:9/tcp", "udp:", "udp:./socket", "udp://localhost"])
def test_half_a_udp_port_is_refused(text):
    with pytest.raises(ValueError):
        parse_place(text)


async def test_answers_return_to_the_sender_that_asked(client, server):
    async with forwarded(client, server) as (target, address):
        with Udp() as one, Udp() as other:
            for sender, data in (one, b""), (other, bytes(65_507)):
                sender.sendto(data, address)
                asked, source = await target.next()
                assert asked == data
                target.sendto(b"%d" % len(data), source)
            assert [await each.next() for each in (one, other)] == [
                (b"0", address),
                (b"65507", address),
            ]
            assert len(server.streams) == 2
    await until(lambda: not (server.streams or list(runtime_of(server).udp_bridges)))


@on_linux
@pytest.mark.parametrize("listen", ["udp:0.0.0.0:0", "udp:[::]:0"])
async def test_a_wildcard_forward_answers_from_the_address_that_was_asked(client, server, listen):
    async with forwarded(client, server, listen) as (target, (_, port)):
        with Udp() as sender:
            sender.connect(("127.0.0.2", port))
            sender.send(b"hello")
            target.sendto(*await target.next())
            assert (await sender.next())[0] == b"hello"


async def test_a_target_that_starts_late_gets_what_comes_then(client, server, caplog):
    await server.expose(f"udp:{(port := free_port())}", "drive", allow=ANYONE)
    async with client.forward(contact(server), "drive", "udp:0") as address:
        with Udp() as sender, Udp() as target:
            sender.sendto(b"early", address)
            await until(lambda: "Connection refused" in caplog.text)
            target.bind((LOOPBACK, port))
            sender.sendto(b"later", address)
            assert (await target.next())[0] == b"later"


@on_linux
@pytest.mark.parametrize("why", ["idle", "closed"])
async def test_a_sender_is_forgotten(client, server, monkeypatch, why):
    monkeypatch.setattr(udp, "SWEEP_EVERY", 0.02)
    monkeypatch.setattr(udp, "IDLE_LIMIT", 0.2 if why == "idle" else 999)
    async with forwarded(client, server) as (target, address):
        with Udp() as sender:
            sender.sendto(b"hello", address)
            await target.next()
            if why == "closed":
                sender.close()
            await until(lambda: not (client.streams or server.streams))
            if why == "idle":
                sender.sendto(b"again", address)
                assert (await target.next())[0] == b"again"


async def test_only_so_many_senders_are_kept(client, server, monkeypatch):
    monkeypatch.setattr(udp, "MAX_SENDERS", 1)
    async with forwarded(client, server) as (target, address):
        with Udp() as one, Udp() as other:
            for sender, data in (one, b"1"), (other, b"2"), (one, b"3"):
                sender.sendto(data, address)
            assert [(await target.next())[0] for _ in range(2)] == [b"1", b"3"]
            assert "1 senders" in runtime_of(client).forwarders[0].problem


def forbidden(*_):
    raise PermissionError


@on_linux
@pytest.mark.parametrize("netlink", [True, False])
@pytest.mark.parametrize(("family", "host"), [(socket.AF_INET, LOOPBACK), (socket.AF_INET6, "::1")])
def test_a_sender_s_user_is_known_while_its_socket_is_open(monkeypatch, netlink, family, host):
    if not netlink:
        monkeypatch.setattr(local, "_ask_netlink", forbidden)
    with Udp(family) as ours, Udp(family) as loose, Udp(family) as connected:
        ours.bind((host, 0))
        connected.connect(ours.getsockname())
        for sender in loose, connected:
            sender.sendto(b"", ours.getsockname())
            source = UdpAddress(*ours.recvfrom(1)[1][:2])
            assert local.udp_user_of(ours, source) == os.geteuid()
            sender.close()
            assert local.udp_user_of(ours, source) is None


@on_linux
def test_a_sender_s_user_is_known_with_neither_netlink_nor_ipv6(monkeypatch, tmp_path):
    (tmp_path / "udp").symlink_to(local.PROC_NET / "udp")
    monkeypatch.setattr(local, "PROC_NET", tmp_path)
    monkeypatch.setattr(local, "_ask_netlink", forbidden)
    with Udp() as ours, Udp() as sender:
        ours.bind((LOOPBACK, 0))
        sender.sendto(b"", ours.getsockname())
        assert local.udp_user_of(ours, UdpAddress(*ours.recvfrom(1)[1])) == os.geteuid()


@on_linux
@pytest.mark.parametrize("any_user", [False, True])
async def test_another_user_is_admitted_only_if_any_is(client, server, any_user):
    needs.require(os.geteuid() == 0, "needs root, to act as another user")
    async with forwarded(client, server, any_user=any_user) as (target, address):
        os.seteuid(65534)
        try:
            theirs = Udp()
        finally:
            os.seteuid(0)
        with theirs, Udp() as ours:
            theirs.sendto(b"theirs", address)
            ours.sendto(b"ours", address)
            assert (await target.next())[0] == (b"theirs" if any_user else b"ours")
            assert runtime_of(client).forwarders[0].other_users == (not any_user)


@on_linux
@pytest.mark.parametrize("how", ["listens", "sends and closes"])
async def test_another_user_on_a_closed_sender_s_port_does_not_get_its_flow(client, server, how):
    needs.require(os.geteuid() == 0, "needs root, to act as another user")
    async with forwarded(client, server) as (target, address):
        with Udp.server() as sender:
            sender.sendto(b"hello", address)
            (_, source), port = await target.next(), sender.getsockname()
        os.seteuid(65534)
        try:
            theirs = Udp()
        finally:
            os.seteuid(0)
        with theirs:
            theirs.bind(port)
            await asyncio.sleep(udp.CHECK_USER_EVERY + 0.01)
            if how == "listens":
                target.sendto(b"secret", source)
            else:
                theirs.sendto(b"command", address)
                theirs.close()
            await until(lambda: not server.streams)
            assert not target.waiting() and (how != "listens" or not theirs.waiting())


@needs.slow
@pytest.mark.one_loop
async def test_a_flow_keeps_its_ports_through_reloads_and_a_stopped_process_passes_nothing_old():
    async def ages():
        """Of all that arrive until a fresh one does."""
        found = []
        while not found or found[-1] > 0.1:
            sender.sendto(b"%f" % time.monotonic(), address)
            await asyncio.sleep(0.02)
            while arrived := target.waiting():
                found.append(time.monotonic() - float(arrived[0]))
                sources.add(arrived[1])
        return found

    sources, address, id = set(), (LOOPBACK, free_port()), Home().identity().id
    with Udp.server() as target, Udp() as sender:
        await run("service", "add", "drive", target.target)
        with Command("serve", "--json-logs", f"--allow={id}") as serve:
            route = f"udp:{address[1]}=drive"
            with Command("forward", "--json-logs", await contact_of(serve), route) as forward:
                assert (await forward.logged("forwarding"))["local"] == str(UdpAddress(*address))
                await ages()
                for process in forward, serve:
                    process.send_signal(signal.SIGSTOP)
                    sender.sendto(b"%f" % time.monotonic(), address)
                    await asyncio.sleep(0.9)
                    process.send_signal(signal.SIGCONT)
                    assert max(await ages()) < 0.9
                await run("reload")
                await ages()
                (source,) = sources
                target.sendto(b"answer", source)
                assert await sender.next() == (b"answer", address)
                shown = json.loads(await run("status", "--json"))["endpoints"]
                assert len(serve.events("stream opened")) == 1
                with Udp.server() as target:
                    await run("service", "add", "drive", target.target)
                    await run("reload", "--pid", str(serve.pid))
                    await ages()
    counts = [stream["datagrams"] for each in shown for stream in each["streams"]]
    assert max(c["dropped"] for c in counts) >= 1


@pytest.mark.one_loop
@needs.slow
async def test_iperf3_measures_no_loss_through_a_tcp_and_a_udp_forward_on_one_port():
    iperf, far, near = [needs.program("iperf3", "iperf3")], free_port(), free_port()
    offers = f"control={far}", f"data=udp:{far}"
    with (
        Command("--server", "--bind", LOOPBACK, "--port", far, program=iperf),
        Command("serve", "--json-logs", f"--allow={Home().identity().id}", *offers) as serve,
    ):
        peer = await contact_of(serve)
        with Command("forward", "--json-logs", peer, f"{near}=control", f"udp:{near}=data") as one:
            await until(lambda: len(one.events("forwarding")) == 2)
            for direction in [], ["--reverse"]:
                options = "--udp", "--bitrate=5M", "--time=1", "--json", *direction
                with Command("-c", LOOPBACK, "-p", near, *options, program=iperf) as client:
                    assert await client.status() == 0, client.output
                    end = json.loads(client.output)["end"]
                assert end["sum"]["packets"] > 100 and end["sum"]["lost_percent"] < 5
                assert end["streams"][0]["udp"]["out_of_order"] == 0
