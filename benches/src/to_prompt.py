"""Times an agent from its command to its prompt in this folder, directly and under coppice, in turn."""

import json
import os
import pty
import re
import select
import signal
import statistics
import subprocess
import sys
import termios
import time
from pathlib import Path

COPPICE, AGENT = sys.argv[1:]
ROUNDS = 15
PROMPT = re.compile(rb"shift\+tab|shortcuts")
# Without these, Claude Code waits for its vendor's servers before it shows a prompt.
OFFLINE = ["ANTHROPIC_BASE_URL=http://127.0.0.1:9", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"]
REPLIES = {b"\x1b[6n": b"\x1b[1;1R", b"\x1b[c": b"\x1b[?62c"}


def set_up() -> None:
    """As after a first start in this project, with made-up keys."""
    home, project = Path.home(), str(Path.cwd())
    (home / ".codex").mkdir(parents=True)
    claude = {"hasCompletedOnboarding": True, "primaryApiKey": "sk-made-up-key"}
    (home / ".claude.json").write_text(json.dumps(claude | {"projects": {project: {"hasTrustDialogAccepted": True}}}))
    (home / ".codex/auth.json").write_text('{"OPENAI_API_KEY": "sk-made-up-key"}')
    trust = f'projects."{project}".trust_level = "trusted"'
    (home / ".codex/config.toml").write_text(f"features.daemon_auto_start = false\n{trust}")
    os.environ.update(TERM="xterm-256color", LANG="C.UTF-8")
    commit = "git -c user.name=bench -c user.email= -c gc.auto=0 commit -qm all"
    subprocess.run(f"git init -q; git add .; {commit}; git gc -q; sync", shell=True, check=True)


def to_prompt(*command: str) -> float:
    start = time.monotonic()
    pid, terminal = pty.fork()
    if not pid:
        termios.tcsetwinsize(0, (40, 120))
        os.execv(command[0], command)
    seen = b""
    while not PROMPT.search(seen):
        if not select.select([terminal], [], [], 60)[0]:
            raise TimeoutError(f"{command} printed only {seen!r}")
        more = os.read(terminal, 65536)
        seen += more
        os.write(terminal, b"".join(reply for question, reply in REPLIES.items() if question in more))
    taken = time.monotonic() - start
    os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    os.close(terminal)
    return taken


def coppice(*words: str) -> None:
    subprocess.run([COPPICE, *words], check=True, stdout=subprocess.DEVNULL)


def recorded(name: str) -> float:
    """Each has a branch of the project beside it, and an edit to take in."""
    with open(name, "w") as file:
        file.write(name)
    taken = to_prompt(COPPICE, "run", name, "--upstream", "http://127.0.0.1:9", "--", AGENT)
    coppice("pause", name)
    time.sleep(2)
    return taken


set_up()
try:
    first = recorded("first")
    rounds = []
    for number in range(ROUNDS):
        direct, warm = to_prompt("/usr/bin/env", *OFFLINE, AGENT), recorded(f"warm-{number}")
        coppice("daemon", "stop")
        rounds.append((direct, warm, recorded(f"cold-{number}")))
finally:
    coppice("daemon", "stop")
columns = [
    f"{statistics.median(times):.2f} s {how} (slowest {max(times):.2f})"
    for times, how in zip(zip(*rounds, strict=True), ["directly", "in a branch", "with no daemon running"], strict=True)
]
print(f"{Path(AGENT).name} reaches its prompt in {', '.join(columns)}. The store's first run took {first:.2f} s.")
