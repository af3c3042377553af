"""For each line of input prints a digest of some maps, after changing them at random if the line is "change"."""

import hashlib
import mmap
import os
import random
import sys

PAGE = mmap.PAGESIZE
rng = random.Random(1)
backing = open("backing", "w+b")
backing.write(rng.randbytes(64 * PAGE))
backing.flush()


def new_map(kind):
    file, flags = [(-1, mmap.MAP_PRIVATE), (-1, mmap.MAP_SHARED), (backing.fileno(), mmap.MAP_PRIVATE)][kind % 3]
    return mmap.mmap(file, 64 * PAGE, flags)


def change():
    index = rng.randrange(len(maps))
    chosen = maps[index]
    start = rng.randrange(len(chosen) // PAGE) * PAGE
    match rng.choice(["write"] * 4 + ["kernel", "discard", "replace", "resize", "fork"]):
        case "write":
            chosen[start : start + 8] = rng.randbytes(8)
        case "kernel":
            os.preadv(backing.fileno(), [memoryview(chosen)[start : start + 99]], rng.randrange(PAGE))
        case "discard":
            chosen.madvise(mmap.MADV_DONTNEED, start, 16 * PAGE)
        case "replace":
            chosen.close()
            maps[index] = new_map(index)
        case "resize" if index % 3 == 0:
            chosen.resize(rng.randrange(1, 600) * PAGE)
        case "fork":
            if os.fork() == 0:
                chosen[start] = 1
                os._exit(0)
            os.wait()


maps = [new_map(kind) for kind in range(6)]
for line in sys.stdin:
    for _ in range(60 if line == "change\n" else 0):
        change()
    print(*(hashlib.sha256(each).hexdigest()[:8] for each in maps), flush=True)
