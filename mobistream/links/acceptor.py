"""Where strangers wait until they have shown a key and said what they want."""

import asyncio
import ipaddress
from collections.abc import Callable
from typing import Any

from mobistream import log
from mobistream.errors import describe
from mobistream.links.link import Link
from mobistream.links.tasks import Tasks
from mobistream.protocol.codec import ProtocolError

HANDSHAKE_TIMEOUT = 20.0
MAX_WAITING = 256


class Acceptor:
    """Calls `on_greeting(link, first_frame)`, which takes the link over or finishes it.

    A link counts against `MAX_WAITING` until it is taken over or closed. Past that, the source
    with the most waiting loses its oldest, so a flood or a slow drip only crowds out itself.
    Half of the places are sheltered from that, or in an honest rush no handshake would last.
    """

    def __init__(self, tasks: Tasks, on_greeting: Callable[[Link, Any], None]) -> None:
        self._tasks = tasks
        self._on_greeting = on_greeting
        self._waiting: dict[object, dict[Link, None]] = {}
        self._count = 0  # of `_waiting`
        self._sheltered: set[Link] = set()
        self._log_limiter = log.LogLimiter(asyncio.get_running_loop().time)

    def admit(self, link: Link) -> None:
        if len(self._sheltered) < MAX_WAITING // 2:
            self._sheltered.add(link)
        else:
            self._waiting.setdefault(_source_of(link), {})[link] = None
            self._count += 1
        link.when_closed(self._release)
        self._tasks.start(self._hear_out(link))
        if self._count + len(self._sheltered) > MAX_WAITING:
            crowd = max(self._waiting.values(), key=len)
            oldest = next(iter(crowd))
            self._release(oldest)
            oldest.fail(ConnectionAbortedError("too many handshakes at once"))

    async def _hear_out(self, link: Link) -> None:
        try:
            async with asyncio.timeout(limit := HANDSHAKE_TIMEOUT + link.slowness):
                greeting = await link.receive()
            if link.round_trip > limit:  # we were frozen, and that would pass for the path's delay
                raise TimeoutError
        except ProtocolError as error:
            if self._log_limiter.allows(peer := link.peer_id):
                log.info("link refused", peer=peer, source=str(link.remote), cause=str(error))
        except OSError as error:
            log.debug("handshake failed", source=str(link.remote), cause=describe(error))
            link.drop()
        except asyncio.CancelledError:
            link.drop()
            raise
        else:
            self._on_greeting(link, greeting)
            if not link.error:
                self._release(link)

    def _release(self, link: Link) -> None:
        self._sheltered.discard(link)
        source = _source_of(link)
        if link in self._waiting.get(source, ()):
            self._count -= 1
            del self._waiting[source][link]
            if not self._waiting[source]:
                del self._waiting[source]


def _source_of(link: Link) -> object:
    ip = link.remote and link.remote.ip
    # One IPv6 host has a whole /64 to choose from.
    return ip.packed[:8] if isinstance(ip, ipaddress.IPv6Address) else ip
