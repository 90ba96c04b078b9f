"""Machines whose program can sleep, and whose packets can be slow or vanish in one direction."""

import asyncio
import errno
import functools
from dataclasses import dataclass
from math import inf

from mobistream.protocol.addresses import Address
from mobistream.testing import Machine
from mobistream.testing.pipe import PipeEnd, os_error
from tests.verify.simulation.loop import Program


@dataclass
class Line:
    """A place's connection to the internet. Faults overlap, so they are counted."""

    mute: int = 0
    deaf: int = 0
    lag: float = 0.0
    started_before: float = 0.0


class Wire:
    """One direction between two addresses: a `Wire` that follows the faults."""

    largest_write = inf

    def __init__(self, network, source, destination):
        self.rate = network.rate
        self._network, self._source, self._destination = network, source, destination

    @property
    def delay(self):
        ends = map(self._network.holder_of, (self._source, self._destination))
        return self._network.round_trip / 2 + sum(end.line.lag for end in ends if end)

    def is_open(self):
        sender, receiver = map(self._network.holder_of, (self._source, self._destination))
        return bool(sender and receiver and not sender.line.mute and not receiver.line.deaf)


class Socket(PipeEnd):
    """It works on while its program is frozen, as the kernel does."""

    def __init__(self, machine, local, remote, wire):
        super().__init__(Wakeups(machine.program), local, remote, wire, machine.connections.pop)
        self._loop = self._loop.outside
        machine.connections[self] = None

    def serve(self, link):
        self._link.link = link
        link.connection_made(self)


class Wakeups:
    """What a socket has to tell its link waits for the program's turn."""

    def __init__(self, program):
        self.link = None
        self._program = program

    def pause_writing(self):
        self.link.pause_writing()  # comes from within the program's own write

    def __getattr__(self, event):
        return functools.partial(self._program.call_soon, self._tell, event)

    def _tell(self, event, *arguments):
        if self.link:
            getattr(self.link, event)(*arguments)


class Computer(Machine):
    """A machine that runs one program, once."""

    def __init__(self, run, name, line, *, nat):
        super().__init__(run.network, nat=nat)
        self.program = Program(run.loop, name)
        self.line = line
        self.instance = None
        self._run = run

    def hand_over(self, name, *, resets):
        """Cut this one off for good, and give the one that takes its addresses."""
        self.cut(errno.ECONNRESET if resets else errno.ENETDOWN)
        successor = Computer(self._run, name, self.line, nat=self.nat)
        successor._hardware = self._hardware
        public, successor.ips, self.ips = self._public, self.ips, []
        self._set_public({})
        successor._set_public(public)
        return successor

    def exec(self):
        """Likewise, but the process stays, and the machine does not restart."""
        successor = self.hand_over(self.program.name, resets=True)
        successor.program, successor._boot = self.program, self._boot
        return successor

    def register(self, instance=None):
        self.instance, release = super().register(instance)
        return self.instance, release

    def clock(self):
        """It counts sleep, and each line's machine was started at another time."""
        return self._run.loop.now + self.line.started_before

    def notify(self):
        self.program.call_soon(super().notify)

    def wake(self):
        self.program.call_soon(super().wake)

    async def connect(self, address, link, options=None):
        self._run.happened("dial")
        if (ip := self.source_for(address.host)) is None:
            raise os_error(errno.ENETUNREACH)
        network, public, wait = self.network, self._public[ip], 1.0
        there, back = Wire(network, public, address.host), Wire(network, address.host, public)
        while not (there.is_open() and back.is_open()) or network.holder_of(address.host).nat:
            await asyncio.sleep(wait)  # as TCP repeats its SYN
            wait *= 2
        other = network.holder_of(address.host)
        await asyncio.sleep(there.delay + back.delay)
        if not self.ips or not other.ips or address.port not in other._listeners:
            raise os_error(errno.ECONNREFUSED)
        port = next(self._ports) % 40000 + 20000
        ours = Socket(self, Address(ip, port), address, there)
        theirs = Socket(other, address, Address(public, port), back)
        ours.other, theirs.other = theirs, ours
        other.program.call_soon(other._accept, address.port, theirs)
        ours.serve(link)

    def _accept(self, port, socket):
        if (accept := self._listeners.get(port)) and not socket.is_closing():
            socket.serve(accept())
        else:
            socket.abort()
