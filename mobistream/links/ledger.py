"""What the runtime folder knows of the instances that have used it.

An instance holds a lock while it runs. A missing lock proves nothing, as anyone may have removed
it. So an instance has ended only if its lock is there and free, or if the ledger says so.

The ledger is a file of slots. The first holds a random name for the folder. Each of the others
holds the nonce of an instance that has ended, until a later one needs that slot.
"""

import contextlib
import os
from collections.abc import Callable, Iterator

from mobistream.links import locks
from mobistream.links.upkeep import Upkeep

FILE = "ledger"
SLOTS, SLOT_SIZE = 4096, 8


def enter(nonce: bytes) -> Callable[[], None] | None:
    """Count an instance as running until the returned function is called. None if it is running."""
    path = locks.runtime_folder() / FILE
    if not (release := locks.claim(nonce.hex())):
        return None
    upkeep = Upkeep(path, restore=lambda: path.exists() or folder_name())

    def leave() -> None:
        upkeep.stop()
        with contextlib.suppress(OSError), _opened() as ledger:
            os.pwrite(ledger, nonce, _offset(nonce))
        release()

    return leave


def has_ended(nonce: bytes) -> bool:
    if locks.exists(nonce.hex()):
        if leave := enter(nonce):  # It was killed, so we make its entry.
            leave()
        return leave is not None
    with _opened() as ledger:
        return os.pread(ledger, len(nonce), _offset(nonce)) == nonce


def folder_name() -> str:
    """The inode tells a copy of the folder from the original."""
    with _opened() as ledger:
        return f"{os.pread(ledger, SLOT_SIZE, 0).hex()} {os.fstat(ledger).st_ino}"


@contextlib.contextmanager
def _opened() -> Iterator[int]:
    ledger = os.open(locks.runtime_folder() / FILE, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if not os.fstat(ledger).st_size:
            os.pwrite(ledger, os.urandom(SLOT_SIZE), 0)
        yield ledger
    finally:
        os.close(ledger)


def _offset(nonce: bytes) -> int:
    return (1 + int.from_bytes(nonce) % SLOTS) * SLOT_SIZE
