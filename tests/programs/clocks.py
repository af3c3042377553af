"""Starts every kind of timeout, and tells whether any counted the seconds in `go`, for which it was away."""

import ctypes
import select
import signal
import struct
import threading
import time
from pathlib import Path

LENGTH = 1.5
libc, ended = ctypes.CDLL(None), {}


def timerfd():
    timer = libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
    libc.timerfd_settime(timer, 0, struct.pack("4q", 0, 0, *divmod(int(LENGTH * 1e9), 10**9)), None)
    select.select([timer], [], [])


def alarm():
    signal.setitimer(signal.ITIMER_REAL, LENGTH)
    signal.sigwait([signal.SIGALRM])


def measure(name, wait):
    start = time.monotonic(), time.time()
    wait()
    ended[name] = time.monotonic() - start[0], time.time() - start[1]


waits = {
    "sleep": lambda: time.sleep(LENGTH),
    "select": lambda: select.select([], [], [], LENGTH),
    "epoll": lambda: select.epoll().poll(LENGTH),
    "lock": lambda: threading.Event().wait(LENGTH),
    "timerfd": timerfd,
    "alarm": alarm,
}
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
start = time.monotonic(), time.time()
threads = [threading.Thread(target=measure, args=each) for each in waits.items()]
for thread in threads:
    thread.start()
Path("ready").touch()
while not Path("go").exists():
    time.sleep(0.01)
for thread in threads:
    thread.join()
lag = (time.time() - start[1]) - (time.monotonic() - start[0])
early = {name: times for name, times in ended.items() if times[0] < LENGTH - 0.01}
print("on time" if not early and lag >= float(Path("go").read_text()) else f"{early}, the clock lags by {lag}")
