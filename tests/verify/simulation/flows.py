"""Flows of datagrams beside the streams, under the same faults."""

import asyncio
import contextlib
import struct
from math import inf

from mobistream import ANYONE, PeerRefused, PeerUnreachable, State
from tests.verify.simulation import faults
from tests.verify.simulation.application import NOISE
from tests.verify.simulation.nodes import EndpointNode
from tests.verify.simulation.run import Run

HEAD = struct.Struct("!Id")
GAP, MOST_SENT = 0.1, 250
NAP = 0.55  # A link outlasts so short a sleep, and then delivers what was sent meanwhile.


class Sender(asyncio.DatagramProtocol):
    """It sends while the faults last, and checks each datagram that it gets."""

    def __init__(self, life):
        self.life, self.run = life, life.node.run
        self.sent, self.highest, self.heard_at = 0, -1, -inf

    def connection_made(self, transport):
        self.transport, self.stream = transport, transport.get_extra_info("stream")
        self.run.senders.append(self)
        self.run.start(self._send_some(), self.life.machine.program)

    def send(self, size=0):
        self.transport.sendto(HEAD.pack(self.sent, self.run.loop.now) + NOISE[self.sent :][:size])
        self.sent += 1

    async def _send_some(self):
        dice = self.run.dice
        while self.sent < MOST_SENT and not (self.transport.is_closing() or self.life.ending):
            self.send(dice.choice([0, 0, 0, 20, 1200]))
            await asyncio.wait([self.life.gone], timeout=GAP * dice.choice([0, 1, 1, 1, 5]))

    def datagram_received(self, data, addr):
        run, (number, made_at) = self.run, HEAD.unpack_from(data)
        body, age = data[HEAD.size :], run.loop.now - made_at
        run.counts["work", "datagrams"] += 1
        if number <= self.highest:
            run.fail(f"{self.life.name} got datagram {number} after {self.highest}")
        if len(body) not in (0, 20, 1200) or body != NOISE[number:][: len(body)]:
            run.fail(f"{self.life.name} got a damaged datagram")
        if age > self.life.node.place.settings.max_age + run.usual_delay:
            run.fail(f"{self.life.name} got a datagram that was {age:.3f} s old")
        self.highest, self.heard_at = number, run.loop.now


class FlowNode(EndpointNode):
    async def serve(self, life):
        await super().serve(life)
        if not (life.ending or "drive" in life.servers):
            life.servers["drive"] = await life.endpoint.create_datagram_server(
                lambda: Sender(life), "drive", allow=ANYONE
            )

    def open_to(self, target):
        async def open(life):
            with contextlib.suppress(PeerRefused, PeerUnreachable):
                if not life.ending:
                    create = life.endpoint.create_datagram_endpoint
                    await create(lambda: Sender(life), target.contact, "drive")

        if self.run.dice.random() < 0.6:
            self.run.start(open(self.life), self.machine.program)
        else:
            super().open_to(target)
        self.run.flowing.set()


class FlowRun(Run):
    """Flows take places and keep sessions, so the verdict on the streams' errors is left out."""

    node_kind = FlowNode

    def __init__(self, seed):
        super().__init__(seed)
        self.senders = []

    @property
    def usual_delay(self):
        """That of the longest path that this run has had: by the relay, and with its queues."""
        scenario = self.scenario
        queues = 2 * 8400 / scenario.rate if scenario.rate else 0
        return scenario.round_trip + 4 * self.most_lag + queues + 0.005

    async def main(self):
        self._populate()
        await self._wave()
        await asyncio.sleep(self.scenario.recovery(self.loop.now) + MOST_SENT * GAP * 5)
        await self._check_that_flows_work()
        for node in self.nodes:
            await node.stop("leave")

    async def _settle(self):
        """The streams are not waited for."""

    async def _check_that_flows_work(self):
        since = self.loop.now
        live = [s for s in self.senders if not s.life.ending and s.stream.state is State.CONNECTED]
        nap = faults.suspend(self.dice.choice(self.endpoints), NAP)
        self.start(nap, self.loop.outside)
        for _ in range(40):  # A path that has become longer takes a while to count as usual.
            for sender in live:
                sender.life.machine.program.call_soon(sender.send)
            await asyncio.sleep(0.5 + 2 * self.scenario.round_trip)
        await asyncio.sleep(self.scenario.handshakes + self.scenario.queueing)
        for sender in live:
            counts = sender.stream.stats.datagrams
            if sender.stream.state is not State.CONNECTED:
                continue
            self.counts["work", "flows that lasted"] += 1
            if sender.heard_at < since:
                self.fail(f"{sender.life.name}'s flow is connected, and carries nothing")
            if (counts.sent, counts.delivered + counts.dropped) != (sender.sent, sender.sent):
                self.fail(f"{sender.life.name} sent {sender.sent}, and counts {counts}")
