import asyncio
import contextlib
import random
import signal
import socket
import tempfile
from pathlib import Path

import psutil
import pytest

from mobistream import Reason, StreamLost
from mobistream.config import Home
from mobistream.system import local
from tests.cli.processes import Command, contact_of, echo_server, echoes, serving_peer, until

pytestmark = pytest.mark.one_loop

REPLY = random.Random(0).randbytes(3 << 20)


async def address_of(forward):
    await forward.logged("forwarding")
    host, port = forward.events("forwarding")[0]["local"].split(":")
    return host, int(port)


async def test_a_long_reply_follows_a_half_close_and_a_cut_on_a_port_and_on_a_path():
    path = Path(tempfile.mkdtemp(), "a=b.sock")
    async with serving_peer() as peer:
        with Command("forward", "--json-logs", peer.contact, "0=test", f"{path}=test") as forward:
            address = await address_of(forward)
            for opener in asyncio.open_connection, asyncio.open_unix_connection:
                where = address if opener is asyncio.open_connection else [path]
                reader, writer = await opener(*where)
                writer.write(b"request")
                writer.write_eof()
                far_reader, far_writer = await peer.accept()
                assert await far_reader.read() == b"request"
                await peer.endpoint.migrate()
                far_writer.write(REPLY)
                far_writer.close()
                assert await reader.read() == REPLY
                writer.close()
            assert not forward.events("whoever")
            forward.terminate()
            assert await forward.status() == 0
    assert not path.exists()


async def test_a_loss_is_a_reset_and_a_reset_is_an_abort_and_stopping_is_both():
    async with serving_peer() as peer:
        with Command("forward", "--json-logs", peer.contact, "0=test") as forward:
            address = await address_of(forward)

            client = socket.create_connection(address)
            far_reader, _ = await peer.accept()
            local.reset(client)
            with pytest.raises(StreamLost, match="reset"):
                await far_reader.read()

            with socket.create_connection(address) as client:
                _, far_writer = await peer.accept()
                far_writer.transport.abort()
                with pytest.raises(ConnectionResetError):
                    await asyncio.to_thread(client.recv, 1)

            with socket.create_connection(address) as client:
                far_reader, _ = await peer.accept()
                forward.terminate()
                with pytest.raises(StreamLost) as loss:
                    await far_reader.read()
                assert loss.value.reason is Reason.SHUTDOWN
                with pytest.raises(ConnectionResetError):
                    await asyncio.to_thread(client.recv, 1)
            assert await forward.status() == 0


async def test_it_starts_in_an_outage_and_clients_that_give_up_leak_nothing():
    own_id = Home().identity().id
    async with echo_server() as port:
        with Command("serve", "--json-logs", "--allow", own_id, f"echo={port}") as serve:
            contact = await contact_of(serve)
            serve.send_signal(signal.SIGSTOP)
            options = "--json-logs", "--open-timeout", "forever"
            with Command("forward", *options, contact, "0=echo") as forward:
                address = await address_of(forward)
                descriptors = psutil.Process(forward.pid).num_fds
                idle = descriptors()
                clients = [socket.create_connection(address) for _ in range(50)]
                await until(lambda: descriptors() >= idle + len(clients))
                for client in clients:
                    client.send(b"never mind")
                    local.reset(client)
                await until(lambda: descriptors() < idle + 5)

                reader, writer = await asyncio.open_connection(*address)
                with contextlib.closing(writer):
                    serve.send_signal(signal.SIGCONT)
                    assert await echoes(reader, writer)
                await until(lambda: descriptors() <= idle + 1)  # libuv keeps a spare one
                assert len(serve.events("stream opened")) == 1
