"""Does seeded git operations in the current folder, and tells whether a join has lost anything there.

shuffle WHO SEED    each line and commit that it makes names WHO
describe            prints what there is
compare COMMIT      reads an earlier description, and prints what is lost since; COMMIT must have arrived
"""

import hashlib
import json
import random
import subprocess
import sys
from pathlib import Path


def git(*words, check=True):
    done = subprocess.run(["git", "--no-optional-locks", *words], capture_output=True, text=True, check=False)
    assert done.returncode == 0 or not check, done
    return done.stdout.splitlines()


def files():
    return sorted(path for path in Path().iterdir() if path.is_file())


def shuffle(who, seed):
    pick = random.Random(f"{who} {seed}")

    def name():
        return f"{who}-{seed}-{pick.randrange(10**6)}"

    def edit():
        path = pick.choice([*files(), Path(name())])
        lines = path.read_text().splitlines() if path.exists() else []
        lines.insert(pick.randint(0, len(lines)), name())
        path.write_text("\n".join(lines) + "\n")
        return str(path)

    def branch():
        return pick.choice(git("branch", "--format=%(refname:lstrip=2)"))

    operations = [
        lambda: edit() and [],
        lambda: ["add", edit()],
        lambda: edit() and ["commit", "-am", name()],
        lambda: git("add", edit()) or ["commit", "-m", name()],
        lambda: git("add", edit()) or ["commit", "-m", name()],
        lambda: ["commit", "--amend", "--allow-empty", "-m", name()],
        lambda: ["reset", "--soft", "HEAD~"],
        lambda: ["checkout", "-b", pick.choice([name(), "fix", "fix/it"])],
        lambda: ["checkout", branch()],
        lambda: ["checkout", "--detach"],
        lambda: ["branch", "-D", branch()],
        lambda: ["merge", "--ff-only", branch()],
        lambda: ["tag", "-f", "-am", name(), pick.choice(["v1", name()])],
        lambda: edit() and ["stash"],
        lambda: ["stash", "drop"],
        lambda: ["mv", pick.choice("abcd"), name()],
        lambda: git("reflog", "expire", "--expire=now", "--all") or ["gc", "--prune=now"],
        lambda: ["pack-refs", "--all"],
        lambda: ["status"],
    ]
    # Git refuses some of these in some states, which is part of the mix.
    for _ in range(pick.randint(1, 8)):
        git(*pick.choice(operations)(), check=False)


def describe():
    every = sorted(path for path in Path().rglob("*") if path.is_file())
    staged = [line[1:] for line in git("diff", "--cached", "--no-renames") if line.startswith("+")]
    return {
        "digest": hashlib.sha256(b"".join(bytes(path) + path.read_bytes() for path in every)).hexdigest(),
        "lines": sorted({line for path in files() for line in path.read_text().splitlines()}),
        "staged": staged,
        "indexed": git("grep", "--cached", "-h", "-e", "-", check=False),
        "commits": git("log", "--all", "--format=%H %s"),
        "objects": git("cat-file", "--batch-all-objects", "--batch-check=%(objectname)"),
        "refs": git("for-each-ref", "--format=%(refname)"),
        "tags": git("for-each-ref", "refs/tags"),
        "stash": git("stash", "list", "--format=%H"),
    }


def compare(their_head):
    before, after = json.load(sys.stdin), describe()
    git("fsck", "--strict")
    # Only the user's own side of an `apply` has lines and commits that the other side can't have removed.
    own = ("peer",) if any("peer" in line for line in before["lines"] + before["commits"]) else ("user",)
    is_apply = own == ("user",) and not Path("/dev/coppice").exists()
    lost = {
        "objects": set(before["objects"]) - set(after["objects"]),
        "refs": set(before["refs"]) - set(after["refs"]),
        "stash": set(before["stash"]) ^ set(after["stash"]),
        "tags": set(before["tags"]) - set(after["tags"]) if is_apply else set(),
        "commits": {line for line in set(before["commits"]) - set(after["commits"]) if line[41:].startswith(own)},
        "staged": {line for line in set(before["staged"]) - set(after["indexed"]) if is_apply and line.startswith(own)},
        "newly staged": set(after["staged"]) - set(before["staged"]) if is_apply else set(),
    }
    # A line that the other side has seen may have gone there with a checkout or a stash, and is then in a commit.
    kept = {line[1:] for line in git("log", "--all", "-m", "-p") if line.startswith("+")} | set(after["lines"])
    newest = max((line.split("-")[1] for line in before["lines"] if line.startswith(own)), default="")
    lost["lines"] = {line for line in set(before["lines"]) - kept if line.startswith(f"{own[0]}-{newest}-")}
    for kind, items in lost.items():
        if items:
            print(kind, sorted(items))
    git("cat-file", "-e", their_head)


match sys.argv[1:]:
    case ["shuffle", who, seed]:
        shuffle(who, seed)
    case ["describe"]:
        print(json.dumps(describe()))
    case ["compare", their_head]:
        compare(their_head)
