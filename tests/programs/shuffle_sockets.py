"""Does random things to some sockets of one kind, says so, and at a line of input describes each and reads it out."""

import contextlib
import errno
import os
import random
import select
import socket as S
import struct
import sys
import time

seed = int(sys.argv[1])
dice = random.Random(seed)
is_unix, kind = seed % 2, [S.SOCK_STREAM, S.SOCK_DGRAM, S.SOCK_STREAM][seed // 2 % 3]
sockets = []


def address(socket):
    if is_unix:
        return dice.choice(["a", "b", os.path.abspath("c"), "\0a", "\0b"])
    hosts = ["", "127.0.0.1", "127.0.0.2"] if socket.family == S.AF_INET else ["::", "::1", "::ffff:127.0.0.1"]
    return dice.choice(hosts), dice.choice([7001, 7002])


def act(socket):
    acts = [
        lambda: socket.bind(address(socket)),
        lambda: (socket.bind(address(socket)), socket.listen(9)),
        lambda: socket.connect(address(socket)),
        lambda: socket.connect(dice.choice(sockets).getsockname()),
        lambda: [sockets.append(it.accept()[0]) for it in select.select(sockets, [], [], 0)[0] if is_listening(it)],
        lambda: socket.send(dice.randbytes(3), S.MSG_DONTWAIT),
        lambda: socket.sendto(dice.randbytes(3), S.MSG_DONTWAIT, dice.choice(sockets).getsockname()),
    ]
    rarer = [
        lambda: (sockets.remove(socket), socket.close()),
        lambda: socket.shutdown(dice.randrange(3)),
        lambda: socket.setsockopt(S.SOL_SOCKET, dice.choice([S.SO_REUSEADDR, S.SO_REUSEPORT]), dice.randrange(2)),
        lambda: sockets.extend(S.socketpair(type=kind)) if is_unix else socket.setsockopt(41, S.IPV6_V6ONLY, 1),
        lambda: os.unlink(dice.choice("abc")),
    ]
    dice.choice(acts * 2 + rarer)()


def is_listening(socket):
    return socket.getsockopt(S.SOL_SOCKET, S.SO_ACCEPTCONN)


def attempt(work, *arguments):
    try:
        return work(*arguments)
    except OSError as error:
        return errno.errorcode.get(error.errno)


def describe(socket):
    socket.setblocking(False)
    names = [attempt(socket.getsockname), attempt(socket.getpeername)]
    if is_listening(socket):
        accepted = iter(lambda: attempt(lambda: describe(socket.accept()[0])), "EAGAIN")
        return names, [each for _, each in zip(range(9), accepted, strict=False)]
    read = [attempt(socket.recvfrom, 99) for _ in range(9)]
    if kind == S.SOCK_STREAM:
        read = b"".join(it[0] for it in read if type(it) is tuple), {it for it in read if type(it) is str}
    return names, read


for _ in range(70):
    if len(sockets) < 3 or dice.random() < 0.15:
        sockets.append(S.socket(S.AF_UNIX if is_unix else dice.choice([S.AF_INET, S.AF_INET6]), kind))
        sockets[-1].setsockopt(S.SOL_SOCKET, S.SO_SNDTIMEO, struct.pack("ll", 0, 20_000))
        sockets[-1].setsockopt(S.SOL_SOCKET, S.SO_REUSEADDR, 1)
    with contextlib.suppress(OSError, TypeError):
        act(dice.choice(sockets))
time.sleep(0.05)
for each in sockets:
    each.getsockopt(S.SOL_SOCKET, S.SO_ERROR)
    # What waits to be accepted with data makes a Unix socket's step incomplete.
    while is_unix and seed % 3 and is_listening(each) and select.select([each], [], [], 0)[0]:
        if type(accepted := attempt(each.accept)) is str:
            break
        sockets.append(accepted[0])
print(flush=True)
input()
with open("described", "w") as file:
    print(*map(describe, sockets), sep="\n", file=file)
