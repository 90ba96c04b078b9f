"""How many bytes a buffer may hold: little at first, more if the path needs it."""

from dataclasses import dataclass

# A checkpoint round frees a window every two round trips, so one that passes in fewer than four
# may be what holds the stream back, and doubles. One that passes in about two surely is, and has
# to quadruple to keep up with TCP's slow start.
GROW_WITHIN_ROUND_TRIPS = 4
LEAP_WITHIN_ROUND_TRIPS = 2.25
LARGEST_STEP = 1 << 19


@dataclass(slots=True)
class Budget:
    """The bytes by which all of an endpoint's windows together may still grow."""

    left: int


@dataclass(slots=True)
class Window:
    size: int
    ceiling: int
    budget: Budget
    _borrowed: int = 0
    _lap_position: int = 0
    _lap_time: float = 0.0

    @property
    def step(self) -> int:
        """The amount of progress that is worth a frame."""
        return min(self.size // 4, LARGEST_STEP) or 1

    def slide(self, position: int, now: float, round_trip: float) -> None:
        if position - self._lap_position < self.size:
            return
        round_trips = (now - self._lap_time) / round_trip
        if round_trips < GROW_WITHIN_ROUND_TRIPS:
            wanted = 3 * self.size if round_trips < LEAP_WITHIN_ROUND_TRIPS else self.size
            growth = min(wanted, self.ceiling - self.size, self.budget.left)
            self.size += growth
            self._borrowed += growth
            self.budget.left -= growth
        self._lap_position, self._lap_time = position, now

    def repay(self) -> None:
        self.budget.left += self._borrowed
        self._borrowed = 0
        self.ceiling = self.size
