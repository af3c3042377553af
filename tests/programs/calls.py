"""System calls by name, on either processor."""

import ctypes
import os
import types

libc = ctypes.CDLL(None, use_errno=True)
IS_ARM = os.uname().machine == "aarch64"
_NUMBERS = {
    "fcntl": (72, 25),
    "ftruncate": (77, 46),
    "get_mempolicy": (239, 236),
    "getsockopt": (55, 209),
    "getuid": (102, 174),
    "ioprio_get": (252, 31),
    "ioprio_set": (251, 30),
    "madvise": (28, 233),
    "mbind": (237, 235),
    "mlock2": (325, 284),
    "mlockall": (151, 230),
    "mmap": (9, 222),
    "prctl": (157, 167),
    "renameat": (264, 38),
    "sched_yield": (24, 124),
    "seccomp": (317, 277),
    "set_mempolicy": (238, 237),
    "setsockopt": (54, 208),
    "sync": (162, 81),
}
SYS = types.SimpleNamespace(**{name: numbers[IS_ARM] for name, numbers in _NUMBERS.items()})


def call(number, *arguments):
    """The result, or the negated error."""
    result = libc.syscall(number, *(ctypes.c_long(it) if isinstance(it, int) else it for it in arguments))
    return -ctypes.get_errno() if result == -1 else result
