"""Entering a group: getting one stream with every other member.

Perhaps only one of a pair can reach the other, so both dial, and the lower id chooses among the
streams. A member that has all of its streams says `Ready` on each, and has entered once it has
heard that on each. Until a member has said it, it may go away and come again.
"""

import asyncio
import secrets

from mobistream import log
from mobistream.endpoint import Endpoint
from mobistream.errors import PeerRefused, PeerUnreachable
from mobistream.ids import Contact, short
from mobistream.protocol.codec import ProtocolError, printable
from mobistream.protocol.reasons import Reason
from mobistream.snapshot.channel import StreamChannel
from mobistream.snapshot.frames import Chosen, Fault, Join, Ready
from mobistream.snapshot.roster import Roster
from mobistream.streams.server import Server

REDIAL_AFTER = 0.5


class Candidate(StreamChannel):
    entry: bytes | None = None
    said_ready = heard_ready = False


class Lobby:
    def __init__(self, endpoint: Endpoint, roster: Roster) -> None:
        self._endpoint = endpoint
        self._roster = roster
        self._join = Join(roster.ids, secrets.token_bytes(16))
        self._server: Server | None = None
        self._candidates: dict[Candidate, None] = {}
        self._chosen: dict[str, Candidate] = {}
        self._fault: Fault | None = None
        self._settled = asyncio.Event()

    async def enter(self) -> list[StreamChannel]:
        """Give a channel to each of the others, with reading paused."""
        endpoint, roster = self._endpoint, self._roster
        nameservers = endpoint.config.nameservers
        findable = [each for each in roster.others if nameservers or each != Contact(each.id)]
        self._check_findable({contact.id for contact in findable})
        self._server = await endpoint.create_server(self._candidate, roster.name, allow=roster.ids)
        try:
            await self._gather(findable)
            if self._fault:
                await self._explain(self._fault)
                raise roster.error(self._fault)
        except BaseException:
            self.close()
            raise
        for channel in self._chosen.values():
            del self._candidates[channel]
        self._dismiss()
        return list(self._chosen.values())

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._dismiss()

    def _check_findable(self, findable: set[str]) -> None:
        listens = self._endpoint.port is not None or self._endpoint.lines
        for contact in self._roster.others:
            if contact.id not in findable and not listens:
                cause = "can't be found or dial us: give it as ID@HOST, or add a nameserver"
                raise self._roster.error(Fault(contact.id, cause))

    async def _gather(self, contacts: list[Contact]) -> None:
        self._review()
        settling = asyncio.create_task(self._settled.wait())
        tasks = [settling, *(asyncio.create_task(self._dial(contact)) for contact in contacts)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._settled.set()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for task in done:
            task.result()

    async def _dial(self, contact: Contact) -> None:
        name, say = self._roster.name, log.info
        while True:
            try:
                if contact.id not in self._chosen:
                    opening = self._endpoint.create_connection(self._candidate, str(contact), name)
                    await (await opening)[1].over.wait()
            except PeerUnreachable as error:
                say("waiting for a member", group=name, cause=str(error))
                say = log.debug
            except PeerRefused as error:
                if error.reason is Reason.NOT_ALLOWED:
                    cause = f"has other members: it does not list {self._endpoint.id}"
                    self._fail(Fault(contact.id, cause))
                elif error.reason in (Reason.VERSION, Reason.PROTOCOL_ERROR):
                    self._fail(Fault(contact.id, f"can't be joined: {error}"))
            await asyncio.sleep(REDIAL_AFTER)

    async def _explain(self, fault: Fault) -> None:
        """Those that have joined us would otherwise wait for ever."""
        channels = list(self._candidates)
        for channel in channels:
            channel.send(fault)
            channel.close()
        await asyncio.gather(*(each.deliver(self._endpoint.settings.linger) for each in channels))
        for channel in channels:
            self._candidates.pop(channel, None)

    def _dismiss(self) -> None:
        while self._candidates:
            self._candidates.popitem()[0].abort()

    def _fail(self, fault: Fault) -> None:
        if not self._settled.is_set():
            self._fault = fault
            self._settled.set()

    # What the candidates say

    def _candidate(self) -> Candidate:
        return Candidate(self._on_change)

    def _on_change(self, channel: Candidate) -> None:
        if channel not in self._candidates and not channel.ending:
            self._candidates[channel] = None
            if not self._settled.is_set():
                channel.send(self._join)
        while channel.frames and not channel.heard_ready:
            if self._settled.is_set():
                self._take_late(channel, channel.frames.popleft())
            else:
                self._take(channel, channel.frames.popleft())
        if channel.ending and not channel.heard_ready:
            self._candidates.pop(channel, None)
            if self._chosen.get(channel.peer_id) is channel:
                del self._chosen[channel.peer_id]
        self._review()

    def _take(self, channel: Candidate, frame: object) -> None:
        peer_id, chosen = channel.peer_id, self._chosen.get(channel.peer_id)
        we_choose = self._endpoint.id < peer_id
        match frame:
            case Join(members) if members != self._roster.ids:
                differing = " ".join(map(short, sorted({*members} ^ {*self._roster.ids})))
                cause = f"has other members than {short(self._endpoint.id)}: only one lists"
                self._fail(Fault(peer_id, printable(f"{cause} {differing}")))
            case Join(_, entry) if channel.entry is None and peer_id != self._endpoint.id:
                channel.entry = entry
                if we_choose and self._choose(channel):
                    channel.send(Chosen())
            case Chosen() if channel.entry is not None and not we_choose and channel is not chosen:
                self._choose(channel)
            case Ready() if channel is chosen:
                channel.heard_ready = True
                channel.stream.transport.pause_reading()
            case Fault(member, cause) if member in self._roster.ids:
                self._fail(Fault(member, printable(cause)))
            case _:
                error = frame if isinstance(frame, ProtocolError) else "an unexpected frame"
                self._fail(Fault(peer_id, f"serves that name, but not as such a group: {error}"))

    def _choose(self, channel: Candidate) -> bool:
        if earlier := self._chosen.get(channel.peer_id):
            we_choose = self._endpoint.id < channel.peer_id
            if earlier.heard_ready or (we_choose and earlier.entry == channel.entry):
                channel.abort()
                return False
            earlier.abort()
        self._chosen[channel.peer_id] = channel
        return True

    def _take_late(self, channel: Candidate, frame: object) -> None:
        """A member that enters anew has left this group. It gets no answer, and so waits."""
        chosen = self._chosen.get(channel.peer_id)
        if not chosen or chosen.ending or chosen in self._candidates:
            return  # in the last case we are still entering, and its last messages may be unread
        if isinstance(frame, Join) and frame.entry != chosen.entry:
            chosen.abort("has restarted")

    def _review(self) -> None:
        if len(self._chosen) == len(self._roster.ids) - 1 and not self._settled.is_set():
            for channel in self._chosen.values():
                if not channel.said_ready:
                    channel.said_ready = True
                    channel.send(Ready())
            if all(channel.heard_ready for channel in self._chosen.values()):
                self._settled.set()
