"""Noticing a dead link sooner than a session does, from what TCP has heard on it."""

from collections.abc import Callable
from math import inf

from mobistream.driver import Driver
from mobistream.links.link import Link
from mobistream.protocol.frames import Ping
from mobistream.protocol.rates import TokenBucket
from mobistream.system.tcp import TcpState
from mobistream.tasks import Timer

PING_AFTER = 0.025
DELAYED_ACK = 0.05
STANDBY_MARGIN = 0.05
# We watch for so many seconds after the last data, beside a standby link and without one.
WATCH_FOR_STANDBY, WATCH_FOR = 5.0, 1.0
# Without a standby link an alarm costs dials, so they have a rate. A false one uses up the burst.
ALARM_RATE, ALARM_BURST = 1 / 300, 4


class Watchdog:
    """Owns the pings that ask whether one session's link is dead, and watches only around data.

    An acknowledgement is overdue after one lost packet too. So we then send two pings, which TCP
    at the other end would acknowledge at once, and call `on_silence` if those go unanswered.
    Beside a standby link a mistake costs little, and we ping whenever the link is quiet.
    """

    def __init__(self, driver: Driver, on_silence: Callable[[], None]) -> None:
        self._driver, self._on_silence = driver, on_silence
        self._timer = Timer(self._check)
        self._alarms = TokenBucket(ALARM_RATE, ALARM_BURST - 1)
        self._alarmed: Link | None = None
        self._data_count, self._data_at = 0, -inf
        self._since, self._pinged_at = inf, list[float]()
        self.stop()

    def stop(self) -> None:
        """It starts again with the next traffic."""
        self._timer.cancel()
        self._pinged_at.clear()
        self._driver.is_unwatched = True

    def on_traffic(self) -> None:
        now = self._driver.loop.time()
        if self._driver.is_unwatched:
            self._driver.is_unwatched, self._since = False, now
            self._timer.set(now + (PING_AFTER if self._driver.standby else DELAYED_ACK))

    def alert(self) -> None:
        """Watch as after data."""
        self._data_at = self._driver.loop.time()
        self.on_traffic()

    def on_connected(self) -> None:
        if self._alarmed and self._alarmed is self._driver.link:
            self._alarms = TokenBucket(ALARM_RATE, ALARM_BURST - 1)
            self._alarms.take(ALARM_BURST, self._driver.loop.time())
        self._alarmed = None
        self.stop()
        self.on_traffic()

    def _check(self) -> None:
        driver, now, pinged_at = self._driver, self._driver.loop.time(), self._pinged_at
        if (count := driver.session.carried) != self._data_count:
            self._data_count, self._data_at = count, now
        if not (link := driver.link) or driver.session.loss:
            self.stop()
            return
        tcp = link.carrier.tcp_state
        heard_at = max(driver.connection.heard_at, now - tcp.quiet_for)
        if pinged_at and heard_at >= pinged_at[0]:
            pinged_at.clear()
        if not (pinged_at or self._expects_to_hear(tcp, now)):
            self.stop()
            return
        waits = self._waits(tcp)
        step = min(len(pinged_at), len(waits) - 1)
        if now < (due := max(heard_at, self._since, *pinged_at) + waits[step]):
            self._timer.set(due)
        elif step < len(waits) - 1:
            pinged_at.append(now)
            if link.room:  # Otherwise TCP has data to get acknowledged.
                link.send([Ping()])
            self._timer.set(now + PING_AFTER)
        else:
            if not driver.standby:
                self._alarmed = link
                self._alarms.take(1, now)
            self._on_silence()

    def _expects_to_hear(self, tcp: TcpState, now: float) -> bool:
        if self._driver.standby:
            return now < self._data_at + WATCH_FOR_STANDBY
        is_recent = now < self._data_at + WATCH_FOR + tcp.timeout
        return tcp.awaits_ack and is_recent and not self._alarms.take(0, now)

    def _waits(self, tcp: TcpState) -> tuple[float, ...]:
        """The silence before each ping, and then before the alarm."""
        if not self._driver.standby:
            return tcp.timeout + DELAYED_ACK, PING_AFTER, tcp.timeout + PING_AFTER
        round_trip = self._driver.session.round_trip
        return PING_AFTER, 2 * max(round_trip.smoothed, round_trip.latest) + STANDBY_MARGIN
