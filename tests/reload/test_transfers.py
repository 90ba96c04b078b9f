"""Real `serve` and `forward` processes, reloaded with connections in each state."""

import asyncio
import contextlib
import signal

import pytest

from mobistream import ANYONE, Identity
from mobistream.config import Home
from nameserver.daemon import Nameserver
from tests.cli.processes import contact_of, until
from tests.loopback import OnlyTo, Wire, endpoint
from tests.needs import slow
from tests.reload.builds import NEXT_VERSION
from tests.reload.chain import Target, crosses, forwarded, works
from tests.serial.ptys import Ptys
from tests.traffic import payload

pytestmark = pytest.mark.one_loop


@contextlib.asynccontextmanager
async def transferring(near, far, size=100_000):
    """Data flows both ways throughout, and then each way ends cleanly."""
    block, done = payload(size), False

    async def transfer(source, sink):
        number = 0
        while not done:
            assert await crosses(source, sink, b"%d" % (number := number + 1) + block)
        assert await crosses(source, sink)
        source.writer.write_eof()
        assert await sink.reader.read() == b""

    async with asyncio.TaskGroup() as group:
        group.create_task(transfer(near, far))
        group.create_task(transfer(far, near))
        yield
        done = True


@slow
@pytest.mark.parametrize("family", ["tcp", "unix"])
async def test_both_ends_upgrade_at_once_with_busy_stalled_and_half_closed_streams(
    installed, family
):
    path, local = (Home().path.with_name(name) for name in ("target", "local"))
    path, local = (path, local) if family == "unix" else (None, 0)
    async with Target(path) as target, forwarded(installed, target, local=local) as chain:
        serve, forward, open = chain
        busy, stalled, asked, answered = [await open() for _ in range(4)]
        for end in stalled:
            end.writer.write(backlog := payload(5_000_000))
        for source, sink in asked, answered[::-1]:
            source.writer.write_eof()
            assert await sink.reader.read() == b""
        installed.switch()
        async with transferring(*busy):
            output = await installed.reload()
        for process, name in (serve, "serve"), (forward, "forward"):
            assert f"pid {process.pid} ({name}) has reloaded, and runs {NEXT_VERSION}" in output
            assert [event["streams"] for event in process.events("reloaded")] == [4]
        for end in stalled:
            assert await end.reader.readexactly(len(backlog)) == backlog
        for sink, source in asked, answered[::-1]:
            source.writer.write(b"the rest")
            source.writer.close()
            assert await sink.reader.read() == b"the rest"
        assert await works(*await open())
        assert len(serve.events("stream opened")) == 5


async def test_serve_reloads_during_an_outage(installed):
    async with Wire() as wire, endpoint(listen=None, host=wire) as client, Target() as target:
        with installed.start("serve", "--allow", client.id, f"test={target.place}") as serve:
            near, far = await target.pair(client.open_connection(await contact_of(serve), "test"))
            with wire.outage():
                wire.cut()
                near.writer.write(b"up")
                far.writer.write(b"down")
                far.writer.write_eof()
                await installed.reload()
            assert await far.reader.readexactly(2) == b"up"
            assert await near.reader.read() == b"down"


async def test_forward_keeps_a_connection_that_waits_for_its_peer(installed):
    async with Target() as target, forwarded(installed, target) as (serve, forward, open):
        serve.send_signal(signal.SIGSTOP)
        waiting = asyncio.ensure_future(open())
        await installed.reload(forward)
        serve.send_signal(signal.SIGCONT)
        assert await works(*await waiting)
        assert forward.events("reloaded")[0]["streams"] == len(serve.events("stream opened")) == 1


async def test_a_relayed_transfer_goes_on(installed):
    daemon = Nameserver(Identity.generate(), listen="127.0.0.1:0", allow=ANYONE, relay=True)
    async with daemon:
        client = endpoint(listen=None, host=OnlyTo(daemon.contact), nameserver=daemon.contact)
        async with client, Target() as target:
            options = "--allow", client.id, "--nameserver", daemon.contact
            with installed.start("serve", *options, f"test={target.place}") as serve:
                await serve.logged("nameserver reached")
                id = Home().identity().id
                near, far = await target.pair(client.open_connection(id, "test"))
                async with transferring(near, far):
                    await installed.reload()
                    await until(lambda: near.stream.stats.resumes)
                    assert near.stream.stats.path == "relay"


@slow
async def test_a_transfer_on_a_serial_line_goes_on(installed, tmp_path):
    with Ptys(tmp_path, 1_000_000) as line:
        async with (
            Target() as target,
            forwarded(installed, target, "--listen", line.far, where=line.near) as chain,
        ):
            serve, forward, open = chain
            async with transferring(*await open(), size=1000):
                await installed.reload(serve)
                assert await works(*await open())
                await installed.reload()
            assert await works(*await open())
            assert not serve.events("line unusable") + forward.events("line unusable")
