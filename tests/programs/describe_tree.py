"""Prints all that a program can learn of the files under a folder. Times are left out unless --times is given."""

import hashlib
import os
import stat
import sys


def describe(path, first_names):
    status = os.lstat(path)
    facts = [path, stat.filemode(status.st_mode), status.st_uid, status.st_gid]
    if "--times" in sys.argv:
        facts.append(status.st_mtime_ns)
    if stat.S_ISLNK(status.st_mode):
        facts.append(os.readlink(path))
    else:
        facts.append({name: os.getxattr(path, name) for name in sorted(os.listxattr(path))})
    if stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            digest = hashlib.sha256(file.read()).hexdigest()[:12]
        facts += [status.st_size, digest, status.st_nlink, first_names.setdefault(status.st_ino, path)]
    print(*facts)
    if stat.S_ISDIR(status.st_mode):
        for name in sorted(os.listdir(path)):
            describe(os.path.join(path, name), first_names)


describe(os.fsencode(sys.argv[1]), {})
