"""What must hold of two multiplexers in every state, and wherever things come to rest."""

from typing import NamedTuple

from mobistream.protocol.reasons import Loss
from tests.verify.search.moves import NAMES, Violation, require


class StreamApp(NamedTuple):
    exists: bool = False  # it has opened the stream, or accepted it
    written: int = 0
    got: int = 0
    ended: bool = False
    stopped: bool = False
    kept: int = 0  # the bytes that had come when it stopped
    aborted: bool = False  # or it refused the stream for good
    knows_over: bool = False
    cancelled: int = 0  # the number under which it did
    had: tuple = ()  # when it heard that its peer had cancelled: the stream, bytes, end of file


class App(NamedTuple):
    streams: tuple
    ended: bool = False  # its pipe


class StreamFacts(NamedTuple):
    accepted: bool
    loss: Loss | None
    over: bool
    delivered: int
    heard_stop: bool
    received: int
    heard_eof: bool
    unread: bool
    stopped_at: int | None
    confirms: bool
    sent: int
    promised: int  # the bytes that it holds, or may yet be sent
    window: int
    borrowed: int
    remembered: bool  # by its multiplexer

    @classmethod
    def of(cls, stream, remembered):
        ended = stream.heard_eof or stream.stopped_at is not None
        unread = stream.received - stream.consumed if stream.unread else 0
        return cls(
            *(getattr(stream, name) for name in cls._fields[:7]),
            bool(stream.unread),
            *(getattr(stream, name) for name in cls._fields[8:11]),
            unread if ended else stream.granted - stream.consumed,
            stream.window.size,
            stream.window.size - stream.window.floor,
            remembered,
        )


class Facts(NamedTuple):
    streams: tuple
    has_output: bool
    unanswered: int
    timers: list  # those that are set


class View(NamedTuple):
    """One end of one stream, and the other."""

    app: StreamApp
    facts: StreamFacts
    peer_app: StreamApp
    peer_facts: StreamFacts
    troubled: bool  # there is cause for a loss
    reads: str


def _check_each(scenario, ends, *checks):
    for side, name in enumerate(NAMES):
        end, peer = ends[side], ends[1 - side]
        for index, plan in enumerate(scenario.plans):
            app, peer_app = end.app.streams[index], peer.app.streams[index]
            troubled = app.aborted or peer_app.aborted or end.app.ended or peer.app.ended
            facts, peer_facts = end.facts.streams[index], peer.facts.streams[index]
            view = View(app, facts, peer_app, peer_facts, troubled, plan.reads[side])
            try:
                for check in checks:
                    check(scenario, *view)
            except Violation as violation:
                raise Violation(f"the {name}'s stream {'AB'[index]} {violation}") from None


def check_safety(scenario, *ends):
    _check_each(scenario, ends, _check_input, _check_output, _check_outcome)


def _check_input(scenario, app, ours, peer_app, theirs, *_):
    """That the bytes are the right ones is checked as they are read."""
    require(ours.received <= peer_app.written, "received more than was written")
    if app.had:
        has = app.exists, ours.received, ours.heard_eof
        require(has == app.had, "takes more after it was cancelled")
    if peer_app.aborted and peer_app.exists and not peer_app.cancelled:
        whole = not app.exists or ours.received == theirs.sent or ours.stopped_at is not None
        require(whole or ours.over, "has bytes to come that are not cancelled")
    if not ours.over:
        room = max(ours.window, scenario.first_credit)
        require(ours.promised <= room, "may have to hold more than its window")
    if ours.heard_eof:
        require(peer_app.ended, "has an end of file that was never written")
        require(ours.received == peer_app.written, "has end of file before the last byte")
    if ours.stopped_at is not None and not app.stopped:
        require(ours.heard_eof, "stopped by itself before end of file")
        require(peer_app.stopped or not ours.confirms, "confirmed for its application")


def _check_output(scenario, app, ours, peer_app, theirs, *_):
    held = peer_app.kept if peer_app.stopped else theirs.received
    require(ours.delivered <= held, "counts a byte as delivered that its peer lacks")
    if ours.heard_stop:
        require(ours.delivered == theirs.stopped_at, "has another count than its peer stopped at")


def _check_outcome(scenario, app, ours, peer_app, theirs, troubled, _):
    require(troubled or not ours.loss, f"is lost: {ours.loss}")
    require(ours.over == app.knows_over, "is over, and its application is not told")
    require(not (ours.over and ours.remembered), "is over, and is not forgotten")
    require(not (ours.over and ours.borrowed), "is over, and keeps its window's growth")
    if ours.over and not ours.loss:
        require(ours.heard_eof or app.stopped, "finished without end of file")
        whole = peer_app.stopped or (app.ended and ours.delivered == app.written)
        require(whole, "finished before its peer had every byte")


def check_rest(scenario, ends):
    """Nothing more is bound to happen, so everything must be done."""
    try:
        _check_each(scenario, ends, _check_done)
        for name, end in zip(NAMES, ends, strict=True):
            require(end.app.ended or not end.facts.unanswered, f"the {name} awaits an answer")
    except Violation as violation:
        raise Violation(f"deadlock: {violation}") from None


def _check_done(scenario, app, ours, peer_app, theirs, troubled, reads):
    if not app.exists:
        require(troubled, "is never heard of")
        return
    require(ours.unread or not ours.borrowed, "never repays its window's growth")
    # Once end of file has arrived, the reader gets every byte whatever happens later.
    if (ours.heard_eof or not troubled) and not app.stopped and reads != "never":
        require(app.got == peer_app.written, "never gets all the bytes")
        require(ours.heard_eof == peer_app.ended, "never gets end of file")
    if troubled:
        require(ours.over, "never ends")
        return
    require(ours.accepted, "is never accepted")
    if peer_app.stopped or theirs.heard_eof:
        require(ours.heard_stop, "never hears stop")
    elif scenario.acknowledges:
        require(ours.delivered == theirs.received, "never ends its flush")
    require(ours.over == (ours.heard_stop and theirs.heard_stop), "never finishes")
