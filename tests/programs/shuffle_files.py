"""Makes random changes under ./tree, decided by a seed and by what is there. Prints how each one went."""

import errno
import os
import random
import shutil
import sys
from pathlib import Path

rng = random.Random(sys.argv[1])


def existing(fits=os.path.lexists):
    paths = [os.path.join(folder, name) for folder, folders, files in os.walk("tree") for name in folders + files]
    return rng.choice(sorted(filter(fits, paths)) or ["tree/none"])


def anywhere():
    return os.path.join(rng.choice(sorted(folder for folder, _, _ in os.walk("tree"))), rng.choice("abcdefghijkl"))


def file():
    return existing(os.path.isfile)


def write(path, size):
    Path(path).write_bytes(rng.randbytes(size))


def overwrite(path, offset):
    with open(path, "r+b") as opened:
        opened.seek(offset)
        opened.write(rng.randbytes(9))


def choose():
    choices = [
        *[(write, anywhere(), rng.choice([0, 10, 300_000]))] * 3,
        *[(os.mkdir, anywhere())] * 4,
        *[(os.rename, existing(), anywhere())] * 3,
        (overwrite, file(), rng.randrange(400_000)),
        (os.truncate, file(), rng.randrange(9000)),
        (os.link, file(), anywhere()),
        (os.symlink, "/nowhere/at/all", anywhere()),
        (os.chmod, existing(), rng.choice([0o700, 0o755, 0o775])),
        (os.setxattr, existing(), "user.note", rng.randbytes(3)),
        (os.unlink, existing()),
        (os.rmdir, existing(os.path.isdir)),
        (shutil.rmtree, existing(os.path.isdir)),
    ]
    return rng.choice(choices)


os.umask(0o022)
os.makedirs("tree", exist_ok=True)
for _ in range(int(sys.argv[2])):
    operation, *arguments = choose()
    outcome = "ok"
    try:
        operation(*arguments)
    except OSError as error:
        outcome = errno.errorcode.get(error.errno)
    print(operation.__name__, *arguments, outcome)
