"""What an id that is not admitted may do about a fleet: join it, give its roster back, or hear of
its own removal."""

import asyncio
from typing import Any

from mobistream.discovery import messages as m
from mobistream.links.link import Link
from nameserver.fleets import Fleets
from nameserver.limits import Refusal

REMOVED = "this id was removed from the fleet"
MAX_FRUITLESS = 32  # outlines and refused entries, on one link
REPEAT_PAUSE = 0.002  # after an entry that we had, since those who give a roster back send many


def is_about_fleet(frame: object) -> bool:
    return isinstance(frame, m.Describe | m.Append) or _follow_in(frame) is not None


async def serve_stranger(link: Link, frame: Any, fleets: Fleets) -> Any:
    """Answer what anyone may ask, and give the first other frame."""
    restored: set[str] = set()
    fruitless = 0
    await fleets.refresh()  # another replica may just have admitted it
    while not fleets.admits(link.peer_id):
        if isinstance(frame, m.Describe):
            answer: object = fleets.get(frame.fleet).outline(link.peer_id)
            fruitless += 1
        elif isinstance(frame, m.Append):
            fleet = fleets.get(frame.fleet)
            before = fleet.roster.cursor
            answer = await fleet.append(frame.entry, link.peer_id, restored)
            fruitless += bool(answer.refusal)
            await asyncio.sleep(REPEAT_PAUSE if answer.cursor == before else 0)
        else:
            return frame
        if fruitless > MAX_FRUITLESS or not link.room:
            raise Refusal("too many requests from an id that is not in the fleet")
        link.send([answer])
        frame = await link.receive()
    return frame


def deny_member(link: Link, frame: object, fleets: Fleets) -> tuple[str, bool]:
    """For a device that takes itself for a member: the cause, and whether we want its roster."""
    follow = _follow_in(frame)
    assert follow
    fleet = fleets.get(follow.fleet)
    may_know_more = fleet.roster.shared_with(follow.cursor) < follow.cursor.count
    if not fleet.roster.was_removed(link.peer_id):
        return "this id is not in the fleet's roster", may_know_more
    link.send([fleet.news(link.peer_id, follow.cursors)])  # it gets any more when it tries again
    return REMOVED, may_know_more


def _follow_in(frame: object) -> m.Follow | None:
    follow = frame.follow if isinstance(frame, m.Publish) else frame
    return follow if isinstance(follow, m.Follow) else None
