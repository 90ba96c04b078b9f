"""Running our own command line again, with the code that is installed now.

The saved state passes through a pipe, so that users' bytes never touch a disk.
"""

import asyncio
import contextlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator

from mobistream.errors import describe
from mobistream.protocol.codec import Chunk, printable
from mobistream.redaction import redacted
from mobistream.saved import SavedState

OPTION = "--saved-state"  # hidden. Its value is CHECK, or a pipe and the process that fills it
SOCKET_PREFIX = "reload-"  # of the control socket that takes requests
CHECK = "check"
CHECK_PASSED = b"mobistream can reload\n"
CHECK_TIMEOUT = 60.0
PIPE_SIZE = 1 << 16


def _program() -> list[str]:
    """A script is run by its path, which may come to lead to another installation."""
    script = sys.argv[0]
    if os.path.basename(script) != "__main__.py" and os.access(script, os.X_OK):
        return [script]
    return [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]]


_PROGRAM = _program()  # now, or a broken installation would pass for a reason to keep this one


async def check(outline: bytes) -> None:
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


def replace(state: SavedState) -> None:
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


def read_state(value: str) -> SavedState:
    """In the new program, given the value of `OPTION`."""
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
    sockets = (bridge.descriptor for bridge in state.bridges if bridge.descriptor is not None)
    return [*sockets, *(each.number for each in state.descriptors)]


def _fill_pipe(pieces: list[Chunk]) -> tuple[int, int]:
    """A pipe holds little, so a child writes while we start. Give the pipe, and the child."""
    source, sink = os.pipe()
    try:
        with warnings.catch_warnings():  # about threads, whose locks the child never takes
            warnings.simplefilter("ignore", DeprecationWarning)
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
        _close_all_but(sink)  # so that peers see their links break, and dial while we start
        with open(sink, "wb", PIPE_SIZE) as pipe:
            pipe.writelines(pieces)
    finally:
        os._exit(0)


def _close_all_but(kept: int) -> None:
    """Without `close_range`, `os.closerange` would try each of up to a billion numbers."""
    with contextlib.suppress(OSError):  # a sandbox hides them, and they close when we exit
        for number in set(map(int, os.listdir("/dev/fd"))) - {kept}:
            with contextlib.suppress(OSError):  # one was the listing's own
                os.close(number)
