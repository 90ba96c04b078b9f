"""How many bytes may be under way: little at first, more if the path needs it, less if not.

A session has a window for what it sends, and each stream has one for what it receives.
"""

from dataclasses import dataclass, field

# A window that passes in under four round trips may be what holds the flow back, and doubles. One
# that passes in about two surely is, and has to quadruple to keep up with TCP's slow start.
LEAP_WITHIN, GROW_WITHIN, SHRINK_BEYOND = 2.25, 4, 16
LARGEST_STEP = 1 << 19
# A grown window through which little has passed for this long goes back to its first size.
IDLE_TIME, IDLE_ROUND_TRIPS = 1.0, 4


@dataclass(slots=True)
class Budget:
    """The bytes by which all of an endpoint's windows together may still grow."""

    left: int


@dataclass(slots=True)
class Share:
    """One peer's part of the budget. It may hold as much as is left, so a newcomer finds some."""

    budget: Budget
    held: int = 0

    @property
    def room(self) -> int:
        """How much more it may hold, which is negative if others have come since."""
        return (self.budget.left - self.held) // 2

    def charge(self, amount: int) -> None:
        self.held += amount
        self.budget.left -= amount


@dataclass(slots=True)
class Window:
    """Owns one window's size, and charges its growth to a peer's share."""

    floor: int  # This is its first size, which the budget is not charged for.
    ceiling: int
    share: Share
    size: int
    _target: int
    _lap_time: float
    _lap_position: int = 0
    _position: int = 0
    step: int = field(init=False)  # This much progress is worth a frame.

    def __post_init__(self) -> None:
        self._resize(self.size)

    @classmethod
    def create(cls, size: int, ceiling: int, share: Share, now: float) -> "Window":
        size = min(size, ceiling)
        return cls(size, ceiling, share, size, size, now)

    def slide(self, position: int, now: float, round_trip: float) -> None:
        # It shrinks only from behind, as its far edge may be promised.
        if self.size > self._target:
            self._resize(max(self.size - (position - self._position), self._target))
        self._position = position
        # Half a window is enough to judge by. A whole one would lag behind TCP's slow start.
        if 2 * (passed := position - self._lap_position) >= self.size:
            self._end_lap((now - self._lap_time) / round_trip * self.size / passed)
            self._lap_position, self._lap_time = position, now

    def restore(self, size: int, position: int) -> None:
        """Take that size whatever the budget says, as that much may be promised."""
        self._resize(max(size, self.floor))
        self._position = self._lap_position = position

    def shrink(self, size: int) -> None:
        if (size := max(size, self.floor)) != self.size:
            self._resize(size)
        self._target = min(self._target, size)

    def close(self) -> None:
        if self.size > self.floor:
            self.shrink(0)
        self.ceiling = self.floor

    def _end_lap(self, round_trips: float) -> None:
        if round_trips < GROW_WITHIN:
            wanted = self.size * (4 if round_trips < LEAP_WITHIN else 2)
        else:
            wanted = self.size // 2 if round_trips > SHRINK_BEYOND else self.size
        self._target = max(min(wanted, self.ceiling, self.size + self.share.room), self.floor)
        self._resize(max(self.size, self._target))

    def _resize(self, size: int) -> None:
        self.share.charge(size - self.size)
        self.size, self.step = size, min(size // 4, LARGEST_STEP) or 1


def idle_time(round_trip: float) -> float:
    return IDLE_TIME + IDLE_ROUND_TRIPS * round_trip
