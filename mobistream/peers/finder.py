"""Finding a link to a peer: what opening a stream and resuming a session have in common."""

import abc
import asyncio
from dataclasses import dataclass, field

from mobistream import log
from mobistream.discovery.directory import Directory
from mobistream.discovery.messages import Code, Relay
from mobistream.discovery.relay import RelayDenied, splice
from mobistream.links.budget import Budgets, DataBudget
from mobistream.links.dialler import Dialler, Goal
from mobistream.links.fallbacks import head_start
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.monitor import NetworkEvent
from mobistream.links.routes import Route
from mobistream.peers.candidates import Candidates, Target
from mobistream.protocol.addresses import LineAddress
from mobistream.protocol.frames import SESSION
from mobistream.serial.lines import Lines
from mobistream.tasks import Timer

EXPLAIN_AFTER = 1.0  # seconds of waiting, within which most causes pass by themselves


@dataclass(frozen=True)
class Ways:
    """An endpoint's ways to its peers."""

    links: LinkManager
    lines: Lines
    directory: Directory
    budgets_by_target: Budgets = field(default_factory=Budgets)


async def follow(route: Route, peer_id: str, links: LinkManager, lines: Lines) -> Link:
    """A link to the holder of `peer_id`, by any kind of route."""
    if isinstance(route.place, LineAddress):
        return await lines.dial(route.place, peer_id)
    if route.relay and route.instance:
        return await splice(links, route, Relay(peer_id, route.instance))
    return await links.dial(route, peer_id, SESSION)


class Finder(Goal):
    """Owns the search for one target: its candidates, its dialler, and what is logged of a wait.

    A subclass says when links are wanted, and what becomes of them.
    """

    def __init__(
        self,
        target: Target,
        name: str,
        ways: Ways,
        *,
        background: bool = False,
        budget: DataBudget | None = None,
    ) -> None:
        self.target = target
        self.candidates = Candidates(target, ways.lines, ways.directory)
        self.dialler = Dialler(ways.links, self, background=background, budget=budget)
        self.refusal = ""  # the peer's latest, of those that are tried again
        self._name = name
        self._links, self._lines, self._directory = ways.links, ways.lines, ways.directory
        self._explanation = Timer(self._explain)
        self._explained: set[str] = set()  # during this wait
        self._overdue = False  # this wait has lasted for EXPLAIN_AFTER
        self._relay_is_off = False  # as a nameserver has said during this wait
        self._directory.watch(target.id, self._on_records)
        self.candidates.reread()

    def close(self) -> None:
        self._directory.unwatch(self.target.id, self._on_records)
        self._explanation.cancel()
        self.dialler.update()

    def on_network_event(self, event: NetworkEvent) -> None:
        if event is NetworkEvent.CHANGED:
            self.dialler.hurry()
        elif event is NetworkEvent.LINE_ANSWERED:
            self.dialler.update()

    def report(self) -> str:
        """What was tried, and what happened."""
        listings = self._directory.report(self.target.id, self.target.service)
        return "; ".join(
            filter(None, [self.refusal, *self.dialler.report(self._lines.problem), *listings])
        )

    @property
    @abc.abstractmethod
    def is_waiting(self) -> bool: ...

    @property
    def round_trip(self) -> float:
        """To the peer, or 0 if it is not known."""
        return 0.0

    def backup_delay(self) -> float | None:
        """A peer's silence is no reason to use a backup while a nameserver answers without one.

        The exception is a peer that is online and stays out of reach, with no relay to turn to.
        """
        proofs = self._directory.proven_links
        if proofs and all(link.on_backup for link in proofs):
            return 0.0
        if proofs and not (self._overdue and self._relay_is_off):
            return None
        return head_start(self.round_trip)

    async def connect(self, route: Route) -> Link:
        try:
            return await follow(route, self.target.id, self._links, self._lines)
        except RelayDenied as error:
            self._relay_is_off |= error.code == Code.NOT_RELAYING
            raise

    def _on_records(self) -> None:
        if self.is_waiting:
            self._explain_soon()

    def _explain_soon(self) -> None:
        self._explanation.set(asyncio.get_running_loop().time() + EXPLAIN_AFTER)

    def _end_wait(self) -> None:
        self.refusal, self._overdue, self._relay_is_off = "", False, False
        self._explained.clear()

    def _explain(self) -> None:
        """Log, once each, the answers that keep a stream waiting. Mere silence is no news."""
        if not self.is_waiting:
            return
        if not self._overdue:
            self._overdue = True
            self._directory.check()
            self.dialler.update()
        causes = self._directory.report(self.target.id, self.target.service, only_answers=True)
        for cause in filter(None, [self.refusal, *causes]):
            if cause not in self._explained:
                self._explained.add(cause)
                log.warning("waiting for peer", peer=self._name, cause=cause)
