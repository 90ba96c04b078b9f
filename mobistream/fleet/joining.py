"""Getting a machine into a fleet: as its founder, with a token, or with the recovery key."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence
from math import inf

from mobistream import log
from mobistream.config import Home
from mobistream.discovery.messages import Code
from mobistream.fleet import entries as e
from mobistream.fleet.admin import Admin
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.members import Member, name_with_id
from mobistream.fleet.requests import Nameservers, NotServed, Requests, Unanswered, Unreachable
from mobistream.fleet.storage import StoredRoster, fleet_at
from mobistream.fleet.token import Token
from mobistream.ids import Contact, short
from mobistream.links.budget import DataBudget
from mobistream.links.manager import LinkManager
from mobistream.system.host import Host
from mobistream.tasks import Waiters

FIRST_GROUP = "admins"
RETRY_AFTER = 5.0
BUSY_TIMEOUT = 8.0  # A nameserver that hangs up, as in a rush of joins, is tried this long.


async def create(
    home: Home, links: LinkManager, nameserver: Contact, name: str, group: str
) -> Member:
    """If the nameserver or this machine has the fleet already, the other gets it."""
    identity = home.identity()
    roster = roster_for(home, identity.id)
    async with Requests.open(links, [nameserver], roster.fleet) as requests:
        if not (roster.entries or (await requests.outline()).cursor.count):
            creation = e.Create(identity.id, (), name, group, e.date_now())
            roster.add(Entry.sign(roster.fleet, creation, identity))
        await requests.sync(roster, identity)
    return settle(home, roster, [nameserver])


async def join(
    home: Home,
    links: LinkManager,
    token: Token,
    name: str,
    *,
    rename: bool = False,
    wait: bool = False,
) -> Member:
    """With `rename`, a name that is in use gets the start of our id added.

    With `wait`, it keeps trying until a nameserver has answered. Joining twice does no harm.
    """
    if token.is_recovery_key:
        raise ValueError("that is a recovery key, and no token: see `mobistream fleet recover`")
    identity, roster = home.identity(), roster_for(home, token.fleet, token.recovery_hash)
    if (member := roster.members.get(identity.id)) and member.invitation == token.identity.id:
        return member
    names = [name, name_with_id(name, identity.id)] if rename and not token.name else [name]
    loop, budget = asyncio.get_running_loop(), DataBudget()
    complaints: set[str] = set()
    give_up_at = inf if wait else loop.time() + BUSY_TIMEOUT
    while True:
        try:
            async with Requests.open(links, token.nameservers, token.fleet, budget) as requests:
                await _sign_in(home, requests, token, names)
                await requests.fetch(roster)
                member = settle(home, roster, token.nameservers)
                with contextlib.suppress(OSError):  # We have joined, even if it hears no more.
                    await requests.finish(roster, identity)
                return member
        except (Unreachable, NotServed) as error:
            may_be_busy = isinstance(error, Unanswered)
            if not (wait or may_be_busy) or loop.time() > give_up_at:
                raise
            if str(error) not in complaints:
                complaints.add(str(error))
                log.warning("waiting to join", cause=str(error))
        retry_at = loop.time() + RETRY_AFTER * (1 - links.host.jitter() / 2)
        if await _moves_within(max(retry_at, budget.free_at) - loop.time(), links.host):
            budget = DataBudget()


async def _moves_within(seconds: float, host: Host) -> bool:
    """Wait so long, or until this machine's addresses change."""
    addresses, waiters = host.addresses(), Waiters()
    with contextlib.ExitStack() as stack:
        stack.callback(host.watch(waiters.check, waiters.check))
        return await waiters.within(seconds, lambda: host.addresses() != addresses)


async def _sign_in(home: Home, requests: Requests, token: Token, names: list[str]) -> None:
    parents = (await requests.outline()).parents
    for name in names:
        try:
            await requests.append(token.sign_join(home.identity(), name, parents))
            return
        except Rejected as error:
            if error.code == Code.ALREADY_MEMBER:
                return
            if error.code == Code.UNKNOWN_INVITATION:
                raise NotServed(
                    "the nameserver does not know the invitation: if it has lost the roster, "
                    "try again once a member has reached it"
                ) from None
            if name == names[-1]:
                raise ValueError(f"cannot join: {_explained(error, name)}") from None


def _explained(refusal: Rejected, name: str) -> str:
    cure = "Choose another with --name, or have an administrator"
    if refusal.code == Code.NAME_IN_USE:
        return f"the name {name} is in use. {cure} remove its holder"
    if refusal.code == Code.NAME_RESERVED:
        return (
            f"the name {name} is reserved. {cure} run `mobistream fleet invite GROUP --name {name}`"
        )
    return str(refusal)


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
            raise ConnectionError(
                f"{error}. It takes a nameserver of release 0.3.0 or later: "
                "name one with `mobistream nameserver add`"
            ) from None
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


def roster_for(home: Home, fleet: str, recovery_hash: bytes = b"") -> StoredRoster:
    """The roster that this machine has of that fleet, or else a new one."""
    home.stored_config().usable()  # A broken config must fail before an invitation is used up.
    roster = StoredRoster.load(home.roster_file)
    if roster and roster.fleet == fleet:
        return roster
    if roster and roster.entries:
        raise ValueError(
            f"this machine is in another fleet, that of {short(roster.fleet)}: "
            "run `mobistream fleet leave` first"
        )
    return StoredRoster(fleet, home.roster_file, recovery_hash)


def settle(home: Home, roster: StoredRoster, nameservers: Iterable[Contact]) -> Member:
    """Keep the roster and the nameservers that have made this machine a member."""
    if not (member := roster.members.get(home.identity().id)):
        raise ValueError("the roster that the nameserver sent does not have this machine in it")
    for nameserver in nameservers:
        home.add_nameserver(nameserver)
    (roster.save if fleet_at(home.roster_file) == roster.fleet else roster.create)()
    return member
