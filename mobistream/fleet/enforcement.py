"""What a change of the roster does to an endpoint's streams."""

from dataclasses import dataclass

from mobistream.config import Config
from mobistream.fleet import entries as e
from mobistream.fleet.roster import Roster
from mobistream.peers.table import Table
from mobistream.protocol.reasons import Reason
from mobistream.streams.stream import Streams


@dataclass(frozen=True)
class Enforcement:
    roster: Roster
    config: Config
    table: Table
    streams: Streams

    def on_change(self, gained: list[e.Entry]) -> None:
        changes = [entry.change for entry in gained]
        if any(isinstance(change, e.Remove | e.Revoke) for change in changes):
            self.table.check_access()
        removed = {change.id for change in changes if isinstance(change, e.Remove)}
        removed -= self.roster.members.keys() | {peer.id for peer in self.config.peers.values()}
        # A stolen device would not end our streams to it by itself.
        for channel in list(self.streams) if removed else ():
            if channel.state.opener and channel.peer_id in removed:
                channel.abort(Reason.NOT_ALLOWED, "that id was removed from the fleet")
