"""The fleets that a daemon keeps: which entries it takes, and what each link may ask and is told.

Members judge every entry themselves. A nameserver only spares them what would be void or contested.
"""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.errors import describe
from mobistream.fleet import entries as e
from mobistream.fleet.entries import Entry, Rejected
from mobistream.fleet.listing import author_of, effect_of
from mobistream.fleet.roster import Roster
from mobistream.fleet.screening import screen
from mobistream.links.link import Link
from mobistream.tasks import Tasks
from nameserver.fleet_state import RosterCopy, Sightings
from nameserver.limits import Refusal
from nameserver.store import RecordTable

REMOVED = "this id was removed from the fleet"
FRAME_ROOM = 64 << 10
# So many frames a second tell of joins. In a rush, each frame tells of several.
JOIN_PUSH_RATE = 2500
PUSHES_A_TURN = 50
POLL_INTERVAL = 0.25
# Sightings are saved often. Those of members that stay online are renewed too, in case we crash.
SAVE_INTERVAL, RENEW_INTERVAL = 2.0, 600.0
# A stranger's link may get so many outlines and refusals of entries.
MAX_FRUITLESS = 32
# Those who give a roster back send many entries that we have, so a stranger waits after each.
REPEAT_PAUSE = 0.002


class KeptFleet:
    """Owns one fleet's roster and sightings, and tells the links that follow it of new entries."""

    def __init__(
        self, id: str, table: RecordTable, tasks: Tasks, on_removal: Callable[[], None]
    ) -> None:
        self.copy = RosterCopy(id, table.store, tasks, self._on_gain, self._on_restore)
        self.sightings = Sightings(id, table)
        self.followers: dict[FleetRequests, None] = {}
        self._store, self._tasks, self._on_removal = table.store, tasks, on_removal
        self._has_joins = asyncio.Event()

    @property
    def roster(self) -> Roster:
        return self.copy.roster

    def start(self) -> None:
        self._tasks.start(self._follow_store())
        self._tasks.start(self._keep_pushing_joins())
        self._tasks.start(self._keep_sightings())

    def news(self, id: str, cursors: Sequence[m.Cursor]) -> m.Entries:
        news = self.roster.entries_for(id, cursors, FRAME_ROOM)
        return m.Entries(news.entries, news.cursor, news.more, int(time.time()))

    def outline(self, id: str) -> m.Outline:
        roster, now = self.roster, int(time.time())
        earlier, is_stranger = roster.earlier_cursors, not roster.admits(id)
        return m.Outline(roster.cursor, roster.parents, b"", earlier, now, is_stranger)

    async def append(self, raw: bytes, sender: str, restored: set[str]) -> m.Appended:
        """`restored` gathers the invitations that the sender's link has given back to us."""
        try:
            entry = Entry.parse(raw)
            if entry not in self.roster:
                await self._append(entry.verify(self.roster.fleet), sender, restored)
        except Rejected as error:
            return m.Appended(self.roster.cursor, str(error), error.code)
        except OSError as error:
            raise Refusal(f"its store is failing: {describe(error)}") from None
        return m.Appended(self.roster.cursor, "")

    async def refresh(self) -> None:
        """Take what other replicas have appended. Nobody waits for a store known to be failing."""
        if not self.copy.problem:
            await self.copy.refresh()

    async def renew_sightings(self) -> None:
        self.sightings.note_online(self.roster.members)
        await self.sightings.save()

    async def _keep_sightings(self) -> None:
        while True:
            for _ in range(int(RENEW_INTERVAL / SAVE_INTERVAL)):
                await asyncio.sleep(SAVE_INTERVAL)
                await self.sightings.save()
            await self.renew_sightings()

    async def _follow_store(self) -> None:
        while self._store.is_shared:
            had_problem = self.copy.problem
            await asyncio.sleep(POLL_INTERVAL)
            await self.copy.refresh()
            # No record was dropped while the roster was in doubt.
            if had_problem and not self.copy.problem:
                self._on_removal()

    async def _keep_pushing_joins(self) -> None:
        """Tell a few followers at a time, so as not to stall the handshakes of the next to join."""
        while await self._has_joins.wait():
            self._has_joins.clear()
            followers = list(self.followers)
            for at in range(0, len(followers), PUSHES_A_TURN):
                self._push(some := followers[at : at + PUSHES_A_TURN])
                await asyncio.sleep(len(some) / JOIN_PUSH_RATE)

    async def _append(self, entry: Entry, sender: str, restored: set[str]) -> None:
        def check(waiting: int) -> None:
            now = 0 if entry.change.signer in restored else time.time()
            screen(self.roster, entry, sender, now, waiting=waiting)

        if await self.copy.append(entry, check):
            if isinstance(entry.change, e.Invite):
                restored.add(entry.change.id)
            log.info("roster changed", fleet=self.roster.fleet, **_describe(entry, self.roster))

    def _on_gain(self, gained: Sequence[Entry]) -> None:
        # An acceptance is no more urgent than its joins, and comes in numbers too.
        if any(entry.is_edit and not isinstance(entry.change, e.AcceptJoins) for entry in gained):
            self._push(self.followers)
        elif gained:
            self._has_joins.set()
        if removed := [each.change.id for each in gained if isinstance(each.change, e.Remove)]:
            self._drop(removed)

    def _on_restore(self) -> None:
        self._push(self.followers)
        self.sightings.save_again()
        self._drop(self.roster.state.members.removals)

    def _push(self, followers: Iterable["FleetRequests"]) -> None:
        for follower in followers:
            if follower in self.followers:
                follower.on_entries(self.roster)

    def _drop(self, ids: Iterable[str]) -> None:
        self.sightings.forget(filter(self.roster.was_removed, ids))
        self._on_removal()


class KeptFleets:
    """The fleets of all the daemon's administrators."""

    def __init__(self, fleets: Iterable[KeptFleet]) -> None:
        self._fleets = {fleet.roster.fleet: fleet for fleet in fleets}

    @property
    def problem(self) -> str | None:
        return next((fleet.copy.problem for fleet in self if fleet.copy.problem), None)

    def __iter__(self) -> Iterator[KeptFleet]:
        return iter(self._fleets.values())

    def find(self, id: str) -> KeptFleet | None:
        return self._fleets.get(id)

    def get(self, id: str) -> KeptFleet:
        if id not in self._fleets:
            raise Refusal(f"it does not keep this fleet: start it with --admin {id}")
        # Until the roster is loaded, it would pass for an empty one.
        if not (fleet := self._fleets[id]).copy.is_loaded:
            raise Refusal(f"its store is failing: {fleet.copy.problem}")
        return fleet

    def admits(self, id: str) -> bool:
        return any(fleet.roster.admits(id) for fleet in self)

    def describe(self, id: str) -> str:
        names = (fleet.roster.describe(id) for fleet in self)
        return next((name for name in names if name != id), id)

    async def refresh(self) -> bool:
        """Return whether every roster is now known to be current."""
        for fleet in self:
            await fleet.refresh()
        return not self.problem


class FleetRequests:
    """Answers what one admitted link asks about fleets, and knows which entries it is owed."""

    def __init__(self, id: str, fleets: KeptFleets, on_news: Callable[[], None]) -> None:
        self.has_news = False
        self._id, self._fleets, self._on_news = id, fleets, on_news
        self._followed: KeptFleet | None = None
        self._cursors: tuple[m.Cursor, ...] = ()
        self._restored: set[str] = set()

    def unfollow(self) -> None:
        if self._followed:
            self._followed.followers.pop(self, None)

    async def answer(self, request: m.Follow | m.Describe | m.Append | m.Census) -> object | None:
        fleet = self._fleets.get(request.fleet)
        match request:
            case m.Describe():
                # An entry that is built on this outline needs other replicas' entries as parents.
                await fleet.refresh()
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
        assert self._followed
        news = self._followed.news(self._id, self._cursors)
        self._cursors, self.has_news = (news.cursor,), news.more
        return news

    def on_entries(self, roster: Roster) -> None:
        if roster.shared_with(*self._cursors) < roster.visible_to(self._id):
            self.has_news = True
            self._on_news()

    async def on_publish(self, publish: m.Publish) -> None:
        follow = publish.follow
        if follow and not self._followed and (fleet := self._fleets.find(follow.fleet)):
            await self._follow(fleet, follow)
        if self._followed and self._id in self._followed.roster.members:
            self._followed.sightings.note_publish(self._id, publish)

    def note_seen(self, ago: float = 0.0, receipt: m.RosterReceipt | None = None) -> None:
        if self._followed and self._id in self._followed.roster.members:
            sighting = m.Sighting(int(time.time() - ago), (), "", receipt)
            self._followed.sightings.note(self._id, sighting)

    async def _require_member(self, fleet: KeptFleet) -> None:
        # Another replica may just have admitted it.
        if not fleet.roster.admits(self._id):
            await fleet.refresh()
        if not fleet.roster.admits(self._id):
            removed = fleet.roster.was_removed(self._id)
            raise Refusal(REMOVED if removed else "this id is not in the fleet")

    async def _follow(self, fleet: KeptFleet, follow: m.Follow) -> None:
        # Without this, a member that is just ahead of us would be sent everything.
        if follow.cursor.count > len(fleet.roster.entries):
            await fleet.refresh()
        self.unfollow()
        self._followed, self._cursors, self.has_news = fleet, follow.cursors, True
        fleet.followers[self] = None


def is_about_fleet(frame: object) -> bool:
    return isinstance(frame, m.Describe | m.Append) or _follow_in(frame) is not None


async def serve_stranger(link: Link, frame: Any, fleets: KeptFleets) -> Any:
    """Let an id that is not admitted join or give a roster back, and return the next frame."""
    restored: set[str] = set()
    fruitless = 0
    # Another replica may just have admitted it.
    await fleets.refresh()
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


def refuse_follower(link: Link, frame: object, fleets: KeptFleets) -> None:
    """If an id that is not admitted takes itself for a member, raise the reason why it is not."""
    if follow := _follow_in(frame):
        fleet = fleets.get(follow.fleet)
        may_know_more = fleet.roster.shared_with(follow.cursor) < follow.cursor.count
        if not fleet.roster.was_removed(link.peer_id):
            raise Refusal("this id is not in the fleet's roster", wants_roster=may_know_more)
        # If its removal is not in this frame, it gets more when it tries again.
        link.send([fleet.news(link.peer_id, follow.cursors)])
        raise Refusal(REMOVED, wants_roster=may_know_more)


def _follow_in(frame: object) -> m.Follow | None:
    follow = frame.follow if isinstance(frame, m.Publish) else frame
    return follow if isinstance(follow, m.Follow) else None


def _describe(entry: Entry, roster: Roster) -> dict[str, object]:
    change = entry.change
    fields = {each.name: getattr(change, each.name) for each in dataclasses.fields(change)}
    return {
        "change": type(change).__name__.lower(),
        "detail": f"{author_of(entry, roster)} {effect_of(entry, roster)}",
        **{name: value for name, value in fields.items() if not isinstance(value, bytes | tuple)},
    }
