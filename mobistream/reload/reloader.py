"""A running command's side of `mobistream reload`: running its command line again, with new code.

A request is answered with the reload's number. The asker then polls for that one's outcome, which
comes from the new program if all goes well, and from the old one if not. The saved state passes
through a pipe, so that users' bytes never touch a disk.
"""

import asyncio
import contextlib
import gc
import os
import sys
import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence

from mobistream import log
from mobistream.errors import describe
from mobistream.fleet.storage import own_fleet
from mobistream.log import redacted
from mobistream.protocol.codec import Chunk, printable
from mobistream.reload.endpoint import ReloadableEndpoint
from mobistream.saved import SavedState
from mobistream.system import control
from mobistream.system.commands import close_all_but
from mobistream.system.control import Message
from mobistream.system.lifecycle import handover, stop_signals
from mobistream.tasks import Tasks
from mobistream.version import VERSION

TOPIC = "reload"
# The value of this hidden option is CHECK, or else a pipe and the process that fills it.
OPTION = "--saved-state"
CHECK = "check"
CHECK_PASSED = b"mobistream can reload\n"
CHECK_TIMEOUT = 60.0
PIPE_SIZE = 1 << 16
FLEET_POLL_INTERVAL = 0.5


class Reloader:
    """Owns the state that the last program left, and the reloads of this one.

    A command calls `prepare`, starts its endpoint, calls `restore`, and then enters `serving`.
    """

    def __init__(self, option: str | None) -> None:
        """`option` is the value of `OPTION`."""
        self.is_check = option == CHECK
        if option:
            # Until `restore`, peers are waiting, and could not be told of a stop.
            gc.disable()
            stop_signals.hold()
        self._saved = _read_state(option) if option else None
        self.has_reloaded = option is not None
        self._tried = self._finished = self._saved.reloads if self._saved else 0
        self._last_error = ""
        self._tasks = Tasks()

    @property
    def services_in_use(self) -> set[str]:
        """The services of the streams that are to be restored."""
        channels = self._saved.runtime.channels if self._saved else ()
        return {channel.state.service for channel in channels}

    def prepare(self, endpoint: ReloadableEndpoint) -> None:
        """Hand the saved state to an endpoint that has yet to start. A check exits here."""
        if not self._saved:
            return
        endpoint.continue_from(self._saved)
        if self.is_check:
            endpoint.config.usable()
            if self._saved.runtime.lines:
                import serialx  # noqa: F401
            sys.stdout.buffer.write(CHECK_PASSED)
            raise SystemExit(0)
        handover.inherit(self._saved.descriptors)

    def restore(self, endpoint: ReloadableEndpoint, allows: Callable[[str, str], bool]) -> None:
        """Take over the saved streams, as soon as the endpoint has started."""
        if saved := self._saved:
            self._saved = None
            try:
                endpoint.restore(allows)
            except Exception as error:  # Serve on, as this may be the only way into a device.
                self._last_error = f"its streams are lost: {describe(error)}"
                log.logger.exception("the streams could not be restored")
            else:
                log.info("reloaded", version=VERSION, streams=len(saved.locals))
            gc.enable()
            stop_signals.release()

    @contextlib.asynccontextmanager
    async def serving(
        self, endpoint: ReloadableEndpoint, unused: Sequence[str] = ()
    ) -> AsyncIterator[None]:
        """Take requests, once the command is serving. `unused` is what it ignores in the config."""

        async def answer(request: Message) -> Message:
            if request.get("reload"):
                self.begin(endpoint)
            ignored = [*map(str, endpoint.config.faults), *unused]
            return {
                "tried": self._tried,
                "finished": self._finished,
                "error": self._last_error,
                "release": VERSION,
                "ignored": ignored,
            }

        await asyncio.sleep(0)  # In this turn, the endpoint takes its control socket.
        handover.close_untaken()
        endpoint.runtime.udp_bridges.close_unclaimed()
        async with contextlib.aclosing(self._tasks):
            with control.answering(TOPIC, answer):
                yield

    def begin(self, endpoint: ReloadableEndpoint) -> bool:
        """Start a reload, or return False if one is under way already."""
        if is_idle := self._tried == self._finished:
            self._tried += 1
            self._tasks.start(self._reload(endpoint))
        return is_idle

    async def follow_fleet(self, endpoint: ReloadableEndpoint, fleet: str | None) -> None:
        """An endpoint keeps its first `fleet`, so joining or leaving one takes a reload."""
        while True:
            await asyncio.sleep(FLEET_POLL_INTERVAL)
            if fleet != (latest := own_fleet()) and self.begin(endpoint):
                fleet = latest

    async def _reload(self, endpoint: ReloadableEndpoint) -> None:
        try:
            await check_program(endpoint.save(self._tried).outline())
            await endpoint.settle()
            stop_signals.hold()
            if stop_signals.received:
                raise ValueError("it is stopping")
            log.info("reloading")
            gc.disable()
            replace_program(endpoint.save(self._tried))
        except Exception as error:
            self._last_error, self._finished = describe(error), self._tried
            log.warning("cannot reload", cause=self._last_error)
        finally:
            gc.enable()
            stop_signals.release()


def _program() -> list[str]:
    """A script is run by its path, which may come to lead to another installation."""
    script = sys.argv[0]
    if os.path.basename(script) != "__main__.py" and os.access(script, os.X_OK):
        return [script]
    return [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]]


# It is found at the start, or a broken installation would pass for a reason to keep this one.
_PROGRAM = _program()


async def check_program(outline: bytes) -> None:
    """Have the new program show that it starts, and reads its config and a state's outline."""
    pipe = asyncio.subprocess.PIPE
    with _naming_the_program():
        child = await asyncio.create_subprocess_exec(
            *_command(CHECK), stdin=pipe, stdout=pipe, stderr=pipe
        )
    try:
        async with asyncio.timeout(CHECK_TIMEOUT):
            output, errors = await child.communicate(outline)
    except TimeoutError:
        raise ValueError(f"the new program did not start in {CHECK_TIMEOUT:g} s") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
    if child.returncode or not output.endswith(CHECK_PASSED):
        cause = _cause(errors) or f"exit status {child.returncode}"
        raise ValueError(f"the new program does not start: {cause}")


def replace_program(state: SavedState) -> None:
    """Become the new program. If this raises, nothing has changed."""
    with contextlib.ExitStack() as undo:
        source, writer = _fill_pipe(state.pieces())
        undo.callback(os.waitpid, writer, 0)
        undo.callback(os.close, source)
        for number in source, *_descriptors(state):
            os.set_inheritable(number, True)
            undo.callback(os.set_inheritable, number, False)
        command = _command(f"{source},{writer}")
        with _naming_the_program():
            os.execv(command[0], command)


def _read_state(value: str) -> SavedState:
    """Read what the old program has left, given the value of `OPTION`."""
    sys.argv[:] = [each for each in sys.argv if not each.startswith(f"{OPTION}=")]
    if value == CHECK:
        return SavedState.read(sys.stdin.buffer)
    source, writer = map(int, value.split(","))
    with open(source, "rb") as pipe:
        state = SavedState.read(pipe)
    os.waitpid(writer, 0)
    for number in _descriptors(state):
        os.set_inheritable(number, False)
    return state


def _command(value: str) -> list[str]:
    _, subcommand, *arguments = sys.argv
    return [*_PROGRAM, subcommand, f"{OPTION}={value}", *arguments]


@contextlib.contextmanager
def _naming_the_program() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot run {_PROGRAM[0]}: {describe(error)}") from None


def _cause(errors: bytes) -> str:
    """The last line of a program's stderr, which may quote a secret of our command line."""
    *_, last = errors.decode(errors="replace").strip().split("\n")
    if last.startswith("Error: No such option") and OPTION in last:
        return "it is a release that can't reload"
    return printable(" ".join(redacted(last.removeprefix("Error: ").split(" "))), 500)


def _descriptors(state: SavedState) -> Iterable[int]:
    return [*state.sockets, *(each.number for each in state.descriptors)]


def _fill_pipe(pieces: list[Chunk]) -> tuple[int, int]:
    """A pipe holds little, so a child writes while we start. Give the pipe, and the child."""
    source, sink = os.pipe()
    try:
        # Python warns of forking with threads, but the child never takes their locks.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            writer = os.fork()
    except OSError:
        os.close(source)
        os.close(sink)
        raise
    if writer:
        os.close(sink)
        return source, writer
    try:
        os.close(source)
        close_all_but(sink)  # Then peers see their links break, and dial while we start.
        with open(sink, "wb", PIPE_SIZE) as pipe:
            pipe.writelines(pieces)
    finally:
        os._exit(0)
