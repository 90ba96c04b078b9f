"""Helpers for asyncio: an owner for background tasks, a timer, and waiting for a condition."""

import asyncio
from collections.abc import Callable, Coroutine
from math import inf
from typing import Any


class Tasks:
    """Unlike a `TaskGroup`, one task's failure is reported and leaves the others running."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}

    def start(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.get_running_loop().create_task(work)
        self._running[task] = None
        task.add_done_callback(self._finished)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def aclose(self) -> None:
        while others := [task for task in self._running if task is not asyncio.current_task()]:
            for task in others:
                task.cancel()
            await asyncio.wait(others)

    def _finished(self, task: "asyncio.Task[Any]") -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            task.get_loop().call_exception_handler(
                {"message": "Unhandled exception in a mobistream task", "exception": error}
            )


# uvloop's clock counts milliseconds, and its timers may fire that much early.
_RESOLUTION = 0.001
# Distant deadlines share ticks, so that thousands of heartbeats cost a few wake-ups.
_TICK, _DISTANT = 0.125, 2.0
_LONGEST_WAIT = 86400.0


class Timer:
    """Rings for the earliest deadline set: ringing in vain is cheaper than re-arming."""

    __slots__ = ("_at", "_handle", "_loop", "_ring")

    def __init__(self, ring: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._ring = ring
        self._at = inf
        self._handle: asyncio.TimerHandle | None = None

    def set(self, deadline: float) -> None:
        if deadline < self._at:
            self.cancel()
            self._at = deadline
            wait = min(max(deadline - self._loop.time(), 0), _LONGEST_WAIT)
            if wait > _DISTANT:
                wait += -deadline % _TICK
            self._handle = self._loop.call_later(wait + _RESOLUTION, self._fire)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._at, self._handle = inf, None

    def _fire(self) -> None:
        self._at, self._handle = inf, None
        self._ring()


class Waiters:
    """Tasks that each wait for a condition. Their owner calls `check` after every change."""

    __slots__ = ("waiting",)

    def __init__(self) -> None:
        self.waiting: dict[asyncio.Future[None], Callable[[], object]] = {}

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self.waiting[future := asyncio.get_running_loop().create_future()] = condition
            try:
                await future
            finally:
                del self.waiting[future]

    async def within(self, seconds: float, condition: Callable[[], object]) -> bool:
        """Wait no longer than that, and give whether the condition came to hold."""
        try:
            async with asyncio.timeout(seconds):
                await self.until(condition)
        except TimeoutError:
            return False
        return True

    def check(self) -> None:
        for future, condition in self.waiting.items():
            if not future.done() and condition():
                future.set_result(None)
