"""Places on the network, and the programs that live and die there."""

import asyncio
from dataclasses import dataclass, field

from mobistream import ANYONE, Endpoint, PeerRefused, PeerUnreachable, StreamLost
from mobistream.server import Server
from nameserver.daemon import Nameserver
from tests.verify.simulation.application import End
from tests.verify.simulation.machines import Computer, Line
from tests.verify.simulation.scenario import FAMILIES

SERVICES = "one", "two"


@dataclass(eq=False)
class Life:
    """One run of a node's program."""

    node: "Node"
    machine: Computer
    told_to_leave: asyncio.Future
    gone: asyncio.Future
    task: asyncio.Task | None = None
    endpoint: Endpoint | None = None
    ending: str | None = None  # "leave", "exception", "kill" or "power cut"
    ended_at: float | None = None
    leaving_error: OSError | None = None
    openings: list["Opening"] = field(default_factory=list)
    servers: dict[str, Server] = field(default_factory=dict)

    @property
    def name(self):
        return self.machine.program.name

    @property
    def killed(self):
        return self.ending in ("kill", "power cut")


@dataclass(eq=False)
class Opening:
    life: Life
    target: "Node"
    service: str
    wait: bool
    began_at: float
    ended_at: float | None = None
    error: OSError | None = None

    @property
    def targets(self):
        """The nodes that may answer."""
        return [n for n in self.life.node.run.endpoints if n.identity is self.target.identity]


class Node:
    def __init__(self, run, place, identity):
        self.run, self.place, self.identity, self.name = run, place, identity, place.name
        self.line = Line(started_before=1e5 * ord(self.name[0]))
        self.lives = []
        self.busy = False  # restarting or asleep
        self.machine = Computer(run, f"{self.name}1", self.line, nat=place.nat)
        if place.fixed:
            self.machine.move(ipv6=True)
            run.network.names[f"{self.name}.test"] = self.machine.ips
        else:
            self.move()

    @property
    def life(self):
        return self.lives[-1]

    def move(self):
        ipv4, ipv6 = self.run.dice.choice(FAMILIES)
        ipv4 |= not self.run.scenario.relay and self.run.scenario.nameserver
        self.machine.move(ipv4=ipv4, ipv6=ipv6)
        self.run.tell(f"{self.name} is at {' and '.join(self.machine.ips)}")

    def start(self):
        loop = self.run.loop
        self.lives.append(
            life := Life(self, self.machine, loop.create_future(), loop.create_future())
        )
        self.run.tell(f"{life.name} starts")
        life.task = self.run.start(self._live(life), life.machine.program)

    async def stop(self, how):
        """End the program, and see that nothing of it is left."""
        life = self.life
        life.ending, life.ended_at = how, self.run.loop.now
        if life.killed:
            self._replace_machine(resets=how == "kill")
        if how == "leave":
            life.told_to_leave.set_result(None)
        else:
            life.task.cancel()
        limit = self.run.time_to_finish() + self.place.settings.linger
        await asyncio.wait([life.task], timeout=limit)
        life.gone.set_result(None)
        await asyncio.sleep(1e-6)
        program = life.machine.program
        timers = [call.callback for call in self.run.loop.timers_of(program)]
        if left := [*program.tasks, *timers, *life.machine.connections]:
            self.run.fail(f"{life.name} has left, but not these: {left}")
        if not life.killed:
            self._replace_machine(resets=True)

    def _replace_machine(self, resets):
        self.machine = self.machine.hand_over(f"{self.name}{len(self.lives) + 1}", resets=resets)


class NameserverNode(Node):
    @property
    def contact(self):
        return f"{self.identity.id}@{self.name}.test"

    async def _live(self, life):
        relay = self.run.scenario.relay
        async with Nameserver(self.identity, allow=ANYONE, relay=relay, host=life.machine):
            await life.told_to_leave


class EndpointNode(Node):
    def __init__(self, run, place, identity):
        super().__init__(run, place, identity)
        self.revoked = set()  # of ids, each with a service
        self.paused = set()  # services

    @property
    def contact(self):
        return self.identity.id + (f"@{self.name}.test" if self.place.fixed else "")

    def open_to(self, target):
        run, life = self.run, self.life
        if not life.ending:
            service, wait = run.dice.choice([SERVICES[0], *SERVICES]), run.dice.random() < 0.5
            life.openings.append(opening := Opening(life, target, service, wait, run.loop.now))
            run.start(self._open(opening), self.machine.program)

    def allows(self, service):
        return lambda id: (id, service) not in self.revoked

    def update_services(self):
        self.run.start(self.serve(self.life), self.life.machine.program)

    def check_access(self):
        self.life.machine.program.call_soon(self._check_access, self.life)

    async def _open(self, opening):
        life, run, target = opening.life, self.run, opening.target
        how = "" if opening.wait else ", without waiting"
        run.tell(f"{life.name} opens {opening.service!r} on {target.name}{how}")
        run.happened("open")
        opening.began_at = run.loop.now  # it may have slept since it was asked to
        try:
            if life.ending:
                return
            pair = await life.endpoint.open_connection(
                target.contact, opening.service, limit=self._limit(), wait=opening.wait
            )
            end = End(life, *pair, opening)
            run.start(end.work(), life.machine.program)
            if (error := await end.stream.answer()) and "abort" not in end.did:
                raise error
        except (PeerRefused, PeerUnreachable) as error:
            opening.error = error
            run.tell(f"{life.name} could not open it: {error}")
        finally:
            opening.ended_at = run.loop.now

    async def serve(self, life):
        for service in () if life.ending else SERVICES:
            if service in self.paused and service in life.servers:
                life.servers.pop(service).close()
            elif service not in self.paused and service not in life.servers:
                life.servers[service] = await life.endpoint.start_server(
                    lambda *pair: End(life, *pair).work(),
                    service,
                    allow=self.allows(service),
                    limit=self._limit(),
                )

    def _check_access(self, life):
        for server in life.servers.values():
            server.check_access()
            for stream in server.streams:
                if (stream.peer_id, stream.service) in self.revoked:
                    self.run.fail(f"{life.name}/{stream.id[:4]} outlived check_access()")

    async def _live(self, life):
        place, nameserver = self.place, self.run.nameserver
        life.endpoint = Endpoint(
            self.identity,
            nameserver=[nameserver.contact] if nameserver else [],
            listen=place.listen,
            settings=place.settings,
            host=life.machine,
        )
        try:
            async with life.endpoint:
                await self.serve(life)
                await life.told_to_leave
        except (StreamLost, PeerRefused, PeerUnreachable) as error:
            life.leaving_error = error
            self.run.tell(f"{life.name}'s leaving raised: {error}")

    def _limit(self):
        """The reader's own buffer, which must be small for a stall to reach a small window."""
        return self.run.dice.choice([1, 100, 1 << 16])
