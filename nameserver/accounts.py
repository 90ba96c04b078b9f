"""What each id is using, over all its links."""

import asyncio
from dataclasses import dataclass, field
from typing import Protocol

from mobistream.discovery import messages as m
from mobistream.links.link import Link
from nameserver.figures import Totals
from nameserver.limits import Limits

# In seconds' worth of the rate. The first lets a new link repeat all its watches at once.
FRAME_BURST, RELAY_BURST = 2.0, 0.1


class Refusal(Exception):
    """A request that ends its link. The text goes to the client, and names the cure if any."""


def deny(link: Link, detail: str) -> None:
    link.send([m.Denied(detail)])
    link.finish()


class Allowance:
    """A token bucket that lends, so that those who share it are served in turn."""

    def __init__(self, rate: float, burst: float) -> None:
        self.rate = rate
        self._burst = burst
        self._loop = asyncio.get_running_loop()
        self._paid_until = self._loop.time() - burst

    async def spend(self, amount: float) -> None:
        """Wait until `amount` is within the rate. Others get a turn even if it is already."""
        now = self._loop.time()
        self._paid_until = max(self._paid_until, now - self._burst) + amount / self.rate
        await asyncio.sleep(self._paid_until - now)


class RelayAllowance(Allowance):
    def __init__(self, rate: float, totals: Totals) -> None:
        super().__init__(rate, RELAY_BURST)
        self._totals = totals

    async def spend(self, amount: float) -> None:
        await super().spend(amount)
        self._totals.relayed_bytes += int(amount)


class Use(Protocol):
    def revoke(self, detail: str) -> None:
        """End now, because the id is no longer admitted."""


@dataclass(slots=True)
class Account:
    id: str
    frames: Allowance
    relayed_bytes: Allowance
    links: int = 0
    watches: int = 0
    relays: int = 0
    served_twice: set[str] = field(default_factory=set)  # names, which the log has told of
    uses: dict[Use, None] = field(default_factory=dict)


class Accounts:
    """An id has an account for as long as it uses anything."""

    def __init__(self, limits: Limits) -> None:
        self.by_id: dict[str, Account] = {}
        self.totals = Totals()
        self._limits = limits

    def join(self, id: str, use: Use) -> Account:
        if id not in self.by_id:
            frames = Allowance(self._limits.frame_rate, FRAME_BURST)
            relayed_bytes = RelayAllowance(self._limits.relay_rate, self.totals)
            self.by_id[id] = Account(id, frames, relayed_bytes)
        self.by_id[id].uses[use] = None
        return self.by_id[id]

    def leave(self, account: Account, use: Use) -> None:
        del account.uses[use]
        if not account.uses:
            del self.by_id[account.id]
