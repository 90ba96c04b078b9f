"""Setting up a command's process: the event loop, stop signals, the log and error messages.

Both `mobistream` and `mobistream-nameserver` use this. The library itself never does.
"""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Coroutine, Iterator, Mapping
from typing import Any, TypeVar

import click
import uvloop

from mobistream import log
from mobistream.log import without_tokens
from mobistream.system.lifecycle import prepare_descriptors, stop_signals

T = TypeVar("T")


class Stopped(Exception):
    """A signal ended the work, which has cleaned up after itself."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on uvloop. A stop signal cancels it, so that its endpoint tells its peers."""
    prepare_descriptors()
    return uvloop.run(_until_signalled(work))


def run_daemon(work: Coroutine[Any, Any, object]) -> None:
    """Run work whose normal end is a stop signal."""
    with contextlib.suppress(Stopped):
        run(work)
    log.info("stopped")


def configure_logging(*, json: bool, verbose: bool) -> None:
    """Write the log to stderr, for people or as JSON."""
    # structlog is slow to import, and `connect` seldom logs.
    from structlog import dev, processors
    from structlog.stdlib import ProcessorFormatter

    console = dev.ConsoleRenderer(colors=sys.stderr.isatty(), sort_keys=False, pad_level=False)
    handler = logging.StreamHandler()
    handler.setFormatter(
        ProcessorFormatter(
            processors=[
                _add_event_fields,
                processors.add_log_level,
                processors.TimeStamper(fmt="iso"),
                processors.format_exc_info,
                ProcessorFormatter.remove_processors_meta,
                processors.JSONRenderer() if json else console,
            ]
        )
    )
    logging.basicConfig(handlers=[handler], force=True)
    log.logger.setLevel(logging.DEBUG if verbose else logging.INFO)


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Show a command's expected errors as one line on stderr, without a traceback."""
    try:
        yield
    except Stopped as stop:
        raise SystemExit(stop.exit_status) from None
    except BrokenPipeError:
        raise  # Then click exits quietly, as `| head` expects.
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise click.ClickException(without_tokens(f"{where}{error.strerror or error}")) from None
    except ValueError as error:
        raise click.ClickException(without_tokens(str(error))) from None
    except click.UsageError as error:
        if (masked := without_tokens(error.format_message())) != error.format_message():
            raise click.UsageError(masked, error.ctx) from None
        raise


def _add_event_fields(_logger: object, _level: str, entry: Mapping[str, Any]) -> Mapping[str, Any]:
    event = entry["_record"].msg
    return {**entry, **event.fields, "event": event.name} if isinstance(event, log.Event) else entry


async def _until_signalled(work: Coroutine[Any, Any, T]) -> T:
    task = asyncio.ensure_future(work)
    with stop_signals.catching(lambda: task.get_loop().call_soon_threadsafe(task.cancel)):
        try:
            return await task
        except asyncio.CancelledError:
            if stop_signals.received:
                raise Stopped(stop_signals.received[0]) from None
            raise
