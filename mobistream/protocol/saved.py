"""A session, its multiplexer and its streams as plain data, for a later program to carry on with.

Nothing about a link is here: the peer sees a reload as a link that broke. Times are in seconds,
and relative. These fields are a stored format: see `mobistream/saved.py` before you change one.
"""

from dataclasses import dataclass

from mobistream.protocol.codec import Chunks, message
from mobistream.protocol.frames import Checkpoint
from mobistream.protocol.reasons import Loss, Reason


@message
class SavedCancel:
    number: int
    end: int


@message
class SavedSession:
    id: bytes
    initiator: bool
    wrap: int
    patience: float
    heartbeat: float | None
    state: int
    loss: Loss | None
    handshakes: int
    numbered: int
    highest_taken: int
    acked: Checkpoint  # It has true counts, like the positions that follow.
    received: int
    reported: int
    needed: int
    furthest: int
    unfreed: Chunks
    absent_for: float
    close_within: float
    cancelled: tuple[SavedCancel, ...] = ()


@message
class SavedMux:
    next_number: int
    their_highest: int
    waiting: tuple[int, ...]  # The `open` of these streams has yet to be sent.
    unanswered: tuple[int, ...]
    control: bytes  # These frames are yet to be sent.
    partial: bytes  # The next three describe the frame that is being read.
    partial_number: int
    partial_left: int


@dataclass(slots=True)
class FlowCounts:
    """One end of a flow of datagrams, other than those that wait. It is also the live record."""

    max_age: float
    # Our application gave us these. Each was transmitted or dropped, or waits.
    sent: int = 0
    transmitted: int = 0
    dropped_unsent: int = 0
    # The peer has said this of those that were transmitted.
    delivered: int = 0
    dropped_there: int = 0
    # The peer's have arrived, or were lost with a link.
    arrived: int = 0
    lost_in_transit: int = 0
    # Each that has arrived was received by our application or dropped, or waits.
    received: int = 0
    dropped_on_arrival: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0


@message
class SavedStream:
    window_floor: int
    window_size: int
    unsent: Chunks
    unread: Chunks
    early: Chunks
    # The rest are as in `StreamState`.
    id: bytes
    service: str
    opener: bool
    number: int
    accepted: bool
    loss: Loss | None
    written: int
    sent: int
    delivered: int
    credit: int
    first_credit: int
    ending: bool
    said_eof: bool
    heard_stop: bool
    received: int
    consumed: int
    granted: int
    heard_eof: bool
    confirms: bool
    stopped_at: int | None
    said_stop: bool
    flow: FlowCounts | None = None


@message
class SavedEnding:
    """A session that has ended, and what a late link for it is told."""

    peer_id: str
    instance: bytes
    session: bytes
    initiator: bool
    reason: Reason
    stranger: bool = False
