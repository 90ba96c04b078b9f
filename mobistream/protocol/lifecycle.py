"""A stream's life, in TCP's states. A link may break in any of them, and changes none.

Each direction ends by itself. Output ends with our end of file and is settled once a checkpoint
covers that; the peer's `stop` does both at once. Input ends with the peer's end of file or our own
`stop`. When both directions are done, or on an abort, the outcome is fixed. TIME_WAIT then repeats
our last word, `closed` or `abort`, on each new link until the peer has said its own.

Patience bounds every state: when it runs out, the peer is GONE.
"""

import enum


class State(enum.Enum):
    OPENING = enum.auto()
    ESTABLISHED = enum.auto()
    FIN_WAIT_1 = enum.auto()
    FIN_WAIT_2 = enum.auto()
    CLOSE_WAIT = enum.auto()
    CLOSING = enum.auto()
    LAST_ACK = enum.auto()
    TIME_WAIT = enum.auto()
    CLOSED = enum.auto()


class Event(enum.Enum):
    ANSWERED = "answered"
    OUTPUT_ENDED = "output ended"
    OUTPUT_SETTLED = "output settled"
    INPUT_ENDED = "input ended"
    ABORTED = "aborted"
    GONE = "peer gone"


_ORDERLY = {
    State.OPENING: {Event.ANSWERED: State.ESTABLISHED},
    State.ESTABLISHED: {Event.OUTPUT_ENDED: State.FIN_WAIT_1, Event.INPUT_ENDED: State.CLOSE_WAIT},
    State.FIN_WAIT_1: {Event.OUTPUT_SETTLED: State.FIN_WAIT_2, Event.INPUT_ENDED: State.CLOSING},
    State.FIN_WAIT_2: {Event.INPUT_ENDED: State.TIME_WAIT},
    State.CLOSE_WAIT: {Event.OUTPUT_ENDED: State.LAST_ACK},
    State.CLOSING: {Event.OUTPUT_SETTLED: State.TIME_WAIT},
    State.LAST_ACK: {Event.OUTPUT_SETTLED: State.TIME_WAIT},
}

TRANSITIONS: dict[State, dict[Event, State]] = {
    **{
        state: {**moves, Event.ABORTED: State.TIME_WAIT, Event.GONE: State.CLOSED}
        for state, moves in _ORDERLY.items()
    },
    State.TIME_WAIT: {Event.GONE: State.CLOSED},
    State.CLOSED: {},
}

OVER = (State.TIME_WAIT, State.CLOSED)


def after(state: State, event: Event) -> State:
    """An event that the table doesn't list is old news, and changes nothing."""
    return TRANSITIONS[state].get(event, state)
