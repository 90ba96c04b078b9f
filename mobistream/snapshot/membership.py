"""Who is in a group, and joining it: getting one stream with every other member.

Perhaps only one of a pair can reach the other, so both dial, and the lower id chooses among the
streams. A member that has all of its streams sends `Ready` on each, and has joined once it has
received `Ready` on each. Until a member has sent it, that member may leave and come back.
"""

import asyncio
import secrets
from collections.abc import Iterable

from mobistream import log
from mobistream.endpoint import Endpoint
from mobistream.errors import PeerRefused, PeerUnreachable
from mobistream.ids import Contact, short
from mobistream.protocol.codec import ProtocolError, printable
from mobistream.protocol.mux_frames import check_service
from mobistream.protocol.reasons import Reason
from mobistream.server import Server
from mobistream.snapshot.channel import StreamChannel
from mobistream.snapshot.frames import MAX_MEMBERS, Chosen, Fault, Join, Ready

REDIAL_AFTER = 0.5


class GroupError(ConnectionError):
    """A failure caused by the member whose id is `member`."""

    def __init__(self, message: str, member: str) -> None:
        super().__init__(message)
        self.member = member

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (str(self), self.member)


class Membership:
    """A group's name and its fixed list of members."""

    def __init__(self, endpoint: Endpoint, name: str, members: Iterable[str]) -> None:
        if isinstance(members, str | bytes):
            raise TypeError("members takes a collection of peers such as ['robot'], not a string")
        self.name = check_service(name)
        self._config = endpoint.config
        contacts = dict.fromkeys(map(self._config.contact, map(_text, members)))
        self.others = [contact for contact in contacts if contact.id != endpoint.id]
        self.ids = tuple(sorted({endpoint.id, *(contact.id for contact in contacts)}))
        if len(self.ids) > MAX_MEMBERS:
            raise ValueError(f"a group has at most {MAX_MEMBERS} members, not {len(self.ids)}")

    def id_of(self, peer: str) -> str:
        if (id := self._config.contact(_text(peer)).id) not in self.ids:
            raise ValueError(f"{self._describe(id)} is no member of the group {self.name!r}")
        return id

    def error(self, fault: Fault) -> GroupError:
        who = self._describe(fault.member)
        return GroupError(f"group {self.name!r}: {who} {fault.cause}", fault.member)

    def _describe(self, id: str) -> str:
        name = self._config.name_of(id)
        return id if name == short(id) else f"{name} ({id})"


def _text(peer: object) -> str:
    if not isinstance(peer, str):
        raise TypeError(f"a member is a nickname, an id or ID@HOST, not {type(peer).__name__}")
    return peer


class _Candidate(StreamChannel):
    """A stream that may become the channel to a member."""

    nonce: bytes | None = None
    sent_ready = received_ready = False


class Joiner:
    def __init__(self, endpoint: Endpoint, membership: Membership) -> None:
        self._endpoint = endpoint
        self._settings = endpoint.settings
        self._membership = membership
        self._join = Join(membership.ids, secrets.token_bytes(16))
        self._server: Server | None = None
        self._candidates: dict[_Candidate, None] = {}
        self._chosen: dict[str, _Candidate] = {}
        self._fault: Fault | None = None
        self._done = asyncio.Event()

    async def enter(self) -> list[StreamChannel]:
        """Return a channel to each other member, with reading paused."""
        endpoint, membership = self._endpoint, self._membership
        nameservers = endpoint.config.nameservers
        findable = [each for each in membership.others if nameservers or each != Contact(each.id)]
        self._check_findable({contact.id for contact in findable})
        self._server = await endpoint.create_server(
            self._new_candidate, membership.name, allow=membership.ids
        )
        try:
            await self._dial_all(findable)
            if self._fault:
                await self._announce(self._fault)
                raise membership.error(self._fault)
        except BaseException:
            self.close()
            raise
        for channel in self._chosen.values():
            del self._candidates[channel]
        self._abort_candidates()
        return list(self._chosen.values())

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._abort_candidates()

    def _check_findable(self, findable: set[str]) -> None:
        listens = self._endpoint.port is not None or self._endpoint.lines
        for contact in self._membership.others:
            if contact.id not in findable and not listens:
                cause = "can't be found or dial us: give it as ID@HOST, or add a nameserver"
                raise self._membership.error(Fault(contact.id, cause))

    async def _dial_all(self, contacts: list[Contact]) -> None:
        self._check_ready()
        finishing = asyncio.create_task(self._done.wait())
        tasks = [finishing, *(asyncio.create_task(self._dial(contact)) for contact in contacts)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._done.set()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for task in done:
            task.result()

    async def _dial(self, contact: Contact) -> None:
        name, log_wait = self._membership.name, log.info
        while True:
            try:
                if contact.id not in self._chosen:
                    opening = self._endpoint.create_connection(
                        self._new_candidate, str(contact), name
                    )
                    await (await opening)[1].closed.wait()
            except PeerUnreachable as error:
                log_wait("waiting for a member", group=name, cause=str(error))
                log_wait = log.debug
            except PeerRefused as error:
                if error.reason is Reason.NOT_ALLOWED:
                    cause = f"has other members: it does not list {self._endpoint.id}"
                    self._fail(Fault(contact.id, cause))
                elif error.reason in (Reason.VERSION, Reason.PROTOCOL_ERROR):
                    self._fail(Fault(contact.id, f"can't be joined: {error}"))
            await asyncio.sleep(REDIAL_AFTER)

    async def _announce(self, fault: Fault) -> None:
        """Tell the members that have reached us, which would otherwise wait for ever."""
        channels = list(self._candidates)
        for channel in channels:
            channel.send(fault)
            channel.close()
        await asyncio.gather(*(each.deliver() for each in channels))
        for channel in channels:
            self._candidates.pop(channel, None)

    def _abort_candidates(self) -> None:
        while self._candidates:
            self._candidates.popitem()[0].abort()

    def _fail(self, fault: Fault) -> None:
        if not self._done.is_set():
            self._fault = fault
            self._done.set()

    # Frames from the candidates

    def _new_candidate(self) -> _Candidate:
        return _Candidate(self._on_change, self._settings.linger)

    def _on_change(self, channel: _Candidate) -> None:
        if channel not in self._candidates and not channel.ending:
            self._candidates[channel] = None
            if not self._done.is_set():
                channel.send(self._join)
        while channel.frames and not channel.received_ready:
            if self._done.is_set():
                self._on_late_frame(channel, channel.frames.popleft())
            else:
                self._on_frame(channel, channel.frames.popleft())
        if channel.ending and not channel.received_ready:
            self._candidates.pop(channel, None)
            if self._chosen.get(channel.peer_id) is channel:
                del self._chosen[channel.peer_id]
        self._check_ready()

    def _on_frame(self, channel: _Candidate, frame: object) -> None:
        peer_id, chosen = channel.peer_id, self._chosen.get(channel.peer_id)
        we_choose = self._endpoint.id < peer_id
        match frame:
            case Join(members) if members != self._membership.ids:
                differing = " ".join(map(short, sorted({*members} ^ {*self._membership.ids})))
                cause = f"has other members than {short(self._endpoint.id)}: only one lists"
                self._fail(Fault(peer_id, printable(f"{cause} {differing}")))
            case Join(_, nonce) if channel.nonce is None and peer_id != self._endpoint.id:
                channel.nonce = nonce
                if we_choose and self._choose(channel):
                    channel.send(Chosen())
            case Chosen() if channel.nonce is not None and not we_choose and channel is not chosen:
                self._choose(channel)
            case Ready() if channel is chosen:
                channel.received_ready = True
                channel.pause_reading()
            case Fault(member, cause) if member in self._membership.ids:
                self._fail(Fault(member, printable(cause)))
            case _:
                error = frame if isinstance(frame, ProtocolError) else "an unexpected frame"
                self._fail(Fault(peer_id, f"serves that name, but not as such a group: {error}"))

    def _choose(self, channel: _Candidate) -> bool:
        if earlier := self._chosen.get(channel.peer_id):
            we_choose = self._endpoint.id < channel.peer_id
            if earlier.received_ready or (we_choose and earlier.nonce == channel.nonce):
                channel.abort()
                return False
            earlier.abort()
        self._chosen[channel.peer_id] = channel
        return True

    def _on_late_frame(self, channel: _Candidate, frame: object) -> None:
        """A second `Join` shows that a member has restarted. It gets no answer, and waits."""
        chosen = self._chosen.get(channel.peer_id)
        if not chosen or chosen.ending or chosen in self._candidates:
            return  # in the last case we are still entering, and its last messages may be unread
        if isinstance(frame, Join) and frame.nonce != chosen.nonce:
            chosen.abort("has restarted")

    def _check_ready(self) -> None:
        if len(self._chosen) == len(self._membership.ids) - 1 and not self._done.is_set():
            for channel in self._chosen.values():
                if not channel.sent_ready:
                    channel.sent_ready = True
                    channel.send(Ready())
            if all(channel.received_ready for channel in self._chosen.values()):
                self._done.set()
