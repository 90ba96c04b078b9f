import contextlib
import hashlib
import os
import pty
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from mobistream.cli.main import main
from tests.needs import slow

DEMO = sys.executable, "-m", "mobistream", "demo"


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "[red] some file"
    path.write_bytes(os.urandom(1_000_000))
    return path


@pytest.fixture
def start():
    """Start the demo. Afterwards, none of its processes or files may be left."""
    scratch, demos = Path(tempfile.gettempdir()), []

    def start(file, seconds=0, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        command = [*DEMO, f"--seconds={seconds}", file]
        demos.append(subprocess.Popen(command, start_new_session=True, **options))
        return demos[-1]

    def leftovers():
        running = psutil.process_iter(["environ"])
        ours = [p for p in running if (p.info["environ"] or {}).get("TMPDIR") == str(scratch)]
        return [p for p in ours if p.pid != os.getpid()] + list(scratch.glob("mobistream-demo-*"))

    yield start
    for demo in demos:
        with demo:
            demo.kill()
    deadline = time.monotonic() + 10
    while leftovers() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not leftovers()


def outcome(demo):
    output, errors = demo.communicate(timeout=60)
    return demo.returncode, output, errors


def pids_once_connected(demo):
    pids = {}
    for line in demo.stdout:
        pids |= {name: int(pid) for name, pid in re.findall(r"(\w+) +is process (\d+)", line)}
        if len(pids) == 3:
            return pids
    pytest.fail(demo.stderr.read())


def test_a_file_crosses_both_ways_through_every_kind_of_move(start, file, monkeypatch):
    monkeypatch.setenv("MOBISTREAM_NAMESERVER", "not for the demo")
    monkeypatch.setenv("MOBISTREAM_LISTEN", "nor is this")
    (file.parent / "nameserver.py").write_text("raise SystemExit('the wrong module')")
    status, output, errors = outcome(start(file.name, cwd=file.parent))
    assert (status, errors) == (0, "")
    assert file.name in output
    assert output.count(hashlib.sha256(file.read_bytes()).hexdigest()) == 4
    assert re.findall(r"move \d+ +(\w+)", output) == ["laptop", "robot", "both"] * 2
    assert len(re.findall(r"resumed .* checkpoint [012], stall [\d.]+ ms", output)) == 6
    assert len(set(re.findall(r"127\.0\.0\.\d+:\d+", output))) == 3 + 8
    assert "\x1b" not in output
    assert not Path(os.environ["MOBISTREAM_HOME"]).exists()


@pytest.mark.parametrize("content", [b"", b"x"])
def test_a_file_with_fewer_bytes_than_moves_crosses(start, file, content):
    file.write_bytes(content)
    status, output, _ = outcome(start(file))
    assert status == 0
    assert output.count(hashlib.sha256(content).hexdigest()) == 4


def test_a_terminal_gets_live_bars_and_its_cursor_back(start, file, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    demo, shown = start(file, stdout=terminal), b""
    os.close(terminal)
    with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):  # Linux's EIO
        while chunk := reader.read(4096):
            shown += chunk
    assert outcome(demo)[0] == 0
    assert b"1.0/1.0 MB" in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")


def test_damaged_bytes_give_a_failing_status(start, file, monkeypatch):
    (file.parent / "sitecustomize.py").write_text(
        "from mobistream.reader import Reader as P\n"
        "P.data_received = lambda self, data: self.feed_data(bytes(len(data)))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(file.parent))
    status, output, _ = outcome(start(file))
    assert status == 1
    assert "sums DIFFER" in output


@slow
def test_moving_at_once_waits_for_the_nameserver(start, file):
    demo = start(file, seconds=1.5)
    nameserver = psutil.Process(pids_once_connected(demo)["nameserver"])
    nameserver.suspend()
    with pytest.raises(subprocess.TimeoutExpired):
        demo.wait(timeout=2)
    nameserver.resume()
    assert outcome(demo)[0] == 0


@pytest.mark.parametrize("name", ["nameserver", "robot"])
def test_a_child_that_dies_is_named(start, file, name):
    demo = start(file, seconds=60)
    os.kill(pids_once_connected(demo)[name], signal.SIGKILL)
    status, _, errors = outcome(demo)
    assert status == 1
    assert re.fullmatch(f"Error: the {name} ended early: Killed.*\n", errors)


def test_a_file_that_shrinks_is_named(start, file):
    demo = start(file, seconds=5)
    pids_once_connected(demo)
    file.write_bytes(b"")
    status, _, errors = outcome(demo)
    assert status == 1
    assert re.fullmatch(r"Error: .*some file has shrunk.*\n", errors)


@pytest.mark.parametrize(("number", "expected"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_ends_it_quietly(start, file, number, expected):
    demo = start(file, seconds=60, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    pids_once_connected(demo)
    os.killpg(demo.pid, number)
    status, _, errors = outcome(demo)
    assert (status, errors) == (expected, "")


def test_a_reader_that_leaves_ends_it_quietly(start, file):
    demo = start(file, seconds=3)
    demo.stdout.readline()
    demo.stdout.close()
    assert (demo.wait(timeout=60), demo.stderr.read()) == (1, "")


def test_it_runs_without_a_stdout(start, file):
    assert outcome(start(file, preexec_fn=lambda: os.close(1))) == (0, "", "")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file or directory"),
        (Path.mkdir, "Is a directory"),
        (os.mkfifo, "Not a regular file"),
        pytest.param(
            lambda path: path.touch(mode=0),
            "Permission denied",
            marks=pytest.mark.skipif(os.geteuid() == 0, reason="root can read any file"),
        ),
    ],
)
def test_a_file_that_cannot_be_sent_gets_one_line(tmp_path, make, cause):
    make(path := tmp_path / "file")
    result = CliRunner().invoke(main, ["demo", str(path)])
    assert (result.exit_code, result.output) == (1, f"Error: {path}: {cause}\n")
