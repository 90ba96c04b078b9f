"""Who is in a group, and getting a channel to each member.

Perhaps only one of a pair can reach the other, so both dial, and the lower id chooses among the
streams. A member that has all of its streams sends `Ready` on each, and has joined once it has
received `Ready` on each. Until a member has sent it, that member may leave and come back.
"""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, cast

from mobistream import log
from mobistream.endpoint import Endpoint
from mobistream.errors import PeerRefused, PeerUnreachable, StreamLost
from mobistream.ids import Contact, short
from mobistream.protocol.codec import Parser, ProtocolError, printable
from mobistream.protocol.mux_frames import check_service
from mobistream.protocol.reasons import Reason
from mobistream.server import Server
from mobistream.snapshot.algorithm import (
    GROUP,
    MAX_MEMBERS,
    Chosen,
    Enter,
    MemberFault,
    Message,
    Ready,
)
from mobistream.stream import Stream
from mobistream.tasks import Tasks

REDIAL_AFTER = 0.5


class GroupError(ConnectionError):
    """A failure caused by the member whose id is `member`."""

    def __init__(self, message: str, member: str) -> None:
        super().__init__(message)
        self.member = member

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (str(self), self.member)


class MemberList:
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

    def error(self, fault: MemberFault) -> GroupError:
        who = self._describe(fault.member)
        return GroupError(f"group {self.name!r}: {who} {fault.cause}", fault.member)

    def _describe(self, id: str) -> str:
        name = self._config.name_of(id)
        return id if name == short(id) else f"{name} ({id})"


def _text(peer: object) -> str:
    if not isinstance(peer, str):
        raise TypeError(f"a member is a nickname, an id or ID@HOST, not {type(peer).__name__}")
    return peer


class Channel:
    """Owns the frames that have come from one member. Without a stream, that member is us.

    It calls `on_change(channel)` when it has frames, has room or ends, but never in `send`.
    """

    def __init__(self, peer_id: str, on_change: Callable[[Any], None]) -> None:
        self.peer_id = peer_id
        self._on_change = on_change
        self.frames: deque[object] = deque()
        self.ending: str | None = None  # This says why the channel ended, after those frames.
        self._room = asyncio.Event()
        self._room.set()

    @property
    def full(self) -> bool:
        return not self._room.is_set()

    async def room(self) -> None:
        """Wait until it is not `full`, or has ended."""
        if not self.ending:
            await self._room.wait()

    def send(self, frame: object) -> None:
        if not self.ending:
            if not self.frames:
                self._notify_soon()
            self.frames.append(frame)

    def close(self) -> None:
        self._end("left")

    def abort(self, ending: str = "left") -> None:
        self.frames.clear()
        self._end(ending)

    def _end(self, ending: str) -> None:
        self.ending = self.ending or ending
        self._room.set()
        self._notify_soon()

    def _notify_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self._on_change, self)


class StreamChannel(Channel, asyncio.Protocol):
    """Owns a stream with another member, which a `Joiner` may or may not choose."""

    def __init__(self, on_change: Callable[[Any], None], linger: float) -> None:
        super().__init__("", on_change)
        self._linger = linger
        self._stream: Stream
        self.transport: asyncio.Transport
        self.closed = asyncio.Event()
        self.dropped_messages = False  # It is set if the peer may lack a `Message` for good.
        # The `Joiner` notes here what the other end has said while entering, and been told.
        self.nonce: bytes | None = None
        self.sent_ready = self.received_ready = False
        self._parser = Parser(GROUP)
        self._written = self._messages_end = 0

    @property
    def unacked(self) -> int:
        return self._stream.stats.unacked

    def send(self, frame: object) -> None:
        if not self.ending:
            data = GROUP.encode([frame])
            self._written += len(data)
            if isinstance(frame, Message):
                self._messages_end = self._written
            self.transport.write(data)

    def close(self) -> None:
        super().close()
        self.transport.close()

    def abort(self, ending: str = "left") -> None:
        super().abort(ending)
        self.dropped_messages = self._written - self.unacked < self._messages_end
        self._stream.abort()

    async def deliver(self) -> None:
        """After `close`, wait for as long as what was sent keeps arriving."""
        while (unacked := self.unacked) and not self.closed.is_set():
            try:
                async with asyncio.timeout(self._linger):
                    await self.closed.wait()
            except TimeoutError:
                if self.unacked == unacked:
                    self.abort()
                    return

    # The stream's protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._stream = transport.get_extra_info("stream")
        self.peer_id = self._stream.peer_id
        self.send(GROUP.hello)
        self._on_change(self)

    def data_received(self, data: bytes) -> None:
        try:
            self.frames += self._parser.feed(data)
        except ProtocolError as error:
            self.frames.append(error)  # The reader of the frames handles it in order.
        self._on_change(self)

    def eof_received(self) -> None:
        self._end("left")

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        if isinstance(exc, StreamLost) and exc.reason is not Reason.PEER_CLOSED:
            self.dropped_messages = exc.acked < self._messages_end
            self._end(f"is gone: {exc}")
        else:
            self._end("left")

    def pause_writing(self) -> None:
        self._room.clear()

    def resume_writing(self) -> None:
        self._room.set()
        self._notify_soon()


class Joiner:
    """Owns the group's service, and each stream until it is chosen and every member is ready.

    After that, changes of the chosen channels go to `on_change`.
    """

    def __init__(
        self, endpoint: Endpoint, membership: MemberList, on_change: Callable[[Channel], None]
    ) -> None:
        self._endpoint = endpoint
        self._membership = membership
        self._on_change = on_change
        self._greeting = Enter(membership.ids, secrets.token_bytes(16))
        self._has_entered = False
        self._server: Server | None = None
        self._candidates: dict[StreamChannel, None] = {}
        self._chosen: dict[str, StreamChannel] = {}
        self._outcome: asyncio.Future[MemberFault | None] = asyncio.Future()

    async def enter(self) -> list[StreamChannel]:
        """Return a channel to each other member, with reading paused."""
        endpoint, membership = self._endpoint, self._membership
        findable = self._findable()
        self._server = await endpoint.create_server(
            self._new_candidate, membership.name, allow=membership.ids
        )
        try:
            async with contextlib.aclosing(Tasks()) as dials:
                self._check_ready()
                for contact in findable:
                    dials.start(self._dial(contact))
                fault = await self._outcome
            if fault:
                await self._announce(fault)
                raise membership.error(fault)
        except BaseException:
            self.close()
            raise
        for channel in self._chosen.values():
            del self._candidates[channel]
        self._abort_candidates()
        self._has_entered = True
        return list(self._chosen.values())

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._abort_candidates()

    def _findable(self) -> list[Contact]:
        """The members that we can dial. Any other must be able to dial us."""
        endpoint, others = self._endpoint, self._membership.others
        can_ask = endpoint.config.nameservers or endpoint.settings.lan
        found = [each for each in others if can_ask or each != Contact(each.id)]
        if endpoint.port is None and not endpoint.lines:
            for contact in others:
                if all(each.id != contact.id for each in found):
                    cause = "can't be found or dial us: give it as ID@HOST, or add a nameserver"
                    raise self._membership.error(MemberFault(contact.id, cause))
        return found

    async def _dial(self, contact: Contact) -> None:
        name, log_wait = self._membership.name, log.info
        while True:
            try:
                if contact.id not in self._chosen:
                    _, channel = await self._endpoint.create_connection(
                        self._new_candidate, str(contact), name
                    )
                    await channel.closed.wait()
            except PeerUnreachable as error:
                log_wait("waiting for a member", group=name, cause=str(error))
                log_wait = log.debug
            except PeerRefused as error:
                if error.reason is Reason.NOT_ALLOWED:
                    cause = f"has other members: it does not list {self._endpoint.id}"
                    self._fail(MemberFault(contact.id, cause))
                elif error.reason in (Reason.VERSION, Reason.PROTOCOL_ERROR, Reason.WRONG_KIND):
                    self._fail(MemberFault(contact.id, f"can't be joined: {error}"))
            except Exception as error:
                if not self._outcome.done():
                    self._outcome.set_exception(error)
            await asyncio.sleep(REDIAL_AFTER)

    async def _announce(self, fault: MemberFault) -> None:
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

    def _fail(self, fault: MemberFault) -> None:
        if not self._outcome.done():
            self._outcome.set_result(fault)

    # Frames from the candidates

    def _new_candidate(self) -> StreamChannel:
        return StreamChannel(self._on_candidate, self._endpoint.settings.linger)

    def _on_candidate(self, channel: StreamChannel) -> None:
        if self._has_entered and self._chosen.get(channel.peer_id) is channel:
            self._on_change(channel)
            return
        if channel not in self._candidates and not channel.ending:
            self._candidates[channel] = None
            if not self._outcome.done():
                channel.send(self._greeting)
        while channel.frames and not channel.received_ready:
            if self._outcome.done():
                self._on_late_frame(channel, channel.frames.popleft())
            else:
                self._on_frame(channel, channel.frames.popleft())
        if channel.ending and not channel.received_ready:
            self._candidates.pop(channel, None)
            if self._chosen.get(channel.peer_id) is channel:
                del self._chosen[channel.peer_id]
        self._check_ready()

    def _on_frame(self, channel: StreamChannel, frame: object) -> None:
        peer_id, chosen = channel.peer_id, self._chosen.get(channel.peer_id)
        we_choose = self._endpoint.id < peer_id
        match frame:
            case Enter(members) if members != self._membership.ids:
                differing = " ".join(map(short, sorted({*members} ^ {*self._membership.ids})))
                cause = f"has other members than {short(self._endpoint.id)}: only one lists"
                self._fail(MemberFault(peer_id, printable(f"{cause} {differing}")))
            case Enter(_, nonce) if channel.nonce is None and peer_id != self._endpoint.id:
                channel.nonce = nonce
                if we_choose and self._choose(channel):
                    channel.send(Chosen())
            case Chosen() if channel.nonce is not None and not we_choose and channel is not chosen:
                self._choose(channel)
            case Ready() if channel is chosen:
                channel.received_ready = True
                channel.transport.pause_reading()
            case MemberFault(member, cause) if member in self._membership.ids:
                self._fail(MemberFault(member, printable(cause)))
            case _:
                error = frame if isinstance(frame, ProtocolError) else "an unexpected frame"
                cause = f"serves that name, but not as such a group: {error}"
                self._fail(MemberFault(peer_id, cause))

    def _choose(self, channel: StreamChannel) -> bool:
        if earlier := self._chosen.get(channel.peer_id):
            we_choose = self._endpoint.id < channel.peer_id
            if earlier.received_ready or (we_choose and earlier.nonce == channel.nonce):
                channel.abort()
                return False
            earlier.abort()
        self._chosen[channel.peer_id] = channel
        return True

    def _on_late_frame(self, channel: StreamChannel, frame: object) -> None:
        """A second `Enter` shows that a member has restarted. It gets no answer, and waits."""
        chosen = self._chosen.get(channel.peer_id)
        # While we are still entering, the chosen channel's last messages may be unread.
        if not (self._has_entered and chosen) or chosen.ending:
            return
        if isinstance(frame, Enter) and frame.nonce != chosen.nonce:
            chosen.abort("has restarted")

    def _check_ready(self) -> None:
        if len(self._chosen) == len(self._membership.ids) - 1 and not self._outcome.done():
            for channel in self._chosen.values():
                if not channel.sent_ready:
                    channel.sent_ready = True
                    channel.send(Ready())
            if all(channel.received_ready for channel in self._chosen.values()):
                self._outcome.set_result(None)
