"""Judging a finished run: each error needs a cause that this run really gave."""

from math import inf

from mobistream import PeerRefused, Reason


def judge(run):
    for node in run.endpoints:
        for life in node.lives:
            for opening in life.openings:
                _judge_opening(run, opening)
            _judge_leaving(run, life)
    for end in run.ends.values():
        for at, error in end.errors:
            if not _has_cause(run, end, error.reason, at):
                run.fail(f"{end.name} got {error.reason.name} at {at:.3f} without cause")
        run.counts["stream end", _outcome(run, end)] += 1


def is_abandoned(end):
    """Its opener is gone and nobody can tell it so, which leaves it to wait out its patience."""
    if end.initiator:
        return False
    if end.peer_life.ending:  # a successor speaks only for a server
        return True
    run, peer = end.run, end.peer
    if run.nameserver:  # through which it can ask
        return False
    trouble = _longest_trouble(run, [end.life.node, end.peer_life.node], end.began_at, run.loop.now)
    return peer is None or (not peer.is_open and trouble >= end.terms.patience)


def _outcome(run, end):
    if end in run.left_waiting:
        return "waiting, within its patience, for an opener that is gone"
    if end.errors:
        return f"lost: {end.errors[0][1].reason}"
    if end.life.killed and not end.got_eof:
        return "died with its program"
    if end.got_eof:
        return "exact"
    if not (end.closed or end.did & {"abort", "raise"} or end.life.ending):
        run.fail(f"{end.name} got neither an end of file nor an error")
    return "closed before the peer's end of file"


def _has_cause(run, end, reason, at):
    ends = [end, end.peer] if end.peer else [end]
    lives = [end.life, end.peer_life]
    endings = {life.ending for life in lives if _ended_by(life, at)}
    peer_is_gone = _ended_by(end.peer_life, at)
    # The opener gave up before it heard our answer, or took another instance's.
    unwanted = not end.initiator and end.peer is None
    nodes = [life.node for life in lives]
    began_at = min(each.began_at for each in ends)
    trouble = _longest_trouble(run, nodes, began_at, at)
    outlasted = trouble >= end.terms.patience
    match reason:
        case Reason.ABORTED:
            return any("abort" in each.did for each in ends)
        case Reason.HANDLER_FAILED:
            cancelled = not end.initiator and _ended_by(end.life, at)
            return cancelled or any("raise" in each.did for each in ends)
        case Reason.PEER_CLOSED:
            return bool(end.peer and end.peer.closed and end.delivered < end.written)
        case Reason.SHUTDOWN:
            return bool(endings & {"leave", "exception"})
        case Reason.LINGER:
            stalled = any("stall" in each.did for each in ends)
            linger = min(node.place.settings.linger for node in nodes)
            return "leave" in endings and (stalled or peer_is_gone or trouble >= linger)
        case Reason.RESTARTED:
            return peer_is_gone
        case Reason.PATIENCE:
            waited = at - began_at >= end.terms.patience
            return unwanted or outlasted or (peer_is_gone and waited)
        case Reason.UNKNOWN_STREAM:
            return unwanted or outlasted
    return False


def _judge_opening(run, opening):
    life, error = opening.life, opening.error
    run.counts["opening", type(error).__name__ if error else "opened"] += 1
    if error is None or _ended_by(life, opening.ended_at):
        return
    nodes = [life.node, opening.target]
    trouble = _longest_trouble(run, nodes, opening.began_at, opening.ended_at)
    if not isinstance(error, PeerRefused):
        timeout = life.node.place.settings.open_timeout
        caused = timeout is not None and trouble >= timeout
    elif error.reason is Reason.SHUTDOWN:
        caused = any(_ended_by(other, opening.ended_at) for other in opening.target.lives)
    else:  # it accepted, we never heard, and it has given up since
        patience = min(node.place.settings.patience for node in nodes)
        unheard = [
            end
            for end in run.ends.values()
            if end.life.node is opening.target and not end.initiator and end.peer is None
        ]
        ended_so = any(_has_cause(run, end, error.reason, opening.ended_at) for end in unheard)
        forgot = error.reason in (Reason.PATIENCE, Reason.UNKNOWN_STREAM)
        caused = (forgot or ended_so) and trouble >= patience
    if not caused:
        run.fail(f"{life.name} could not open a stream, without cause: {error}")


def _judge_leaving(run, life):
    if life.ending != "leave":
        return
    run.counts["leaving", "raised StreamLost" if life.leaving_error else "returned"] += 1
    ends = [end for end in run.ends.values() if end.life is life]
    if life.leaving_error:
        reason = life.leaving_error.reason
        if not any(_has_cause(run, end, reason, run.loop.now) for end in ends):
            run.fail(f"{life.name}'s leaving raised {reason.name} without cause")
        return
    for end in ends:
        if end.initiator and end.delivered < end.written and not end.errors:
            run.fail(f"{end.name} lost {end.written - end.delivered} bytes, and never heard of it")


def _ended_by(life, at):
    return life.ending is not None and life.ended_at <= at


def _longest_trouble(run, nodes, since, until):
    """The longest stretch between two times in which faults may have kept `nodes` apart."""
    handshakes = run.scenario.handshakes  # a fault undoes those that are under way
    spells = sorted(
        (began - handshakes, ended)
        for began, ended, node in run.troubles
        if node in [*nodes, run.nameserver]
    )
    longest, start, reach = min(handshakes, until - since), 0.0, -inf
    for began, ended in spells:
        if began > reach:
            start = began
        reach = max(reach, ended + run.scenario.recovery(ended - start))
        longest = max(longest, min(reach, until) - max(start, since))
    return longest
