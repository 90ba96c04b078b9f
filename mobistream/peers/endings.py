"""The sessions that have ended: what a late link is told, and why a `start` never runs twice."""

import asyncio
from collections.abc import Iterable
from math import inf

from mobistream.protocol.frames import Start
from mobistream.protocol.reasons import Reason
from mobistream.saved import SavedEnding

MAX_REMEMBERED = 4096
# An initiator may retry for ever, so no unconfirmed session id expires. Past so many, only
# prefixes are added, which bounds the memory but can match an innocent retry.
MAX_WHOLE_IDS = 65_536
PREFIX_SIZE = 2

# The peer's id and instance are part of the key, so nobody else can reach a session. Our role is
# too, as an endpoint may open a stream to itself.
Key = tuple[str, bytes, bytes, bool]


class Endings:
    """The reasons are a cache. Rule 20 holds without them, by what is kept beside it."""

    def __init__(self) -> None:
        self.unconfirmed: set[bytes] = set()  # session ids, and prefixes of them
        self.forgotten_until = -inf  # the latest time at which a forgotten session ended
        # Strangers have a cache of their own, or they could crowd out the others.
        self._ended: dict[bool, dict[Key, tuple[Reason, float]]] = {False: {}, True: {}}
        self._clock = asyncio.get_running_loop().time

    def add(self, key: Key, reason: Reason, *, stranger: bool, unconfirmed: bool = False) -> None:
        """A session is `unconfirmed` if its initiator may not know that we took its `start`."""
        if unconfirmed:
            has_room = len(self.unconfirmed) < MAX_WHOLE_IDS
            self.unconfirmed.add(key[2] if has_room else key[2][:PREFIX_SIZE])
        ended = self._ended[stranger]
        ended[key] = reason, self._clock()
        if len(ended) > MAX_REMEMBERED:
            _, ended_at = ended.pop(next(iter(ended)))
            if not stranger:
                self.forgotten_until = ended_at

    def reason_for(self, key: Key) -> Reason | None:
        ending = self._ended[False].get(key) or self._ended[True].get(key)
        return ending[0] if ending else None

    def may_have_taken(self, start: Start) -> bool:
        """Is it the retry of a `start` whose data may have reached an application?"""
        entries = start.session, start.session[:PREFIX_SIZE]
        return start.state.number > 1 and not self.unconfirmed.isdisjoint(entries)

    def save(self) -> tuple[SavedEnding, ...]:
        return tuple(
            SavedEnding(*key, reason, stranger)
            for stranger, ended in self._ended.items()
            for key, (reason, _) in ended.items()
        )

    def restore(self, endings: Iterable[SavedEnding], unconfirmed: Iterable[bytes]) -> None:
        self.unconfirmed.update(unconfirmed)
        for each in endings:
            key = each.peer_id, each.instance, each.session, each.initiator
            self.add(key, each.reason, stranger=each.stranger)
