"""What a seed picks before anything runs: the network, and each endpoint's place and settings."""

import math
from dataclasses import dataclass

from mobistream import Settings
from mobistream.testing.pipe import SOCKET_BUFFER

HOUR, DAY, WEEK = 3600, 86400, 7 * 86400
REAL_TLS_EVERY = 20
# Endpoints retry all through an outage, so a week costs as much as hundreds of other seeds.
WEEK_EVERY = 5000
HOUR_EVERY = 97
RELOADS_EVERY = 2
MOST_STREAMS = 12  # in one wave
FAMILIES = [(True, False), (True, False), (True, True), (False, True)]  # IPv4 and IPv6


def spread(dice, low, high):
    """A number between the two, with each order of magnitude as likely as another."""
    return math.exp(dice.uniform(math.log(low), math.log(high)))


@dataclass(frozen=True)
class Place:
    name: str
    nat: bool
    fixed: bool  # it keeps its addresses, and a DNS name leads to them
    listen: str | None
    settings: Settings

    def __str__(self):
        default = vars(Settings())
        changed = {
            key: value for key, value in vars(self.settings).items() if value != default[key]
        }
        return f"{self.name}: nat={self.nat}, listen={self.listen}, {changed}"


@dataclass(frozen=True)
class Scenario:
    real_tls: bool
    nameserver: bool  # without one, every stream is opened to the first place, which is fixed
    relay: bool  # with a nameserver and no relay, every place can be dialled over IPv4
    round_trip: float
    rate: int | None
    span: float  # streams open and faults begin within this time, and writes are spread over it
    long_outage: float | None
    places: tuple[Place, ...]
    twins: bool  # the first place and the third hold one identity, and serve the same names
    waves: int  # of streams and faults. A later one begins as idle sessions are closing
    reloads: bool

    @property
    def heartbeat(self):
        return max(place.settings.heartbeat or 15 for place in self.places)

    @property
    def handshakes(self):
        """Time enough to shake hands with the nameserver, the relay and the peer in turn."""
        return 1 + 20 * self.round_trip + (20_000 / self.rate if self.rate else 0)

    @property
    def smallest_window(self):
        """Of any stream or session."""
        every = [place.settings for place in self.places]
        return min(min(settings.window, settings.wrap - 1) for settings in every)

    @property
    def queueing(self):
        """How long a control frame may wait for the data and the frames before it."""
        frames = MOST_STREAMS * 100
        draining = (SOCKET_BUFFER + frames) / self.rate if self.rate else 0
        return draining + 2 * (self.round_trip + 0.002) * frames / self.smallest_window

    def describe(self):
        rate = f"{self.rate} bytes a second" if self.rate else "no limit on rate"
        tls = "real TLS" if self.real_tls else "a stand-in for TLS"
        helper = "a relay" if self.relay else "no relay" if self.nameserver else "no nameserver"
        return [
            f"A round trip of {self.round_trip} s, {rate}, {tls}, {helper}",
            *map(str, self.places),
            *["a and c hold one identity"] * self.twins,
        ]

    def recovery(self, outage):
        """How long after an outage's end two live endpoints may still be apart.

        A NAT's silent change takes a heartbeat to notice. Retries slow down to one in 300 s.
        """
        return 4 + 1.25 * self.heartbeat + min(outage, 300) + self.handshakes


def pick_scenario(seed, dice):
    long_outage = WEEK if seed % WEEK_EVERY == 4999 else HOUR if seed % HOUR_EVERY == 2 else None
    nameserver, round_trip = dice.random() < 0.75, round(spread(dice, 0.001, 0.8), 4)
    relay = nameserver and dice.random() < 0.75
    names = "abc"[: 2 if long_outage else dice.choice([2, 2, 3])]
    return Scenario(
        real_tls=seed % REAL_TLS_EVERY == 0,
        nameserver=nameserver,
        relay=relay,
        round_trip=round_trip,
        rate=dice.choice([None, round(spread(dice, 5_000, 5_000_000))]),
        span=round(round_trip * dice.uniform(10, 40) + spread(dice, 0.01, 10), 3),
        long_outage=long_outage,
        places=tuple(
            _pick_place(
                dice,
                name,
                _pick_settings(dice, round_trip, long_outage),
                fixed=name == "a" and not nameserver,
                public=nameserver and not relay,
            )
            for name in names
        ),
        twins=nameserver and len(names) == 3 and dice.random() < 0.5,
        waves=1 if long_outage else dice.choice([1, 1, 2]),
        reloads=seed % RELOADS_EVERY == 0,
    )


def _pick_settings(dice, round_trip, long_outage):
    if long_outage:
        patience, heartbeat = long_outage, long_outage / dice.choice([60, 240])
    else:
        patience = dice.choice([10, 40, 120, WEEK, WEEK, WEEK])
        heartbeat = dice.choice([None, None, None, 2, 5, 60])
    least = 1 + 10 * round_trip  # or a first open could not pass in the time that a stranger has
    window = dice.choice([round(spread(dice, least, 20_000)), Settings.window])
    return Settings(
        patience=patience,
        heartbeat=heartbeat,
        open_timeout=dice.choice([30, 30, 3, None]),
        linger=dice.choice([30, 30, 2]),
        window=window,
        max_window=window * dice.choice([1, 4, 256]),
        window_budget=dice.choice([Settings.window_budget, 4 * window]),
        max_streams_per_peer=dice.choice(5 * [Settings.max_streams_per_peer] + [2]),
        wrap=dice.choice([Settings.wrap, round(spread(dice, 2 + least, 100_000))]),
    )


def _pick_place(dice, name, settings, *, fixed, public):
    if fixed or public:
        return Place(name, False, fixed, ":7401" if fixed else ":0", settings)
    return Place(name, dice.random() < 0.5, False, dice.choice([":0", ":7401", None]), settings)
