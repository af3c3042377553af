"""Uses `coppice shell main` through a terminal, as a person would."""

import os
import pty
import select
import termios

pid, terminal = pty.fork()
if not pid:
    termios.tcsetwinsize(0, (30, 100))
    os.execlp("coppice", "coppice", "shell", "main")


def expect(wanted, keys=b"", again=b""):
    os.write(terminal, keys)
    seen = b""
    for _ in range(300):
        if wanted in seen:
            return
        if select.select([terminal], [], [], 0.1)[0]:
            seen += os.read(terminal, 65536)
        else:
            os.write(terminal, again)
    raise AssertionError(f"no {wanted} in {seen}")


expect(b"[main] ")
expect(b"30 100", b"greet $shown >typed; stty size\r")
termios.tcsetwinsize(terminal, (40, 120))
expect(b"40 120", again=b"stty size\r")
expect(b"2\r\n", b"sh -c 'expr 1 + 1; exec sleep 600'\r")
expect(b"Stopped", b"\x1a")
expect(b"4\r\n", b"bg; sh -c 'expr 2 + 2; exec sleep 600'\r")
expect(b"[main] ", b"\x03")
expect(b"\n20000\r\n", b"seq 20000; exit 3\r")
print("status", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
assert termios.tcgetattr(terminal)[3] & termios.ECHO
