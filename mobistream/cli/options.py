"""The options that `serve`, `forward` and `connect` share, and the endpoint that they describe."""

import asyncio
import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import AsyncIterator, Callable
from typing import Any

import click

from mobistream.cli.durations import Duration
from mobistream.config import Config, Home
from mobistream.endpoint import Endpoint
from mobistream.process import configure_logging
from mobistream.protocol.addresses import Address, LineAddress, names_line
from mobistream.settings import Settings

_OPTIONS = [
    click.option(
        "--listen",
        metavar="[HOST]:PORT",
        multiple=True,
        help="Where peers can dial this end, or a line: serial:///dev/NAME?baud=N. "
        "May be repeated.",
    ),
    click.option(
        "--nameserver",
        metavar="ID@HOST[:PORT]",
        multiple=True,
        help="Use this nameserver instead of the config's. May be repeated.",
    ),
    click.option(
        "--patience",
        type=Duration(),
        default="7d",
        show_default=True,
        help="How long an outage may last. The shorter of the two ends' wins.",
    ),
    click.option(
        "--heartbeat",
        type=Duration(forever=False),
        help="How long an idle link goes unchecked. The longer of the two ends' wins.  "
        "[default: 15s]",
    ),
    click.option(
        "--open-timeout",
        type=Duration(),
        default="30s",
        show_default=True,
        help="How long opening a stream waits for a peer that is offline.",
    ),
    click.option(
        "--linger",
        type=Duration(zero=True),
        default="1s",
        show_default=True,
        help="How long to go on delivering what was sent before a stop signal.",
    ),
    click.option("--json-logs", is_flag=True, help="Log one JSON object a line."),
    click.option("-v", "--verbose", is_flag=True, help="Log in detail."),
]


@dataclasses.dataclass(frozen=True)
class Options:
    listen: tuple[str, ...]
    nameserver: tuple[str, ...]
    patience: float
    heartbeat: float | None
    open_timeout: float
    linger: float
    json_logs: bool
    verbose: bool

    def start_logging(self) -> None:
        configure_logging(json=self.json_logs, verbose=self.verbose)

    @contextlib.asynccontextmanager
    async def endpoint(
        self, default_port: int = 0, config: Config | None = None
    ) -> AsyncIterator[Endpoint]:
        """Given a `config`, the endpoint does not read its own."""
        settings = Settings(
            patience=self.patience,
            heartbeat=self.heartbeat,
            open_timeout=None if math.isinf(self.open_timeout) else self.open_timeout,
        )
        listen = [str(address) for address in self._addresses(default_port)]
        nameserver = self.nameserver or None
        identity = Home().identity() if config else None
        endpoint = Endpoint(identity, nameserver=nameserver, listen=listen, settings=settings)
        if config:
            nameservers = endpoint.config.nameservers or config.nameservers
            endpoint.config = dataclasses.replace(config, nameservers=nameservers)
        async with endpoint:
            try:
                yield endpoint
            except asyncio.CancelledError:
                flushes = (stream.flush() for stream in endpoint.streams)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.linger):
                        await asyncio.gather(*flushes, return_exceptions=True)
                raise

    def _addresses(self, default_port: int) -> list[Address | LineAddress]:
        if self.listen:
            return [_parse_listen(text, default_port) for text in self.listen]
        try:
            address = _parse_listen(os.environ.get("MOBISTREAM_LISTEN", ""), default_port)
        except ValueError as error:
            raise ValueError(f"MOBISTREAM_LISTEN: {error}") from None
        # Every command sees the variable, and its port or line can only be one's: `serve`'s.
        if default_port:
            return [address]
        return [Address(address.host, 0)] if isinstance(address, Address) else []


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared options to a command, which gets them as one `Options`."""

    @functools.wraps(command)
    def gather(**arguments: Any) -> None:
        shared = {field.name: arguments.pop(field.name) for field in dataclasses.fields(Options)}
        command(Options(**shared), **arguments)

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), gather)


def _parse_listen(text: str, default_port: int) -> Address | LineAddress:
    return LineAddress.parse(text) if names_line(text) else Address.parse_local(text, default_port)
