"""Hold each packet that enters a tun device for some seconds, then hand it back to the kernel.

Run as `delay.py DEVICE SECONDS`. Each line of stdin gives new seconds. It stands in for netem,
which not every kernel has.
"""

import fcntl
import os
import queue
import struct
import sys
import threading
import time

# From linux/if_tun.h. With offloads, TCP passes through in pieces of 64 KiB, not of one MTU.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4, TUN_F_TSO6 = 0x1, 0x2, 0x4
LARGEST_PACKET = 1 << 17


def attach(name):
    device = os.open("/dev/net/tun", os.O_RDWR)
    flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
    fcntl.ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6)
    return device


def release(device, in_flight):
    while True:
        due, packet = in_flight.get()
        if (early := due - time.monotonic()) > 0:
            time.sleep(early)
        os.write(device, packet)


def main(name, seconds):
    device, in_flight = attach(name), queue.SimpleQueue()

    def follow_orders():
        nonlocal seconds
        for line in sys.stdin:
            seconds = float(line)

    threading.Thread(target=release, args=(device, in_flight), daemon=True).start()
    threading.Thread(target=follow_orders, daemon=True).start()
    print("attached", flush=True)
    while True:
        packet = os.read(device, LARGEST_PACKET)
        in_flight.put((time.monotonic() + seconds, packet))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
