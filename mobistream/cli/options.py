"""The options that the commands with streams share, and the endpoint that they describe."""

import asyncio
import contextlib
import dataclasses
import functools
import math
import os
import re
from collections.abc import AsyncIterator, Callable
from typing import Any

import click

from mobistream import log
from mobistream.config import Config, Home
from mobistream.links.monitor import advertised_in_environment
from mobistream.process import configure_logging
from mobistream.protocol.addresses import Address, LineAddress, names_line
from mobistream.reload.endpoint import ReloadableEndpoint
from mobistream.settings import Settings

_UNITS = {
    "ms msec millisecond": 0.001,
    "s sec second": 1,
    "m min minute": 60,
    "h hr hour": 3600,
    "d day": 86400,
    "w wk week": 7 * 86400,
    "y yr year": 365 * 86400,
}
SECONDS_IN = {name: seconds for names, seconds in _UNITS.items() for name in names.split()}
SECONDS_IN |= {f"{name}s": SECONDS_IN[name] for name in SECONDS_IN if name[1:] and name != "ms"}
_NUMBER = r"[0-9]+(?:\.[0-9]+)?|\.[0-9]+"
_PART = rf"({_NUMBER}) *([a-z]+) *"
LONGEST_DURATION_TEXT = 40

Command = Callable[..., None]


class Duration(click.ParamType):  # type: ignore[type-arg]
    """A length of time as people type it. The value is in seconds, or infinity for `forever`."""

    name = "duration"

    def __init__(self, *, zero: bool = False, forever: bool = True) -> None:
        self._zero = zero
        self._forever = forever

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        text = value.strip().lower()
        if text == "forever" and self._forever:
            return math.inf
        if re.fullmatch(_NUMBER, text):
            text += "s"
        is_formed = len(text) <= LONGEST_DURATION_TEXT and re.fullmatch(f"(?:{_PART})+", text)
        parts = re.findall(_PART, text) if is_formed else []
        units, shown = {unit for _, unit in parts}, repr(value[:LONGEST_DURATION_TEXT])
        if units & {"mo", "month", "months"}:
            self.fail(f"{shown} counts months, which differ in length: give days", param, ctx)
        if not units or not units <= SECONDS_IN.keys():
            such_as = "90, 30min, 1.5h, 1h30m, 3 days" + (", forever" if self._forever else "")
            self.fail(f"{shown} is no duration such as {such_as}", param, ctx)
        # Other programs write months as M, or as m after years. Hours or seconds settle it.
        sizes = {SECONDS_IN[unit] for unit in units}
        if "m" in units and ("M" in value or SECONDS_IN["y"] in sizes) and not sizes & {1, 3600}:
            self.fail(f"{shown} may mean minutes or months: write min, or give days", param, ctx)
        seconds = sum(float(number) * SECONDS_IN[unit] for number, unit in parts)
        if not seconds and not self._zero:
            self.fail("it must be more than 0", param, ctx)
        return seconds


proxy_option = click.option(
    "--proxy",
    metavar="URL",
    help="Also dial through this http:// or socks5:// proxy, or with '' through none.  "
    "[default: from https_proxy or all_proxy]",
)
no_lan_option = click.option(
    "--no-lan", is_flag=True, help="Neither ask the LAN for peers, nor answer those who ask it."
)
any_user_option = click.option(
    "--any-user", is_flag=True, help="Let every user of this machine connect, with your identity."
)
name_option = click.option(
    "--name", metavar="NAME", help="What others call this machine.  [default: its host name]"
)
_OPTIONS = [
    click.option(
        "--listen",
        metavar="[HOST]:PORT",
        multiple=True,
        help="Where peers can dial this end, or a line: serial:///dev/NAME?baud=N. "
        "May be repeated.",
    ),
    click.option(
        "--advertise",
        metavar="[HOST]:PORT",
        multiple=True,
        help="An outside port that leads here. Without a host, it is at the address that the "
        "nameserver sees. May be repeated.",
    ),
    proxy_option,
    no_lan_option,
    click.option(
        "--standby", is_flag=True, help="Keep an idle second link ready on another uplink."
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
        "--max-age",
        type=Duration(forever=False),
        default="0.5s",
        show_default=True,
        help="How much later than usual a datagram may arrive. The shorter of the two ends' wins.",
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
    """The values of the shared options."""

    listen: tuple[str, ...]
    advertise: tuple[str, ...]
    proxy: str | None = dataclasses.field(repr=False)
    standby: bool
    no_lan: bool
    nameserver: tuple[str, ...]
    patience: float
    heartbeat: float | None
    open_timeout: float
    max_age: float
    linger: float
    json_logs: bool
    verbose: bool

    def start_logging(self) -> None:
        configure_logging(json=self.json_logs, verbose=self.verbose)

    def endpoint(self, default_port: int = 0, config: Config | None = None) -> ReloadableEndpoint:
        """Given a `config`, the endpoint does not read its own."""
        settings = Settings(
            patience=self.patience,
            heartbeat=self.heartbeat,
            max_age=self.max_age,
            standby=self.standby,
            lan=not self.no_lan,
            open_timeout=None if math.isinf(self.open_timeout) else self.open_timeout,
        )
        listen = self._addresses(default_port)
        nameserver = self.nameserver or None
        identity = Home().identity() if config else None
        # As with MOBISTREAM_LISTEN, the variable's port is that of `serve`.
        serves_port = default_port and any(isinstance(each, Address) for each in listen)
        advertise = self.advertise or (advertised_in_environment() if serves_port else ())
        endpoint = ReloadableEndpoint(
            identity,
            nameserver=nameserver,
            listen=list(map(str, listen)),
            advertise=advertise,
            proxy=self.proxy,
            settings=settings,
        )
        if config:
            if nameserver:
                config.choose_nameservers(endpoint.config.nameservers)
            endpoint.config = config
        return endpoint

    @contextlib.asynccontextmanager
    async def running(self, endpoint: ReloadableEndpoint) -> AsyncIterator[None]:
        """Run the endpoint. After a stop signal, it lingers to deliver what was sent."""
        async with endpoint:
            try:
                yield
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
        # Every command sees the variable, but only one can have its port or line: that is `serve`.
        if default_port:
            return [address]
        return [Address(address.host, 0)] if isinstance(address, Address) else []


def with_options(open_timeout: str = "30s") -> Callable[[Command], Command]:
    """Add the shared options to a command, which gets them as one `Options`."""
    timeout_option = click.option(
        "--open-timeout",
        type=Duration(),
        default=open_timeout,
        show_default=True,
        help="How long opening a stream waits for a peer that is offline.",
    )

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**arguments: Any) -> None:
            shared = {each.name: arguments.pop(each.name) for each in dataclasses.fields(Options)}
            command(Options(**shared), **arguments)

        for option in reversed([timeout_option, *_OPTIONS]):
            gather = option(gather)
        return gather

    return decorate


def warn_if_public(address: Address) -> None:
    if not address.is_loopback:
        log.warning("whoever can reach this address acts with our identity", local=str(address))


def _parse_listen(text: str, default_port: int) -> Address | LineAddress:
    return LineAddress.parse(text) if names_line(text) else Address.parse_local(text, default_port)
