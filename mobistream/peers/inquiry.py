"""Asking an identity's instances about those of its machine that we can't reach (rule 18)."""

import itertools
from collections.abc import Collection

from mobistream.driver import Driver
from mobistream.protocol.frames import MAX_QUERY, Query
from mobistream.protocol.reasons import Loss, Reason
from mobistream.system.instances import Origin
from mobistream.tasks import Timer

INQUIRE_AFTER = 2.0  # Within these seconds, most sessions resume by themselves.


class Inquiry:
    """Owns the list of one peer's sessions that have no link.

    A new session is asked at once, and older ones a little after any link comes or goes.
    """

    def __init__(self, drivers: Collection[Driver]) -> None:
        self._drivers = drivers
        self._unreached_by_mark: dict[bytes, dict[Driver, Origin]] = {}
        self._timer = Timer(self._ask_all)

    def on_link_up(self, driver: Driver) -> None:
        self._unlist(driver)
        if driver.period.handshakes == 1:
            self._ask(driver)
        else:
            self._ask_soon(driver)

    def on_link_down(self, driver: Driver) -> None:
        origin = Origin.of(driver.instance)
        for mark in _marks(origin):
            self._unreached_by_mark.setdefault(mark, {})[driver] = origin
        self._ask_soon(driver)

    def on_closed(self, driver: Driver) -> None:
        self._unlist(driver)
        if not self._unreached_by_mark:
            self._timer.cancel()

    def on_dead(self, witness: Driver, instances: Collection[bytes]) -> None:
        dead = [each for each in self._suspects(witness) if each.instance in instances]
        for driver in dead:
            driver.give_up(Loss(Reason.RESTARTED, by_peer=True))
            # Its streams give up their places now, as the witness's next frame may ask for one.
            driver.run()
        if dead:
            self._ask(witness)

    def _ask_soon(self, driver: Driver) -> None:
        if self._unreached_by_mark and len(self._drivers) > 1:
            self._timer.set(driver.loop.time() + INQUIRE_AFTER)

    def _ask_all(self) -> None:
        connected = (driver for driver in self._drivers if driver.period.connected)
        for witness in {Origin.of(driver.instance): driver for driver in connected}.values():
            self._ask(witness)

    def _ask(self, witness: Driver) -> None:
        if suspects := self._suspects(witness):
            witness.notify(Query(tuple(driver.instance for driver in suspects)))

    def _suspects(self, witness: Driver) -> Collection[Driver]:
        """As many as one question holds, of the sessions that `witness` can speak for."""
        own = Origin.of(witness.instance)
        suspects = (
            driver
            for mark in _marks(own)
            for driver, origin in self._unreached_by_mark.get(mark, {}).items()
            if own.shares_machine_with(origin) and driver.instance != witness.instance
        )
        return dict.fromkeys(itertools.islice(suspects, MAX_QUERY))

    def _unlist(self, driver: Driver) -> None:
        for mark in _marks(Origin.of(driver.instance)):
            if (listed := self._unreached_by_mark.get(mark, {})).pop(driver, None) and not listed:
                del self._unreached_by_mark[mark]


def _marks(origin: Origin) -> tuple[bytes, ...]:
    """Instances that share a machine share one of these."""
    return origin.hardware, origin.namespace, origin.folder
