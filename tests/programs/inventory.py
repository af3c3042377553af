"""Tries the entries of the engine's inventory, and the numbers around them, against the running kernel."""

import ctypes
import errno
import os
import socket as S
import struct
from pathlib import Path

from calls import IS_ARM, SYS, call, libc  # noqa: F401

LEVELS = {"socket": 1, "ip": 0, "ipv6": 41, "tcp": 6, "udp": 17, "netlink": 270}
CAPTURED = ("always", "noted")
PROGRAM = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 4000))
NUMBERS = [struct.pack("i", n) for n in (0, 1, 2, 7, 64, 3000, 70000)]
VALUES = {
    "SO_LINGER": [struct.pack("ii", 1, 3)],
    "SO_RCVTIMEO": [struct.pack("ll", 3, 0)],
    "SO_SNDTIMEO": [struct.pack("ll", 4, 0)],
    "SO_BINDTODEVICE": [b"lo"],
    "SO_BINDTOIFINDEX": [struct.pack("i", 1)],
    "SO_ATTACH_FILTER": [struct.pack("HP", 1, ctypes.addressof(PROGRAM))],
    "SO_TXTIME": [struct.pack("ii", 1, 1)],
    "IP_OPTIONS": [b"\1\1\1\1"],
    "IP_UNICAST_IF": [struct.pack("!i", 1)],
    "IPV6_UNICAST_IF": [struct.pack("!i", 1)],
    "IP_LOCAL_PORT_RANGE": [struct.pack("HH", 40000, 50000)],
    "TCP_CONGESTION": [b"reno", b"cubic"],
}


def table(wanted):
    """The fate and name of each number of a list, or the fate of each name where it has no numbers."""
    found = {}
    for words in map(str.split, Path(__file__).with_name("inventory.txt").read_text().splitlines()):
        for name, _, number in (word.partition("=") for word in words[2:] if words[0] == wanted):
            found[int(number, 0) if number else name] = words[1], name
    return found


def get(socket, level, number):
    # A filter's length counts its instructions.
    value, length = ctypes.create_string_buffer(512), ctypes.c_int(64)
    result = call(SYS.getsockopt, socket.fileno(), level, number, value, ctypes.byref(length))
    return result or value.raw


def put(socket, level, number, value):
    return call(SYS.setsockopt, socket.fileno(), level, number, value, len(value))


def tcp(family, host, role):
    listener = S.create_server((host, 0), family=family)
    if role == "listening":
        return [listener]
    client = S.create_connection(listener.getsockname()[:2])
    return [client, listener.accept()[0]][:: 1 if role == "client" else -1]


def udp(family, host):
    socket = S.socket(family, S.SOCK_DGRAM)
    socket.connect((host, 9))
    return [socket]


# Each makes the socket to try, and any that must stay open with it.
KINDS = {
    "idle tcp": (lambda: [S.socket()], "socket ip tcp"),
    "listening tcp6": (lambda: tcp(S.AF_INET6, "::", "listening"), "socket ipv6 tcp"),
    "client tcp": (lambda: tcp(S.AF_INET, "127.0.0.1", "client"), "socket ip tcp"),
    "accepted tcp6": (lambda: tcp(S.AF_INET6, "::1", "accepted"), "ipv6 tcp"),
    "idle udp6": (lambda: [S.socket(S.AF_INET6, S.SOCK_DGRAM)], "ip ipv6 udp"),
    "connected udp": (lambda: udp(S.AF_INET, "127.0.0.1"), "socket ip udp"),
    "connected udp6": (lambda: udp(S.AF_INET6, "::1"), "ipv6"),
    "unix": (lambda: list(S.socketpair()), "socket"),
    "netlink": (lambda: [S.socket(S.AF_NETLINK, S.SOCK_RAW)], "netlink"),
}


def options_of(socket, lists):
    entries = [(LEVELS[name], *entry) for name in lists.split() for entry in table(name).items()]
    # The kernel moves these by itself.
    of_tcp = ["SO_SNDBUF", "SO_RCVBUF", "IP_MULTICAST_TTL", "IPV6_MULTICAST_IF", "IPV6_MULTICAST_HOPS"]
    moving = ["SO_INCOMING_CPU"] + of_tcp * (socket.getsockopt(S.SOL_SOCKET, S.SO_PROTOCOL) == S.IPPROTO_TCP)
    values = {name: get(socket, level, n) for level, n, (fate, name) in entries if fate in CAPTURED}
    locks = int.from_bytes(get(socket, 1, 72)[:4], "little")
    kept = [name for bit, name in enumerate(["SO_SNDBUF", "SO_RCVBUF"]) if locks >> bit & 1]
    return {name: value for name, value in values.items() if name in kept or name not in moving}


def set_each_option():
    """A socket of each kind for each option that can be changed on it. Also gives the options that none took."""
    held, untried = [], {name for level in LEVELS for fate, name in table(level).values() if fate in CAPTURED}
    for kind, (make, lists) in KINDS.items():
        for level, number, (fate, name) in (
            (LEVELS[it], *entry) for it in lists.split() for entry in table(it).items()
        ):
            sockets = make() if fate in CAPTURED else []
            for value in VALUES.get(name, NUMBERS) if sockets else []:
                before = get(sockets[0], level, number)
                if put(sockets[0], level, number, value) == 0 and get(sockets[0], level, number) != before:
                    untried.discard(name)
                    held.append((f"{name} on {kind}", sockets, lists))
                    break
    return held, untried


def describe(held):
    return {(what, *option) for what, sockets, lists in held for option in options_of(sockets[0], lists).items()}


def check_the_rest_is_out_of_reach():
    for kind, (make, lists) in KINDS.items():
        for name in lists.split():
            entries, sockets = table(name), make()
            for number in range(256):
                fate, what = entries.get(number, ("absent", number))
                outcome = put(sockets[0], LEVELS[name], number, struct.pack("i", 1))
                assert fate != "absent" or outcome == -errno.ENOPROTOOPT, (kind, name, what, outcome)
                assert fate != "privileged" or outcome < 0, (kind, name, what, outcome)
    folder = os.open(".", os.O_RDONLY)
    calls = {
        "prctl": (range(200), lambda number: call(SYS.prctl, number, 1, 0, 0, 0)),
        "fcntl": ([*range(64), *range(1024, 1100)], lambda number: call(SYS.fcntl, folder, number, 0)),
    }
    if not IS_ARM:
        options = (high << 12 | low for high in range(1, 8) for low in range(64))
        calls["arch_prctl"] = options, lambda number: call(158, number, 1)
    for name, (numbers, attempt) in calls.items():
        entries = table(name)
        for number in numbers:
            fate, what = entries.get(number, ("absent", number))
            assert fate != "absent" or attempt(number) == -errno.EINVAL, (name, what)
            assert fate != "privileged" or attempt(number) in (-errno.EPERM, -errno.EINVAL), (name, what)
    assert {call(number, 0, 0, 0, 0, 0) for number in (SYS.mbind, 450, *range(470, 600))} == {-errno.ENOSYS}


def writable_files():
    entries = [entry for folder in ("self", "thread-self") for entry in Path("/proc", folder).iterdir()]
    return {
        entry.name for entry in entries if not entry.is_symlink() and entry.stat().st_mode & 0o200 and entry.is_file()
    }
