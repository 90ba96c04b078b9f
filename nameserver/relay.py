"""The relay: asking a target's consent, and keeping spliced connections within their limits.

Where the other end is at another replica, a trunk to that replica stands in for it.
"""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.links.link import Link
from mobistream.links.tasks import Tasks
from mobistream.protocol.parameters import milliseconds
from nameserver.accounts import Account, Refusal, deny
from nameserver.call import Call
from nameserver.registry import Registry
from nameserver.store import Replica
from nameserver.trunk import AcceptFor, RelayFor, Trunks

# Our own link to a target goes first, but may be one that it has left behind.
HEAD_START = 0.25


class Relay:
    def __init__(
        self, registry: Registry, tasks: Tasks, trunks: Trunks, allows: Callable[[str], bool]
    ) -> None:
        self._registry = registry
        self._limits = registry.limits
        self._tasks = tasks
        self._trunks = trunks
        self._allows = allows
        self._calls: dict[bytes, Call] = {}  # by ticket

    def request(self, link: Link, caller: str, request: m.Relay) -> None:
        self._check_limits(caller)
        ticket, attachments = self._trunks.new_ticket(), self._registry.attachments
        # A stream's heartbeat is the longer of its ends', and each end's ttl is several of its own.
        ttls = [self._limits.silence, *self._registry.ttls(caller)]
        elsewhere: Sequence[Replica] = ()
        if isinstance(request, RelayFor):
            ttls.append(request.silence_ms / 1000)
        elif self._allows(request.id):
            elsewhere = self._registry.store.holders(request.id, request.instance)
        target = attachments.get(request.id, {}).get(request.instance)
        if here := bool(target and target.invite(m.Incoming(caller, ticket))):
            ttls.append(attachments[request.id][request.instance].ttl)
        elif not elsewhere:
            raise Refusal("the peer is not attached to this nameserver")
        self._calls[ticket] = call = Call(request.id, max(ttls), here + len(elsewhere))
        # Only the caller's count rises, so that nobody can use up a popular target's.
        call.charge(self._join(call, link, caller, request))
        onward = RelayFor(request.id, request.instance, caller, milliseconds(call.silence))
        self._run(ticket, elsewhere, onward, HEAD_START if here else 0.0)

    def accept(self, link: Link, target: str, accept: m.Accept) -> None:
        if call := self._ringing(target, accept.ticket):
            self._join(call, link, target, accept)
        elif not isinstance(accept, AcceptFor) and (issuer := self._trunks.issuer(accept.ticket)):
            self._check_limits(target)
            ticket = self._trunks.new_ticket()
            self._calls[ticket] = call = Call(None, self._limits.silence, 1)
            call.charge(self._join(call, link, target, accept))  # until the caller is known
            self._run(ticket, [issuer], AcceptFor(accept.ticket, target), 0.0)
        else:  # not worth a log line: a direct dial has usually won the race
            deny(link, "nobody is waiting on that ticket")

    def decline(self, id: str, ticket: bytes) -> None:
        if call := self._ringing(id, ticket):
            call.refuse(m.DECLINED)

    def _check_limits(self, id: str) -> None:
        account, limits = self._registry.accounts.by_id.get(id), self._limits
        if account and account.relays >= limits.relays:
            raise Refusal(
                f"this id has {limits.relays} relayed connections, "
                "which is the nameserver's --max-relays-per-id"
            )
        if len(self._calls) >= limits.total_relays:
            raise Refusal(
                f"the relay has {limits.total_relays} connections, "
                "which is the nameserver's --max-relays"
            )

    def _ringing(self, id: str, ticket: bytes) -> Call | None:
        call = self._calls.get(ticket)
        return call if call and call.target == id and not call.settled else None

    def _join(self, call: Call, link: Link, id: str, greeting: object = None) -> Account:
        account = call.accounts[id] = self._registry.accounts.join(id, call)
        call.greetings.append(greeting)
        call.ids.append(id)
        call.add(link, account.relayed_bytes)
        return account

    def _run(
        self, ticket: bytes, replicas: Sequence[Replica], onward: RelayFor | AcceptFor, delay: float
    ) -> None:
        call = self._calls[ticket]
        asking = [self._tasks.start(self._ask(call, each, onward, delay)) for each in replicas]
        self._tasks.start(self._serve(ticket, asking))

    async def _ask(
        self, call: Call, replica: Replica, request: RelayFor | AcceptFor, delay: float
    ) -> None:
        await asyncio.sleep(delay)
        try:
            link, joined = await self._trunks.splice(replica, request)
        except Refusal as refusal:
            if not call.settled:
                call.refuse(str(refusal))
            return
        if call.settled:
            link.drop()
        elif not self._allows(joined.id):
            link.drop()
            call.refuse("the peer is not admitted")
        else:
            call.silence = max(call.silence, joined.silence_ms / 1000)
            account = self._join(call, link, joined.id)
            if isinstance(request, AcceptFor):
                call.charge(account)

    async def _serve(self, ticket: bytes, asking: list["asyncio.Task[None]"]) -> None:
        call = self._calls[ticket]
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._limits.answer_timeout):
                    await call.until(lambda: call.settled)
            for task in asking:
                task.cancel()
            if len(call.ends) == 2:
                log.debug("relaying", peer=call.ids[0], target=call.ids[1])
                call.announce()
                await call.carry(call.silence)
            else:
                deny(call.ends[0].link, call.refusal)
        except asyncio.CancelledError:
            call.cut()  # the daemon closes only the links that it accepted
            raise
        finally:
            del self._calls[ticket]
            call.charge(None)
            for account in call.accounts.values():
                self._registry.accounts.leave(account, call)
            call.ends.clear()  # or the bytes that they hold would wait for the cycle collector
