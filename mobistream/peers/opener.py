"""Opening streams to one service: on a session that fits, or else on a new link (rule 11)."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Protocol

from mobistream.links.link import Link
from mobistream.links.routes import Route
from mobistream.peers.candidates import Target
from mobistream.peers.channel import Channel
from mobistream.peers.driver import Driver
from mobistream.peers.finder import Finder, Network
from mobistream.protocol.rates import Backoff
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.stream import StreamState
from mobistream.tasks import Timer

RESUME_HEAD_START = 1.0  # for a session that fits, and only lacks its link


class Sessions(Protocol):
    """Those with the opener's peer."""

    def fitting(self, target: Target) -> list[Driver]:
        """The sessions whose instance is known to serve `target`, the best first."""

    def connect(self, link: Link, route: Route, opener: "Opener") -> None:
        """Find or start a session with the instance of `link`, and call `opener.found`."""

    def served(self, driver: Driver, service: str, *, served: bool) -> None: ...

    def dismiss(self, opener: "Opener") -> None: ...


class Opener(Finder):
    def __init__(self, target: Target, name: str, network: Network, sessions: Sessions) -> None:
        now = asyncio.get_running_loop().time()
        budget = network.open_budgets.get(target, network.links.dial_slots, now)
        super().__init__(target, name, network, budget=budget)
        self._sessions = sessions
        self._unanswered: dict[Channel, Callable[[], None]] = {}  # each with whom to tell
        self._waiting: dict[Channel, None] = {}  # of those, the ones that are on no session
        self._found: dict[Route, Driver] = {}  # where our own dials have led
        self._refusers: set[Driver] = set()
        self._behind_news: set[Channel] = set()  # sent before we told the peer something
        self._resting = False  # after an open came back, so that retries don't spin
        self._backoff = Backoff()
        self._retry = Timer(self._try_again)
        self._explain_soon()

    def add(self, channel: Channel, on_answer: Callable[[], None]) -> None:
        self._unanswered[channel] = on_answer
        channel.on_answer = self._on_answer
        if not channel.driver:  # which it has if it was sent before a reload
            self._waiting[channel] = None
            self.on_request()
            if self._refusers or self._resting:
                self._backoff.reset(asyncio.get_running_loop().time())
                self._retry.set(self._backoff.due)
            self.place()

    def found(self, route: Route, driver: Driver) -> None:
        self._found[route] = driver
        self._refusers.discard(driver)
        self.place()

    def on_told_news(self, driver: Driver) -> None:
        """We have sent dead instances or a roster's entries, for want of which it may refuse."""
        self._behind_news |= {each for each in self._unanswered if each.driver is driver}

    def place(self) -> None:
        """Send what is waiting, if there is a session for it."""
        if not self._waiting:
            return
        self._found = {route: each for route, each in self._found.items() if each.takes_streams}
        sessions = [*self._sessions.fitting(self.target), *self._found.values()]
        usable = (each for each in sessions if each.takes_streams and each not in self._refusers)
        if not self._resting and (driver := next(usable, None)):
            self._send(list(self._waiting), driver)
        else:
            self.dialler.update()

    def close(self) -> None:
        self._retry.cancel()
        super().close()

    # The dialler's goal

    @property
    def is_waiting(self) -> bool:
        return bool(self._unanswered)

    def routes(self) -> Mapping[Route, float] | None:
        if not self._waiting:
            return None
        lag = RESUME_HEAD_START if self._sessions.fitting(self.target) else 0.0
        return {route: delay + lag for route, delay in self.candidates.routes().items()}

    def wants(self, route: Route) -> bool:
        return bool(self._waiting) and not self._resting and route not in self._found

    def is_urgent(self) -> bool:
        return True

    def use(self, link: Link, route: Route) -> None:
        self._sessions.connect(link, route, self)

    # Answers

    def _send(self, channels: list[Channel], driver: Driver) -> None:
        self._sessions.served(driver, channels[0].state.service, served=True)
        for channel in channels:
            del self._waiting[channel]
        for channel in channels:  # which may call `place` again
            channel.driver = driver
            driver.open(channel.state, channel.notify)
        self.dialler.update()

    def _on_answer(self, channel: Channel) -> None:
        state, driver = channel.state, channel.driver
        is_behind_news = channel in self._behind_news
        self._behind_news.discard(channel)
        if driver and state.accepted:
            self.refusal = ""
            self.dialler.renew_budget()
        elif (
            driver
            and state.loss
            and _may_retry(state, state.loss, driver, is_behind_news=is_behind_news)
        ):
            self._requeue(channel, driver, state.loss)
            return
        self._waiting.pop(channel, None)
        channel.on_answer = None
        self._unanswered.pop(channel)()
        if not self.is_waiting:
            self._sessions.dismiss(self)
        elif driver in self._refusers:  # this one was asking for all that wait
            self._refusers.remove(driver)
            self.place()

    def _requeue(self, channel: Channel, driver: Driver, loss: Loss) -> None:
        channel.state.rewind()
        channel.driver = None
        self._waiting[channel] = None
        if loss.reason is Reason.NO_SERVICE:
            self.refusal = str(loss)
            self._refusers.add(driver)
            self._sessions.served(driver, channel.state.service, served=False)
            self._explain_soon()
        else:
            self._resting = True
        if (now := asyncio.get_running_loop().time()) >= self._backoff.due:
            self._backoff.schedule(now, urgent=False, jitter=self._links.host.jitter())
        self._retry.set(self._backoff.due)
        self.place()

    def _try_again(self) -> None:
        """One stream asks those that refused, for all that wait."""
        self._resting = False
        self.place()
        self._refusers = {driver for driver in self._refusers if driver.takes_streams}
        refusers = (each for each in self._found.values() if each in self._refusers)
        for channel, driver in zip(list(self._waiting), dict.fromkeys(refusers), strict=False):
            self._send([channel], driver)

    def _on_records(self) -> None:
        self.candidates.reread()
        super()._on_records()
        self._directory.note_clones(self.target.id, self._name)
        self._refusers.clear()
        self.place()
        if self.candidates.others:
            self.dialler.take_news()


def _may_retry(state: StreamState, loss: Loss, driver: Driver, *, is_behind_news: bool) -> bool:
    """No byte, and no end of file, may reach two applications."""
    if loss.reason in (Reason.NO_SERVICE, Reason.IDLE):
        return True
    if loss is not driver.session.loss:
        return loss.reason in (Reason.BUSY, Reason.NOT_ALLOWED) and is_behind_news
    hopeless = loss.reason in (Reason.VERSION, Reason.PROTOCOL_ERROR)
    return not (state.sent or state.said_eof or hopeless)
