"""Dialling for a single link, by every route that a lasting one would try."""

import asyncio
from collections.abc import Mapping, Sequence

from mobistream.ids import Contact
from mobistream.links.budget import DataBudget
from mobistream.links.dialler import Dialler, Goal
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.routes import Route
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import Codec


async def dial_any(
    links: LinkManager,
    contacts: Sequence[Contact],
    codec: Codec,
    timeout: float,
    budget: DataBudget | None = None,
) -> Link:
    """Give a link to whichever answers first, or raise `ConnectionError` with what was tried."""
    goal = _SingleLink(links, {each.address: each.id for each in contacts if each.address}, codec)
    dialler = Dialler(links, goal, budget=budget)
    dialler.update()
    try:
        await asyncio.wait([goal.link], timeout=timeout)
        if not goal.link.done():
            raise ConnectionError("; ".join(dialler.report()))
        return goal.link.result()
    finally:
        goal.link.cancel()
        dialler.update()


class _SingleLink(Goal):
    def __init__(self, links: LinkManager, ids: Mapping[Address, str], codec: Codec) -> None:
        self.link: asyncio.Future[Link] = asyncio.get_running_loop().create_future()
        self._links, self._ids, self._codec = links, ids, codec

    def routes(self) -> Mapping[Route, float] | None:
        return None if self.link.done() else dict.fromkeys(map(Route, self._ids), 0.0)

    def wants(self, route: Route) -> bool:
        return not self.link.done()

    async def connect(self, route: Route) -> Link:
        return await self._links.dial(route, self._ids[route.named], self._codec)

    def use(self, link: Link, route: Route) -> None:
        self.link.set_result(link)
