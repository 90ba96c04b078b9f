"""Getting a machine into a fleet: as its founder, or with a token."""

import asyncio
import contextlib
from collections.abc import Iterable
from math import inf

from mobistream import log
from mobistream.config import Home
from mobistream.discovery.messages import Code
from mobistream.fleet import entries as e
from mobistream.fleet.entries import Entry
from mobistream.fleet.requests import Denied, Requests, Unanswered, Unreachable
from mobistream.fleet.roster import Member, Refused
from mobistream.fleet.storage import StoredRoster
from mobistream.fleet.token import Token
from mobistream.ids import Contact, short
from mobistream.links.budget import DataBudget
from mobistream.links.host import Host
from mobistream.links.manager import LinkManager
from mobistream.links.tasks import Waiters

RETRY_AFTER = 5.0
BUSY_TIMEOUT = 8.0  # for a nameserver that hangs up, as in a rush of joins


async def create(
    home: Home, links: LinkManager, nameserver: Contact, name: str, group: str
) -> Member:
    """If the nameserver or this machine has the fleet already, the other gets it."""
    identity = home.identity()
    roster = _roster_for(home, identity.id)
    async with Requests.open(links, [nameserver], roster.fleet) as requests:
        if not (roster.entries or (await requests.outline()).cursor.count):
            roster.add(Entry.sign(roster.fleet, e.Create(identity.id, (), name, group), identity))
        await requests.sync(roster)
    return _settle(home, roster, [nameserver])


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
    id, roster = home.identity().id, _roster_for(home, token.fleet)
    if (member := roster.members.get(id)) and member.invitation == token.identity.id:
        return member
    names = [name, f"{name[: e.MAX_NAME - len(short(id)) - 1]}-{short(id)}"] if rename else [name]
    loop, budget = asyncio.get_running_loop(), DataBudget()
    complaints: set[str] = set()
    give_up_at = inf if wait else loop.time() + BUSY_TIMEOUT
    while True:
        try:
            async with Requests.open(links, token.nameservers, token.fleet, budget) as requests:
                await _sign_in(home, requests, token, names)
                await requests.fetch(roster)
            return _settle(home, roster, token.nameservers)
        except (Unreachable, Denied) as error:
            may_be_busy = isinstance(error, Unanswered)
            if not (wait or may_be_busy) or loop.time() > give_up_at:
                raise
            if str(error) not in complaints:
                complaints.add(str(error))
                log.warning("waiting to join", cause=str(error))
        retry_at = loop.time() + RETRY_AFTER * (1 - links.host.jitter() / 2)
        if await _moves_before(max(retry_at, budget.free_at), links.host):
            budget = DataBudget()


async def _moves_before(deadline: float, host: Host) -> bool:
    """Wait until then, or until this machine's addresses change."""
    addresses, waiters = host.addresses(), Waiters()
    with contextlib.ExitStack() as stack, contextlib.suppress(TimeoutError):
        stack.callback(host.watch(waiters.check, waiters.check))
        async with asyncio.timeout_at(deadline):
            await waiters.until(lambda: host.addresses() != addresses)
            return True
    return False


async def _sign_in(home: Home, requests: Requests, token: Token, names: list[str]) -> None:
    identity, invitation = home.identity(), token.identity
    outline = await requests.outline(invitation.id)
    for name in names:
        change = e.Join(invitation.id, outline.parents, identity.id, name, outline.stamp)
        try:
            await requests.append(Entry.sign(token.fleet, change, invitation, identity))
            return
        except Refused as error:
            if error.code == Code.ALREADY_MEMBER:
                return
            if error.code == Code.UNKNOWN_INVITATION:
                raise Denied(
                    "the nameserver does not know the invitation: if it has lost the roster, "
                    "try again once a member has reached it"
                ) from None
            if error.code != Code.NAME_IN_USE and name == names[-1]:
                raise ValueError(f"cannot join: {error}") from None
    raise ValueError(
        f"cannot join: the name {names[-1]} is in use. "
        "Choose another with --name, or have an administrator remove its holder"
    )


def _roster_for(home: Home, fleet: str) -> StoredRoster:
    home.stored_config().usable()  # before an invitation is used up
    roster = StoredRoster.load(home.roster_file)
    if roster and roster.fleet != fleet:
        raise ValueError(
            f"this machine is in another fleet, that of {short(roster.fleet)}: "
            "run `mobistream fleet leave` first"
        )
    return roster or StoredRoster(fleet, home.roster_file)


def _settle(home: Home, roster: StoredRoster, nameservers: Iterable[Contact]) -> Member:
    if not (member := roster.members.get(home.identity().id)):
        raise ValueError("the roster that the nameserver sent does not have this machine in it")
    for nameserver in nameservers:
        home.add_nameserver(nameserver)
    (roster.save if home.roster_file.exists() else roster.create)()
    return member
