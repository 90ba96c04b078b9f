"""Judging a finished run: each error needs a cause that this run really gave."""

from math import inf

from mobistream import PeerRefused, PeerUnreachable, Reason
from tests.verify.simulation.nodes import SERVICES


def judge(run):
    for life in run.lives:
        for opening in life.openings:
            _judge_opening(run, opening)
        _judge_leaving(run, life)
    for end in run.ends:
        for at, error in end.errors:
            if not _has_cause(run, end, error.reason, at):
                run.fail(f"{end.name} got {error.reason.name} at {at:.3f} without cause")
        if end.state.accepted:
            run.counts["stream end", _outcome(run, end)] += 1
        elif end.written and not (end.refused or end.life.ending or "abort" in end.did):
            run.fail(f"{end.name} was never accepted, and never heard of it")
        if (share := end.state.window.share).held:
            run.fail(f"{end.life.name} has left, and a peer still holds {share.held} of its budget")
    for ends in run.ends_by_id.values():
        _judge_acceptors(run, [end for end in ends if not end.opening])


def judge_rest(run):
    """Long after the last stream, only the links to the nameserver are left."""
    for node in run.endpoints:
        if len(node.machine.connections) > bool(run.nameserver):
            run.fail(f"{node.life.name} has no streams, and still has a link to a peer")
    run.counts["seeds", "with a rest at the end"] += 1


def is_abandoned(end):
    """Its peer is gone and nobody can tell it so, which leaves it to wait out its patience."""
    run, peer_life = end.run, end.peer_life
    if end.opening or not peer_life:
        return False
    if peer_life.ending:  # a successor that has not been dialled speaks only if it comes back
        return not any(_came_back(end, life) for life in peer_life.node.lives if not life.ending)
    if run.nameserver:  # through which it can ask
        return False
    trouble = _longest_trouble(run, [end.life.node, peer_life.node], end.began_at, run.loop.now)
    return trouble >= end.patience and not (end.peer and not end.peer.state.over)


def _came_back(end, successor):
    """Has it had a session with the instance of `end`, with no fault since?"""
    calm_since = max((ended_at for _, ended_at, _ in end.run.troubles), default=0)
    return any(
        each.life is successor and each.peer_life is end.life and each.state.accepted
        for each in end.run.ends
        if each.began_at > calm_since
    )


def _judge_acceptors(run, ends):
    """An opening may be accepted again only if nothing of it reached the first application."""
    if len(ends) > 1:
        run.counts["opening", "accepted more than once"] += 1
    for end in ends[:-1]:
        heard = end.state.received or end.state.heard_eof
        if heard and any(
            each.state.received or each.state.heard_eof for each in ends if each is not end
        ):
            run.fail(f"{end.name}'s input reached two applications")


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
    lives = [life for life in (end.life, end.peer_life) if life]
    endings = {life.ending for life in lives if _ended_by(life, at)}
    peer_is_gone = end.peer_life and _ended_by(end.peer_life, at)
    nodes = [life.node for life in lives]
    began_at = min(each.began_at for each in ends)
    trouble = _longest_trouble(run, nodes, began_at, at)
    outlasted = _outlasted(run, nodes, began_at, at, end.patience)
    match reason:
        case Reason.ABORTED:
            return any("abort" in each.did for each in ends) or _timed_out(run, end, at)
        case Reason.HANDLER_FAILED:
            cancelled = not end.opening and _ended_by(end.life, at)
            return cancelled or any("raise" in each.did for each in ends)
        case Reason.PEER_CLOSED:
            return bool(end.peer and end.peer.closed and end.delivered < end.written)
        case Reason.SHUTDOWN:
            return bool(endings & {"leave", "exception"})
        case Reason.LINGER:
            stalled = any("stall" in each.did for each in ends)
            linger = min(node.place.settings.linger for node in nodes)
            slow = trouble + run.scenario.queueing >= linger
            return "leave" in endings and (stalled or peer_is_gone or slow)
        case Reason.RESTARTED:
            return peer_is_gone
        case Reason.NOT_ALLOWED:
            server, client = reversed(nodes) if end.opening else nodes
            own = _was_revoked(run, [server], client, [end.stream.service], began_at, at)
            return own or _ended_with_a_revoked_session(run, end, at)
        case Reason.PATIENCE:
            waited = peer_is_gone and at - end.peer_life.ended_at + trouble >= end.patience
            return _timed_out(run, end, at) or outlasted or waited
        case Reason.UNKNOWN_STREAM:
            return outlasted
    return False


def _outlasted(run, nodes, since, until, patience):
    """Patience is the session's, so its outage may have begun before the stream did."""
    return _longest_trouble(run, nodes, since - patience, until) >= patience


def _timed_out(run, end, at):
    """Did the opener of this accepted end give up before it heard our answer?"""
    if end.opening or (end.peer and end.peer.state.accepted):
        return False
    return any(
        isinstance(opening.error, PeerUnreachable) and opening.ended_at <= at
        for opening in end.peer_life.openings
        if end.life.node in opening.targets and opening.service == end.stream.service
    )


def _was_revoked(run, servers, client, services, since, until):
    return any(
        each.node in servers and (client.identity.id, service) in each.revoked
        for each in run.revocations
        for service in services
        if each.began_at <= until and since <= each.ended_at
    )


def _ended_with_a_revoked_session(run, end, at):
    """The peer closed the session, having finished this stream or never heard of it."""
    loss = end.stream.driver and end.stream.driver.session.loss
    spared = end.peer is None or end.peer.state.loss is not end.peer.stream.driver.session.loss
    if not (loss and loss is end.state.loss and loss.by_peer and spared):
        return False
    return _was_revoked(run, [end.peer_life.node], end.life.node, SERVICES, 0, at)


def _judge_opening(run, opening):
    life, error = opening.life, opening.error
    outcome = f"refused: {error.reason}" if isinstance(error, PeerRefused) else "unreachable"
    run.counts["opening", outcome if error else "opened"] += 1
    if error and not _ended_by(life, opening.ended_at) and not _opening_has_cause(run, opening):
        run.fail(f"{life.name} could not open a stream, without cause: {error}")


def _opening_has_cause(run, opening):
    node, error, since, at = opening.life.node, opening.error, opening.began_at, opening.ended_at
    nodes = [node, *opening.targets]
    # Only an opening whose first bytes may have arrived ends with its session.
    end = next((end for end in run.ends if end.opening is opening), None)
    spoke = end and (end.written or end.did)
    if not isinstance(error, PeerRefused):
        timeout = node.place.settings.open_timeout or inf
        slow = _longest_trouble(run, nodes, since, at) + run.scenario.queueing >= timeout
        return slow or (spoke and _has_cause(run, end, Reason.PATIENCE, at))
    if error.reason is Reason.NOT_ALLOWED:
        own = _was_revoked(run, opening.targets, node, [opening.service], since, at)
        return own or (spoke and _ended_with_a_revoked_session(run, end, at))
    if error.reason is Reason.BUSY:
        return any(_was_full(run, target, node, since, at) for target in opening.targets)
    return spoke and _has_cause(run, end, error.reason, at)


def _was_full(run, server, client, since, until):
    held = [
        end
        for end in run.ends
        if end.life.node is server and not end.opening and end.began_at <= until
        if end.stream.peer_id == client.identity.id
        if (end.released_at or inf) >= since
    ]
    return len(held) >= server.place.settings.max_streams_per_peer


def _judge_leaving(run, life):
    if life.ending != "leave":
        return
    error = life.leaving_error
    run.counts["leaving", f"raised {type(error).__name__}" if error else "returned"] += 1
    ends = [end for end in run.ends if end.life is life]
    if isinstance(error, PeerRefused | PeerUnreachable):
        if not any(end.opening and end.opening.error is error and end.written for end in ends):
            run.fail(f"{life.name}'s leaving raised {error!r} without cause")
    elif error and not any(_has_cause(run, end, error.reason, run.loop.now) for end in ends):
        run.fail(f"{life.name}'s leaving raised {error.reason.name} without cause")
    for end in () if error else ends:
        told = end.errors or end.refused or "abort" in end.did
        if end.opening and end.delivered < end.written and not told:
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
