"""Real `serve` and `forward` processes, reloaded in the middle of a transfer."""

import asyncio
import contextlib

import pytest

from mobistream.config import Home
from tests.cli.processes import Command, contact_of, echo_server
from tests.traffic import payload

pytestmark = pytest.mark.one_loop


async def reload(*arguments):
    with Command("reload", *arguments) as command:
        return await command.status(), command.output.decode(), command.said


@contextlib.asynccontextmanager
async def forwarded(port):
    """A local port that leads through `forward` and `serve` to `port`."""
    own_id = Home().identity().id
    with Command("serve", "--json-logs", "--allow", own_id, f"test={port}") as serve:
        with Command("forward", "--json-logs", await contact_of(serve), "0=test") as forward:
            local = (await forward.logged("forwarding"))["local"]
            yield serve, forward, int(local.rpartition(":")[2])


async def test_both_ends_reload_at_once_while_data_flows_both_ways():
    block, done = payload(100_000), False

    async def exchange(port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            rounds = 0
            while not done:
                writer.write(block)
                assert await reader.readexactly(len(block)) == block
                rounds += 1
            writer.write_eof()
            assert await reader.read() == b""
        return rounds

    async with echo_server() as target, forwarded(target) as (serve, forward, port):
        exchanges = asyncio.gather(*(exchange(port) for _ in range(5)))
        for _ in range(2):
            status, output, said = await reload()
            assert (status, said) == (0, "")
            assert f"pid {serve.pid} (serve)" in output and f"pid {forward.pid} (forward)" in output
        done = True
        assert all(await exchanges)
        assert [event["streams"] for event in serve.events("reloaded")] == [5, 5]
        assert len(serve.events("stream opened")) == 5
