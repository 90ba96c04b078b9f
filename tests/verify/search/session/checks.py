"""What must hold of two sessions in every state, and wherever things come to rest."""

from typing import NamedTuple

from mobistream.protocol.frames import Checkpoint
from mobistream.protocol.reasons import Loss
from mobistream.protocol.session import Lifecycle
from tests.verify.search.moves import NAMES, Violation, require
from tests.verify.search.session.links import CURRENT


class App(NamedTuple):
    exists: bool  # the server's starts with the first `start`
    written: int = 0
    needed: int = 0  # the end of the last write that was not lazy
    got: int = 0
    drained: bool = False
    quit: bool = False  # it closed without draining, or its patience ran out


class Facts(NamedTuple):
    state: Lifecycle
    loss: Loss | None
    wants_link: bool
    connected: bool
    answered: bool  # it has had a handshake
    settled: bool
    acked: Checkpoint
    received: int
    borrowed: int
    counters: tuple  # of handshakes: the last number issued, and the highest taken
    timers: list  # those that are set


def check_safety(client, server):
    for name, end, peer in zip(NAMES, (client, server), (server, client), strict=True):
        try:
            _check_positions(end, peer)
            _check_outcome(end, peer)
        except Violation as violation:
            raise Violation(f"the {name} {violation}") from None


def _check_positions(end, peer):
    """That the bytes are the right ones is checked as they are passed on."""
    ours, theirs = end.facts, peer.facts
    require(ours.received <= peer.app.written, "received more than was written")
    require(ours.loss or ours.received == end.app.got, "counts a byte that it never passed on")
    require(ours.acked.sent <= theirs.received, "freed a byte that its peer lacks")
    require(ours.acked.received <= ours.received, "committed a position that it lacks")
    if ours.settled:
        require(end.app.needed <= theirs.received, "is settled, though its peer lacks a byte")
    if ours.acked.id == theirs.acked.id:
        mirrored = Checkpoint(theirs.acked.id, theirs.acked.received, theirs.acked.sent)
        require(ours.acked == mirrored, f"disagrees about checkpoint {ours.acked.id}")


def _check_outcome(end, peer):
    if end.facts.loss and not (end.app.quit or peer.app.quit or end.app.drained):
        require(peer.app.drained, f"lost the session: {end.facts.loss}")
        require(end.app.got == peer.app.written, "hears a draining close before the last byte")


def check_rest(ends, links):
    """Nothing more is bound to happen, so everything must be done."""
    over = any(end.facts.loss for end in ends)
    shared = any(all(port.role == CURRENT and not port.muted for port in link) for link in links)
    for side, name in enumerate(NAMES):
        end, peer, stuck = ends[side], ends[1 - side], f"deadlock: the {name}"
        ours = end.facts
        if not end.app.exists:
            require(peer.app.quit, f"{stuck} never hears of the session")
        elif over:
            require(ours.state is Lifecycle.CLOSED, f"{stuck} stays in {ours.state.name}")
        else:
            require(ours.connected and shared, f"{stuck} has no link to its peer")
            require(end.app.got == peer.app.written, f"{stuck} never gets all the bytes")
            require(ours.settled, f"{stuck} never learns that its bytes arrived")
        kept = 0 if over else end.app.written - ours.acked.sent
        require(ours.borrowed <= kept, f"the {name} never repays its window's growth")
