"""What a change of the roster does to an endpoint's streams."""

from dataclasses import dataclass

from mobistream.config import Config
from mobistream.fleet import entries as e
from mobistream.fleet.roster import Roster
from mobistream.peers.table import Table
from mobistream.protocol.reasons import Reason
from mobistream.stream import Streams


@dataclass(frozen=True)
class Enforcement:
    own_id: str
    roster: Roster
    config: Config
    table: Table
    streams: Streams

    def on_change(self, gained: list[e.Entry]) -> None:
        self.table.check_access()
        named = {entry.change.id for entry in gained if isinstance(entry.change, e.Remove)}
        removed = set(filter(self.roster.was_removed, named))
        nicknamed = map(self.config.nickname, self.config.peers)
        removed -= {peer.id for peer in nicknamed if peer} - {self.own_id}
        for channel in list(self.streams) if removed else ():
            link = channel.driver and channel.driver.link
            # A stolen device would not end our streams to it by itself. And once we are removed,
            # the relay may be gone before it has carried our peer's refusal.
            is_cut_off = self.own_id in removed and (not link or link.outer)
            if channel.state.opener and (channel.peer_id in removed or is_cut_off):
                channel.abort(Reason.NOT_ALLOWED, "that id was removed from the fleet")
