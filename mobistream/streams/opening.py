"""Opening a stream to a peer, and saying why if that fails."""

import asyncio
from collections.abc import Callable

from mobistream.errors import PeerRefused, PeerUnreachable
from mobistream.ids import Contact
from mobistream.peers.candidates import Target
from mobistream.peers.channel import Channel
from mobistream.peers.finder import Network
from mobistream.peers.opener import Opener
from mobistream.peers.table import Table
from mobistream.protocol.addresses import Address, LineAddress
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.stream import StreamState
from mobistream.settings import Settings
from mobistream.stream import Stream, Streams


def check_findable(contact: Contact, name: str, *, has_nameserver: bool) -> None:
    if not (contact.address or contact.line or has_nameserver):
        raise PeerUnreachable(
            f"cannot find {name}: give its address as ID@HOST, or add a nameserver"
        )


class Opening:
    def __init__(
        self, own_id: str, network: Network, table: Table, streams: Streams, settings: Settings
    ) -> None:
        self.on_loss: Callable[[OSError], None] = lambda error: None  # that may go unnoticed
        self._own_id = own_id
        self._network = network
        self._table = table
        self._streams = streams
        self._settings = settings
        self._openers: dict[Channel, Opener] = {}  # until each is answered

    def check_findable(self, contact: Contact, name: str) -> None:
        check_findable(contact, name, has_nameserver=bool(self._network.directory.clients))

    async def open(
        self, contact: Contact, service: str, protocol: asyncio.BaseProtocol, *, wait: bool = True
    ) -> Stream:
        network = self._network
        only_way = not (contact.address or network.directory.clients)
        line = contact.line and await network.lines.open(contact.line, required=only_way)
        peer = self._table.peer(contact.id)
        id, window = network.links.host.token(), peer.window(self._settings.window)
        channel = Channel(StreamState(id, service, True, window), peer.id, peer.name)
        stream = self.request(channel, contact.address, line)
        try:
            if wait and (error := await channel.answer()):
                raise error
        except BaseException:
            channel.abort(Reason.ABORTED)
            raise
        stream.transport.start(lambda: protocol)
        return stream

    def report(self, channel: Channel) -> str:
        """What an unanswered opening has tried, and what happened."""
        if not (driver := channel.driver):
            return self._openers[channel].report()
        if driver.takes_streams:
            return "no answer"
        resumer = self._table.peer(channel.peer_id).resumers.get(driver)
        return (resumer and resumer.report()) or driver.problem

    def target_of(self, channel: Channel) -> Target | None:
        """Where an unanswered stream is being opened to."""
        return opener.target if (opener := self._openers.get(channel)) else None

    def request(
        self, channel: Channel, address: Address | None, line: LineAddress | None
    ) -> Stream:
        """See to the opening of a stream of ours, unless that was settled before a reload."""
        stream = self._streams[channel] = Stream(channel, self.on_loss)
        channel.on_over = self._on_over
        if channel.state.accepted or channel.state.over:
            return stream
        target = Target(channel.peer_id, None, channel.state.service, address, line)
        peer, timeout = self._table.peer(target.id), self._settings.open_timeout
        timer = timeout and channel.loop.call_later(timeout, self._time_out, channel)

        def on_answer() -> None:
            del self._openers[channel]
            if timer:
                timer.cancel()
            if not channel.state.accepted and (loss := channel.state.loss):
                channel.fail(self._error(channel, loss))

        self._openers[channel] = peer.open(target, channel, on_answer)
        return stream

    def _time_out(self, channel: Channel) -> None:
        waited = f"{self._settings.open_timeout:g} s"
        what, tried = _describe(channel), self.report(channel)
        channel.fail(PeerUnreachable(f"could not reach {what} in {waited}: {tried}{channel.doubt}"))
        channel.abort(Reason.PATIENCE)

    def _on_over(self, channel: Channel) -> None:
        self._streams.pop(channel).transport.note_loss()

    def _error(self, channel: Channel, loss: Loss) -> OSError:
        what = _describe(channel)
        if not loss.by_peer and loss.reason in (Reason.PATIENCE, Reason.SHUTDOWN, Reason.LINGER):
            return PeerUnreachable(f"could not reach {what}: {loss}{channel.doubt}")
        if loss.reason is Reason.NOT_ALLOWED and loss.by_peer:
            why = f": {loss.detail}" if loss.detail else ""
            return PeerRefused(f"{what} does not allow our id, {self._own_id}{why}", loss.reason)
        return PeerRefused(f"could not open {what}: {loss}{channel.doubt}", loss.reason)


def _describe(channel: Channel) -> str:
    return f"{channel.state.service!r} on {channel.peer_name}"
