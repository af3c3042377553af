"""Ways for a thread to confine itself."""

import ctypes
import os
import struct

from calls import SYS, call, libc

ALLOW, KILL, ERRNO = 0x7FFF0000, 0x80000000, 0x50000
ALL_THREADS = 1
MAKE_FILE, BIND, SIGNALS = 1 << 8, 1, 2


def seccomp(verdicts, otherwise=ALLOW, flags=0):
    """Installs a filter with a verdict for each of some system calls."""
    code = [(0x20, 0, 0, 0)]
    for number, verdict in verdicts.items():
        code += [(0x15, 0, 1, number), (6, 0, 0, verdict)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in [*code, (6, 0, 0, otherwise)]))
    libc.prctl(38, 1, 0, 0, 0)
    return call(SYS.seccomp, 1, flags, struct.pack("HP", len(code) // 8, ctypes.addressof(code)))


def ruleset(files=0, network=0, scopes=0):
    return call(444, struct.pack("3Q", files, network, scopes), 24, 0)


def allow(rules, path):
    folder = os.open(path, os.O_PATH)
    assert call(445, rules, 1, struct.pack("=Qi", MAKE_FILE, folder), 0) == 0
    os.close(folder)


def restrict(rules):
    libc.prctl(38, 1, 0, 0, 0)
    assert call(446, rules, 0) == 0


def can_create(folder):
    try:
        os.mknod(f"{folder}/{os.urandom(4).hex()}")
    except PermissionError:
        return False
    return True
