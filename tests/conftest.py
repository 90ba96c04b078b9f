import asyncio
import logging
import signal
import tempfile

import pytest
import uvloop

from mobistream import log
from mobistream.system.proxy import VARIABLES
from mobistream.testing import VirtualLoop
from tests.loopback import endpoint


def pytest_configure():
    """Under `nohup` or `&` these are ignored, which the commands that we signal would inherit."""
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_asyncio_loop_factories(config, item):
    if item.get_closest_marker("virtual"):
        return {"virtual": VirtualLoop}
    if item.get_closest_marker("one_loop"):
        return {"uvloop": uvloop.new_event_loop}
    return {"asyncio": asyncio.SelectorEventLoop, "uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def private_home(monkeypatch, tmp_path_factory):
    """No test touches the user's config, or listens beyond loopback."""
    tmp_path_factory.getbasetemp()  # made now, or it would vanish with the first test's folder
    # Not under tmp_path, which can be too long for a Unix socket's name.
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("MOBISTREAM_HOME", f"{folder}/home")
        monkeypatch.setenv("MOBISTREAM_LISTEN", "127.0.0.1:0")
        monkeypatch.setenv("MOBISTREAM_LAN", "0")  # Multicast is for namespaces and the simulator.
        monkeypatch.setenv("MOBISTREAM_RUNTIME_DIR", f"{folder}/run")
        monkeypatch.setenv("XDG_CACHE_HOME", f"{folder}/cache")
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        own = "MOBISTREAM_ADVERTISE", "MOBISTREAM_NAMESERVER", "MOBISTREAM_STORE"
        for name in *own, *VARIABLES, "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def log_level():
    """A command that runs in this process sets it."""
    yield
    log.logger.setLevel(logging.NOTSET)


@pytest.fixture
async def server():
    """An endpoint on loopback."""
    async with endpoint() as server:
        yield server


@pytest.fixture
async def client(server):
    """Another, which leaves first."""
    async with endpoint() as client:
        yield client


@pytest.fixture(autouse=True)
def loop_errors():
    """An error that reaches the event loop fails the test, unless the test takes it from here."""
    errors = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = errors.append
    logging.getLogger("asyncio").addHandler(handler)
    yield errors
    logging.getLogger("asyncio").removeHandler(handler)
    assert not errors, [logging.Formatter().format(error) for error in errors]
