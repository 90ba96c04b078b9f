"""Instance ids, which show where an instance ran, so that only that machine can call it dead.

Holding an instance's key proves nothing, since a cloned disk has it too. So an id is four hashes
and a random part. The instance is known to be dead if it ran

- on this hardware, under another boot, or
- in this network namespace or with this runtime folder, and no longer holds its lock there.

The namespace serves where /tmp is made anew for each run, as in a systemd unit with PrivateTmp or
a restarted pod. The folder serves where the namespace is, as in a restarted container.
"""

import contextlib
import errno
import hashlib
import os
import socket
from collections.abc import Callable
from typing import NamedTuple

from mobistream.system import handover, locks, machine

Release = Callable[[], None]

NONCE_SIZE = 5


class Origin(NamedTuple):
    """Hashes of where an instance runs. One that is not known is random, and so matches none."""

    hardware: bytes
    boot: bytes
    namespace: bytes
    folder: bytes

    @classmethod
    def from_facts(cls, hardware: str, boot: str, namespace: str, folder: str) -> "Origin":
        if not boot:  # Then a restart would pass for a reboot, and a clone for this machine.
            hardware = namespace = folder = ""
        return cls(
            _hash(hardware, 3), _hash(boot, 2), _hash(namespace, 3, boot), _hash(folder, 3, boot)
        )

    @classmethod
    def of(cls, instance: bytes) -> "Origin":
        return cls(instance[:3], instance[3:5], instance[5:8], instance[8:11])

    def instance(self, random: bytes) -> bytes:
        return b"".join(self) + random[:NONCE_SIZE]

    def is_other_boot_of(self, other: "Origin") -> bool:
        return self.hardware == other.hardware and self.boot != other.boot

    def shares_machine_with(self, other: "Origin") -> bool:
        same_locks = self.namespace == other.namespace or self.folder == other.folder
        return same_locks or self.is_other_boot_of(other)


def register(instance: bytes | None = None) -> tuple[bytes, Release]:
    """An instance id, which counts as alive until the function is called or the process ends.

    It is new, unless this process had `instance` before it reloaded.
    """
    nonce = instance[-NONCE_SIZE:] if instance else os.urandom(NONCE_SIZE)
    releases = contextlib.ExitStack()

    def held(lock: Callable[[str], Release | None], scope: Callable[[], str]) -> str:
        """Without our lock in it, a scope must not show in the id."""
        with contextlib.suppress(OSError):
            if release := lock(nonce.hex()):
                releases.callback(release)
                return scope()
        return ""

    namespace, folder = held(_bind_abstract, _namespace), held(locks.claim, _folder)
    origin = Origin.from_facts(machine.hardware(), machine.boot(), namespace, folder)
    return instance or origin.instance(nonce), releases.close


def is_dead(instance: bytes, own_instance: bytes) -> bool:
    """False if it is alive, or if this machine can't know."""
    theirs, ours = Origin.of(instance), Origin.of(own_instance)
    if theirs.is_other_boot_of(ours):
        return True
    try:
        if theirs.namespace == ours.namespace:
            lock = _bind_abstract
        elif theirs.folder == Origin.from_facts("", machine.boot(), "", _folder()).folder:
            lock = locks.claim  # The folder is still the one that it took its lock in.
        else:
            return False
        if release := lock(instance[-NONCE_SIZE:].hex()):
            release()
    except OSError:  # out of descriptors, say
        return False
    return release is not None


def _bind_abstract(name: str) -> Release | None:
    """A lock with no file, which all of a Linux network namespace sees."""
    if inherited := handover.take(label := f"abstract lock {name}"):
        return handover.keep(label, socket.socket(fileno=inherited)).close
    sock = handover.keep(label, socket.socket(socket.AF_UNIX))
    try:
        sock.bind(f"\0mobistream-{name}")
    except OSError as error:
        sock.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return sock.close


def _namespace() -> str:
    return os.readlink("/proc/self/ns/net")


def _folder() -> str:
    """A name that the runtime folder gets on first use. The inode tells a copy from it.

    It is older than any lock and gets no upkeep, so a cleaner that takes a lock takes it too.
    """
    path = locks.runtime_folder() / "name"
    with contextlib.suppress(FileExistsError):
        path.symlink_to(os.urandom(8).hex())  # which appears whole, unlike a file's content
    return f"{os.readlink(path)} {path.lstat().st_ino}"


def _hash(fact: str, size: int, within: str = "") -> bytes:
    if not fact:
        return os.urandom(size)
    return hashlib.sha256(f"mobistream origin {within} {fact}".encode()).digest()[:size]
