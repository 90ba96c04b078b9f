"""What an endpoint tells `mobistream status`. docs/troubleshooting.md lists the fields."""

import asyncio
import sys
from dataclasses import dataclass

from mobistream.discovery.client import Client
from mobistream.discovery.directory import Directory
from mobistream.ids import short
from mobistream.links.control import Message
from mobistream.links.manager import LinkManager
from mobistream.peers.driver import Driver
from mobistream.protocol.lifecycle import State
from mobistream.protocol.reasons import Reason
from mobistream.streams.services import Services
from mobistream.streams.table import Table

STREAMS_PER_TURN = 200  # of the loop, so that looking at many streams doesn't stall them


@dataclass(frozen=True)
class Status:
    links: LinkManager
    directory: Directory
    services: Services
    table: Table

    async def answer(self, request: Message) -> Message:
        if "end" in request:
            return {"ended": self._end(request["end"])}
        streams = []
        for count, driver in enumerate(list(self.table.drivers.values()), 1):
            if not driver.session.over:
                streams.append(self._stream(driver))
            if count % STREAMS_PER_TURN == 0:
                await asyncio.sleep(0)
        return {
            "command": sys.argv,
            "id": self.services.own_id,
            "addresses": list(map(str, self.links.monitor.address_update.addresses)),
            "services": list(self.services.servers),
            "nameservers": list(map(_nameserver, self.directory.clients)),
            "streams": streams,
        }

    def _end(self, id: str) -> bool:
        drivers = [
            driver
            for driver in self.table.drivers.values()
            if driver.session.terms.stream.hex() == id and not driver.session.over
        ]
        for driver in drivers:
            # Not through the transport: the application did not ask for this, so it gets an error.
            driver.abort(Reason.ABORTED, "ended with `mobistream status --end`")
        return bool(drivers)

    def _stream(self, driver: Driver) -> Message:
        session, peer = driver.session, driver.peer
        stream = self.table.streams.get(driver)
        stats = stream.stats if stream else None
        if session.state is State.OPENING:
            problem = "; ".join(peer.report())
        else:
            problem = "" if session.connected else driver.cause or "silence"
        return {
            "id": session.terms.stream.hex(),
            "peer": peer.id,
            "nickname": None if peer.name == short(peer.id) else peer.name,
            "service": session.terms.service,
            "direction": "out" if session.terms.initiator else "in",
            "state": stream.state.value if stream else "opening",
            "problem": problem or None,
            "path": stats.path if stats else None,
            "local_address": stats.local_address if stats else None,
            "remote_address": stats.remote_address if stats else None,
            "round_trip": stats.round_trip if stats else None,
            "sent": stats.sent if stats else 0,
            "received": stats.received if stats else 0,
            "unacked": stats.unacked if stats else 0,
            "resumes": stats.resumes if stats else 0,
        }


def _nameserver(client: Client) -> Message:
    return {
        "id": client.id,
        "address": client.address,
        "attached": client.attached,
        "problem": None if client.attached else client.problem,
    }
