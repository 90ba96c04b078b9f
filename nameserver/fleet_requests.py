"""What an admitted link asks about fleets, and the entries that it is owed."""

import time
from collections.abc import Callable

from mobistream.discovery import messages as m
from nameserver.fleets import Fleet, Fleets
from nameserver.limits import Refusal

FleetRequest = m.Follow | m.Describe | m.Append | m.Census


class FleetRequests:
    def __init__(self, id: str, fleets: Fleets, on_news: Callable[[], None]) -> None:
        self.has_news = False
        self._id, self._fleets = id, fleets
        self._on_news: Callable[[], None] | None = on_news  # None once closed
        self._fleet: Fleet | None = None  # that it follows
        self._cursors: tuple[m.Cursor, ...] = ()  # of what it has
        self._restored: set[str] = set()

    def close(self) -> None:
        self._unfollow()
        self._on_news = None

    async def answer(self, request: FleetRequest) -> object | None:
        fleet = self._fleets.get(request.fleet)
        match request:
            case m.Describe():
                await fleet.refresh()  # or an entry could lack a parent from another replica
                return fleet.outline(self._id)
            case m.Append(entry=entry):
                return await fleet.append(entry, self._id, self._restored)
            case m.Census(ids=ids):
                await self._require_member(fleet)
                if not fleet.roster.visible_to(self._id):
                    raise Refusal("this id is contested, until an administrator accepts it")
                return await fleet.sightings.census(ids)
            case m.Follow():
                await self._require_member(fleet)
                await self._follow(fleet, request)
                return None

    def news(self) -> m.Entries:
        assert self._fleet
        news = self._fleet.news(self._id, self._cursors)
        self._cursors, self.has_news = (news.cursor,), news.more
        return news

    async def on_publish(self, publish: m.Publish) -> None:
        follow = publish.follow
        if follow and not self._fleet and (fleet := self._fleets.find(follow.fleet)):
            await self._follow(fleet, follow)
        if self._fleet and self._id in self._fleet.roster.members:
            await self._fleet.sightings.note_publish(self._id, publish)

    def on_receipt(self, receipt: m.Receipt) -> None:
        if self._fleet and self._id in self._fleet.roster.members:
            self._fleet.sightings.note(self._id, time.time(), receipt=receipt)

    def on_release(self, silence: float) -> None:
        if self._fleet and self._id in self._fleet.roster.members:
            self._fleet.sightings.note(self._id, time.time() - silence)

    async def _require_member(self, fleet: Fleet) -> None:
        if not fleet.roster.admits(self._id):
            await fleet.refresh()  # another replica may just have admitted it
        if not fleet.roster.admits(self._id):
            removed = fleet.roster.was_removed(self._id)
            raise Refusal(f"this id {'was removed from' if removed else 'is not in'} the fleet")

    async def _follow(self, fleet: Fleet, follow: m.Follow) -> None:
        if follow.cursor.count > len(fleet.roster.entries):
            await fleet.refresh()  # or one that is just ahead of us would be sent everything
        if self._on_news:
            self._unfollow()
            self._fleet, self._cursors, self.has_news = fleet, follow.cursors, True
            fleet.followers[self._on_change] = None

    def _unfollow(self) -> None:
        if self._fleet:
            self._fleet.followers.pop(self._on_change, None)

    def _on_change(self) -> None:
        assert self._fleet and self._on_news
        if self._fleet.owes(self._id, self._cursors):
            self.has_news = True
            self._on_news()
