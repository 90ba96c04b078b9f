"""How many streams others may hold with an endpoint, and how much those may buffer."""

from collections import Counter

from mobistream.peers.driver import Driver
from mobistream.protocol.windows import Budget
from mobistream.settings import KIB, Settings
from mobistream.streams.transport import StreamTransport

# Credit can't be taken back, so only this many accepted streams start with `Settings.window`. The
# rest start small, and grow out of the budget like any other.
MAX_ROOMY, MAX_ROOMY_PER_PEER = 1024, 512
SMALL_WINDOW = 16 * KIB


class Quota:
    def __init__(self, settings: Settings, budget: Budget) -> None:
        self._budget = budget
        self._settings = settings
        self._places: Counter[str] = Counter()  # by peer
        self._count = 0
        self._roomy: set[Driver] = set()

    def admits(self, peer_id: str) -> bool:
        settings = self._settings
        return (
            self._count < settings.max_streams
            and self._places[peer_id] < settings.max_streams_per_peer
        )

    def first_window(self, peer_id: str) -> int:
        window = self._settings.window
        return window if self._has_room(peer_id) else min(window, SMALL_WINDOW)

    def take(self, driver: Driver) -> None:
        if self._has_room(driver.peer.id):
            self._roomy.add(driver)
        self._places[driver.peer.id] += 1
        self._count += 1

    def release(self, driver: Driver) -> None:
        self._roomy.discard(driver)
        self._count -= 1
        self._places[driver.peer.id] -= 1
        if not self._places[driver.peer.id]:
            del self._places[driver.peer.id]

    async def release_once_read(self, transport: StreamTransport) -> None:
        """A stream that is over still counts while we hold its bytes, or a peer could pile up."""
        driver, inbox = transport.driver, transport.driver.session.inbox
        held = min(inbox.received - inbox.consumed, self._budget.left)
        self._budget.left -= held
        await driver.until(lambda: transport.at_eof or transport.is_closing())
        inbox.discard()
        self._budget.left += held
        self.release(driver)

    def _has_room(self, peer_id: str) -> bool:
        return len(self._roomy) < MAX_ROOMY and self._places[peer_id] < MAX_ROOMY_PER_PEER
