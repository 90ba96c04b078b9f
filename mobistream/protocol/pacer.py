"""Keeping the queue short where a relay or a proxy ends TCP in the middle of a link.

Our kernel sees only the first hop there. The rest of the queue sits in the middle's sockets, where
no keystroke can overtake it, and only checkpoints show it. Each *round*, from one reply to the
next, gives a rate of delivery and a round trip. As BBR does, we send at about the highest recent
rate, and take the lowest recent round trip for that of the empty path. What a round trip takes
beyond that is the queue, which we steer towards a small target.
"""

from collections import deque
from math import inf
from typing import NamedTuple

from mobistream.protocol.checkpoints import Checkpoints
from mobistream.protocol.liveness import SHORTEST_ROUND_TRIP


class Bursts(NamedTuple):
    """A burst has the bytes of so many `seconds`, and on a fast path those of 0.01 s."""

    first: int
    smallest: int
    seconds: float
    starting_gain: float

    def at(self, rate: float) -> float:
        return max(self.smallest, min(rate * self.seconds, LARGE_BURST), rate / 100)


# TCP in the middle judges its path better by bursts than by a trickle. But on a slow path, a
# datagram behind two of those would be late.
FOR_STREAMS, FOR_FLOWS = Bursts(12 << 10, 4200, 0.1, 3.0), Bursts(3000, 700, 0.03, 1.75)
LARGE_BURST = 16 << 10
# How soon this share of the first burst arrives decides how much the second round may send.
FIRST_SAMPLE, LARGEST_SECOND_ROUND = 2 / 3, 96 << 10
TARGET_ROUND_TRIPS, TARGET_SECONDS = 0.2, 0.02
STEERING_ROUNDS = 3  # We take so many rounds to bring the queue to its target.
# The first round of each cycle empties the queue, to see the path's own round trip. Another seeks
# a higher rate. Each overshoots by this share of the rate.
CYCLE, SEEKING, PROBE = 8, 4, 0.25
LOWEST_GAIN, GROWING_GAIN = 0.4, 1.75
GROWTH = 1.15  # A rate that is so much above the highest shows that the path has more to give.
LATE_ROUNDS = 3
VERY_LATE = 0.25  # A reply that is late by so many seconds more shows that the path has slowed.
DRAINED = 512  # So few bytes make no queue.
HIDDEN_QUEUE = 1.0  # No direct link has so many seconds of queue.


class Pacer:
    """Owns the rate of one link. Its session may send up to the position `limit`.

    Datagrams count too, so its own positions are those of the pipe plus the bytes beside it.
    """

    def __init__(
        self, checkpoints: Checkpoints, bursts: Bursts, round_trip: float, now: float
    ) -> None:
        self._checkpoints, self._buffer, self.bursts = checkpoints, checkpoints.buffer, bursts
        self.limit = self._reach = self._allowed = self._buffer.cursor + self.bursts.first
        self.deadline = inf  # It is finite while the rate holds the session back.
        self._latest = max(round_trip, SHORTEST_ROUND_TRIP)
        self._round_trips = deque([self._latest], CYCLE + 2)
        self._rates = deque([0.0], 2 * CYCLE)
        self._rate, self._most_unfreed = self.bursts.first / self._latest, 2 * self.bursts.first
        self._least_round: float = self.bursts.first  # A round may send this much while we start.
        self._first_burst_at, self._has_sampled = inf, False
        checkpoints.largest_step = FIRST_SAMPLE * bursts.first
        self._paced_at = self._round_began = now
        self._freed = self._buffer.cursor
        self._beside = self._beside_freed = 0
        # Each count of bytes beside the pipe has arrived once the pipe is freed beyond there.
        self._beside_at = deque[tuple[int, int]]()
        self._ways_back = deque[float](maxlen=CYCLE + 2)  # Each includes the clocks' difference.
        self._reverse_queues = deque([0.0], CYCLE)
        # A reply tells of bytes that were sent in the round before, so we keep that round's facts.
        self._last_duration = 0.0
        self._was_limited = self._is_limited = False
        self._is_starting = True
        self._overdue_after = inf
        self._rounds = self._late_rounds = self._largest_round = 0

    @property
    def burst(self) -> float:
        return self.bursts.at(self._rate)

    @property
    def capacity(self) -> float:
        """The bytes a second that the path carries. That is not known until it has had a queue."""
        return inf if self._is_starting else max(*self._rates, self.bursts.smallest)

    @property
    def room_beside(self) -> int:
        return self._reach - self._buffer.cursor

    @property
    def unfreed_beside(self) -> int:
        return self._beside - self._beside_freed

    def charge(self, count: int, now: float) -> None:
        """So many bytes have left beside the pipe."""
        self._beside += count
        if self._beside_at and self._beside_at[-1][0] == self._buffer.cursor:
            self._beside_at.pop()
        self._beside_at.append((self._buffer.cursor, self._beside))
        self.pace(now)

    def pace(self, now: float) -> None:
        """Bring `limit` up to date, after sending, after a commit, and at `deadline`."""
        if self._checkpoints.pend and now > self._checkpoints.requested_at + self._overdue_after:
            self._rate = min(self._rate, self.bursts.smallest)
        cursor, burst = self._buffer.cursor + self._beside, self.bursts.at(self._rate)
        if (earned := self._rate * (now - self._paced_at)) >= burst:
            most = max(cursor + int(2 * burst), self._allowed)
            self._allowed, self._paced_at = min(self._allowed + int(earned), most), now
        limit = min(self._allowed, self._total_freed() + self._most_unfreed)
        if cursor >= limit:
            self._is_limited, self._first_burst_at = True, min(self._first_burst_at, now)
        self.deadline = self._paced_at + burst / self._rate if cursor >= self._allowed else inf
        self.limit = self._reach = limit - self._beside
        if self._beside_at:  # Only the pipe can bring their checkpoint, so it keeps some room.
            self.limit = max(self.limit, self._buffer.freed + DRAINED)

    def on_reply(self, covered: int, round_trip: float, heard_ms: int | None, now: float) -> None:
        """Our request, which `covered` so many bytes, has had its reply. That ends a round.

        The reply may have waited behind the peer's own bulk. That is no queue of ours, so we count
        as if it had come as quickly as the quickest of late.
        """
        if heard_ms is not None:
            self._ways_back.append(way_back := now - heard_ms / 1000)
            self._reverse_queues.append(waited := min(way_back - min(self._ways_back), round_trip))
            round_trip, now = round_trip - waited, now - waited
        round_trip, duration = max(round_trip, SHORTEST_ROUND_TRIP), now - self._round_began
        # Bytes that waited for a lost packet arrive together, faster than they were sent.
        freed = self._total_freed()
        self._largest_round = max(self._largest_round, delivered := freed - self._freed)
        rate = delivered / max(duration, self._last_duration, round_trip)
        if self._is_limited and not self._has_sampled:
            self._on_first_burst(covered, now)
        if round_trip > self._late_after + VERY_LATE and delivered > self.bursts.smallest:
            # The path was busy throughout, whatever held us back, so that is all that it carries.
            self._rates, self._is_starting = deque([rate], self._rates.maxlen), False
        if self._late_rounds < LATE_ROUNDS:
            self._on_round(rate, round_trip)
        elif delivered <= DRAINED or self._late_rounds > LATE_ROUNDS:
            self._on_drained(round_trip)
        else:  # That round has taken the last of the queue.
            self._late_rounds += 1
            self._set_rate(1.0)
        self._round_began, self._freed = now, freed
        longest_busy = 2 * (round_trip + self._reverse_queues[-1])  # Any more was spent idle.
        self._last_duration = min(duration, longest_busy)
        self._was_limited, self._is_limited = self._is_limited, False

    def _total_freed(self) -> int:
        while self._beside_at and self._beside_at[0][0] < self._buffer.freed:
            _, self._beside_freed = self._beside_at.popleft()
        return self._buffer.freed + self._beside_freed

    def _on_first_burst(self, covered: int, now: float) -> None:
        """A burst shows the path's rate at once. From here on, each round trip has a checkpoint."""
        self._has_sampled, self._checkpoints.largest_step = True, DRAINED
        # A checkpoint that covers less was asked for before the burst, and says nothing of it.
        if covered >= FIRST_SAMPLE * self.bursts.first:
            spread = max(now - self._first_burst_at - self._empty, 0) + TARGET_SECONDS
            path_holds = covered / spread * self._empty
            self._least_round = min(max(path_holds, self.bursts.first), LARGEST_SECOND_ROUND)

    def _on_round(self, rate: float, round_trip: float) -> None:
        self._rounds += 1
        self._round_trips.append(round_trip)
        empty, target = self._empty, self._target
        # A very late reply may only show a lost packet, so it counts for less.
        queue = sum(min(each - empty, empty + target) for each in (self._latest, round_trip)) / 2
        self._latest = round_trip
        self._late_rounds = self._late_rounds + 1 if round_trip > self._late_after else 0
        is_faster = rate > GROWTH * max(self._rates)
        is_limited = self._was_limited or self._is_limited
        # Unless we had plenty to send and it met a queue, a low rate is only our own.
        is_queued = self._was_limited and self._is_limited and round_trip > empty + target / 2
        if is_queued or rate > max(self._rates):
            self._rates.append(rate)
        self._is_starting &= not (is_limited and round_trip > empty + 2 * target)
        if self._is_starting:
            self._set_rate(self.bursts.starting_gain)
        elif is_faster and round_trip < empty + target:
            self._set_rate(GROWING_GAIN)
        elif self._rounds % CYCLE == 0:
            self._set_rate(max(empty / round_trip - PROBE, LOWEST_GAIN))
        else:
            is_seeking = self._rounds % CYCLE == SEEKING or queue < target / 8
            steering = (target - queue) / (STEERING_ROUNDS * (empty + target))
            self._set_rate(1 + steering + PROBE * is_seeking)

    def _on_drained(self, round_trip: float) -> None:
        """After late rounds we have let the queue drain, which tells slower from longer."""
        if round_trip < 1.5 * self._empty:
            self._rates = deque([self._rates[-1]], self._rates.maxlen)
        self._round_trips = deque([round_trip], self._round_trips.maxlen)
        self._latest, self._late_rounds = round_trip, 0
        self._set_rate(1.0)

    def _set_rate(self, gain: float) -> None:
        fastest, least = max(self._rates), self._least_round if self._is_starting else 0
        self._rate = max(gain * fastest, least / self._empty, self.bursts.smallest)
        # A byte waits for the checkpoint under way, and then for its own.
        round_trip = self._empty + self._target + max(self._reverse_queues)
        self._overdue_after = self._late_after + VERY_LATE + max(self._reverse_queues)
        unfreed = 2 * max(gain, 1 + PROBE) * fastest * round_trip
        if self._is_starting:  # A shaper lets a few packets through at any speed.
            unfreed = min(unfreed, 4 * gain * self._largest_round)
        self._most_unfreed = max(int(unfreed) + 2 * self.bursts.smallest, int(2 * least))
        if self._late_rounds >= LATE_ROUNDS:
            self._most_unfreed = DRAINED

    @property
    def _empty(self) -> float:
        """The round trip of the empty path."""
        return min(self._round_trips)

    @property
    def _late_after(self) -> float:
        return 2 * (self._empty + self._target)

    @property
    def _target(self) -> float:
        """The queue that we aim at. It has room for a part of a burst, as a request follows one."""
        fastest = max(*self._rates, self.bursts.smallest)
        burst_time = self.bursts.at(fastest) / fastest
        return TARGET_ROUND_TRIPS * self._empty + TARGET_SECONDS + burst_time / 3


def shows_hidden_queue(covered: int, round_trip: float, lowest: float) -> bool:
    """Two such replies in a row show that a link which seems direct has something in its middle."""
    return covered > FOR_STREAMS.first and round_trip > HIDDEN_QUEUE + lowest
