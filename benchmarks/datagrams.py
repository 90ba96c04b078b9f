"""The one-way delay of commands over UDP, aioquic and mobistream, alone and beside a download."""

import asyncio
import contextlib
import json
import os
import socket
import ssl
import statistics
import struct
import sys
import time

import click
import uvloop

import mobistream
from benchmarks.common import print_heading, print_row, require_lab
from benchmarks.rig import PIPES, Rig
from benchmarks.stacks import PORT, self_signed
from tests.netns.lab import Lab

RATE, SECONDS, SETTLING = 50, 10, 3
STAMP = struct.Struct("d56x")
MBIT = 125_000
# Each has a round trip, a rate, and a share of loss.
LINKS = {
    "No delay": (0, None, 0),
    "5 Mbit/s": (0.04, 5 * MBIT, 0),
    "1% loss": (0.04, 5 * MBIT, 0.01),
    "250 kbit/s": (0.04, MBIT // 4, 0),
}


async def command(send):
    while True:
        send(STAMP.pack(time.monotonic()))
        await asyncio.sleep(1 / RATE)


async def pour(_reader, writer):
    with contextlib.suppress(ConnectionError):
        while True:
            writer.write(os.urandom(1 << 14))
            await writer.drain()


class End(asyncio.DatagramProtocol):
    """The server sends commands once it has heard anything. The client notes their delays."""

    def __init__(self, delays=None):
        self.delays, self.task = delays, None

    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, addr):
        if self.delays is not None:
            self.delays.append(time.monotonic() - STAMP.unpack(data)[0])
        elif not self.task:
            self.task = asyncio.create_task(command(lambda data: self.transport.sendto(data, addr)))


async def over_udp(exits, peer, delays):
    """Each of these serves, or with `delays` gives one function to greet and one to download."""
    loop = asyncio.get_running_loop()
    if delays is None:
        await loop.create_datagram_endpoint(End, ("0.0.0.0", PORT))
        return await asyncio.start_server(pour, port=PORT, family=socket.AF_INET)
    transport, _ = await loop.create_datagram_endpoint(lambda: End(delays), None, (peer, PORT))
    return transport.sendto, lambda: asyncio.open_connection(peer, PORT)


async def over_mobistream(exits, peer, delays):
    endpoint = await exits.enter_async_context(mobistream.Endpoint(listen=f":{PORT}"))
    if delays is None:
        await endpoint.create_datagram_server(End, "drive", allow=[endpoint.id])
        return await endpoint.start_server(pour, "bulk", allow=[endpoint.id])
    robot = f"{endpoint.id}@{peer}:{PORT}"
    transport, _ = await endpoint.create_datagram_endpoint(lambda: End(delays), robot, "drive")
    return transport.sendto, lambda: endpoint.open_connection(robot, "bulk")


async def over_aioquic(exits, peer, delays):
    import aioquic.asyncio
    from aioquic.quic.configuration import QuicConfiguration
    from aioquic.quic.events import DatagramFrameReceived

    class Quic(aioquic.asyncio.QuicConnectionProtocol):
        def sendto(self, data, addr=None):
            self._quic.send_datagram_frame(data)
            self.transmit()

        def quic_event_received(self, event):
            if isinstance(event, DatagramFrameReceived):
                end.connection_made(self)
                end.datagram_received(event.data, None)
            super().quic_event_received(event)

    async def download():
        reader, writer = await quic.create_stream()
        writer.write(b"!")
        return reader, writer

    end, is_client = End(delays), delays is not None
    configuration = QuicConfiguration(
        is_client=is_client, verify_mode=ssl.CERT_NONE, max_datagram_frame_size=1200
    )
    options = {"configuration": configuration, "create_protocol": Quic}
    if is_client:
        quic = await exits.enter_async_context(aioquic.asyncio.connect(peer, PORT, **options))
        return quic.sendto, download
    configuration.private_key, configuration.certificate = self_signed()
    answer = lambda _, writer: writer.write(bytes(20 << 20))  # noqa: E731
    return await aioquic.asyncio.serve("0.0.0.0", PORT, stream_handler=answer, **options)


STACKS = {"UDP": over_udp, "aioquic": over_aioquic, "mobistream": over_mobistream}


async def run_end(stack, peer):
    async def read(reader, _writer):
        while await reader.read(1 << 16):
            pass

    exits, delays = contextlib.AsyncExitStack(), []
    if not peer:
        _server = await STACKS[stack](exits, peer, None)
        print(flush=True)
        await asyncio.Future()
    greet, download = await STACKS[stack](exits, peer, delays)
    for _ in "alone", "beside a download":
        for _ in range(SETTLING):
            greet(b"hello")
            await asyncio.sleep(1)
        delays.clear()
        await asyncio.sleep(SECONDS)
        print(json.dumps(delays), flush=True)
        _reading = asyncio.create_task(read(*await download()))  # noqa: RUF006
    os._exit(0)


def measure(stack, round_trip, rate, loss):
    with Rig() as rig:
        lab = rig.enter_context(Lab(round_trip=round_trip))
        lab.mtu = 1500
        server, client = lab.host("server"), lab.host("client")
        if rate:
            client.throttle(rate)
        if loss:
            client.lose(loss)
        end = sys.executable, "-m", "benchmarks.datagrams", "--end", stack
        rig.start(*end, host=server, **PIPES).stdout.readline()
        process = rig.start(*end, "--peer", server.addresses[0], host=client, **PIPES)
        return [json.loads(process.stdout.readline()) for _ in range(1 + bool(rate))]


@click.command(help=__doc__)
@click.option("--end", hidden=True)
@click.option("--peer", hidden=True)
def main(end, peer):
    if end:
        uvloop.run(run_end(end, peer))
    require_lab()
    print_heading("Median and 99th percentile (ms)", *STACKS)
    for title, link in LINKS.items():
        results = zip(*(measure(stack, *link) for stack in STACKS), strict=True)
        for beside, delays in zip(("", ", beside a download"), results, strict=False):
            cuts = [statistics.quantiles(each, n=100, method="inclusive") for each in delays]
            print_row(title + beside, *(f"{1e3 * c[49]:.3g}, {1e3 * c[98]:.3g}" for c in cuts))


if __name__ == "__main__":
    main()
