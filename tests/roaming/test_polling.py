"""Watching the network without netlink."""

import asyncio
import errno

import pytest

from mobistream.system import interfaces
from tests.roaming.support import now

pytestmark = pytest.mark.virtual


async def test_a_poll_that_finds_no_free_descriptor_loses_no_change(monkeypatch):
    def snapshot():
        if 2 < now() < 5:
            raise OSError(errno.EMFILE, "Too many open files")
        return ["10.0.0.1" if now() <= 2 else "10.0.0.2"]

    changes = []
    monkeypatch.setattr(interfaces.sys, "platform", "darwin")
    watcher = interfaces.Watcher(snapshot, lambda: changes.append(now()), lambda: None)
    await asyncio.sleep(10)
    watcher.close()
    assert changes == [5]
