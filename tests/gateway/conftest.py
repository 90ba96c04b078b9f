import contextlib

import pytest

from tests.fleet.conftest import syncs  # noqa: F401
from tests.gateway.site import Site


@pytest.fixture
async def site(tmp_path, syncs):  # noqa: F811
    """The desk may use `web`, `ssh`, `8080` and `Metrics` on rover-7 and rover-8."""
    async with contextlib.AsyncExitStack() as stack:
        await (site := Site(stack, tmp_path)).found()
        await site.edit("grant", "admins", "robots", ["web", "ssh", "8080", "Metrics"])
        for name in "rover-7", "rover-8":
            await site.add_robot(name)
        yield site


@pytest.fixture
async def gateway(site):
    return await site.gateway()
