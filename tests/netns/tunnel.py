"""Make two tun devices, and pass packets between them as a VPN does: `tunnel.py NAME NAME`."""

import contextlib
import os
import select
import sys

from delay import LARGEST_PACKET, attach


def main(*names):
    near, far = map(attach, names)
    print("attached", flush=True)
    while True:
        for device in select.select([near, far], [], [])[0]:
            packet = os.read(device, LARGEST_PACKET)
            with contextlib.suppress(OSError):  # the other may be down
                os.write(far if device == near else near, packet)


if __name__ == "__main__":
    main(*sys.argv[1:])
