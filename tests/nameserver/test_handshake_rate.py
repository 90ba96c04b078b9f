"""The limit on handshakes holds on real sockets, where a loop may read before it can be paused."""

import asyncio
import socket

import pytest

from mobistream import ANYONE, Identity
from mobistream.links.acceptor import Acceptor
from nameserver.daemon import Nameserver
from tests.fuzz.proxy_protocol import v1
from tests.nameserver.test_fronts import CLIENT, client_hello


@pytest.mark.parametrize(("front", "header"), [(None, b""), ("127.0.0.1", v1(CLIENT))])
async def test_a_hello_is_not_answered_before_its_turn(monkeypatch, front, header):
    monkeypatch.setattr(Acceptor, "_start_some", lambda acceptor: None)
    options = {"listen": "127.0.0.1:0", "allow": ANYONE, "front": front}
    async with Nameserver(Identity.generate(), **options) as nameserver:
        with socket.create_connection(("127.0.0.1", nameserver.port)) as client:
            client.sendall(header + client_hello())
            for _ in range(100):  # turns of the loop, of which an answer would take a few
                await asyncio.sleep(0)
            assert nameserver.totals.accepts == 1
            with pytest.raises(BlockingIOError):
                client.recv(1, socket.MSG_DONTWAIT)


async def test_nor_does_an_endpoint_answer_one(monkeypatch, server):
    queued = []
    monkeypatch.setattr(Acceptor, "_start_some", lambda acceptor: queued.append(acceptor))
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(client_hello())
        for _ in range(100):
            await asyncio.sleep(0)
        assert len(queued) == 1
        with pytest.raises(BlockingIOError):
            client.recv(1, socket.MSG_DONTWAIT)
