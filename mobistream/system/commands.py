"""What the commands ask of the operating system, beyond what an endpoint does."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

# Only Linux answers on all of 127.0.0.0/8.
SPARE_LOOPBACK_IPS = [f"127.0.0.{n}" for n in (range(2, 255) if sys.platform == "linux" else [1])]
IPV4_SETTINGS = Path("/proc/sys/net/ipv4/conf")
STRICT_FILTER = 1


@dataclass(frozen=True)
class ProcessInfo:
    command: list[str]
    is_stopped: bool
    shares_runtime_folder: bool


def process_info(pid: int) -> ProcessInfo | None:
    """What the kernel tells us of a process, or None if it has ended."""
    import psutil  # It is slow to import, and `connect` has no need of it.

    try:
        found = psutil.Process(pid).as_dict(["cmdline", "environ", "status", "uids"])
    except psutil.NoSuchProcess:
        return None
    if found["status"] == psutil.STATUS_ZOMBIE:
        return None
    environment, name = found["environ"], "MOBISTREAM_RUNTIME_DIR"
    is_ours = environment is not None and found["uids"].effective == os.geteuid()
    return ProcessInfo(
        command=found["cmdline"] or [],
        is_stopped=found["status"] == psutil.STATUS_STOPPED,
        shares_runtime_folder=is_ours and environment.get(name) == os.environ.get(name),
    )


def filters_strictly(interface: str) -> bool:
    """Is `rp_filter` strict there? The kernel goes by the higher of two values."""
    files = (IPV4_SETTINGS / name / "rp_filter" for name in ("all", interface))
    try:
        return max(int(file.read_text()) for file in files) == STRICT_FILTER
    except OSError:
        return False


def close_all_but(kept: int) -> None:
    """Without `close_range`, `os.closerange` would try each of up to a billion descriptors."""
    with contextlib.suppress(OSError):  # If a sandbox hides them, they close when we exit.
        for number in set(map(int, os.listdir("/dev/fd"))) - {kept}:
            with contextlib.suppress(OSError):  # One of them was the listing's own.
                os.close(number)
