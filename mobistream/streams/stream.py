"""What an application can learn about a stream, and ask of it, beyond reading and writing."""

import asyncio
import enum
from collections.abc import AsyncIterator
from dataclasses import dataclass

from mobistream import log
from mobistream.links.routes import Path
from mobistream.peers.driver import Driver
from mobistream.protocol.addresses import Address
from mobistream.protocol.reasons import Loss, Reason
from mobistream.streams.transport import StreamTransport
from mobistream.streams.unseen import UnseenLosses


class State(enum.StrEnum):
    CONNECTED = "connected"
    RESUMING = "resuming"
    CLOSED = "closed"
    LOST = "lost"


@dataclass(frozen=True, slots=True)
class Stats:
    sent: int  # bytes written by the application
    unacked: int  # of those, the ones that the peer is not known to hold
    received: int
    resumes: int
    checkpoint: int  # the id of the last acked one: 0, 1 or 2
    round_trip: float  # in seconds
    path: Path | None  # None without a link
    local_address: str | None  # of the link, if it is direct
    remote_address: str | None


class Stream:
    def __init__(
        self, driver: Driver, protocol: asyncio.BaseProtocol, unseen: UnseenLosses | None = None
    ) -> None:
        self.peer_id = driver.peer.id
        self.service = driver.session.terms.service
        self.id = driver.session.terms.stream.hex()
        self.transport = StreamTransport(driver, protocol, unseen)
        self._driver = driver
        self._history = _History(driver)
        link = driver.session.links.current
        self.transport.extra.update(
            stream=self,
            peername=_socket_name(link.remote if link else None),
            sockname=_socket_name(link.local if link else None),
        )

    @property
    def state(self) -> State:
        return self._history.state

    @property
    def stats(self) -> Stats:
        self.transport.send_batch()
        driver, session = self._driver, self._driver.session
        link = None if session.over else session.links.current
        return Stats(
            sent=session.outbox.written,
            unacked=driver.undelivered,
            received=session.inbox.received - session.inbox.ended,
            resumes=session.handshakes - 1,
            checkpoint=session.checkpoints.acked.id,
            round_trip=session.liveness.round_trip.smoothed,
            path=driver.path if link else None,
            local_address=str(link.local) if link and link.local else None,
            remote_address=str(link.remote) if link and link.remote else None,
        )

    def changes(self) -> AsyncIterator[State]:
        """The state now, then every change, ending with CLOSED or LOST."""
        return self._history.changes()

    async def flush(self) -> None:
        """Return once the peer's process holds all that was written so far."""
        self.transport.send_batch()
        driver, outbox = self._driver, self._driver.session.outbox
        written = outbox.written
        driver.session.flush()
        driver.pump()
        await driver.until(lambda: outbox.delivered >= written or driver.error)
        if outbox.delivered < written and driver.error:
            raise driver.error

    def abort(self) -> None:
        """End the stream now. The peer gets `StreamLost`."""
        self.transport.abort()

    def __repr__(self) -> str:
        return f"<Stream {self.service!r} with {self._driver.peer.name}: {self.state}>"


@dataclass(slots=True)
class _Change:
    """A node in the chain of states. Only iterators hold on to the old ones."""

    state: State
    next: "_Change | None" = None


class _History:
    """The states that a stream goes through. One log line marks each change."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._latest = _Change(State.CONNECTED)
        self._handshakes = 1
        self._down_since = 0.0
        log.info("stream opened", peer=driver.peer.name, service=driver.session.terms.service)
        driver.on_status = self._catch_up
        self._catch_up()

    @property
    def state(self) -> State:
        return self._latest.state

    def changes(self) -> AsyncIterator[State]:
        return self._changes_from(self._latest)

    async def _changes_from(self, change: _Change) -> AsyncIterator[State]:
        while True:
            yield change.state
            if change.state in (State.CLOSED, State.LOST):
                return
            await self._driver.until(lambda: change.next)  # noqa: B023
            assert change.next
            change = change.next

    def _catch_up(self) -> None:
        driver, session = self._driver, self._driver.session
        if self.state in (State.CLOSED, State.LOST):
            return
        if session.over:
            self._become(State.LOST if driver.error else State.CLOSED)
            return
        if not session.connected or session.handshakes != self._handshakes:
            self._become(State.RESUMING)
        if session.connected:
            self._become(State.CONNECTED)
        self._handshakes = session.handshakes

    def _become(self, state: State) -> None:
        if state is self.state:
            return
        self._latest.next = change = _Change(state)
        self._latest = change
        driver, now = self._driver, self._driver.loop.time()
        about = {"peer": driver.peer.name, "service": driver.session.terms.service}
        if state is State.RESUMING:
            self._down_since = now
            link, silent = driver.session.links.current, driver.session.liveness.silent
            cause = "silence" if silent else "replaced" if link else driver.cause or "replaced"
            log.info("link down", **about, cause=cause)
        elif state is State.CONNECTED:
            driver.cause, seconds = "", round(now - self._down_since, 3)
            log.info("link up", **about, path=str(driver.path), after=seconds)
        elif state is State.CLOSED:
            log.debug("stream closed", **about)
        elif driver.session.loss == Loss(Reason.SHUTDOWN, by_peer=True) and not driver.undelivered:
            log.info("peer left", **about)  # as at each logout: ssh hangs up on its ProxyCommand
        else:
            log.info("stream lost", **about, cause=str(driver.session.loss or "the peer closed"))


def _socket_name(address: Address | None) -> tuple[str, int]:
    return (address.host, address.port) if address else ("0.0.0.0", 0)
