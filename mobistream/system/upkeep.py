"""Keeping a file in the runtime folder for as long as it is in use, whatever cleans /tmp."""

import asyncio
import contextlib
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path

# systemd-tmpfiles spares a file that has the sticky bit, as the XDG specification lays down.
MODE = stat.S_ISVTX | 0o600
# Other cleaners go by age, and a user may remove anything.
TOUCH_AGE, CHECK_INTERVAL = 3600.0, 5.0


class Upkeep:
    """Looks after `path` until `stop`. `restore` must make the file again, if it is gone."""

    def __init__(self, path: Path, restore: Callable[[], object]) -> None:
        self._path = path
        self._restore = restore
        self._check()

    def stop(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(CHECK_INTERVAL, self._check)
        with contextlib.suppress(OSError):  # The next check tries again.
            self._restore()
            found = self._path.stat()
            # Cleaners read the wall clock, which jumps when it is set and when the machine wakes.
            if time.time() - found.st_mtime > TOUCH_AGE:
                os.utime(self._path)
            if stat.S_IMODE(found.st_mode) != MODE:
                self._path.chmod(MODE)
