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
import glob
import hashlib
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mobistream.system import locks
from mobistream.system.lifecycle import handover

Release = Callable[[], None]

NONCE_SIZE = 5
# A copy of the disk does not take these serial numbers along.
_SERIALS = (
    "/sys/firmware/devicetree/base/serial-number",
    "/sys/devices/soc0/serial_number",
    "/sys/class/dmi/id/product_uuid",
    "/sys/block/mmcblk*/device/cid",
    "/sys/block/nvme*/wwid",
    "/sys/block/sd*/device/wwid",
)


class Origin(NamedTuple):
    """Hashes of where an instance runs. One that is not known is random, and so matches none."""

    hardware: bytes
    boot: bytes
    namespace: bytes
    folder: bytes

    @classmethod
    def from_facts(cls, hardware: str, boot: str, namespace: str, folder: str) -> "Origin":
        if not boot:  # A restart would pass for a reboot, and a clone for this machine.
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
    origin = Origin.from_facts(hardware(), boot(), namespace, folder)
    return instance or origin.instance(nonce), releases.close


def is_dead(instance: bytes, own_instance: bytes) -> bool:
    """The answer is no if it is alive, and also if this machine can't know."""
    theirs, ours = Origin.of(instance), Origin.of(own_instance)
    if theirs.is_other_boot_of(ours):
        return True
    try:
        if theirs.namespace == ours.namespace:
            lock = _bind_abstract
        elif theirs.folder == Origin.from_facts("", boot(), "", _folder()).folder:
            lock = locks.claim  # The folder is still the one that it took its lock in.
        else:
            return False
        if release := lock(instance[-NONCE_SIZE:].hex()):
            release()
    except OSError:  # We may be out of descriptors.
        return False
    return release is not None


def _bind_abstract(name: str) -> Release | None:
    """A lock with no file, which all of a Linux network namespace sees."""
    if inherited := handover.take_socket(label := f"abstract lock {name}"):
        return inherited.close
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
        path.symlink_to(os.urandom(8).hex())  # Unlike a file's content, a link appears whole.
    return f"{os.readlink(path)} {path.lstat().st_ino}"


def _hash(fact: str, size: int, within: str = "") -> bytes:
    if not fact:
        return os.urandom(size)
    return hashlib.sha256(f"mobistream origin {within} {fact}".encode()).digest()[:size]


# These facts tell this machine, and this boot of it, from all others. An unknown one is empty.


def boot() -> str:
    """The kernel's random id for this boot. The boot time won't do, as it moves with the clock."""
    if sys.platform == "darwin":
        return _macos_boot()
    return _read("/proc/sys/kernel/random/boot_id")


def hardware() -> str:
    """Only built-in parts count, as one that comes and goes would hide a reboot."""
    if sys.platform == "darwin":
        return _macos_hardware()
    permanent_wired = [
        f"{card}/address"
        for card in glob.glob("/sys/class/net/e*")
        if _read(f"{card}/addr_assign_type") == "0" and os.path.exists(f"{card}/device")
    ]
    paths = [*permanent_wired, *(path for pattern in _SERIALS for path in glob.glob(pattern))]
    serials = (_read(path) for path in paths if "/usb" not in os.path.realpath(path))
    # Linux makes these up for a disk with no unique id, and emulators give all disks the same.
    unique = (each for each in serials if not each.startswith(("t10.", "nvme.")))
    return " ".join(sorted(unique)).strip()


def _macos_boot() -> str:
    import ctypes  # Some builds of Python lack it, and Linux needs none of it.

    text = ctypes.create_string_buffer(64)
    size = ctypes.pointer(ctypes.c_size_t(len(text)))
    libc = ctypes.CDLL(None)
    failed = libc.sysctlbyname(b"kern.bootsessionuuid", text, size, None, ctypes.c_size_t(0))
    return "" if failed else text.value.decode()


def _macos_hardware() -> str:
    """A network card's address won't do, as recent releases show the same one on every Mac."""
    import ctypes

    uuid, one_second = ctypes.create_string_buffer(16), (ctypes.c_long * 2)(1, 0)
    failed = ctypes.CDLL(None).gethostuuid(uuid, one_second)
    return "" if failed or not any(uuid.raw) else uuid.raw.hex()


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""
