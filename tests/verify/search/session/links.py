"""The links, as a sorted tuple. They have no names: each is known by its role at either end.

Frames travel encoded, and data one byte to a frame, since a link can break between any two.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from mobistream.protocol import frames as f
from mobistream.protocol.codec import Chunk, Parser

CURRENT, DIALLED = "current", "dialled"  # as the session has it
NEW = "new"  # being given to the session
WAITING = "waiting"  # for its first frame to be read
DROPPED, REFUSED = "dropped", "refused"
SHUT = (DROPPED, REFUSED)

Handshake = f.Start | f.Resume | f.ResumeOk


class Port(NamedTuple):
    """One end of a link. A link is the client's port and the server's."""

    role: str
    arriving: tuple[bytes, ...] = ()
    muted: bool = False  # nothing will arrive, not even news of a reset


def joined(side, ours, theirs):
    return (theirs, ours) if side else (ours, theirs)


def with_link(links, index, link):
    return (*links[:index], link, *links[index + 1 :])


def tidy(links):
    return tuple(sorted(link for link in links if any(port.role not in SHUT for port in link)))


@cache
def carry(links, side, effects):
    """Apply what one end did: for each role, the link's next role and the frames sent on it."""
    effects, after = dict(effects), []
    for link in links:
        ours, theirs = link[side], link[1 - side]
        role, sent = effects.get(ours.role, (ours.role, ()))
        if theirs.role not in SHUT and not theirs.muted:
            theirs = theirs._replace(arriving=theirs.arriving + sent)
        after.append(joined(side, Port(role) if role in SHUT else ours._replace(role=role), theirs))
    return tidy(after)


def mute(links, index):
    ports = (Port(DROPPED if p.role == WAITING else p.role, muted=True) for p in links[index])
    return tidy(with_link(links, index, tuple(ports)))


def encode(frames):
    pieces = []
    for frame in frames:
        pieces += [bytes([byte]) for byte in frame] if isinstance(frame, Chunk) else [frame]
    return tuple(map(_encode, pieces))


@cache
def _encode(frame):
    return f.SESSION.encode([frame])


@cache
def decode(encoded):
    return Parser(f.SESSION).feed(f.SESSION.encode([f.SESSION.hello]) + encoded)[0]


@cache
def renumber(links, *counters):
    """Replace handshake numbers by their ranks. They are only ever compared, so nothing is lost,
    and dialling for ever shows as a cycle. `counters` is each end's (numbered, highest taken)."""
    ranks = []  # of the numbers that each end has issued
    for side in (0, 1):
        flying = (_number(frame) for link in links for frame in link[1 - side].arriving)
        numbers = sorted({0, counters[side][0], counters[1 - side][1], *flying})
        ranks.append({number: rank for rank, number in enumerate(numbers)})
    links = tidy(
        tuple(
            port._replace(arriving=tuple(_ranked(each, ranks[1 - side]) for each in port.arriving))
            for side, port in enumerate(link)
        )
        for link in links
    )
    return links, *(
        (ranks[s][ours], ranks[1 - s][taken]) for s, (ours, taken) in enumerate(counters)
    )


@cache
def _number(encoded):
    frame = decode(encoded)
    return frame.state.number if isinstance(frame, Handshake) else 0


def _ranked(encoded, ranks):
    number = _number(encoded)
    if ranks[number] == number:
        return encoded
    frame = decode(encoded)
    return _encode(replace(frame, state=replace(frame.state, number=ranks[number])))
