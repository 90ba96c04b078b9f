import os

import pytest

from mobistream.testing import World
from tests.fleet.support import Site


@pytest.fixture
def syncs(monkeypatch):
    """The files that were synced. Real syncs would take most of these tests' time."""
    inodes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: inodes.append(os.fstat(descriptor).st_ino))
    return inodes


@pytest.fixture
async def world(syncs, monkeypatch):
    monkeypatch.delenv("MOBISTREAM_LISTEN")  # the machines are simulated
    async with World() as world:
        yield world


@pytest.fixture
async def site(world, tmp_path):
    """alice, of ops, may use ssh on rover, of robots."""
    await (site := Site(world, tmp_path)).found()
    await site.add("alice", "ops")
    await site.add("rover", "robots")
    await site.edit("grant", "ops", "robots", ["ssh"])
    return site
