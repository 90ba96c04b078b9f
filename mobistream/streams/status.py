"""What an endpoint tells `mobistream status`. docs/reference/monitoring.md lists the fields."""

import asyncio
import sys
from dataclasses import dataclass

from mobistream.bridge.forwarder import Forwarder
from mobistream.discovery.client import Client
from mobistream.discovery.directory import Directory
from mobistream.ids import short
from mobistream.links.manager import LinkManager
from mobistream.peers.channel import Channel
from mobistream.protocol.reasons import Reason
from mobistream.redaction import redacted
from mobistream.server import Services
from mobistream.stream import State, Stream, Streams
from mobistream.streams.opening import Opening
from mobistream.system.control import Message

STREAMS_PER_TURN = 200  # of the loop, so that looking at many streams doesn't stall them


@dataclass(frozen=True)
class Status:
    links: LinkManager
    directory: Directory
    services: Services
    streams: Streams
    opening: Opening
    forwarders: list[Forwarder]

    async def answer(self, request: Message) -> Message:
        if "end" in request:
            return {"ended": self._end(request["end"])}
        streams = []
        for count, (channel, stream) in enumerate(list(self.streams.items()), 1):
            if channel in self.streams:
                streams.append(self._stream(channel, stream))
            if count % STREAMS_PER_TURN == 0:
                await asyncio.sleep(0)
        return {
            "command": redacted(sys.argv),
            "id": self.services.own_id,
            "addresses": list(map(str, self.links.monitor.address_update.addresses)),
            "services": list(self.services.servers),
            "nameservers": list(map(_nameserver, self.directory.clients)),
            "forwards": list(map(_forward, self.forwarders)),
            "streams": streams,
        }

    def _end(self, id: str) -> bool:
        channels = [channel for channel, stream in self.streams.items() if stream.id == id]
        for channel in channels:
            # Not through the transport: the application did not ask for this, so it gets an error.
            channel.abort(Reason.ABORTED, "ended with `mobistream status --end`")
        return bool(channels)

    def _stream(self, channel: Channel, stream: Stream) -> Message:
        state, stats, problem = stream.state, stream.stats, None
        if state is State.OPENING:
            problem = self.opening.report(channel)
        elif state is State.RESUMING and channel.driver:
            problem = channel.driver.problem
        return {
            "id": stream.id,
            "peer": stream.peer_id,
            "nickname": None if channel.peer_name == short(stream.peer_id) else channel.peer_name,
            "service": stream.service,
            "direction": "out" if channel.state.opener else "in",
            "state": state.value,
            "problem": problem or None,
            "path": stats.path,
            "local_address": stats.local_address,
            "remote_address": stats.remote_address,
            "interface": stats.interface,
            "proxy": stats.proxy,
            "standby": stats.standby,
            "round_trip": None if state is State.OPENING else stats.round_trip,
            "sent": stats.sent,
            "received": stats.received,
            "unacked": stats.unacked,
            "resumes": stats.resumes,
        }


def _forward(forwarder: Forwarder) -> Message:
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
