"""The side of `e2b.rs` that uses E2B's SDK. For each line, a function's name, it prints what that returns.

e2b_client.py COPPICE IMAGE
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from e2b.sandbox_async.main import AsyncSandbox
from e2b.sandbox_sync.main import Sandbox

import coppice

FIRST_COMMAND = "echo changed >note"
CROWD = 200
MEBIBYTES = 512


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def first_command(start: Callable[[], Sandbox]) -> float:
    began, box = time.perf_counter(), start()
    box.commands.run(FIRST_COMMAND)
    seconds = time.perf_counter() - began
    box.kill()
    return seconds


def create() -> float:
    return first_command(Sandbox.create)


def fork() -> float:
    def start() -> Sandbox:
        [copy] = main.fork()
        assert isinstance(copy, Sandbox), copy
        return copy

    return first_command(start)


def nothing() -> float:
    return timed(lambda: main.commands.run(":"))


def nothing_of_ours() -> float:
    return timed(lambda: branch.run(["/bin/bash", "-l", "-c", ":"]))


def crowd() -> str:
    async def use(number: int) -> AsyncSandbox:
        box = await AsyncSandbox.create()
        await box.files.write("n", str(number))
        assert (await box.commands.run("grep . n")).stdout == f"{number}\n"
        return box

    async def use_all() -> None:
        await asyncio.gather(*(box.kill() for box in await asyncio.gather(*map(use, range(CROWD)))))

    seconds = timed(lambda: asyncio.run(use_all()))
    return f"{CROWD} sandboxes at once were made, written to, run in and killed in {seconds:.1f} s, with no error."


def files() -> str:
    with tempfile.NamedTemporaryFile(dir=Path(sys.argv[2]).parent) as source:
        for _ in range(MEBIBYTES):
            source.write(os.urandom(1 << 20))
        os.fsync(source.fileno())

        def dd(*words: str) -> float:
            return timed(
                lambda: subprocess.run(["dd", "bs=1M", "status=none", f"if={source.name}", *words], check=True)
            )

        writing, reading = dd(f"of={source.name}.copy", "conv=fsync"), dd("of=/dev/null", "iflag=direct")
        os.remove(f"{source.name}.copy")
        with open(source.name, "rb") as data:
            up = timed(lambda: main.files.write("large", data, use_octet_stream=True))
    sizes: list[int] = []
    down = timed(lambda: sizes.extend(map(len, main.files.read("large", format="stream"))))
    assert sum(sizes) == MEBIBYTES << 20
    peaks = [
        int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10
        for pid in (server.pid, coppice.Client().call("status")["pid"])
    ]
    return (
        f"A random file went up at {MEBIBYTES / up:.0f} MiB/s with its step, {writing / up:.2f} of `dd conv=fsync`, "
        f"and down at {MEBIBYTES / down:.0f} MiB/s, {reading / down:.2f} of `dd iflag=direct`. "
        f"For its {MEBIBYTES} MiB, the server had at most {peaks[0]} MiB of memory and the daemon {peaks[1]}."
    )


with subprocess.Popen(
    [sys.argv[1], "serve", "e2b", "--image", sys.argv[2]], stdout=subprocess.PIPE, text=True
) as server:
    try:
        assert server.stdout
        os.environ.update(server.stdout.readline().split()[1].partition("=")[::2] for _ in range(3))
        main = Sandbox.create(timeout=3600)
        branch = coppice.branch(main.sandbox_id)
        for line in sys.stdin:
            print(globals()[line.strip()](), flush=True)
    finally:
        server.terminate()
