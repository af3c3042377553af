"""Plays a trainer, with a scripted model's server in the same process. It prints one sentence.

Its arguments are the executable, the project, the manner of sampling, and the agent's program.
"""

import itertools
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from coppice import Client, meta
from coppice._chat_server import ChatServer, Completion
from coppice._wire import Json

executable, project, manner, *program = sys.argv[1:]
SLOTS, SECONDS, BATCHES, TREES = 8, 0.25, 6, 2 if manner == "flat" else 4
tasks = [meta.Task(project, "", "tail -n 1 notes | grep -q 1", name=f"t{it}", setup="sleep 1") for it in range(8)]
names, job = itertools.cycle(task.name for task in tasks), meta.Job(jobs=32, client=Client(executable=executable))


class Server:
    """It works on `SLOTS` requests at a time, and the rest wait."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.slots = seconds, threading.Semaphore(SLOTS)
        self.spans: list[tuple[float, float]] = []
        self.agent = meta.Agent(program, model="m", upstream=ChatServer(self.complete).url)

    def complete(self, request: Json) -> Completion:
        with self.slots:
            start = time.monotonic()
            time.sleep(self.seconds)
            self.spans.append((start, time.monotonic()))
        prompt, text = "".join(it["content"] for it in request["messages"]), random.choice(["Red.", "Blue."])
        return Completion(list(prompt.encode()), list(text.encode()), [-0.1] * len(text), text, False)

    def load(self, start: float, end: float) -> str:
        spans = sorted(
            (max(first, start), min(last, end)) for first, last in self.spans if first < end and last > start
        )
        busy, reached = 0.0, start
        for first, last in spans:
            busy, reached = busy + max(0, last - max(first, reached)), max(reached, last)
        used = sum(last - first for first, last in spans) / SLOTS
        return f"busy {busy / (end - start):.1%} of the time, with {used / (end - start):.1%} of its slots in use"


def batches_of(pool: meta.Pool) -> Callable[[int], list[meta.Group]]:
    stream = pool.sample(names)

    def batch(number: int) -> list[meta.Group]:
        source = pool.sample(itertools.islice(names, TREES)) if manner == "drain" else stream
        groups = list(itertools.islice(source, TREES))
        if manner == "hold":
            pool.hold()
        pool.resume(str(number), model=f"m{number}" if manner in ("overlap", "flat") else None)
        assert all(group.rows and not group.job.failures for group in groups), groups
        return groups

    return batch


def load(server: Server, batch: Callable[[int], object]) -> str:
    """The first two batches set the tasks up, and don't count."""
    for number in 1, 2:
        batch(number)
    start = time.monotonic()
    for number in range(BATCHES):
        batch(3 + number)
    end = time.monotonic()
    time.sleep(2 * SECONDS)
    return f"{(end - start) / BATCHES:.2f} s a batch, and the server was {server.load(start, end)}"


def anew(agent: meta.Agent) -> None:
    with tempfile.TemporaryDirectory() as folder:
        done = meta.rollout(random.sample(tasks, TREES), agent, roots=4, siblings=2, out=f"{folder}/rows", job=job)
    assert done.job.is_finished, done


def mebibytes() -> tuple[float, float]:
    """The whole machine's memory that no file backs, so that a leak in the kernel shows too, and the store's disk."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    memory = sum(int(fields[f"{it}:"]) for it in ("AnonPages", "Shmem", "SUnreclaim", "PageTables", "KernelStack"))
    # Files go while they are counted.
    used = subprocess.run(["du", "-skx", os.environ["COPPICE_HOME"]], capture_output=True, check=False).stdout
    return memory / 1024, int(used.split()[0]) / 1024


def growth(batch: Callable[[int], object]) -> str:
    sizes, (before, _) = [], mebibytes()
    for number in range(1, 101):
        batch(number)
        sizes.append(mebibytes())
    memory, disk = (
        ", ".join(f"{max(size[kind] for size in sizes[first:][:20]) - base:.0f}" for first in range(0, 100, 20))
        for kind, base in enumerate([before, 0])
    )
    return f"the most in each 20 of 100 batches was {memory} MiB of memory, and {disk} MiB of disk"


server = Server(0 if manner == "flat" else SECONDS)
if manner == "anew":
    print(load(server, lambda _: anew(server.agent)))
else:
    with meta.Pool(tasks, server.agent, roots=4, siblings=2, mix_weights=manner == "hold", job=job) as pool:
        print(growth(batches_of(pool)) if manner == "flat" else load(server, batches_of(pool)))
