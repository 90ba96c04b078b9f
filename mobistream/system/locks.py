"""Names held by this user's running processes. The kernel lets go of them when a process dies."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from mobistream.system import handover
from mobistream.system.upkeep import Upkeep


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


def claim(name: str) -> Callable[[], None] | None:
    """Hold `name` until the returned function is called. None if it is held."""
    path = runtime_folder() / f"{name}.lock"
    descriptor = handover.take(label := f"lock {name}") or _lock(path)
    return None if descriptor is None else handover.keep(label, _Claim(path, descriptor)).release


@contextlib.contextmanager
def open_locked(path: Path) -> Iterator[BinaryIO]:
    """Open an existing file for updating, once no other process has it locked."""
    while True:
        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if _is_at(path, file.fileno()):  # It may have been replaced while we waited.
                yield file
                return


class _Claim:
    def __init__(self, path: Path, descriptor: int) -> None:
        self._path = path
        self._descriptor = descriptor
        self._upkeep = Upkeep(self._path, self._restore)

    def fileno(self) -> int:
        return self._descriptor

    def release(self) -> None:
        self._upkeep.stop()
        if _is_at(self._path, self._descriptor):  # or else the file at that path is someone else's
            self._path.unlink(missing_ok=True)
        os.close(self._descriptor)
        self._descriptor = -1

    def _restore(self) -> None:
        if _is_at(self._path, self._descriptor):
            return
        if (descriptor := _lock(runtime_folder() / self._path.name)) is not None:
            os.close(self._descriptor)
            self._descriptor = descriptor


def _lock(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    if not _is_at(path, descriptor):  # its holder removed it between our two steps
        os.close(descriptor)
        return _lock(path)
    return descriptor


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False
