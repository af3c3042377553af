"""Counts its turns in memory and in a file, and fails if they differ. Each turn downloads, then asks the model."""

import os
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

TURNS = 20
FILE = Path("count")


def persist(work: Callable[[], object]) -> None:
    """Outlasts a full disk, and a connection that ended with the daemon."""
    while True:
        try:
            work()
            return
        except Exception:
            time.sleep(0.05)


def fetch(path: str, body: bytes | None) -> None:
    with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + path, body) as response:
        while response.read(1 << 14):
            pass


def write(turn: int) -> None:
    Path("next").write_text(str(turn))
    Path("next").replace(FILE)


for turn in range(TURNS):
    assert int(FILE.read_text()) == turn
    persist(partial(fetch, "/files/1", None))
    # No step has the download yet, so this is when a `gc` could take it.
    time.sleep(0.1)
    persist(partial(fetch, "/chat/completions", b'{"model": "m", "messages": [{"role": "user", "content": "go"}]}'))
    persist(partial(write, turn + 1))
