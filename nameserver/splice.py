"""Two links joined, so that the data frames of each leave by the other."""

import asyncio
from collections.abc import Callable
from typing import Any

from mobistream.links.link import FINISH_TIMEOUT, STEP, Link
from mobistream.links.tasks import Timer
from mobistream.protocol.codec import ProtocolError
from nameserver.accounts import Allowance

# Under a low rate bytes must trickle: to the stream inside, a long pause is a dead link.
PIECES_A_SECOND = 100


class End:
    """One link of a splice, with the bytes that it has sent and that have not yet left."""

    def __init__(self, link: Link, allowance: Allowance, stir: Callable[[], None]) -> None:
        self.link = link
        self._allowance = allowance
        self._stir = stir
        self._held = bytearray()
        link.widen(STEP)
        link.attach(self)

    @property
    def holds_data(self) -> bool:
        return bool(self._held)

    async def take(self, room: int) -> bytes:
        size = max(int(min(room, self._allowance.rate / PIECES_A_SECOND)), 1)
        piece = bytes(self._held[:size])
        del self._held[:size]
        if len(self._held) < STEP:
            self.link.resume_reading()
        await self._allowance.spend(len(piece))
        return piece

    def on_frames(self, link: Link, frames: list[Any]) -> None:
        if any(type(frame) is not bytes for frame in frames):
            link.fail(ProtocolError("a spliced link carries only data"))
            return
        self._held += b"".join(frames)
        if len(self._held) >= STEP:
            link.pause_reading()
        self._stir()

    def on_room(self, link: Link) -> None:
        self._stir()

    def on_broken(self, link: Link, error: Exception) -> None:
        self._stir()


class Splice:
    def __init__(self) -> None:
        self.ends: list[End] = []  # the caller's, and once it has accepted, the target's
        self._loop = asyncio.get_running_loop()
        self._stirred = asyncio.Event()
        self._stirred_at = self._loop.time()

    def add(self, link: Link, allowance: Allowance) -> None:
        self.ends.append(End(link, allowance, self.stir))
        self.stir()

    def stir(self) -> None:
        """Something has happened that may end a wait."""
        self._stirred_at = self._loop.time()
        self._stirred.set()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._stirred.clear()
            await self._stirred.wait()

    async def carry(self, silence: float) -> None:
        """Pass data until one end has closed and its last bytes have left, or nothing moves."""

        def check_silence() -> None:
            # Once an end has closed, the other is worth only a short wait: it may be dead too.
            closing = any(end.link.error for end in self.ends)
            if self._loop.time() < self._stirred_at + (FINISH_TIMEOUT if closing else silence):
                alarm.set(min(self._stirred_at + silence, self._loop.time() + FINISH_TIMEOUT))
            else:
                self.cut()

        alarm = Timer(check_silence)
        check_silence()
        try:
            async with asyncio.TaskGroup() as directions:
                directions.create_task(self._pass(self.ends[0], self.ends[1].link))
                directions.create_task(self._pass(self.ends[1], self.ends[0].link))
        finally:
            alarm.cancel()

    def cut(self) -> None:
        for end in self.ends:
            end.link.drop()
        self.stir()

    async def _pass(self, source: End, sink: Link) -> None:
        def has_work() -> object:
            return sink.error or (sink.room and (source.holds_data or source.link.error))

        while True:
            await self.until(has_work)
            if sink.error or not source.holds_data:
                break
            sink.send([await source.take(sink.room)])
            self._stirred_at = self._loop.time()
        sink.finish()
        self.stir()
