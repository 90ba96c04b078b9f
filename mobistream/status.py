"""What an endpoint tells `mobistream status`. docs/reference/monitoring.md lists the fields."""

import asyncio
import sys
from dataclasses import asdict, dataclass

from mobistream.bridge.forwarder import BaseForwarder
from mobistream.discovery.client import Client
from mobistream.ids import short
from mobistream.log import redacted
from mobistream.peers.table import Table
from mobistream.protocol.reasons import Reason
from mobistream.server import Services
from mobistream.stream import LiveStream, State
from mobistream.system.control import Message

STREAMS_PER_TURN = 200  # The loop gets a turn after so many, so that looking doesn't stall them.


@dataclass(frozen=True)
class Status:
    """Answers `mobistream status` for one endpoint."""

    table: Table
    services: Services
    forwarders: list[BaseForwarder]

    async def answer(self, request: Message) -> Message:
        if "end" in request:
            return {"ended": self._end(request["end"])}
        table, streams = self.table, []
        for count, stream in enumerate(list(table.streams.values()), 1):
            if stream.core in table.streams:
                streams.append(self._stream(stream))
            if count % STREAMS_PER_TURN == 0:
                await asyncio.sleep(0)
        return {
            "command": redacted(sys.argv),
            "id": table.own_id,
            "addresses": list(map(str, table.ways.links.monitor.address_update.addresses)),
            "services": list(self.services.servers),
            "nameservers": list(map(_nameserver, table.ways.directory.clients)),
            "forwards": list(map(_forward, self.forwarders)),
            "streams": streams,
        }

    def _end(self, id: str) -> bool:
        streams = [stream for stream in self.table.streams.values() if stream.id == id]
        for stream in streams:
            # The application did not ask for this, so the detail makes it an error.
            stream.lose(Reason.ABORTED, "ended with `mobistream status --end`")
        return bool(streams)

    def _stream(self, stream: LiveStream) -> Message:
        state, stats, problem = stream.state, stream.stats, None
        if state is State.OPENING:
            problem = self.table.report(stream)
        elif state is State.RESUMING and stream.driver:
            problem = stream.driver.problem
        return {
            "id": stream.id,
            "peer": stream.peer_id,
            "nickname": None if stream.peer_name == short(stream.peer_id) else stream.peer_name,
            "service": stream.service,
            "direction": "out" if stream.core.opener else "in",
            "state": state.value,
            "problem": problem or None,
            **{name: value for name, value in asdict(stats).items() if name != "checkpoint"},
            "round_trip": None if state is State.OPENING else stats.round_trip,
        }


def _forward(forwarder: BaseForwarder) -> Message:
    return {
        "local": forwarder.address,
        "service": forwarder.service,
        "problem": forwarder.problem,
        "other_users": forwarder.other_users,
        "unknown_users": forwarder.unknown_users,
    }


def _nameserver(client: Client) -> Message:
    link = client.link
    return {
        "id": client.id,
        "address": client.address,
        "attached": client.attached,
        "problem": None if client.attached else client.problem,
        "interface": link and link.interface,
        "proxy": link and link.proxy,
    }
