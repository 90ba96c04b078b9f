"""A running command's side of `mobistream reload`.

A request is answered with the reload's number. The asker then polls for that one's outcome, which
comes from the new program if all goes well, and from the old one if not.
"""

import asyncio
import contextlib
import gc
import sys
from collections.abc import AsyncIterator, Callable, Sequence

from mobistream import log
from mobistream.errors import describe
from mobistream.reload import program
from mobistream.reload.endpoint import ReloadableEndpoint
from mobistream.system import control
from mobistream.system.control import Message
from mobistream.system.lifecycle import handover, stop_signals
from mobistream.tasks import Tasks
from mobistream.version import VERSION


class Reloader:
    def __init__(self, option: str | None) -> None:
        """`option` is the value of `program.OPTION`."""
        self.is_check = option == program.CHECK
        if option:
            gc.disable()  # until `restore`: peers are waiting, and there is little garbage
            stop_signals.hold()  # likewise, as only then can the peers be told of a stop
        self._saved = program.read_state(option) if option else None
        self.has_reloaded = option is not None
        self._tried = self._finished = self._saved.reloads if self._saved else 0
        self._error = ""  # of the last that finished
        self._tasks = Tasks()

    @property
    def services_in_use(self) -> set[str]:
        """Those of the streams that are to be restored."""
        channels = self._saved.runtime.channels if self._saved else ()
        return {channel.state.service for channel in channels}

    def prepare(self, endpoint: ReloadableEndpoint) -> None:
        """The last step before the endpoint starts, and the end of a check."""
        if not self._saved:
            return
        endpoint.continue_from(self._saved)
        if self.is_check:
            endpoint.config.usable()
            if self._saved.runtime.lines:
                import serialx  # noqa: F401
            sys.stdout.buffer.write(program.CHECK_PASSED)
            raise SystemExit(0)
        handover.inherit(self._saved.descriptors)

    def restore(self, endpoint: ReloadableEndpoint, allows: Callable[[str, str], bool]) -> None:
        """The first step after the endpoint has started."""
        if saved := self._saved:
            self._saved = None
            try:
                endpoint.restore(allows)
            except Exception as error:  # go on serving, as this may be the only way into a device
                self._error = f"its streams are lost: {describe(error)}"
                log.logger.exception("the streams could not be restored")
            else:
                log.info("reloaded", version=VERSION, streams=len(saved.bridges))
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
                "error": self._error,
                "release": VERSION,
                "ignored": ignored,
            }

        async with contextlib.aclosing(self._tasks):
            self._tasks.start(control.serve(answer, program.SOCKET_PREFIX))
            self._tasks.start(_close_untaken())
            yield

    def begin(self, endpoint: ReloadableEndpoint) -> bool:
        """False if a reload is under way already."""
        if is_idle := self._tried == self._finished:
            self._tried += 1
            self._tasks.start(self._reload(endpoint))
        return is_idle

    async def _reload(self, endpoint: ReloadableEndpoint) -> None:
        try:
            await program.check(endpoint.save(self._tried).outline())
            await endpoint.settle()
            stop_signals.hold()
            if stop_signals.received:
                raise ValueError("it is stopping")
            log.info("reloading")
            gc.disable()
            program.replace(endpoint.save(self._tried))
        except Exception as error:
            self._error, self._finished = describe(error), self._tried
            log.warning("cannot reload", cause=self._error)
        finally:
            gc.enable()
            stop_signals.release()


async def _close_untaken() -> None:
    await asyncio.sleep(0)  # the tasks that start in this turn take their control sockets
    handover.close_untaken()
