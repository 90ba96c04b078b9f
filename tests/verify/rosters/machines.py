"""Members and nameservers that hand each other entries with no network in between."""

import contextlib
import functools
import hashlib
import time

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from mobistream import Identity
from mobistream.discovery import messages as m
from mobistream.fleet.entries import Invite, Rejected
from mobistream.fleet.requests import Requests, Unreachable
from mobistream.fleet.roster import Roster
from mobistream.fleet.screening import Download, screen
from mobistream.protocol.frames import Entries

ROOM = 1 << 20


@functools.cache
def key(name):
    return Identity(Ed25519PrivateKey.from_private_bytes(hashlib.sha256(name.encode()).digest()))


FOUNDER = key("desk").id


def finished(coroutine):
    """Nothing here waits, so no event loop is needed."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("it waits")


def roster_of(entries, recovery_hash=b""):
    roster = Roster(FOUNDER, recovery_hash)
    for entry in entries:
        with contextlib.suppress(Rejected):
            roster.add(entry)
    return roster


class Machine:
    def __init__(self, identity, recovery_hash=b""):
        self.identity, self.id = identity, identity.id
        self.roster = Roster(FOUNDER, recovery_hash)

    def sync(self, nameserver):
        finished(Link(nameserver, self.id).sync(self.roster, self.identity))

    def hear(self, sender, entries):
        frame = Entries(tuple(entry.raw for entry in entries), self.roster.cursor, False)
        Download(self.roster, sender).take(frame)

    def tell(self, peer):
        frame = self.roster.entries_for(peer.id, [peer.roster.cursor], ROOM)
        Download(peer.roster, self.id).take(frame)


class Nameserver:
    def __init__(self):
        self.roster = Roster(FOUNDER)

    def restore(self, count):
        self.roster = roster_of(self.roster.entries[:count])


class Link(Requests):
    """A member's real requests, answered as `nameserver.fleets` does."""

    def __init__(self, nameserver, sender):
        super().__init__(None, FOUNDER)
        self._roster, self._sender, self._restored = nameserver.roster, sender, set()

    async def outline(self):
        roster, is_stranger = self._roster, not self._roster.admits(self._sender)
        return m.Outline(roster.cursor, roster.parents, b"", roster.earlier_cursors, 0, is_stranger)

    async def fetch(self, roster):
        cursors = roster.cursor, *roster.earlier_cursors
        Download(roster).take(self._roster.entries_for(self._sender, cursors, ROOM))

    async def _append(self, entries):
        return [self.offer(entry) for entry in entries]

    def offer(self, entry):
        roster, signer = self._roster, entry.change.signer
        try:
            if entry not in roster:
                screen(roster, entry, self._sender, 0 if signer in self._restored else time.time())
                roster.add(entry)
                if isinstance(entry.change, Invite):
                    self._restored.add(entry.change.id)
        except Rejected as error:
            return m.Appended(roster.cursor, str(error), error.code)
        return m.Appended(roster.cursor, "")


class Nameservers:
    """What `Admin` needs of the real one. With no `nameserver`, none has answered."""

    skew = 0.0

    def __init__(self, machine, nameserver):
        self._roster, self.failures = machine.roster, {}
        self.reached = {"": Link(nameserver, machine.id)} if nameserver else {}

    def require_one(self):
        if not self.reached:
            raise Unreachable

    async def reach(self, contacts):
        pass

    async def append(self, entries):
        for link in self.reached.values():
            await link.append(*entries)
        for entry in entries:
            self._roster.add(entry)
