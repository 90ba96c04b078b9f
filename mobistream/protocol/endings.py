"""The sessions that have ended: what a late link is told, and why a `start` never runs twice."""

from collections.abc import Iterable
from math import inf
from typing import Any

from mobistream.protocol.connection import Connection
from mobistream.protocol.frames import Resume, Start
from mobistream.protocol.reasons import Reason
from mobistream.protocol.saved import SavedEnding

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
        # These are session ids, and prefixes of them.
        self.unconfirmed: set[bytes] = set()
        self._last_forgotten_ended_at = -inf
        # Strangers have a cache of their own, or they could crowd out the others.
        self._ended: dict[bool, dict[Key, tuple[Reason, float]]] = {False: {}, True: {}}

    def add(self, key: Key, connection: Connection[Any], now: float) -> None:
        session, loss = connection.session, connection.session.loss
        if connection.trusted and not connection.parameters.initiator and not session.was_heard:
            # We have taken streams from an initiator that may never have heard our answer.
            has_room = len(self.unconfirmed) < MAX_WHOLE_IDS
            self.unconfirmed.add(key[2] if has_room else key[2][:PREFIX_SIZE])
        reason = loss.reason if loss and not loss.by_peer else Reason.UNKNOWN_STREAM
        self._remember(key, reason, now, stranger=not connection.trusted)

    def refusal(self, key: Key, greeting: Start | Resume) -> Reason | None:
        """The answer to a greeting for a session that we don't have, or None if it may start."""
        if ending := self._ended[False].get(key) or self._ended[True].get(key):
            return ending[0]
        entries = greeting.session, greeting.session[:PREFIX_SIZE]
        may_have_run = greeting.state.number > 1 and not self.unconfirmed.isdisjoint(entries)
        return Reason.UNKNOWN_STREAM if isinstance(greeting, Resume) or may_have_run else None

    def may_be_overtaken(self, link_made_at: float) -> bool:
        """May the retry of a `start` on so old a link have come, ended and been forgotten?"""
        return link_made_at < self._last_forgotten_ended_at

    def save(self) -> tuple[SavedEnding, ...]:
        return tuple(
            SavedEnding(*key, reason, stranger)
            for stranger, ended in self._ended.items()
            for key, (reason, _) in ended.items()
        )

    def restore(
        self, endings: Iterable[SavedEnding], unconfirmed: Iterable[bytes], now: float
    ) -> None:
        self.unconfirmed.update(unconfirmed)
        for each in endings:
            key = each.peer_id, each.instance, each.session, each.initiator
            self._remember(key, each.reason, now, stranger=each.stranger)

    def _remember(self, key: Key, reason: Reason, now: float, *, stranger: bool) -> None:
        ended = self._ended[stranger]
        ended[key] = reason, now
        if len(ended) > MAX_REMEMBERED:
            _, ended_at = ended.pop(next(iter(ended)))
            if not stranger:
                self._last_forgotten_ended_at = ended_at
