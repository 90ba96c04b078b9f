"""`mobistream reload`"""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import click

from mobistream.protocol.codec import printable
from mobistream.reload.reloader import CHECK_TIMEOUT, TOPIC
from mobistream.system import control
from mobistream.system.commands import process_info
from mobistream.system.control import Message

ANSWER_TIMEOUT, POLL_INTERVAL = 5.0, 0.02
REQUEST_TRIES = 50  # A command that is starting answers `status` before it takes reloads.
SOCKET_TIME = 65.0  # Release 0.2.0 takes up to a minute to replace a socket that was removed.
TIME_LIMIT = 2 * CHECK_TIMEOUT + 10

EXAMPLES = """\b
Examples:
  pipx install --force . && mobistream reload
  mobistream service add web 8080 && mobistream reload
"""


class ReloadFailed(Exception):
    pass


@click.command("reload", epilog=EXAMPLES)
@click.option("--pid", type=click.IntRange(min=1), help="Reload only this process.")
def command(pid: int | None) -> None:
    """Start this user's `serve`, `forward` and `gateway` again, and keep their streams.

    Each becomes the code that is installed now, and reads the config anew. If that code doesn't
    start, the old program carries on.
    """
    if pid is not None:
        _wait_for_socket(pid)
    chosen = [each for each in control.pids() if pid in (None, each)]
    commands = control.in_parallel(_name_if_reloadable, chosen)
    if not commands:
        which = "is running as this user" if pid is None else f"of this user has the pid {pid}"
        raise ValueError(
            f"no `serve`, `forward` or `gateway` {which}. For the systemd unit, "
            "run `systemctl reload mobistream-serve`"
        )
    failed = False
    with ThreadPoolExecutor(len(commands)) as pool:
        for each, outcome in [(each, pool.submit(_reload, each)) for each in commands]:
            who = f"pid {each} ({commands[each]})"
            try:
                answer = outcome.result()
            except ReloadFailed as failure:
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
    while pid not in control.pids() and time.monotonic() < deadline:
        if not (_command_of(pid) and (info := process_info(pid)) and info.shares_runtime_folder):
            return
        time.sleep(POLL_INTERVAL)


def _command_of(pid: int) -> str | None:
    process = process_info(pid)
    for program, name in itertools.pairwise(process.command if process else ()):
        if "mobistream" in program and name in ("serve", "forward", "gateway"):
            return name
    return None


def _name_if_reloadable(pid: int) -> str | None:
    """The command line also identifies one that is stopped, or whose release can't reload."""
    return _command_of(pid) or ("mobistream" if _progress(pid) else None)


def _reload(pid: int) -> Message:
    started = _request(pid)
    deadline = time.monotonic() + TIME_LIMIT
    while time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL)
        if (answer := _progress(pid)) and answer["finished"] >= started["tried"]:
            if answer["error"]:
                raise ReloadFailed(answer["error"])
            return answer
        if not (answer or process_info(pid)):
            raise ReloadFailed("it has ended, and its streams are lost: see its log")
    raise ReloadFailed(f"it is not serving again after {TIME_LIMIT:g} s: see its log")


def _request(pid: int) -> Message:
    for _ in range(REQUEST_TRIES):
        cause = "it does not answer"
        try:
            if answer := control.ask_about(TOPIC, pid, {"reload": True}, ANSWER_TIMEOUT):
                return answer
            cause = "it runs a release that can't reload, such as 0.1.0: restart it"
        except TimeoutError:
            break
        except (OSError, ValueError):
            pass  # Another reload may be replacing its program.
        time.sleep(POLL_INTERVAL)
    raise ReloadFailed(cause)


def _progress(pid: int) -> Message | None:
    with contextlib.suppress(OSError, ValueError):  # Its program is being replaced.
        return control.ask_about(TOPIC, pid, {}, ANSWER_TIMEOUT)
    return None
