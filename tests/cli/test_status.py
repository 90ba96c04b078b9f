import asyncio
import contextlib
import itertools
import json
import logging
import os
import signal
import socket
import stat
import subprocess
import sys

import pytest
from click.testing import CliRunner

from mobistream import ANYONE, Identity, PeerRefused, StreamLost, blocking, testing
from mobistream.cli import status
from mobistream.cli.main import main
from mobistream.config import Home
from mobistream.ids import Contact
from mobistream.system import control, locks
from mobistream.system.host import Host
from nameserver.daemon import Nameserver
from tests import needs
from tests.loopback import Wire, connect, connected, contact, endpoint

one_loop = pytest.mark.one_loop


def invoke(*arguments):
    return CliRunner().invoke(main, ["status", *arguments], env={"COLUMNS": "80"})


async def output_of(*arguments):
    result = await asyncio.to_thread(invoke, *arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


async def error_of(*arguments):
    result = await asyncio.to_thread(invoke, *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


async def survey():
    return {each["id"]: each for each in json.loads(await output_of("--json"))["endpoints"]}


async def seen(endpoint, condition=lambda report: True):
    async with asyncio.timeout(30):
        while not ((report := (await survey()).get(endpoint.id)) and condition(report)):
            await asyncio.sleep(0.01)
    return report


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
def closed_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]


@contextlib.asynccontextmanager
async def opening(client, port, count=1):
    peer = f"{Identity.generate().id}@127.0.0.1:{port}"
    tasks = [asyncio.create_task(client.open_connection(peer, "ssh")) for _ in range(count)]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def test_with_nothing_running_it_says_so():
    assert invoke().stdout == "No endpoint is running.\n"
    assert json.loads(invoke("--json").stdout) == {"version": 1, "endpoints": [], "faults": []}


async def test_both_ends_of_a_stream_are_reported_and_leave_nothing_behind():
    async with connected() as (near, far):
        Home().add_peer("robot", Contact(far.endpoint.id))
        await near.endpoint.migrate()
        near.writer.write(b"x" * 1234)
        await near.stream.flush()
        reports = await survey()
        ours, theirs = reports[near.endpoint.id], reports[far.endpoint.id]
        assert (theirs["pid"], theirs["services"]) == (os.getpid(), ["test"])
        (out,), (into,) = ours["streams"], theirs["streams"]
        expected = {"id": near.stream.id, "peer": far.endpoint.id, "nickname": "robot"}
        expected |= {"state": "connected", "path": "direct", "sent": 1234, "unacked": 0}
        assert out.items() >= expected.items()
        assert out["resumes"] >= 1 and out["round_trip"] >= 0
        assert (into["direction"], into["received"], into["nickname"]) == ("in", 1234, None)
        row = [near.stream.id[:6], "robot", "test", "connected", "direct"]
        lines = [line.split() for line in (await output_of()).splitlines()]
        assert [line[6:9] for line in lines if line[:5] == row] == [["1.2k", "0", "0"]]
    assert [path.name for path in locks.runtime_folder().iterdir()] == ["name"]


@one_loop
async def test_an_endpoint_that_does_not_report_forwards_is_shown(monkeypatch):
    def ask(*arguments):
        return {key: value for key, value in real(*arguments).items() if key != "forwards"}

    real = control.ask
    async with endpoint() as client:
        await seen(client)
        monkeypatch.setattr(control, "ask", ask)
        assert client.id in await output_of()


@one_loop
async def test_an_outage_shows_as_resuming_with_unacked_bytes():
    async with Wire() as wire, connected(host=wire) as (near, _):
        with wire.outage():
            wire.cut()
            near.writer.write(b"hello")
            report = await seen(near.endpoint, lambda r: r["streams"][0]["state"] == "resuming")
        (stream,) = report["streams"]
        assert (stream["unacked"], stream["path"]) == (5, None)
        assert stream["problem"]


@one_loop
async def test_long_names_and_strange_arguments_stay_text_within_80_columns(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/bin/tool", "\x1b[2J\udcff", "y" * 100])
    async with endpoint() as server, endpoint() as client:
        Home().add_peer("n" * 32, Contact(server.id))
        ends = await connect(client, server, "s" * 20)
        table = await output_of()
        assert max(map(len, table.splitlines())) <= 80
        assert f"pid {os.getpid()}: tool ?[2J? yyy" in table
        assert "nnnnnnn" in table
        for end in ends:
            end.stream.abort()


@one_loop
async def test_it_says_whether_each_nameserver_is_attached(closed_port):
    async with Nameserver(Identity.generate(), listen="127.0.0.1:0", allow=ANYONE) as nameserver:
        dead = f"{Identity.generate().id}@127.0.0.1:{closed_port}"
        async with endpoint(nameserver=[nameserver.contact, dead]) as client:
            await seen(client, lambda report: report["nameservers"][0]["attached"])
            table = await output_of()
    assert f"127.0.0.1:{nameserver.port} attached" in table
    assert f"127.0.0.1:{closed_port} not attached: " in table


@one_loop
async def test_a_stream_that_is_still_opening_is_shown_with_its_trouble_and_can_be_ended(
    closed_port,
):
    async with endpoint() as client, opening(client, closed_port) as (task,):
        report = await seen(client, lambda r: "refused" in str(r["streams"]))
        (stream,) = report["streams"]
        assert (stream["state"], stream["service"]) == ("opening", "ssh")
        assert "Connection refused" in await output_of()
        await output_of("--end", stream["id"])
        with pytest.raises(PeerRefused, match="status --end"):
            await task


class Counting(Host):
    """Its stream ids differ only in their last digits."""

    numbers = itertools.count()

    def token(self):
        return next(self.numbers).to_bytes(16)


@needs.slow
@one_loop
async def test_ten_thousand_streams_get_ids_that_tell_them_apart(closed_port):
    async with endpoint(host=Counting()) as client, opening(client, closed_port, 10_000):
        await until(control.sockets)
        rows = [line.split() for line in (await output_of()).splitlines() if " opening " in line]
        assert len({row[0] for row in rows}) == 10_000
        assert "10000 streams start with '00'" in await error_of("--end", "00")


async def test_ending_a_stream_is_a_loss_at_both_ends_and_spares_the_others():
    async with connected() as (near, far):
        other, other_far = await connect(near.endpoint, far.endpoint, "other")
        assert near.stream.id in await output_of("--end", f" {near.stream.id[:10].upper()}")
        for end in near, far:
            with pytest.raises(StreamLost, match="status --end"):
                await end.reader.read()
            end.writer.close()
            with pytest.raises(StreamLost):
                await end.writer.wait_closed()
        other.writer.write(b"!")
        assert await other_far.reader.readexactly(1) == b"!"


@one_loop
async def test_a_program_that_wrote_and_closed_hears_that_its_stream_was_ended():
    async with Wire() as wire, endpoint() as server:
        with pytest.raises(StreamLost, match="status --end"):
            async with endpoint(listen=None, host=wire) as client:
                near, _ = await connect(client, server)
                with wire.outage():
                    near.writer.write(b"unsent")
                    near.writer.close()
                    await output_of("--end", near.stream.id)


@one_loop
@pytest.mark.parametrize("prefix, cause", [("", "start of a stream's id"), ("xyz", "no stream")])
async def test_a_prefix_that_names_no_stream_ends_none(prefix, cause):
    async with connected() as (near, _):
        assert cause in await error_of("--end", prefix)
        assert near.stream.state == "connected"


@one_loop
async def test_a_blocking_endpoint_answers_too():
    async with endpoint() as server:
        await server.start_server(lambda reader, _: reader.read(), "test", allow=ANYONE)

        def use():
            with blocking.Endpoint() as client, client.connect(contact(server), "test") as sock:
                reports = json.loads(invoke("--json").stdout)["endpoints"]
                (report,) = [each for each in reports if each["id"] == client.id]
                invoke("--end", report["streams"][0]["id"])
                with pytest.raises(ConnectionResetError):
                    sock.recv(1)

        await asyncio.to_thread(use)


IDLE = """
import time, mobistream.blocking
with mobistream.blocking.Endpoint():
    time.sleep(100)
"""


@needs.slow
@one_loop
async def test_another_process_is_seen_whatever_its_tmpdir_then_stopped_then_killed(
    monkeypatch, tmp_path
):
    child = subprocess.Popen([sys.executable, "-c", IDLE], env=os.environ | {"TMPDIR": tmp_path})
    try:
        assert (await seen(Home().identity()))["pid"] == child.pid
        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        monkeypatch.setattr(status, "ANSWER_TIMEOUT", 0.1)
        assert f"not answering: it is stopped: `kill -CONT {child.pid}`" in await output_of()
    finally:
        child.kill()
        child.wait()
    assert len(control.sockets()) == 1
    assert await survey() == {}
    assert control.sockets() == []


@one_loop
@pytest.mark.parametrize("request_", [b"", b"\xc1", b"\x80", b"\x01", b"x" * 5000], ids=len)
async def test_a_request_that_makes_no_sense_is_dropped(request_):
    async with endpoint() as running:
        await until(control.sockets)
        reader, writer = await asyncio.open_unix_connection(control.sockets()[0])
        writer.write(request_)
        writer.write_eof()
        with contextlib.suppress(ConnectionResetError):
            assert await reader.read() == b""
        writer.close()
        assert running.id in await survey()


@one_loop
async def test_only_this_user_can_reach_the_socket():
    async with endpoint():
        await until(control.sockets)
        (path,) = control.sockets()
        assert [stat.S_IMODE(p.stat().st_mode) for p in (path.parent, path)] == [0o700, 0o1600]
        path.parent.chmod(0o755)
        assert "not this user's private folder" in await error_of()


@pytest.mark.parametrize("folder", ["missing/run", "long" * 40], ids=["unmakeable", "too long"])
async def test_an_endpoint_runs_without_a_usable_folder(folder, monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.INFO, "mobistream")
    monkeypatch.setenv("MOBISTREAM_RUNTIME_DIR", str(tmp_path / folder))
    async with endpoint() as running:
        await until(lambda: "status unavailable" in caplog.text)
        assert running.port


@pytest.mark.virtual
async def test_simulated_machines_open_no_real_socket():
    async with testing.pair():
        assert control.sockets() == []
