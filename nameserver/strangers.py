"""What an id that is not admitted may do about a fleet: join it, give its roster back, or hear of
its own removal."""

from typing import Any

from mobistream.discovery import messages as m
from mobistream.links.link import Link
from nameserver.fleets import Fleets
from nameserver.limits import Refusal

REMOVED = "this id was removed from the fleet"
MAX_REFUSED = 16  # entries on one link


def is_about_fleet(frame: object) -> bool:
    return isinstance(frame, m.Describe | m.Append) or _follow_in(frame) is not None


async def serve_stranger(link: Link, frame: Any, fleets: Fleets) -> Any:
    """Answer what anyone may ask, and give the first other frame."""
    restored: set[str] = set()
    refused = 0
    await fleets.refresh()  # another replica may just have admitted it
    while not fleets.admits(link.peer_id):
        if isinstance(frame, m.Describe):
            answer: object = fleets.get(frame.fleet).outline()
        elif isinstance(frame, m.Append):
            answer = await fleets.get(frame.fleet).append(frame.entry, link.peer_id, restored)
            refused += bool(answer.refusal)
        else:
            return frame
        if refused > MAX_REFUSED or not link.room:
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
    link.send([fleet.news(link.peer_id, follow.cursor)])  # it gets any more when it tries again
    return REMOVED, may_know_more


def _follow_in(frame: object) -> m.Follow | None:
    follow = frame.follow if isinstance(frame, m.Publish) else frame
    return follow if isinstance(follow, m.Follow) else None
