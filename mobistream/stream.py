"""A stream as an application knows it, from its opening until its last byte has been read."""

import abc
import asyncio
import enum
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass
from math import inf
from typing import Protocol

from mobistream import log
from mobistream.driver import Driver, Period
from mobistream.errors import PeerRefused, PeerUnreachable, StreamLost
from mobistream.links.routes import Found, Path
from mobistream.protocol.addresses import Address
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.saved import FlowCounts
from mobistream.protocol.stream import StreamState
from mobistream.tasks import Waiters
from mobistream.transport import StreamTransport

_ON_PURPOSE = Loss(Reason.ABORTED, by_peer=False)
_PEER_CLOSED = Loss(Reason.PEER_CLOSED, by_peer=True)


class State(enum.StrEnum):
    OPENING = "opening"
    CONNECTED = "connected"
    RESUMING = "resuming"
    CLOSED = "closed"
    LOST = "lost"


@dataclass(frozen=True, slots=True)
class DatagramStats:
    """docs/reference/api.md says what each field means."""

    sent: int
    delivered: int
    dropped: int
    received: int
    missed: int


@dataclass(frozen=True, slots=True)
class Stats:
    """docs/reference/api.md says what each field means."""

    sent: int
    unacked: int
    received: int
    resumes: int
    checkpoint: int
    round_trip: float
    path: Path | None
    local_address: str | None
    remote_address: str | None
    interface: str | None
    proxy: str | None
    standby: str | None
    found: Found | None
    datagrams: DatagramStats | None = None


class Stream(abc.ABC):
    """What an application can learn about a stream, and ask of it, beyond reading and writing."""

    id: str
    peer_id: str
    service: str
    transport: asyncio.Transport

    @property
    @abc.abstractmethod
    def state(self) -> State: ...

    @property
    @abc.abstractmethod
    def stats(self) -> Stats: ...

    @abc.abstractmethod
    def changes(self) -> AsyncIterator[State]:
        """The state now, then every change, ending with CLOSED or LOST."""

    @abc.abstractmethod
    async def flush(self) -> None:
        """Return once the peer's process holds all that was written so far."""

    @abc.abstractmethod
    def abort(self) -> None:
        """End the stream now. The peer gets `StreamLost`."""


class StreamOwner(Protocol):
    own_id: str

    def on_over(self, stream: "LiveStream") -> None: ...

    def on_unseen_loss(self, error: OSError) -> None:
        """Bytes that were written are lost, and the application may never hear of it."""


class LiveStream(Stream):
    """Owns one stream's protocol state, its transport, and the error that it ends with.

    While it is being opened it may have no driver, or one after another.
    """

    def __init__(self, core: StreamState, peer_id: str, peer_name: str, owner: StreamOwner) -> None:
        self.core, self.id = core, core.id.hex()
        self.peer_id, self.peer_name, self.service = peer_id, peer_name, core.service
        self.driver: Driver | None = None
        self.loop = asyncio.get_running_loop()
        self.waiters = Waiters()
        self.transport: StreamTransport = StreamTransport(self)
        self.first_addresses: dict[str, Address | None] = {}
        self.resumes_before_reload = 0
        self._accepted_at = inf
        self._owner = owner
        self._final_state: State | None = None
        # These are the session's periods when the stream was accepted, and when it was over.
        self._first_period: Period | None = None
        self._last_period: Period | None = None
        self._error: OSError | None = None

    # For applications

    @property
    def state(self) -> State:
        return self._final_state or _state_in(self._period)

    @property
    def stats(self) -> Stats:
        self.transport.send_batch()
        core, driver = self.core, self.driver
        link = driver.link if driver and self._first_period and not self._final_state else None
        standby = driver and driver.standby
        counts = core.flow.counts if core.flow else None
        return Stats(
            sent=counts.bytes_sent if counts else core.written,
            unacked=self.undelivered,
            received=counts.bytes_received if counts else core.received,
            resumes=self.resumes,
            checkpoint=driver.session.checkpoint_id if driver else 0,
            round_trip=driver.session.round_trip.smoothed if driver else 0.0,
            path=link.path if link else None,
            local_address=str(link.local) if link and link.local else None,
            remote_address=str(link.remote) if link and link.remote else None,
            interface=link.carrier.interface if link else None,
            proxy=link.proxy if link else None,
            standby=standby.carrier.interface if standby else None,
            found=link.found if link else None,
            datagrams=_stats_of(counts) if counts else None,
        )

    def changes(self) -> AsyncIterator[State]:
        return self._changes_from(self._period, over=self._final_state is not None)

    async def flush(self) -> None:
        self.transport.send_batch()
        core, written = self.core, self.core.written
        await self.answer()
        if driver := self.driver:
            driver.connection.flushes += 1
            try:
                driver.run()
                await self.waiters.until(lambda: core.delivered >= written or self.error)
            finally:
                driver.connection.flushes -= 1
        if core.delivered < written and self.error:
            raise self.error

    def abort(self) -> None:
        self.transport.abort()

    def __repr__(self) -> str:
        return f"<Stream {self.service!r} with {self.peer_name}: {self.state}>"

    # How it stands

    @property
    def resumes(self) -> int:
        first, last = self._first_period, self._period
        since = last.handshakes - first.handshakes if first and last else 0
        return self.resumes_before_reload + since

    @property
    def age(self) -> float:
        """The seconds since it was accepted."""
        return max(self.loop.time() - self._accepted_at, 0.0)

    @property
    def undelivered(self) -> int:
        return self.core.written - self.core.delivered

    @property
    def aborted_on_purpose(self) -> bool:
        """Did our application abort it? Any other abort of ours gives a detail."""
        return self.core.loss == _ON_PURPOSE

    @property
    def error(self) -> OSError | None:
        """Why writing has failed. If the peer's end of file is still to be read, reading hasn't."""
        core = self.core
        if core.abandoned and not self._error and (core.loss or core.delivered < core.written):
            self._error = self._error_for(core.loss or _PEER_CLOSED)
        return self._error

    async def answer(self) -> OSError | None:
        """Wait until it is accepted, or give why it could not be opened."""
        await self.waiters.until(lambda: self.core.accepted or self.core.over)
        return None if self.core.accepted else self.error

    # What happens to it

    def on_accepted(self, age: float | None = None) -> None:
        """One from before a reload has an `age`."""
        assert self.driver
        self._accepted_at = self.loop.time() - (age or 0.0)
        self._first_period = self.driver.period
        if link := self.driver.link:
            self.first_addresses = {"sockname": link.local, "peername": link.remote}
        if age is None:
            log.info("stream opened", peer=self.peer_name, service=self.service)

    def on_news(self) -> None:
        """Its protocol state has changed, so tell the application and whoever waits."""
        if self.core.over and not self._final_state:
            self._on_over()
        self.transport.catch_up()
        if self.waiters.waiting:
            self.waiters.check()

    def on_change(self) -> None:
        """We have ended a direction of its protocol state, so tell the peer too."""
        if self.driver:
            self.driver.changed(self.core)
        self.on_news()

    def lose(self, reason: Reason, detail: str = "") -> None:
        self.core.lose(Loss(reason, by_peer=False, detail=detail))
        self.on_change()

    def time_out(self, timeout: float, tried: str) -> None:
        message = f"could not reach {self._name} in {timeout:g} s: {tried}{self._doubt}"
        self._error = PeerUnreachable(message)
        self.lose(Reason.PATIENCE)

    def note_loss(self) -> None:
        """If bytes of ours are lost and nobody may notice, leaving the endpoint will raise that."""
        is_lost = self.core.opener and self.undelivered and not self.aborted_on_purpose
        if is_lost and self.error and self.transport.may_miss_a_loss():
            self._owner.on_unseen_loss(self.error)

    # Internals

    @property
    def _period(self) -> Period | None:
        """Its session's period, or None unless it has been accepted."""
        if not (self._first_period and self.driver):
            return None
        return self._last_period or self.driver.period

    async def _changes_from(self, period: Period | None, *, over: bool) -> AsyncIterator[State]:
        while not over:
            yield _state_in(period)
            period = await self._period_after(period)
            over = period is None
        yield self.state

    async def _period_after(self, period: Period | None) -> Period | None:
        """Wait for the next period, or give None once the stream is over."""
        if not (period and self.driver):
            await self.waiters.until(lambda: self._first_period or self._final_state)
            return self._first_period
        self.driver.followers[key := object()] = self.waiters
        try:
            await self.waiters.until(lambda: period.next or self._final_state)
        finally:
            del self.driver.followers[key]
        return None if period is self._last_period else period.next

    def _on_over(self) -> None:
        self._last_period = self._period
        if self.core.flow:
            self.core.flow.end()
        self._final_state = State.LOST if self.error else State.CLOSED
        if self._first_period and log.logger.isEnabledFor(logging.INFO):
            self._log_ending()
        self._owner.on_over(self)
        if self._error:
            self.note_loss()

    def _log_ending(self) -> None:
        core, loss = self.core, self.core.loss
        about = {"peer": self.peer_name, "service": self.service, "duration": round(self.age, 3)}
        about |= {"sent": core.sent, "received": core.received}
        if counts := core.flow and core.flow.counts:
            about |= {"sent": counts.bytes_sent, "received": counts.bytes_received}
        if self._final_state is State.CLOSED:
            log.info("stream closed", **about)
        elif loss == Loss(Reason.SHUTDOWN, by_peer=True) and not self.undelivered:
            # This happens at each logout, as ssh hangs up on its ProxyCommand.
            log.info("peer left", **about)
        else:
            log.info("stream lost", **about, cause=str(loss or "the peer closed"))

    def _error_for(self, loss: Loss) -> OSError:
        if self.core.accepted:
            message = f"lost the stream with {self.peer_name}: {loss}{self._doubt}"
            return StreamLost(message, loss.reason, self.core.delivered)
        if not loss.by_peer and loss.reason in (Reason.PATIENCE, Reason.SHUTDOWN, Reason.LINGER):
            return PeerUnreachable(f"could not reach {self._name}: {loss}{self._doubt}")
        if loss.reason is Reason.NOT_ALLOWED and loss.by_peer:
            why = f": {loss.detail}" if loss.detail else ""
            message = f"{self._name} does not allow our id, {self._owner.own_id}{why}"
            return PeerRefused(message, loss.reason)
        return PeerRefused(f"could not open {self._name}: {loss}{self._doubt}", loss.reason)

    @property
    def _name(self) -> str:
        return f"{self.service!r} on {self.peer_name}"

    @property
    def _doubt(self) -> str:
        """What an error adds if bytes had left, and the peer never said how many came."""
        core, loss = self.core, self.core.loss
        with_session = self.driver and loss is self.driver.session.loss
        answered = core.heard_stop or (loss and loss.by_peer and not with_session)
        if answered or not (count := core.sent - core.delivered):
            return ""
        return f"; {count:,} unacknowledged byte{'s' * (count > 1)} may have arrived"


def _stats_of(counts: FlowCounts) -> DatagramStats:
    dropped = counts.dropped_unsent + counts.dropped_there
    missed = counts.dropped_on_arrival + counts.lost_in_transit
    return DatagramStats(counts.sent, counts.delivered, dropped, counts.received, missed)


def _state_in(period: Period | None) -> State:
    if period is None:
        return State.OPENING
    return State.CONNECTED if period.connected else State.RESUMING
