"""What a session takes from its multiplexer, and when (rules 13, 16 and 19)."""

from typing import Any

from mobistream.protocol.frames import Frame
from mobistream.protocol.mux import Mux
from mobistream.protocol.session import Session


def pull(session: Session[Any], mux: Mux, now: float, link_room: int, flush: bool) -> list[Frame]:
    """The next frames for the session's link. The multiplexer must have had all that came in."""
    if mux.cancels:
        pull_cancels(session, mux, now)
    room = min(link_room, session.room)
    if room and mux.has_output and not session.has_unsent:
        session.write(mux.transmit(room))
    if flush:
        session.flush()
    if session.checkpoint_is_due:
        only_acknowledgements = not mux.has_output
        mux.acknowledge()
        if room and session.room:
            session.write(mux.transmit(0), lazily=only_acknowledgements)
    # Twice the room, so that headers and acknowledgements leave with their data.
    return session.transmit(now, 2 * link_room)


def pull_cancels(session: Session[Any], mux: Mux, now: float) -> None:
    """This must precede each `Mux.transmit`, as it counts from what has been written so far."""
    session.cancel(mux.cancels, now)
    mux.cancels.clear()
