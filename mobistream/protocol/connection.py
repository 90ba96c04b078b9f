"""One end of the whole protocol: a session, and the multiplexer whose frames it carries.

The caller owns the links, the clock and the application. It gives any of these inputs:

    about a stream     open, accept, refuse, changed, sent_datagram
    about the session  revoke, announce, notify, proceed, close, stop_draining, give_up
    from the network   dialled, accepted, received, broke, probe
    from the clock     expire

and then collects the outputs, in this order:

    1. act on `events`, oldest first, and `proceed` after the one that is `awaited`
    2. send `transmit()` on `session.link`, and once the session is CLOSED, close that link
    3. dial while `session.wants_link`
    4. call `expire()` at `deadline`

No input calls anything back, so the caller may give more of them while it acts on an event.
"""

import contextlib
import enum
from collections import deque
from collections.abc import Collection, Mapping
from math import inf
from typing import Generic

from mobistream.protocol import frames as f
from mobistream.protocol import session as s
from mobistream.protocol.addresses import AddressUpdate
from mobistream.protocol.codec import ProtocolError, message
from mobistream.protocol.flows import FlowFrame, Flows
from mobistream.protocol.handshake import LinkT, Parameters
from mobistream.protocol.mux import Mux, Requested
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.saved import SavedMux, SavedSession
from mobistream.protocol.session import Phase
from mobistream.protocol.stream import StreamState
from mobistream.protocol.windows import Window

# A session outlives its last stream by this many seconds.
IDLE_TIMEOUT = 60.0
# It then tries for this long to say `close`, which costs the peer nothing to miss.
CLOSE_TIMEOUT = 30.0
IDLE = Loss(Reason.IDLE, by_peer=False)


@message
class Accepted:
    """The peer has accepted a stream of ours."""

    stream: StreamState


@message
class Returned:
    """Rule 11: no application has seen this stream of ours, so it is to be opened again."""

    stream: StreamState
    loss: Loss


class Use(enum.Enum):
    """The session has got its first stream, or lost its last."""

    BUSY = enum.auto()
    IDLE = enum.auto()


# A `StreamState` is one that the peer or the session has changed. `Phase.CLOSED` comes last.
Event = StreamState | Requested | Accepted | Returned | Use | f.Notice | s.LinkEvent
# Our answer to one of these may bear on the refusal that follows it (rule 11).
Question = f.Query | f.RosterNotice
Revoked = Mapping[StreamState, Loss]


class Connection(Generic[LinkT]):
    """Owns a session and its multiplexer, and makes each decision that involves both.

    The caller may read either, and tells the multiplexer itself of each write.
    """

    def __init__(self, parameters: Parameters, window: Window, now: float) -> None:
        self.parameters = parameters
        self.session: s.Session[LinkT] = s.Session(parameters, window)
        self.mux = Mux(parameters.initiator)
        self.events: deque[Event] = deque()
        self.streams: dict[StreamState, None] = {}
        self.flows: Flows | None = None  # This is made when either end first has a flow.
        # The peer is a stranger unless we started the session, or it has had a stream.
        self.trusted = parameters.initiator
        # While any flush waits, checkpoints are asked for at once.
        self.flushes = 0
        self.heard_at = now
        self._hung_up_at = -inf
        self._idle_at = now + IDLE_TIMEOUT
        # Nothing more is read until this event has been handled.
        self.awaited: Requested | Question | None = None
        self._is_answered = False
        # Each open of ours is marked if news that could change its answer has followed it.
        self._unanswered: dict[StreamState, bool] = {}
        self._address: AddressUpdate | None = None
        self._announced: tuple[LinkT, AddressUpdate] | None = None
        self._strangers_address: AddressUpdate | None = None

    # Streams

    @property
    def takes_streams(self) -> bool:
        """Is the peer's instance known to be there, just now?"""
        session = self.session
        return session.phase in s.PRESENT and not session.loss and self.mux.can_open

    def takes(self, stream: StreamState) -> bool:
        """A flow waits for a handshake, which says whether the peer has datagrams."""
        return self.takes_streams and not (stream.flow and self.session.phase is Phase.RESUMING)

    def open(self, stream: StreamState, now: float) -> None:
        if stream.flow and not {f.DATAGRAMS, f.PACING} <= set(self.parameters.agreed):
            stream.lose(Loss(Reason.VERSION, True, "it has no datagrams: upgrade it to 0.3.0"))
            self.events.append(stream)
            return
        self._unanswered[stream] = False
        self.mux.open(stream)
        self._add(stream, now)

    def accept(self, request: Requested, stream: StreamState, now: float) -> None:
        """None of its bytes are read until `proceed`, so its application can get ready."""
        self._is_answered = True
        self.mux.accept(request, stream)
        self._add(stream, now)

    def refuse(self, request: Requested, loss: Loss, now: float) -> None:
        self._is_answered = True
        if loss.reason is Reason.WRONG_KIND and f.DATAGRAMS not in self.parameters.agreed:
            loss = Loss(Reason.VERSION, False, "that service carries datagrams: upgrade to 0.3.0")
        try:
            self.mux.refuse(request.number, loss, now)
        except ProtocolError as error:
            self._fail(error)

    def sent_datagram(self, stream: StreamState) -> None:
        self._flows().wrote(stream)

    def changed(self, stream: StreamState, now: float) -> None:
        """The application has read from a stream, or ended either of its directions."""
        self.mux.changed(stream)
        if self.mux.news:
            self._advance(now)

    # The session

    def revoke(self, revoked: Revoked, now: float) -> None:
        """Rule 17: a peer that may use none of its streams any more is not even sent a replay."""
        if not revoked:
            return
        may_replay = any(stream.delivered < stream.sent for stream in revoked)
        if may_replay and len(revoked) == len(self.streams):
            self.session.close(next(iter(revoked.values())))
        else:
            for stream, loss in revoked.items():
                stream.lose(loss)
                self.mux.changed(stream)
        self._advance(now)

    def announce(self, address: AddressUpdate) -> None:
        """Tell the peer where we listen, on this link and on each later one."""
        self._address = address
        self._announce()

    def notify(self, notice: f.Notice) -> None:
        """Send it on the current link, if there is one."""
        if not self.session.current_link:
            return
        self.session.notify(notice)
        match notice:
            case f.Dead(instances=(_, *_)) | f.Entries(entries=(_, *_)):
                self._unanswered = dict.fromkeys(self._unanswered, True)

    def proceed(self, now: float) -> None:
        """The caller has had its chance to answer the `awaited` event."""
        if isinstance(self.awaited, Requested) and not self._is_answered:
            self.refuse(self.awaited, Loss(Reason.HANDLER_FAILED, by_peer=False), now)
        self.awaited = None
        self._advance(now)

    def close(self, loss: Loss, now: float) -> None:
        """End the session once the peer has heard all that its streams had to say."""
        session = self.session
        self._take_cancels(now)
        session.write(self.mux.transmit(0))
        if session.current_link or not session.is_settled:
            session.close(loss, drain=True)
        else:
            session.give_up(loss)
        self._advance(now)

    def stop_draining(self, loss: Loss, within: float, now: float) -> None:
        """Rule 19: a `close` that waits behind cancelled bytes overtakes them on a new link.

        That may take until `within` seconds after the peer was last heard. One that has hung up
        since then has probably ended, so it is not waited for.
        """
        session = self.session
        if session.has_cancelled and self._hung_up_at < self.heard_at:
            session.close(loss, by=self.heard_at + within)
            if session.link:
                session.broke(session.link, now)
        else:
            session.give_up(loss)
        self._advance(now)

    def give_up(self, loss: Loss, now: float) -> None:
        """End it without waiting to be heard."""
        self.session.give_up(loss)
        self._advance(now)

    # The network

    def dialled(
        self, link: LinkT, round_trip: float, revoked: Revoked, now: float, *, split: bool = False
    ) -> f.Start | f.Resume:
        """We made a link to the peer's instance. Send this frame on it first."""
        self.revoke(revoked, now)
        greeting = self.session.dialled(link, now, round_trip, split=split)
        self._announce()
        self._advance(now)
        return greeting

    def accepted(
        self,
        link: LinkT,
        greeting: f.Start | f.Resume,
        round_trip: float,
        revoked: Revoked,
        now: float,
    ) -> None:
        """The peer made a link, and named this session in its first frame."""
        self.revoke(revoked, now)
        self.session.accepted(link, greeting, now, round_trip)
        self._advance(now)

    def received(self, link: LinkT, frames: list[f.Frame], now: float) -> None:
        session, self.heard_at = self.session, now
        session.received(link, frames, now)
        if session.loss and session.loss.reason is Reason.PROTOCOL_ERROR:
            # Otherwise the peer could keep its link by never saying `close`.
            session.give_up(session.loss)
        self._advance(now)

    def broke(self, link: LinkT, error: Exception, now: float) -> None:
        if isinstance(error, ConnectionResetError):
            self._hung_up_at = now
        if isinstance(error, ProtocolError):
            self.session.give_up(Loss.of_error(error))
        else:
            self.session.broke(link, now)
        self._advance(now)

    def probe(self, now: float) -> None:
        self.session.probe(now)
        self._advance(now)

    # The clock

    def expire(self, now: float) -> None:
        session = self.session
        if now >= session.deadline:
            session.expire(now)
        self.mux.expire(now, session.round_trip.latest)
        if self.flows:
            self.flows.deadline = inf  # The next `transmit` sets it again.
        if now >= self._idle_at:
            self._idle_at = now + IDLE_TIMEOUT
            if self._is_settled or (session.loss and session.phase in s.LINKED):
                session.close(IDLE, by=now + CLOSE_TIMEOUT)
        self._advance(now)

    # Outputs

    @property
    def deadline(self) -> float:
        if self.session.phase is Phase.CLOSED:
            return inf
        mux, flows_at = self.mux, self.flows.deadline if self.flows else inf
        return min(self.session.deadline, mux.open_at, mux.release_at, self._idle_at, flows_at)

    def transmit(self, now: float, link_room: int) -> list[f.Frame]:
        """Rules 13 and 16: the next frames for the session's link."""
        session, mux = self.session, self.mux
        if self.awaited:
            # A checkpoint could cover bytes that no stream has had yet.
            return []
        if has_cancels := bool(mux.cancels):
            self._take_cancels(now)
        datagrams = flows.transmit(now, link_room) if (flows := self.flows) else []
        room = min(link_room, session.room)
        if room and not session.buffer.unsent and (chunks := mux.transmit(room)):
            session.write(chunks)
        if self.flushes or (flows and flows.needs_checkpoint):
            session.flush()
        if session.checkpoint_is_due:
            only_acknowledgements = not mux.has_output
            mux.acknowledge()
            if room and session.room:
                session.write(mux.transmit(0), lazily=only_acknowledgements)
        if has_cancels or mux.news:
            self._advance(now)
        # The room is doubled so that headers and acknowledgements leave with their data.
        return datagrams + session.transmit(now, 2 * link_room)

    # Reloading

    def save(self, now: float) -> tuple[SavedSession, SavedMux]:
        self._take_cancels(now)
        return self.session.save(now), self.mux.save()

    def restore_streams(self, mux: SavedMux, streams: Collection[StreamState], now: float) -> None:
        """This follows `session.restore`."""
        self.mux.restore(mux, streams, now)
        for stream in streams:
            self._add(stream, now)
        self._unanswered = {stream: False for stream in streams if not stream.accepted}
        self._advance(now)

    def abandon(self, loss: Loss, now: float) -> None:
        """Restoring has failed, so the session has only its `close` to say."""
        self.session.close(loss)
        self._advance(now)

    # From the session to the streams

    def _advance(self, now: float) -> None:
        """Turn what has come in into events, up to the next that needs an answer."""
        session, mux, waiting = self.session, self.mux, self.session.events
        if session.loss and isinstance(self.awaited, Requested):
            # The opener will be told that it failed, so no application may see it.
            with contextlib.suppress(ValueError):
                self.events.remove(self.awaited)
            self.awaited = None
        while (mux.backlog or waiting) and not self.awaited:
            try:
                if mux.backlog:
                    request = mux.next_request(now, session.round_trip.latest)
                    if mux.news:
                        # Streams that have ended give up their places before another asks.
                        self._tell_news(now)
                    if request and not session.loss:
                        self.awaited, self._is_answered = request, False
                        self.events.append(request)
                elif isinstance(event := waiting.popleft(), bytes):
                    mux.receive(event)
                else:
                    self._on_session_event(event, now)
            except ProtocolError as error:
                self._fail(error)
        if session.loss and self.streams and not self.awaited:
            mux.close(session.loss)
        if mux.news:
            self._tell_news(now)
        if not self.streams and session.phase in s.ABSENT and self._is_useless:
            self.give_up(IDLE, now)

    def _on_session_event(
        self, event: s.Cancelled | FlowFrame | f.Notice | s.LinkEvent, now: float
    ) -> None:
        match event:
            case f.Datagram() | f.TimeRequest() | f.TimeReply():
                self._flows().on_frame(event)
                return
            case s.Cancelled(streams):
                self.mux.cancel(streams)
                return
            case AddressUpdate() if not self.trusted:
                self._strangers_address = event
                return
            case f.Query() | f.Summary() | f.Entries() | f.Next():
                self.awaited = event
            case s.Resumed():
                self._announce()
                if self.flows:
                    self.flows.peer.on_new_link()
            case Phase.CLOSED if self.session.loss:
                self.mux.close(self.session.loss)
                self._tell_news(now)
        self.events.append(event)

    def _fail(self, error: ProtocolError) -> None:
        """Nothing that follows a broken rule can be understood."""
        waiting = self.session.events
        about_links = [event for event in waiting if isinstance(event, s.LinkEvent)]
        self.mux.backlog.clear()
        waiting.clear()
        waiting += about_links
        self.session.give_up(Loss.of_error(error))

    def _tell_news(self, now: float) -> None:
        news, self.mux.news = self.mux.news, {}
        for stream in news:
            if stream in self._unanswered and (stream.accepted or stream.loss):
                is_behind_news = self._unanswered.pop(stream)
                if stream.accepted:
                    self.events.append(Accepted(stream))
                    if self.flows:
                        self.flows.wrote(stream)
                elif (loss := stream.loss) and self._may_reopen(stream, loss, is_behind_news):
                    stream.rewind()
                    self._remove(stream, now)
                    self.events.append(Returned(stream, loss))
                    continue
            if stream.over and stream in self.streams:
                self._remove(stream, now)
            self.events.append(stream)

    def _may_reopen(self, stream: StreamState, loss: Loss, is_behind_news: bool) -> bool:
        """Rule 11: no byte, and no end of file, may reach two applications."""
        if loss is not self.session.loss:
            may_pass = is_behind_news and loss.reason in (Reason.BUSY, Reason.NOT_ALLOWED)
            return loss.by_peer and (loss.reason is Reason.NO_SERVICE or may_pass)
        if loss.reason is Reason.IDLE:
            return True
        is_hopeless = loss.reason in (Reason.VERSION, Reason.PROTOCOL_ERROR)
        return not (stream.sent or stream.said_eof or is_hopeless)

    # From the streams to the session

    def _take_cancels(self, now: float) -> None:
        """This must precede each `Mux.transmit`, as it counts from what has been written so far."""
        self.session.cancel(self.mux.cancels, now)
        self.mux.cancels.clear()

    def _announce(self) -> None:
        link, address = self.session.link, self._address
        is_news = (link, address) != self._announced
        if link and address and is_news and self.trusted and not self.session.loss:
            self._announced = link, address
            self.session.notify(address)

    # Having streams, and having none

    def _flows(self) -> Flows:
        self.flows = self.flows or Flows(self.session, self.mux)
        return self.flows

    def _add(self, stream: StreamState, now: float) -> None:
        self.streams[stream] = None
        if stream.flow:
            self._flows().add(stream, stream.flow, now)
        if len(self.streams) > 1:
            return
        self._idle_at = inf
        self.events.append(Use.BUSY)
        if not self.trusted:
            self.trusted = True
            self._announce()
            if self._strangers_address:
                self.events.append(self._strangers_address)

    def _remove(self, stream: StreamState, now: float) -> None:
        del self.streams[stream]
        if stream.flow:
            self._flows().remove(stream, now)
        if not self.streams:
            self._idle_at = now + IDLE_TIMEOUT
            self.events.append(Use.IDLE)

    @property
    def _is_settled(self) -> bool:
        """Does the peer know how each stream has ended?"""
        return self.session.is_settled and not self.mux.has_output

    @property
    def _is_useless(self) -> bool:
        """Without streams, a session is resumed only for their ends, which the peer may lack."""
        return not self.trusted or (self._is_settled and self.session.loss in (None, IDLE))
