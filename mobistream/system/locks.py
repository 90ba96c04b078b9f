"""The runtime folder, and locks on files. The kernel lets go of a lock when its process dies."""

import asyncio
import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

from mobistream.system.lifecycle import handover

# systemd-tmpfiles spares a file that has the sticky bit, as the XDG specification lays down.
MODE = stat.S_ISVTX | 0o600
# Other cleaners go by age, and a user may remove anything.
TOUCH_AGE, CHECK_INTERVAL = 3600.0, 5.0


def runtime_folder() -> Path:
    """A folder that only this user can enter, and that is the same in every session.

    That rules out TMPDIR, which differs between a login, sshd and a service; XDG_RUNTIME_DIR,
    which goes at logout; and the home folder, which may be read-only or shared between machines.
    """
    chosen = os.environ.get("MOBISTREAM_RUNTIME_DIR") or f"/tmp/mobistream-{os.geteuid()}"
    folder, cure = Path(chosen).expanduser(), "set MOBISTREAM_RUNTIME_DIR to another"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"cannot make {folder} ({error.strerror}): {cure}") from None
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(
            f"{folder} is not this user's private folder (mode 0700): remove it, or {cure}"
        )
    return folder


def refresh(path: Path) -> bool:
    """Keep `path` from cleaners of /tmp until the next check. Return False if it is gone."""
    with contextlib.suppress(OSError):  # The next check tries again.
        if not path.exists():
            return False
        found = path.stat()
        # Cleaners read the wall clock, which jumps when it is set and when the machine wakes.
        if time.time() - found.st_mtime > TOUCH_AGE:
            os.utime(path)
        if stat.S_IMODE(found.st_mode) != MODE:
            path.chmod(MODE)
    return True


def lock(file: int | IO[Any], *, wait: bool = True) -> None:
    """Hold it until the file is closed. Without `wait`, this may raise `BlockingIOError`."""
    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold the lock of a file or folder, waiting for it if another process has it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        lock(descriptor)
        yield
    finally:
        os.close(descriptor)


def claim(name: str) -> Callable[[], None] | None:
    """Hold `name` until the returned function is called. Give None if it is held."""
    path = runtime_folder() / f"{name}.lock"
    descriptor = handover.take(label := f"lock {name}") or _lock(path)
    return None if descriptor is None else handover.keep(label, _Claim(path, descriptor)).release


@contextlib.contextmanager
def open_locked(path: Path) -> Iterator[BinaryIO]:
    """Open an existing file for updating, once no other process has it locked."""
    while True:
        with open(path, "r+b") as file:
            lock(file)
            if _is_at(path, file.fileno()):  # It may have been replaced while we waited.
                yield file
                return


class _Claim:
    """Owns a lock and its file, which it makes again if a cleaner takes it."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path = path
        self._descriptor = descriptor
        self._check()

    def fileno(self) -> int:
        return self._descriptor

    def release(self) -> None:
        self._timer.cancel()
        if _is_at(self._path, self._descriptor):  # Any other file there is someone else's.
            self._path.unlink(missing_ok=True)
        os.close(self._descriptor)
        self._descriptor = -1

    def _check(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(CHECK_INTERVAL, self._check)
        if not _is_at(self._path, self._descriptor):
            with contextlib.suppress(OSError):  # The next check tries again.
                self._restore()
        refresh(self._path)

    def _restore(self) -> None:
        if (descriptor := _lock(runtime_folder() / self._path.name)) is not None:
            os.close(self._descriptor)
            self._descriptor = descriptor


def _lock(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        lock(descriptor, wait=False)
    except BlockingIOError:
        os.close(descriptor)
        return None
    if not _is_at(path, descriptor):  # Its holder removed the file between our two steps.
        os.close(descriptor)
        return _lock(path)
    return descriptor


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False
