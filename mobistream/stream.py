"""What an application can learn about a stream, and ask of it, beyond reading and writing."""

import enum
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from mobistream.links.routes import Path
from mobistream.peers.channel import Channel
from mobistream.peers.driver import Period
from mobistream.transport import StreamTransport


class State(enum.StrEnum):
    OPENING = "opening"
    CONNECTED = "connected"
    RESUMING = "resuming"
    CLOSED = "closed"
    LOST = "lost"


@dataclass(frozen=True, slots=True)
class Stats:
    sent: int  # bytes written by the application
    unacked: int  # of those, the ones that the peer is not known to hold
    received: int
    resumes: int
    checkpoint: int  # the id of the last acked one: 0, 1 or 2
    round_trip: float  # in seconds
    path: Path | None  # None without a link
    local_address: str | None  # of the link, if it is direct
    remote_address: str | None
    interface: str | None  # that the link takes
    proxy: str | None  # that it passes, as a URL without the login
    standby: str | None  # the interface on which we have a standby link ready


class Stream:
    def __init__(self, channel: Channel, on_loss: Callable[[OSError], None] | None = None) -> None:
        self.peer_id = channel.peer_id
        self.service = channel.state.service
        self.transport = StreamTransport(channel, self, on_loss)
        self._channel = channel

    @property
    def id(self) -> str:
        return self._channel.state.id.hex()

    @property
    def state(self) -> State:
        channel = self._channel
        if channel.lost is None:
            return _state_in(channel.period)
        return State.LOST if channel.lost else State.CLOSED

    @property
    def stats(self) -> Stats:
        self.transport.send_batch()
        channel, state = self._channel, self._channel.state
        session, link = channel.driver and channel.driver.session, channel.link
        standby = channel.driver and channel.driver.standby
        return Stats(
            sent=state.written,
            unacked=channel.undelivered,
            received=state.received,
            resumes=channel.resumes,
            checkpoint=session.checkpoint_id if session else 0,
            round_trip=session.round_trip.smoothed if session else 0.0,
            path=link.path if link else None,
            local_address=str(link.local) if link and link.local else None,
            remote_address=str(link.remote) if link and link.remote else None,
            interface=link.carrier.interface if link else None,
            proxy=link.proxy if link else None,
            standby=standby.carrier.interface if standby else None,
        )

    def changes(self) -> AsyncIterator[State]:
        """The state now, then every change, ending with CLOSED or LOST."""
        return self._changes_from(self._channel.period, over=self._channel.lost is not None)

    async def flush(self) -> None:
        """Return once the peer's process holds all that was written so far."""
        self.transport.send_batch()
        await self._channel.flush()

    def abort(self) -> None:
        """End the stream now. The peer gets `StreamLost`."""
        self.transport.abort()

    def __repr__(self) -> str:
        return f"<Stream {self.service!r} with {self._channel.peer_name}: {self.state}>"

    async def _changes_from(self, period: Period | None, *, over: bool) -> AsyncIterator[State]:
        while not over:
            yield _state_in(period)
            period = await self._channel.period_after(period)
            over = period is None
        yield self.state


Streams = dict[Channel, Stream]  # an endpoint's, from their opening until they are over


def _state_in(period: Period | None) -> State:
    if period is None:
        return State.OPENING
    return State.CONNECTED if period.connected else State.RESUMING
