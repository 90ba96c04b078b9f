"""Links for a command that only asks a nameserver something, and so needs no endpoint."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import click

from mobistream.config import Home
from mobistream.fleet.admin import synced
from mobistream.fleet.storage import StoredRoster
from mobistream.identity import Identity
from mobistream.links.manager import LinkManager
from mobistream.system.host import Host
from mobistream.system.proxy import ProxySettings


@contextlib.asynccontextmanager
async def dialling(
    home: Home, proxy: str | None, identity: Identity | None = None
) -> AsyncIterator[LinkManager]:
    host, identity = Host(), identity or home.identity()
    proxies = ProxySettings.read(proxy, host.environment)
    if proxies.fault:
        click.echo(f"Warning: ignored {proxies.fault}", err=True)
    async with contextlib.aclosing(LinkManager(host, identity, proxies)) as links:
        await links.start([])
        yield links


async def refresh(home: Home, links: LinkManager, roster: StoredRoster, timeout: float) -> bool:
    """Bring `roster` up to date if a nameserver answers in time, and say whether one did."""
    with contextlib.suppress(OSError, ValueError):
        async with asyncio.timeout(timeout), synced(home, links, roster) as nameservers:
            return bool(nameservers.reached)
    return False
