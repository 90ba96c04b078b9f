"""An administrator's edits. Each is checked against the current roster, signed, and sent."""

import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from math import ceil, inf

from mobistream.config import Home
from mobistream.fleet import entries as e
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.requests import Requests
from mobistream.fleet.roster import Invitation, Member
from mobistream.fleet.storage import StoredRoster
from mobistream.fleet.token import MAX_NAMESERVERS, SECRET_SIZE, Token, looks_like_token
from mobistream.ids import ID_LENGTH, parse_id, short
from mobistream.links.manager import LinkManager

SHORTEST_PREFIX = 4  # of an invitation's id
_EVERY: Sequence[str | None] = [None]  # service


def own_roster(home: Home) -> StoredRoster:
    if not (roster := StoredRoster.load(home.roster_file)):
        raise ValueError("this machine is in no fleet: see `mobistream join` and `fleet create`")
    return roster


@contextlib.asynccontextmanager
async def synced(home: Home, links: LinkManager, roster: StoredRoster) -> AsyncIterator[Requests]:
    """Bring `roster` up to date, and save whatever it has gained by the end."""
    if not (nameservers := home.config().nameservers):
        raise ValueError("no nameserver is set: run `mobistream nameserver add ID@HOST`")
    try:
        async with Requests.open(links, nameservers, roster.fleet) as requests:
            await requests.sync(roster)
            yield requests
    finally:
        roster.save()


class Admin:
    def __init__(
        self, home: Home, links: LinkManager, roster: StoredRoster, requests: Requests
    ) -> None:
        self.roster = roster
        self._home, self._links, self._requests = home, links, requests
        self._identity = home.identity()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, home: Home, links: LinkManager) -> AsyncIterator["Admin"]:
        async with synced(home, links, roster := own_roster(home)) as requests:
            if roster.was_removed(home.identity().id):
                raise ValueError("this machine was removed from the fleet")
            if home.identity().id not in roster.admins:
                admins = ", ".join(sorted(filter(None, map(roster.name_of, roster.admins))))
                raise ValueError(f"only an administrator can do that: {admins}")
            yield cls(home, links, roster, requests)

    async def invite(self, group: str, uses: int, lifetime: float) -> Token:
        nameservers = tuple(dict.fromkeys(self._home.config().nameservers))[:MAX_NAMESERVERS]
        token = Token(self.roster.fleet, nameservers, self._links.host.token()[:SECRET_SIZE])
        expires = None if lifetime == inf else min(ceil(time.time() + lifetime), e.LATEST_TIME)
        await self._submit(e.Invite, token.identity.id, group, uses, expires)
        return token

    async def cancel(self, text: str) -> Invitation:
        """`text` is the start of an invitation's id, or its token."""
        start = Token.parse(text).identity.id if looks_like_token(text) else text.strip().lower()
        found = [each for id, each in self.roster.invitations.items() if id.startswith(start)]
        if len(found) != 1 or len(start) < SHORTEST_PREFIX:
            raise ValueError("that is not one invitation's id: see `mobistream fleet invitations`")
        if not found[0].cancelled:
            await self._submit(e.Cancel, found[0].terms.id)
        return found[0]

    async def grant(self, source: str, target: str, services: Sequence[str]) -> None:
        for service in services or _EVERY:
            await self._submit(e.Grant, source, target, service)
            if (source, target, service and service.lower()) not in self.roster.grants():
                await self._submit(e.Grant, source, target, service)  # a revocation came at once

    async def revoke(self, source: str, target: str, services: Sequence[str]) -> None:
        held = [each[2] for each in self.roster.grants() if each[:2] == (source, target)]
        if not held:
            raise ValueError(f"{source} has no grant on {target}: see `mobistream fleet grants`")
        for service in services:
            if None in held:
                raise ValueError(
                    f"{source} may use every service of {target}: "
                    "revoke that by naming no service, and then grant those to keep"
                )
            if service.lower() not in held:
                raise ValueError(f"{source} has no grant for {service} on {target}")
        for each in services or _EVERY:
            await self._submit(e.Revoke, source, target, each)

    async def remove(self, name: str) -> Member:
        """An id need not be a member here: others may have taken a join that we turned down."""
        id = name.strip().lower()
        if len(id) == ID_LENGTH and id not in self.roster.members:
            member = Member(parse_id(id), short(id), "", None)
        else:
            member = self._dispensable(name)
        await self._submit(e.Remove, member.id, member.invitation)
        if member.id in self.roster.admins:
            self._dispensable(name)  # the other administrator has just left
        return member

    async def appoint(self, name: str) -> Member:
        if (member := self._member(name)).id not in self.roster.admins:
            await self._submit(e.Appoint, member.id)
        return member

    async def dismiss(self, name: str) -> Member:
        if (member := self._dispensable(name)).id not in self.roster.admins:
            raise ValueError(f"{member.name} is no administrator")
        await self._submit(e.Dismiss, member.id)
        self._dispensable(name)  # the other administrator may just have left
        return member

    def _member(self, name: str) -> Member:
        name = name.strip().lower()
        if not (member := self.roster.members.get(self.roster.id_of(name) or name)):
            raise ValueError(f"{name[:80]!r} is no member: see `mobistream fleet list`")
        return member

    def _dispensable(self, name: str) -> Member:
        if self.roster.admins == {(member := self._member(name)).id}:
            raise ValueError(
                f"{member.name} is the only administrator: "
                "first name another, with `mobistream fleet admin add`"
            )
        return member

    async def _submit(self, kind: type[e.Change], *fields: object) -> None:
        change = kind(self._identity.id, self.roster.parents, *fields)
        entry = Entry.sign(self.roster.fleet, change, self._identity)
        try:
            await self._requests.append(entry)
        except Rejected as error:
            raise ValueError(f"the nameserver refused the change: {error}") from None
        # In the nameserver's order, or we would turn down a join that came just before a `Cancel`.
        await self._requests.await_entry(entry, self.roster)
