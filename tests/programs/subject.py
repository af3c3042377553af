"""Runs setup.py, waits while it is copied, then runs check.py with the same variables."""

import os
import signal
import time
from pathlib import Path

IMPORTS = "import errno, fcntl, mmap, os, select, signal, socket, struct, subprocess, threading, time"


def until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def same(got, want):
    assert got == want, f"got {got!r:.500}, want {want!r:.500}"


def child(work=signal.pause):
    """Forks a process that ends with the status that `work` returns."""
    if pid := os.fork():
        return pid
    status = 99
    try:
        status = work() or 0
    finally:
        os._exit(status)


def stat(pid):
    """The state, parent, group and session of a process."""
    state, *ids = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:4]
    return state, *map(int, ids)


def run(file):
    exec(compile(Path(file).read_text(), file, "exec"), scope)


token, project = os.urandom(16).hex(), Path.cwd()
scope = {"until": until, "same": same, "child": child, "stat": stat}
exec(IMPORTS, scope)
run(project / "setup.py")
Path("/tmp/ready").write_text(token)
while not os.path.exists("/tmp/go"):
    time.sleep(0.02)
run(project / "check.py")
Path("/tmp/verdict").write_text(token)
os._exit(0)
