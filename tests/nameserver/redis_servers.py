"""Real Redis servers and Sentinels on loopback, and stores that keep quick time with them."""

import asyncio
import contextlib
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from nameserver.redis_store import RedisStore, Timing
from nameserver.store import RecordTable
from tests import needs

QUICK = Timing(beat=0.05, lease=0.5, timeout=10, fleet_timeout=10)


class Server(contextlib.AbstractContextManager):
    """It saves only when told to. `settings` are lines of its config file."""

    def __init__(self, *settings, sentinel=False):
        self._folder = tempfile.TemporaryDirectory()
        self._reservation = reserve_port()
        self.port = self._reservation.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        folder = Path(self._folder.name)
        self._socket = str(folder / "socket")
        lines = [f"dir {folder}", f"unixsocket {self._socket}", "bind 127.0.0.1"]
        lines += [] if sentinel else ['save ""', "repl-diskless-sync-delay 0"]
        lines += [f"port {self.port}", *(line.format(port=self.port) for line in settings)]
        (folder / "config").write_text("\n".join(lines))
        program = needs.program("redis-server", "redis-server")
        self._command = [program, folder / "config", *["--sentinel"] * sentinel]
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        while True:
            assert self._process.poll() is None, "redis-server would not start"
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(self._socket) == 0:
                    return
            time.sleep(0.005)

    def kill(self):
        self._process.kill()
        self._process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def ask(self, *command):
        retry = Retry(NoBackoff(), 0)
        with redis.Redis(unix_socket_path=self._socket, protocol=2, retry=retry) as client:
            return client.execute_command(*command)

    def obeys(self, *command):
        """None if it refuses or hangs up, as a server does when Sentinel changes its role."""
        with contextlib.suppress(redis.ResponseError, redis.ConnectionError):
            return self.ask(*command)

    def __exit__(self, *exception):
        self.kill()
        self._reservation.close()
        self._folder.cleanup()


def reserve_port():
    """While this is open the system gives its port to nobody, but a server may ask for it."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


@contextlib.asynccontextmanager
async def replica(url, on_change=lambda id: None, timing=QUICK):
    table = RecordTable(RedisStore(url, timing), on_change)
    await table.open()
    async with contextlib.aclosing(table):
        yield table


async def until(condition, within=30):
    """`condition` may be an async function."""
    async with asyncio.timeout(within):
        while not (await met if asyncio.iscoroutine(met := condition()) else met):
            await asyncio.sleep(0.005)


async def shows(table, id, *records, within=30):
    with contextlib.suppress(TimeoutError):
        await until(lambda: set(table.get(id)) == set(records), within)
    assert set(table.get(id)) == set(records)
