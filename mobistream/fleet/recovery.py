"""Replacing administrators that were lost or stolen, with the recovery key."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from math import inf

from mobistream.config import Home
from mobistream.fleet.admin import Admin
from mobistream.fleet.joining import FIRST_GROUP, roster_for, settle
from mobistream.fleet.nameservers import Nameservers
from mobistream.fleet.token import Token
from mobistream.links.manager import LinkManager

CURE = "It takes a nameserver of release 0.3.0 or later: name one with `mobistream nameserver add`"


@contextlib.asynccontextmanager
async def recovering(home: Home, links: LinkManager, key: Token) -> AsyncIterator[Admin]:
    """Edit as the recovery key, which `links` must dial with. This machine must end up a member."""
    if not key.is_recovery_key:
        raise ValueError("that is a token for `mobistream join`, and no recovery key")
    roster = roster_for(home, key.fleet, key.recovery_hash)
    contacts = roster.nameservers([*key.nameservers, *home.config().nameservers])
    async with Nameservers.open(links, contacts, roster, key.identity) as nameservers:
        try:
            nameservers.require_one()
        except OSError as error:
            raise ConnectionError(f"{error}. {CURE}") from None
        if roster.recovery_key != key.identity.id:
            raise ValueError("the roster does not have this recovery key")
        yield Admin(key.identity, roster, nameservers, contacts, links.host.token)
        settle(home, roster, [each for each in contacts if each.id in nameservers.reached])


async def take_over(
    home: Home, admin: Admin, lost: Sequence[str], name: str, keep_until: str | None = None
) -> None:
    """Remove `lost`, and make this machine an administrator.

    If it is no member, it joins as `name`, in the group of the first that was lost.
    """
    identity, roster = home.identity(), admin.roster
    leaving = [admin.removable(each, may_be_gone=True) for each in lost]
    if identity.id in {each.id for each in leaving}:
        raise ValueError("that would remove this machine: run it on the one that takes over")
    staying = {each.name for each in roster.members.values() if each not in leaving}
    if name in staying and identity.id not in roster.members:
        raise ValueError(f"the name {name} is in use: choose another with --name")
    for member in leaving:
        await admin.remove(member.id, keep_until=keep_until)
    if identity.id not in roster.members:
        group = next((each.group for each in leaving if each.group), FIRST_GROUP)
        token = await admin.invite(group, 1, inf, name)
        await admin.nameservers.append([token.sign_join(identity, name, roster.parents)])
    await admin.appoint(identity.id)
