"""Writing files that neither a crash nor a power cut can damage or undo."""

import errno
import os
import tempfile
from pathlib import Path


def write_private(path: Path, content: bytes, *, replace: bool) -> None:
    """Make the whole file appear at once, with mode 0600. It is on the disk when this returns."""
    path = path.resolve()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        (os.replace if replace else os.link)(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    # A name is stored in its folder, and any of the folders may have been made a moment ago.
    for folder in path.parents:
        _sync(folder)
        if folder.is_mount():
            break


def _sync(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # We may not read every folder above ours, and some file systems can't sync one.
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EINVAL):
            raise OSError(error.errno, error.strerror, str(folder)) from None
