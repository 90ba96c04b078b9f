"""`mobistream reload`"""

import contextlib
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import psutil

from mobistream.protocol.codec import printable
from mobistream.reload.program import CHECK_TIMEOUT, SOCKET_PREFIX
from mobistream.system import control
from mobistream.system.control import Message

ANSWER_TIMEOUT, POLL_INTERVAL = 5.0, 0.02
START_TIME = 1.0  # for a command that answers `status` to take reloads too
SOCKET_TIME = 65.0  # Release 0.2.0 takes up to a minute to replace a socket that was removed.
TIME_LIMIT = 2 * CHECK_TIMEOUT + 10

EXAMPLES = """\b
Examples:
  pipx install --force . && mobistream reload
  mobistream service add web 8080 && mobistream reload
"""


class Failure(Exception):
    pass


@click.command("reload", epilog=EXAMPLES)
@click.option("--pid", type=click.IntRange(min=1), help="Reload only this process.")
def command(pid: int | None) -> None:
    """Start this user's `serve` and `forward` again, and keep their streams.

    Each becomes the code that is installed now, and reads the config anew. If that code doesn't
    start, the old program carries on.
    """
    if pid is not None:
        _wait_for_socket(pid)
    commands = {each: name for each, name in _running().items() if pid in (None, each)}
    if not commands:
        which = "is running as this user" if pid is None else f"of this user has the pid {pid}"
        raise ValueError(
            f"no `serve` or `forward` {which}. For the systemd unit, "
            "run `systemctl reload mobistream-serve`"
        )
    failed = False
    with ThreadPoolExecutor(len(commands)) as pool:
        for each, outcome in [(each, pool.submit(_reload, each)) for each in commands]:
            who = f"pid {each} ({commands[each]})"
            try:
                answer = outcome.result()
            except Failure as failure:
                failed = True
                click.echo(f"Error: {who}: {printable(str(failure), 1000)}", err=True)
                continue
            click.echo(f"{who} has reloaded, and runs {printable(answer['release'])}")
            for fault in answer["ignored"]:
                click.echo(f"Warning: ignored {printable(fault, 1000)}", err=True)
    raise SystemExit(failed)


def _wait_for_socket(pid: int) -> None:
    """A command has none while it starts, or just after the runtime folder has been removed."""
    deadline = time.monotonic() + SOCKET_TIME
    while _command_of(pid) and _shares_our_folder(pid) and time.monotonic() < deadline:
        if pid in map(control.pid_of, control.sockets()):
            return
        time.sleep(POLL_INTERVAL)


def _shares_our_folder(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        process, name = psutil.Process(pid), "MOBISTREAM_RUNTIME_DIR"
        is_ours = process.uids().effective == os.geteuid()
        return is_ours and process.environ().get(name) == os.environ.get(name)
    return False


def _command_of(pid: int) -> str | None:
    with contextlib.suppress(psutil.Error):
        for program, name in itertools.pairwise(psutil.Process(pid).cmdline()):
            if "mobistream" in program and name in ("serve", "forward"):
                return name
    return None


def _running() -> dict[int, str]:
    """By way of `status`'s sockets, which a release that can't reload has too."""
    pids = map(control.pid_of, control.sockets())
    commands = {pid: name for pid in pids if (name := _command_of(pid))}
    for path in control.sockets(SOCKET_PREFIX):
        if (pid := control.pid_of(path)) not in commands and _ask(pid, {}):
            commands[pid] = "mobistream"
    return commands


def _reload(pid: int) -> Message:
    started = _request(pid)
    deadline = time.monotonic() + TIME_LIMIT
    while time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL)
        if (answer := _ask(pid, {})) and answer["finished"] >= started["tried"]:
            if answer["error"]:
                raise Failure(answer["error"])
            return answer
        if not (answer or _is_alive(pid)):
            raise Failure("it has ended, and its streams are lost: see its log")
    raise Failure(f"it is not serving again after {TIME_LIMIT:g} s: see its log")


def _request(pid: int) -> Message:
    deadline = time.monotonic() + START_TIME
    while not (answer := _ask(pid, {"reload": True})):
        if time.monotonic() > deadline:
            if _sockets(pid):
                raise Failure("it does not answer")
            raise Failure("it runs a release that can't reload, such as 0.1.0: restart it")
        time.sleep(POLL_INTERVAL)
    return answer


def _ask(pid: int, request: Message) -> Message | None:
    for path in _sockets(pid):
        with contextlib.suppress(OSError, ValueError):  # its program is being replaced
            if answer := control.ask(path, request, ANSWER_TIMEOUT):
                return answer
    return None


def _sockets(pid: int) -> list[Path]:
    return [path for path in control.sockets(SOCKET_PREFIX) if control.pid_of(path) == pid]


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
