"""A move as a line of a trace. Streams are A and B, and a frame shows its stream's number."""

from dataclasses import astuple

from mobistream.protocol import mux_frames as m
from tests.verify.search.moves import NAMES
from tests.verify.search.mux.end import decode

_PLAIN = {"send": "has room", "acknowledge": "acknowledges", "end": "loses its session"}
_ON_A_STREAM = {
    "open": "opens",
    "write_eof": "writes end of file on",
    "stop": "stops reading",
    "close": "closes",
    "abort": "aborts",
}


def describe(side, action, step):
    sends = f"; sends {_frames(step.effects)}" if step.effects else ""
    return f"the {NAMES[side]} {_deed(action)}{sends}"


def _deed(action):
    match action:
        case "receive", refusal, *frames:
            return f"gets {_frames(frames)}" + (f" and refuses as {refusal}" if refusal else "")
        case "expire", timer:
            return f"hears its {timer} timer"
        case "write", index, count:
            return f"writes {count} byte{'s' * (count > 1)} on {'AB'[index]}"
        case "read", index, pace:
            return f"reads {'AB'[index]} at a {pace} pace"
        case "stop", index, taken:
            return f"confirms {taken} of the bytes on {'AB'[index]}"
        case "cancel", index, _:
            return f"hears that {'AB'[index]} is cancelled"
        case deed, index:
            return f"{_ON_A_STREAM[deed]} {'AB'[index]}"
    return _PLAIN[action[0]]


def _frames(encoded):
    return ", ".join(f"{number}:{_frame(frame)}" for number, frame in map(decode, encoded))


def _frame(frame):
    if isinstance(frame, bytes):
        return repr(frame.decode())
    if isinstance(frame, m.Open):
        return f"Open({'AB'[frame.id[0]]}, {frame.credit})"
    values = ", ".join(str(value) for value in astuple(frame) if value != "")
    return f"{type(frame).__name__}({values})" if values else type(frame).__name__
