import contextlib
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mobistream.config import Home

EXAMPLES = Path(__file__).parents[1] / "examples"
WORDS = "sent before the move, and after it\n"
SUM = f"the sum is {sum(range(1_000_000))}\n"
CLIENTS = {
    "echo_server": (["echo_client"], WORDS),
    "aiohttp_server": (["aiohttp_client", "httpx_client", "blocking_client"], SUM),
    "websockets_server": (["websockets_client"], WORDS),
    "asyncssh_server": (["asyncssh_client"], WORDS),
}


def command(example, *arguments):
    return [sys.executable, EXAMPLES / f"{example}.py", *arguments]


@contextlib.contextmanager
def serving(example, home, *arguments, port=0, output=None):
    with subprocess.Popen(
        command(example, *arguments, Home().identity().id),
        env=os.environ | {"MOBISTREAM_HOME": str(home), "MOBISTREAM_LISTEN": f"127.0.0.1:{port}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            ready = re.match(r"serving as (\w+) on port (\d+)", server.stdout.readline())
            assert ready, server.stderr.read()
            if output is not None:
                output.append(server.stdout)
            yield f"{ready[1]}@127.0.0.1:{ready[2]}"
        finally:
            server.kill()
        assert server.stderr.read() == ""


@pytest.mark.parametrize("server", CLIENTS)
def test_each_client_gets_its_whole_answer_across_a_move(server, tmp_path):
    clients, answer = CLIENTS[server]
    with serving(server, tmp_path) as peer:
        for client in clients:
            done = subprocess.run(command(client, peer), capture_output=True, text=True, timeout=60)
            assert (client, done.returncode, done.stderr, done.stdout) == (client, 0, "", answer)


def test_the_robot_stops_when_commands_cease(tmp_path):
    with serving("robot", tmp_path, output=(output := [])) as peer:
        done = subprocess.run(
            command("robot_driver", peer), capture_output=True, text=True, timeout=60
        )
        assert (done.returncode, done.stderr) == (0, "") and "sent=20" in done.stdout
        assert [output[0].readline() for _ in range(2)] == ["driving at 1.5 m/s\n", "stopped\n"]


def test_the_banks_snapshots_add_up_and_their_naive_polls_do_not():
    # The banks share our pipe for errors, so this returns only once every one of them has ended.
    done = subprocess.run(
        [sys.executable, EXAMPLES / "bank.py"], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    rows = [list(map(int, re.findall(r"\d+", line)[2:])) for line in done.stdout.splitlines()[3:]]
    assert [(sum(row[:6]), row[6]) for row in rows] == [(5000, 5000)] * 10
    assert any(in_flight for *_, in_flight, _, _ in rows)
    assert any(poll != 5000 for *_, poll in rows)


@contextlib.contextmanager
def uploading(peer, spool):
    """Gives a function that waits for an acknowledgement. Leaving kills the uploader."""

    def wait_until_stored(number):
        counts = (int(line.split()[1]) for line in uploader.stdout if line.startswith("stored"))
        assert any(count >= number for count in counts)

    arguments = command("spool_uploader", peer, spool)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as uploader:
        try:
            yield wait_until_stored
        finally:
            uploader.kill()


def test_the_uploader_loses_and_repeats_no_reading_when_either_end_is_killed(tmp_path):
    readings = [b"reading %d\n" % number for number in range(600)]
    spool, stored = tmp_path / "spool", tmp_path / Home().identity().id
    collector = functools.partial(serving, "spool_collector", tmp_path / "home", tmp_path)

    def take(data):
        with spool.open("ab") as file:
            file.write(data)

    take(b"".join(readings[:200]))
    with contextlib.ExitStack() as second_uploader:
        with collector() as peer:
            with uploading(peer, spool) as wait_until_stored:
                wait_until_stored(20)
            take(b"".join(readings[200:400]) + readings[400][:5])
            wait_until_stored = second_uploader.enter_context(uploading(peer, spool))
            wait_until_stored(220)
        assert stored.read_bytes().startswith(b"".join(readings[:220]))
        with stored.open("ab") as file:
            file.write(b"rea")  # as if it had been killed in the middle of a write
        take(readings[400][5:] + b"".join(readings[401:]))
        with collector(port=peer.rpartition(":")[2]):
            wait_until_stored(600)
    assert stored.read_bytes() == b"".join(readings)


def test_every_example_is_run():
    run = {name for server, (clients, _) in CLIENTS.items() for name in [server, *clients]}
    assert run | {"bank", "robot", "robot_driver", "spool_uploader", "spool_collector"} == {
        path.stem for path in EXAMPLES.glob("*.py")
    }
