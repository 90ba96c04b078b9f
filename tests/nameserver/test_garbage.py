"""The daemon's own schedule for the cycle collector."""

import asyncio
import gc
import sys
import weakref

import pytest

from nameserver.main import collect_garbage


class Cycle:
    def __init__(self, size):
        self.itself, self.ballast = self, [object() for _ in range(size)]


@pytest.mark.virtual
async def test_old_garbage_goes_once_the_heap_has_grown():
    thresholds = gc.get_threshold()
    collecting = asyncio.create_task(collect_garbage())
    await asyncio.sleep(0)
    cycle = Cycle(sys.getallocatedblocks() // 2)
    await asyncio.sleep(1)
    alive, cycle = weakref.ref(cycle), None
    await asyncio.sleep(2)
    assert alive() is None
    collecting.cancel()
    await asyncio.wait([collecting])
    assert gc.get_threshold() == thresholds
