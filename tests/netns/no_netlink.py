"""Run a command under the seccomp filter that systemd's `RestrictAddressFamilies` would set."""

import ctypes
import errno
import os
import socket
import sys

PREFIX = sys.executable, __file__

# From seccomp.h.
ALLOW, FAIL_WITH, EQUALS = 0x7FFF0000, 0x00050000, 4


class Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("value", ctypes.c_uint64),
        ("unused", ctypes.c_uint64),
    )


def forbid_netlink():
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(ALLOW))
    call = seccomp.seccomp_syscall_resolve_name(b"socket")
    is_netlink = ctypes.byref(Comparison(0, EQUALS, socket.AF_NETLINK))
    action = FAIL_WITH | errno.EAFNOSUPPORT
    assert seccomp.seccomp_rule_add_array(rules, action, call, 1, is_netlink) == 0
    assert seccomp.seccomp_load(rules) == 0


if __name__ == "__main__":
    forbid_netlink()
    os.execvp(sys.argv[1], sys.argv[1:])
