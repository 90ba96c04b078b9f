import asyncio
import os
import pty
import random
import signal
import socket
import tty
from subprocess import PIPE

import pytest

from mobistream import ANYONE, Reason, StreamLost
from mobistream.config import Home
from mobistream.system import local
from tests.cli.processes import Command, contact_of, echo_server, serving_peer, until
from tests.needs import slow

pytestmark = pytest.mark.one_loop

DATA = random.Random(0).randbytes(3 << 20)


@pytest.fixture
async def peer():
    async with serving_peer() as peer:
        yield peer


def connect(peer, **options):
    return Command("connect", peer.contact, "test", **options)


async def test_a_long_reply_follows_a_half_close_and_a_cut(peer, tmp_path):
    (tmp_path / "request").write_bytes(DATA)
    with open(tmp_path / "request") as request, connect(peer, stdin=request) as command:
        reader, writer = await peer.accept()
        assert await reader.read() == DATA
        await peer.endpoint.migrate()
        writer.write(DATA[::-1])
        writer.close()
        assert (await command.status(), command.said) == (0, "")
        assert command.output == DATA[::-1]


@pytest.mark.parametrize("kind", ["pipes", "one socket"])
async def test_stdout_ends_with_the_peer_s_output_and_sending_goes_on(peer, kind):
    if kind == "pipes":
        (stdin, to_stdin), (from_stdout, stdout) = os.pipe(), os.pipe()
    else:
        to_stdin, stdin = (end.detach() for end in socket.socketpair())
        from_stdout, stdout = os.dup(to_stdin), os.dup(stdin)
    with connect(peer, stdin=stdin, stdout=stdout) as command:
        os.close(stdout)
        reader, writer = await peer.accept()
        writer.write(b"early")
        writer.write_eof()
        with open(from_stdout, "rb") as output:
            assert await asyncio.to_thread(output.read) == b"early"
        assert os.get_blocking(stdin)
        os.write(to_stdin, b"late")
        os.close(to_stdin)
        assert await reader.read() == b"late"
        assert await command.status() == 0
    os.close(stdin)


async def test_pipes_that_come_non_blocking_work_and_stay_so(peer):
    (stdin, to_stdin), (from_stdout, stdout) = os.pipe(), os.pipe()
    os.set_blocking(stdin, False)
    os.set_blocking(stdout, False)
    with connect(peer, stdin=stdin, stdout=stdout) as command, open(from_stdout, "rb") as output:
        _, writer = await peer.accept()
        writer.write(DATA)
        assert await asyncio.to_thread(output.read, len(DATA)) == DATA
        writer.close()
        assert await command.status() == 0  # though stdin is still open
        assert not os.get_blocking(stdin)
    for descriptor in stdin, to_stdin, stdout:
        os.close(descriptor)


async def test_input_that_the_peer_never_took_is_an_error_after_its_whole_reply(peer):
    with open("/dev/zero") as endless, connect(peer, stdin=endless) as command:
        _, writer = await peer.accept()
        writer.write(DATA)
        writer.close()
        assert await command.status() == 1
        assert command.output == DATA
        assert "reads no more" in command.said


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("family", ["tcp", "unix"])
async def test_it_succeeds_only_if_the_target_read_its_input(peer, tmp_path, family, reads):
    if family == "tcp":
        listener = socket.create_server(("127.0.0.1", 0))
        target = str(listener.getsockname()[1])
    else:
        listener = socket.create_server(target := str(tmp_path / "s"), family=socket.AF_UNIX)
    await peer.endpoint.expose(target, "sink", allow=ANYONE)

    def accept_and_close():
        with listener.accept()[0] as sock:
            while reads and sock.recv(4096):
                pass

    with listener, Command("connect", peer.contact, "sink", stdin=PIPE) as command:
        target_work = asyncio.ensure_future(asyncio.to_thread(accept_and_close))
        if not reads:  # Bytes that its kernel took before it closed would count as delivered.
            await target_work
        command.stdin.write(DATA[:1000])
        command.stdin.close()
        await target_work
        assert (await command.status(), "Error" in command.said) == (1 - reads, not reads)


async def test_a_loss_is_a_one_line_error(peer):
    with connect(peer, stdin=PIPE) as command:
        _, writer = await peer.accept()
        writer.transport.abort()
        assert await command.status() == 1
        (line,) = command.said.splitlines()
        assert "aborted" in line


async def test_a_broken_stdout_aborts_the_stream(peer):
    with connect(peer, stdin=PIPE, stdout=PIPE) as command:
        reader, writer = await peer.accept()
        command.stdout.close()
        writer.write(b"unwanted")
        with pytest.raises(StreamLost, match="aborted"):
            await reader.read()
        assert await command.status() == 1


async def test_a_reset_on_stdin_aborts_the_stream(peer):
    ours, theirs = local.pair()
    with theirs, connect(peer, stdin=theirs) as command:
        reader, _ = await peer.accept()
        local.reset(ours)
        with pytest.raises(StreamLost, match="aborted"):
            await reader.read()
        assert await command.status() == 1
        assert command.said == "Error: stdin: Connection reset by peer\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
async def test_a_signal_tells_the_peer_even_while_stdout_is_full(peer, number):
    with connect(peer, stdin=PIPE, stdout=PIPE) as command:
        reader, writer = await peer.accept()
        writer.write(DATA)
        await asyncio.to_thread(command.stdout.read, 1)
        command.send_signal(number)
        with pytest.raises(StreamLost) as loss:
            await reader.read()
        assert loss.value.reason is Reason.SHUTDOWN
        assert (await command.status(), command.said) == (128 + number, "")


async def test_it_imports_nothing_heavy_and_leaves_serve_s_port_alone(peer):
    taken = f"127.0.0.1:{peer.endpoint.port}"
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1", "MOBISTREAM_LISTEN": taken}
    with connect(peer, env=environment) as command:
        reader, writer = await peer.accept()
        assert await reader.read() == b""
        writer.close()
        assert await command.status() == 0
        assert {"uvloop", "rich", "structlog"} & set(command.said.split()) == {"uvloop"}


@slow
async def test_a_raw_terminal_is_told_once_of_an_outage_and_once_of_its_end():
    screen, terminal = pty.openpty()
    tty.setraw(terminal)
    os.set_blocking(screen, False)
    shown = bytearray()

    def shows(text):
        try:
            shown.extend(os.read(screen, 1024))
        except BlockingIOError:
            return text in shown

    own_id = Home().identity().id
    async with echo_server() as port:
        with Command("serve", "--json-logs", "--allow", own_id, f"echo={port}") as serve:
            stdio = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
            with Command("connect", await contact_of(serve), "echo", **stdio):
                os.write(screen, b"<")
                await until(lambda: shows(b"<"))
                serve.send_signal(signal.SIGSTOP)
                os.write(screen, b">")
                await until(lambda: shows(b"is down"))
                serve.send_signal(signal.SIGCONT)
                await until(lambda: shows(b"is back") and b">" in shown)
                assert os.get_blocking(terminal)
    assert shown.count(b"mobistream:") == shown.count(b"\r\n") == shown.count(b"\n") == 2
    os.close(screen)
    os.close(terminal)
