"""What tells this machine, and this boot of it, from all others. What is not known is empty."""

import glob
import os
import sys
from pathlib import Path

# Serial numbers that a copy of the disk does not take along.
_SERIALS = (
    "/sys/firmware/devicetree/base/serial-number",
    "/sys/devices/soc0/serial_number",
    "/sys/class/dmi/id/product_uuid",
    "/sys/block/mmcblk*/device/cid",
    "/sys/block/nvme*/wwid",
    "/sys/block/sd*/device/wwid",
)


def boot() -> str:
    """The kernel's random id for this boot. The boot time won't do, as it moves with the clock."""
    if sys.platform == "darwin":
        return _macos_boot()
    return _read("/proc/sys/kernel/random/boot_id")


def hardware() -> str:
    """Only what is built in: a part that comes and goes would hide a reboot."""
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
    return " ".join(
        sorted(each for each in serials if not each.startswith(("t10.", "nvme.")))
    ).strip()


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
