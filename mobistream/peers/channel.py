"""A stream's state, joined to whichever session carries it."""

import asyncio
from collections.abc import Awaitable, Callable

from mobistream import log
from mobistream.errors import StreamLost
from mobistream.links.link import Link
from mobistream.peers.driver import Driver, Period
from mobistream.protocol.addresses import Address
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.stream import StreamState
from mobistream.tasks import Waiters


def _nothing(*_: object) -> None:
    pass


class Channel:
    """While it is being opened it may have no session, or one after another."""

    def __init__(self, state: StreamState, peer_id: str, peer_name: str) -> None:
        self.state = state
        self.peer_id, self.peer_name = peer_id, peer_name
        self.driver: Driver | None = None
        self.loop = asyncio.get_running_loop()
        self.on_answer: Callable[[Channel], None] | None = None  # it may undo a loss, to try again
        self.on_over: Callable[[Channel], None] = _nothing
        self.on_change: Callable[[], None] = _nothing
        self.first_addresses: tuple[Address | None, Address | None] = None, None  # local, remote
        self.lost: bool | None = None  # once it is over
        # Of its session, when the stream was accepted and when it was over.
        self._first_period: Period | None = None
        self._last_period: Period | None = None
        self._earlier_resumes = 0  # before a reload
        self._error: OSError | None = None
        self._waiters = Waiters()

    @property
    def link(self) -> Link | None:
        return (
            self.driver.link if self.driver and self._first_period and self.lost is None else None
        )

    @property
    def period(self) -> Period | None:
        """None unless it has been accepted."""
        if not (self._first_period and self.driver):
            return None
        return self._last_period or self.driver.period

    @property
    def resumes(self) -> int:
        first, last = self._first_period, self.period
        return self._earlier_resumes + (last.handshakes - first.handshakes if first and last else 0)

    @property
    def undelivered(self) -> int:
        return self.state.written - self.state.delivered

    @property
    def error(self) -> OSError | None:
        """Why writing has failed. If the peer's end of file is still to be read, reading hasn't."""
        if self.state.abandoned and not self._error:
            closed = Loss(Reason.PEER_CLOSED, by_peer=True) if self.undelivered else None
            if loss := self.state.loss or closed:
                message = f"lost the stream with {self.peer_name}: {loss}{self.doubt}"
                self._error = StreamLost(message, loss.reason, self.state.delivered)
        return self._error

    @property
    def doubt(self) -> str:
        """What an error adds if bytes had left, and the peer never said how many came."""
        state, loss = self.state, self.state.loss
        with_session = self.driver and loss is self.driver.session.loss
        answered = state.heard_stop or (loss and loss.by_peer and not with_session)
        if answered or not (count := state.sent - state.delivered):
            return ""
        return f"; {count:,} unacknowledged byte{'s' * (count > 1)} may have arrived"

    def fail(self, error: OSError) -> None:
        """Say what `error` is to be, if the first to say so."""
        self._error = self._error or error

    @property
    def aborted_on_purpose(self) -> bool:
        """By our application, which then needs no error. Any other abort of ours gives a detail."""
        return self.state.loss == Loss(Reason.ABORTED, by_peer=False)

    # From the application

    def write(self, data: bytes) -> None:
        self.state.write(data)
        if self.driver:
            self.driver.wrote(self.state)

    def read(self) -> bytes:
        # One that was over before a reload has no session, and may still have bytes.
        data = self.driver.read(self.state) if self.driver else self.state.read(0.0, 1.0)
        if self.lost is not None:
            self._waiters.check()
        return data

    def write_eof(self) -> None:
        self.state.write_eof()
        self._review()

    def stop(self, taken: int | None = None) -> None:
        self.state.stop(taken)
        self._review()

    def abort(self, reason: Reason, detail: str = "") -> None:
        self.state.lose(Loss(reason, by_peer=False, detail=detail))
        self._review()

    async def flush(self) -> None:
        state, written = self.state, self.state.written
        await self.answer()
        if driver := self.driver:
            driver.flushes += 1
            try:
                driver.pump()
                await self.until(lambda: state.delivered >= written or self.error)
            finally:
                driver.flushes -= 1
        if state.delivered < written and self.error:
            raise self.error

    async def answer(self) -> OSError | None:
        """Wait until it is accepted, or give why it could not be opened."""
        await self.until(lambda: self.state.accepted or self.error)
        return None if self.state.accepted else self.error

    async def period_after(self, period: Period | None) -> Period | None:
        """None once the stream is over."""
        if not (period and self.driver):
            await self.until(lambda: self._first_period or self.lost is not None)
            return self._first_period
        self.driver.watchers[key := object()] = self._waiters.check
        try:
            await self.until(lambda: period.next or self.lost is not None)
        finally:
            del self.driver.watchers[key]
        return None if period is self._last_period else period.next

    def until(self, condition: Callable[[], object]) -> Awaitable[None]:
        return self._waiters.until(condition)

    def notify(self) -> None:
        """Anything about the stream may have changed."""
        state = self.state
        if self.on_answer and (state.accepted or state.loss):
            self.on_answer(self)
        if not self._first_period and state.accepted and self.driver:
            self._on_accepted(self.driver)
        if self.lost is None and state.over:
            self._on_over()
        self.on_change()
        self._waiters.check()

    def restore(self, driver: Driver | None, resumes: int) -> None:
        """It was open before a reload, which is no news for the log."""
        self.driver, self._earlier_resumes = driver, resumes
        if driver and self.state.accepted:
            self._first_period = driver.period

    def _on_accepted(self, driver: Driver) -> None:
        self._first_period = driver.period
        if link := driver.link:
            self.first_addresses = link.local, link.remote
        log.info("stream opened", peer=self.peer_name, service=self.state.service)

    def _on_over(self) -> None:
        self._last_period, self.lost = self.period, self.error is not None
        about, loss = {"peer": self.peer_name, "service": self.state.service}, self.state.loss
        if not self._first_period:
            pass  # its opener gets the error, or this was logged before a reload
        elif not self.lost:
            log.debug("stream closed", **about)
        elif loss == Loss(Reason.SHUTDOWN, by_peer=True) and not self.undelivered:
            log.info("peer left", **about)  # as at each logout: ssh hangs up on its ProxyCommand
        else:
            log.info("stream lost", **about, cause=str(loss or "the peer closed"))
        self.on_over(self)

    def _review(self) -> None:
        if self.driver:
            self.driver.review(self.state)
        self.notify()
