"""Runs a command on a terminal of 33 by 99. Before `--` come pairs of what to wait for and what to type then."""

import os
import pty
import sys
import termios

split = sys.argv.index("--")
pid, terminal = pty.fork()
if pid == 0:
    termios.tcsetwinsize(0, (33, 99))
    os.execvp(sys.argv[split + 1], sys.argv[split + 1 :])
seen = b""
try:
    for awaited, keys in zip(sys.argv[1:split:2], sys.argv[2:split:2], strict=True):
        start = len(seen)
        while awaited.encode() not in seen[start:]:
            seen += os.read(terminal, 9999)
        os.write(terminal, keys.encode())
    while True:
        seen += os.read(terminal, 9999)
except OSError:
    print(seen.decode().replace("\r", ""))
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
