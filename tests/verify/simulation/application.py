"""What a program does with one end of a stream, and the promises that it checks on the way."""

import asyncio
import random

from mobistream import PeerRefused, PeerUnreachable, Reason, State, StreamLost
from tests.verify.simulation.scenario import spread

MOST_BYTES = 300_000
MOST_WINDOWS = 12
MOST_SECONDS = 3  # at the network's rate
NOISE = random.Random(0).randbytes(MOST_BYTES + (1 << 16))

# How an end finishes writing. Only a handler can reply or raise.
ENDINGS = 12 * ["half-close"] + ["close", "close and forget", "abort"]
HANDLER_ENDINGS = ENDINGS + 3 * ["reply"] + ["raise"]


class HandlerBug(Exception):
    """Raised on purpose."""


class End:
    """It looks behind the stream at its state, to know what has really happened."""

    def __init__(self, life, reader, writer, opening=None):
        self.life, self.run = life, life.node.run
        self.reader, self.writer = reader, writer
        self.opening = opening  # None at the end that accepted
        self.stream = writer.get_extra_info("stream")
        self.state = self.stream.core
        self.name = f"{life.name}/{self.stream.id[:4]}"
        self.began_at = opening.began_at if opening else self.run.loop.now
        self.over_at = self.released_at = None  # the latter once its bytes have been read too
        self.written = self.read = 0
        self.did = set()  # of "write_eof", "close", "abort", "raise" and "stall"
        self.got_eof = self.refused = self.done = False
        self.errors = []  # each with its time
        self.run.ends.append(self)
        self.namesakes = self.run.ends_by_id[self.stream.id]  # an opening may be accepted twice
        self.namesakes.append(self)
        self.run.start(self._follow(), life.machine.program)
        if not opening and (self.stream.peer_id, self.stream.service) in life.node.revoked:
            self._fail("was accepted from a peer that is not allowed")

    @property
    def peer(self):
        """The other end, if a program has it and the opener has not gone elsewhere."""
        others = (end for end in self.namesakes if end.state.opener != self.state.opener)
        return next((end for end in others if end._place == self._place), None)

    @property
    def _place(self):
        return self.stream.driver and (self.stream.driver.id, self.state.number)

    @property
    def peer_life(self):
        """None while an opening is on no session."""
        if driver := self.stream.driver:
            return next(life for life in self.run.lives if life.machine.instance == driver.instance)
        return None

    @property
    def patience(self):
        lives = filter(None, [self.life, self.peer_life])
        return min(life.node.place.settings.patience for life in lives)

    @property
    def closed(self):
        """By the program, or for it by its leaving."""
        whole = self.opening or "write_eof" in self.did
        return "close" in self.did or (whole and self.life.ending == "leave")

    @property
    def delivered(self):
        """How many of our bytes the peer's process really took."""
        if self.peer is None:
            return 0
        state = self.peer.state  # `stats` would make the peer send, even in its sleep
        return state.received if state.stopped_at is None else state.stopped_at

    async def _follow(self):
        async for state in self.stream.changes():
            if state is State.CONNECTED:
                self.run.flowing.set()
        self.over_at = self.run.loop.now
        read = self.stream.waiters.until(lambda: not self.state.unread)
        await self._until_gone(read)
        self.released_at = self.run.loop.now

    async def _until_gone(self, waiting):
        task = asyncio.ensure_future(waiting)
        await asyncio.wait([task, self.life.gone], return_when=asyncio.FIRST_COMPLETED)
        task.cancel()

    async def work(self):
        dice = self.run.dice
        ending = dice.choice(ENDINGS if self.opening else HANDLER_ENDINGS)
        size = self._pick_size()
        self._tell(f"will write {size} bytes, then {ending}")
        reading = self.run.start(self._noting_loss(self._read()), self.life.machine.program)
        try:
            await self._noting_loss(self._write(size))
            if ending == "raise":
                self._do("raise")
                raise HandlerBug
            if ending in ("half-close", "reply"):
                if ending == "half-close":
                    self._do("write_eof", self.writer.write_eof)
                await asyncio.wait([reading])
            if ending == "abort":
                self._do("abort", self.stream.abort)
            else:
                self._do("close", self.writer.close)
            if ending != "close and forget":
                await self._noting_loss(self._wait_closed())
        finally:
            self.done = True

    def _pick_size(self):
        rate, window = self.run.scenario.rate, self.run.scenario.smallest_window
        most = min(MOST_BYTES, MOST_WINDOWS * window, MOST_SECONDS * (rate or MOST_BYTES))
        dice = self.run.dice
        return dice.choice(4 * [dice.randint(0, most), int(spread(dice, 0.5, most))] + [0])

    async def _write(self, size):
        dice, writer = self.run.dice, self.writer
        writer.transport.set_write_buffer_limits(dice.choice([0, 100, None]))
        cuts = sorted(dice.randint(0, size) for _ in range(dice.randrange(10)))
        for cut in [*cuts, size]:
            if not writer.is_closing():
                writer.write(self._noise(self.state.opener, self.written, cut))
                self.written = cut
            if dice.random() < 0.2:
                await self.stream.flush()
                self._require_delivered("flush()")
            elif dice.random() < 0.9 and not writer.is_closing():
                await writer.drain()
            if dice.random() < 0.7:
                await self._pause(dice.uniform(0, 4 * self.run.scenario.span / (len(cuts) + 1)))

    async def _read(self):
        dice = self.run.dice
        stall_at = dice.choice([None, None, None, 0, spread(dice, 1, MOST_BYTES)])
        while True:
            if stall_at is not None and self.read >= stall_at:
                stall_at = None
                self._do("stall")
                await self._pause(dice.uniform(0, 2 * self.run.scenario.span))
            if not (data := await self.reader.read(dice.choice([1, 100, 1 << 16, 1 << 20]))):
                break
            start, self.read = self.read, self.read + len(data)
            if data != self._noise(not self.state.opener, start, self.read):
                self._fail(f"read wrong bytes between {start} and {self.read}")
            if not self.peer or self.read > self.peer.written:
                self._fail(f"read {self.read} bytes, which is more than was written")
        if "close" not in self.did:  # after which asyncio's readers end too
            self._reach_eof()

    def _reach_eof(self):
        self.got_eof, peer = True, self.peer
        self._tell(f"reads end of file after {self.read} bytes")
        if peer is None:
            self._fail("read an end of file from nobody")
        elif not ("write_eof" in peer.did or peer.closed):
            self._fail("read an end of file that the peer never wrote")
        elif self.read != peer.written:
            self._fail(f"read an end of file after {self.read} of {peer.written} bytes")

    async def _wait_closed(self):
        await self.writer.wait_closed()
        self._tell("wait_closed() returns")
        self._require_delivered("wait_closed()")

    def _require_delivered(self, call):
        if self.delivered < self.written:
            self._fail(f"{call} returned with {self.delivered} of {self.written} bytes delivered")

    async def _noting_loss(self, work):
        try:
            await work
        except StreamLost as error:
            self._tell(f"gets {error.reason.name}, with {error.acked} acked: {error}")
            if not self.life.killed:
                self.errors.append((self.run.loop.now, error))
            if error.acked > self.delivered:
                self._fail(f"was told of {error.acked} bytes acked, but {self.delivered} arrived")
            if not self.state.accepted and error.reason is not Reason.SHUTDOWN:
                self._fail(f"was never accepted, and got {error!r}")
        except (PeerRefused, PeerUnreachable) as error:
            self._tell(f"could not be opened: {error}")
            self.refused = True
            if self.state.accepted:
                self._fail(f"was accepted, and got {error!r}")

    async def _pause(self, seconds):
        await asyncio.wait([self.life.gone], timeout=seconds)

    def _noise(self, from_opener, start, end):
        offset = int.from_bytes(self.state.id[2 * from_opener :][:2])
        return NOISE[offset + start : offset + end]

    def _do(self, deed, action=lambda: None):
        self.did.add(deed)
        self._tell(f"{deed}, having written {self.written} and read {self.read}")
        action()

    def _tell(self, text):
        if not self.life.killed:
            self.run.tell(f"{self.name} {text}")

    def _fail(self, text):
        self.run.fail(f"{self.name} {text}")
