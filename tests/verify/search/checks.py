"""What must hold in every state, and wherever things come to rest."""

from string import ascii_lowercase, ascii_uppercase
from typing import NamedTuple

from mobistream.protocol.frames import Checkpoint
from mobistream.protocol.lifecycle import OVER, State
from mobistream.protocol.reasons import Loss, Reason
from tests.verify.search.links import CURRENT

NAMES = "client", "server"
BUDGET = 100


class Violation(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)


def payload(side, start, count):
    """No two bytes are alike, so none can stand in for another."""
    return (ascii_uppercase if side else ascii_lowercase)[start : start + count].encode()


class App(NamedTuple):
    """What an application has done, by its own account."""

    exists: bool  # the server's starts with the first `open`
    written: int = 0
    got: int = 0
    ended: bool = False
    closed: bool = False
    quit: bool = False  # it aborted, or its patience ran out


class Facts(NamedTuple):
    """What the moves and the checks need to know of a session."""

    state: State
    loss: Loss | None
    wants_link: bool
    connected: bool
    acked: Checkpoint
    delivered: int
    received: int
    held: int  # the bytes that were kept for the application
    has_eof: bool
    at_eof: bool
    stopped: bool
    borrowed: int

    @classmethod
    def of(cls, session, app):
        inbox, outbox = session.inbox, session.outbox
        stopped = inbox.stopped_at is not None
        held = inbox.stopped_at if stopped else inbox.received - inbox.ended
        require(held - app.got <= inbox.window.size, "the receive buffer overflowed")
        require(outbox.furthest - outbox.freed <= outbox.window.size + 1, "sent beyond the window")
        largest = max(inbox.window.size, outbox.window.size)
        require(largest <= session.terms.wrap - 2, "a window outgrew wrap")
        return cls(
            session.state,
            session.loss,
            session.wants_link and app.exists,
            session.connected,
            session.checkpoints.acked,
            outbox.delivered,
            inbox.received,
            held,
            inbox.ended,
            inbox.at_eof,
            stopped,
            BUDGET - inbox.window.budget.left,
        )


def check_safety(client, server):
    for name, end, peer in zip(NAMES, (client, server), (server, client), strict=True):
        try:
            _check_input(end, peer)
            _check_output(end, peer)
            _check_outcome(end, peer)
        except Violation as violation:
            raise Violation(f"the {name} {violation}") from None


def _check_input(end, peer):
    """That the bytes are the right ones is checked as they are read."""
    ours = end.facts
    require(ours.received - ours.has_eof <= peer.app.written, "received more than was written")
    if ours.has_eof:
        require(peer.app.ended, "has an end of file that was never written")
        require(ours.received == peer.app.written + 1, "has end of file before the last byte")
    if ours.at_eof and not end.app.closed:
        require(end.app.got == peer.app.written, "reads end of file before the last byte")


def _check_output(end, peer):
    ours, theirs = end.facts, peer.facts
    require(ours.delivered <= theirs.held, "counts a byte as delivered that its peer lacks")
    require(ours.acked.sent <= theirs.received, "freed a position that its peer lacks")
    require(ours.acked.received <= ours.received, "committed a position that it lacks")
    if ours.acked.id == theirs.acked.id:
        mirrored = Checkpoint(theirs.acked.id, theirs.acked.received, theirs.acked.sent)
        require(ours.acked == mirrored, f"disagrees about checkpoint {ours.acked.id}")


def _check_outcome(end, peer):
    ours, theirs = end.facts, peer.facts
    if ours.loss:
        excused = (end.app.quit or peer.app.quit) and ours.loss.reason is not Reason.PROTOCOL_ERROR
        require(excused, f"lost the stream: {ours.loss}")
    elif ours.state in OVER:
        require(ours.has_eof or end.app.closed, "ended in good order without end of file")
        due = theirs.held if theirs.stopped else end.app.written
        require(ours.delivered == due, "ended in good order with the wrong count delivered")


def check_rest(scenario, ends, links):
    """Nothing more is bound to happen, so everything must be done."""
    quit = any(end.app.quit for end in ends)
    ended = all(end.app.ended for end in ends) and "never" not in scenario.reads
    for side, name in enumerate(NAMES):
        end, peer, stuck = ends[side], ends[1 - side], f"deadlock: the {name}"
        ours = end.facts
        if not end.app.exists:
            require(quit, f"{stuck} never hears of the stream")
            continue
        if quit or ended or ours.state in OVER:
            require(ours.state is State.CLOSED, f"{stuck} stays in {ours.state.name}")
            require(not ours.borrowed, f"the {name} never repays its windows' growth")
        else:
            shared = any(all(p.role == CURRENT and not p.muted for p in link) for link in links)
            require(ours.connected and shared, f"{stuck} has no link to its peer")
        # Once end of file has arrived, the reader gets every byte whatever happens later.
        if (ours.has_eof or not quit) and not end.app.closed and scenario.reads[side] != "never":
            require(end.app.got == peer.app.written, f"{stuck} never gets all the bytes")
            require(ours.at_eof == peer.app.ended, f"{stuck} never gets end of file")
            settled = quit or peer.facts.delivered == peer.app.written
            require(settled, f"{stuck}'s peer never learns that its bytes were delivered")
