"""A move as a line of a trace. Handshake numbers show as their ranks, so they can go down."""

from dataclasses import astuple

from mobistream.protocol import frames as f
from tests.verify.search.moves import NAMES
from tests.verify.search.session.links import DROPPED, NEW, Handshake, decode

_PLAIN = {
    "flush": "flushes",
    "drain": "closes once it has drained",
    "close": "closes",
    "dial": "dials",
    "probe": "probes its link",
    "send": "has room on its link",
    "despair": "runs out of patience",
    "miss": "loses a new link unread",
}


def describe(side, action, step):
    if action[0] == "mute":
        return f"a link goes silent (the client's {action[1]}, the server's {action[2]})"
    clauses = [f"the {NAMES[side]} {_deed(action)}"]
    for role, (next_role, sent) in step.effects:
        if sent:
            clauses.append(f"sends {_frames(sent)}")
        met = role != NEW or action[0] == "accept"
        if next_role == DROPPED and met and action != ("lose", role):
            clauses.append(f"drops the {role} link")
    return "; ".join(clauses)


def _deed(action):
    match action:
        case "write", count, lazily:
            return f"writes {count} byte{'s' * (count > 1)}{' lazily' * lazily}"
        case "accept", greeting:
            return f"gets {_frames([greeting])} on a new link"
        case "receive", role, *frames:
            return f"gets {_frames(frames) or 'part of a frame'} on the {role} link"
        case "lose", role:
            return f"loses the {role} link"
        case "expire", timer:
            return f"hears its {timer} timer"
    return _PLAIN[action[0]]


def _frames(encoded):
    return ", ".join(_frame(decode(each)) for each in encoded)


def _frame(frame):
    name = type(frame).__name__
    if isinstance(frame, bytes):
        return repr(frame.decode())
    if isinstance(frame, Handshake):
        at = frame.state
        return f"{name}(number {at.number}, acked {astuple(at.acked)}, received {at.received})"
    if isinstance(frame, f.Request):
        return f"{name}{astuple(frame.checkpoint)}"
    values = ", ".join(str(value) for value in astuple(frame) if value != "")
    return f"{name}({values})" if values else name
