"""The shared volume, where each container posts its id and nothing else.

An id counts only while its owner holds a lock on the file. The kernel drops that however the owner
ends, so what an earlier run left behind misleads nobody.
"""

import asyncio
import fcntl
from pathlib import Path
from typing import NoReturn

NAMESERVER = "nameserver"
PEERS = "laptop", "robot"
FOLDER = Path("/ids")
POLL_INTERVAL = 0.05


class IdVolume:
    def __init__(self, name: str, id: str) -> None:
        draft = FOLDER / f"{name}.draft"
        draft.write_text(id)
        self._held = draft.open()
        fcntl.flock(self._held, fcntl.LOCK_EX)
        draft.replace(FOLDER / name)
        self._known: dict[str, str] = {}

    async def id_of(self, name: str) -> str:
        while (id := _posted(name)) is None:
            await asyncio.sleep(POLL_INTERVAL)
        self._known[name] = id
        return id

    async def until_gone(self, name: str) -> None:
        """Return when the owner of the id that `id_of` gave has ended."""
        while _posted(name) == self._known[name]:
            await asyncio.sleep(POLL_INTERVAL)

    async def fail_when_gone(self, name: str) -> NoReturn:
        """To the library a dead container is just an outage, which it would wait out for days."""
        await self.until_gone(name)
        raise ConnectionError(f"the {name} ended early")


def _posted(name: str) -> str | None:
    try:
        with (FOLDER / name).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read()
    except FileNotFoundError:
        pass
    return None
