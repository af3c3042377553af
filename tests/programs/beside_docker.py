"""The cases of `scripts/compare-with-docker`, which gives it a Docker daemon and the world of `suite_world.py`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

CONTEXT = r"""mkdir -p src/deep logs/old empty
for name in src/{a.py,b.py,c.sh,deep/c.pyc,deep/d,é\ f} logs/{x,old/keep} .env; do echo "$name" >"$name"; done
chmod 750 src/a.py; chown 5:6 src/b.py; ln src/c.sh src/hard; ln -s a.py src/link; ln -s src via
ln -s ../outside escape
echo text | gzip >plain.gz; tar -czf packed.bin -C src a.py; tar -cf owned.tar src
tar -caf packed.tar.xz src; tar -caf packed.tar.bz2 src
printf '# no\r\n**/*.pyc\r\n\r\n/logs/\r\n!logs/old/keep\r\n.env\r\n' >.dockerignore
find . -exec touch -hd 2020-02-02 {} +"""
# What is left out is each runtime's own, and no image's.
LISTING = r"""own='/(proc|sys|dev|\.dockerenv|etc/(hosts|hostname|resolv\.conf|mtab|.*/99coppice))'
all() { find / -mindepth 1 -regextype egrep -regex "$own" -prune -o "$@"; }
all -printf '%p\tkind\t%y %m %U:%G %l\n'
all -type f -printf '%p\tlinks\t%n\n%p\ttime\t%Ts\n'
all -type f -exec md5sum {} + | sed -E 's/(\S+)  (.*)/\2\tcontent\t\1/'"""
SETTINGS = "Env User WorkingDir Entrypoint Cmd Shell Healthcheck ExposedPorts Volumes Labels StopSignal".split()


def run(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{words}\n{done.stdout}{done.stderr}")
    return done.stdout


def facts(listing, settings):
    files = {(path, aspect): value for path, aspect, value in (line.split("\t") for line in listing.splitlines())}
    return files | {("setting", name): settings.get(name) or None for name in SETTINGS}


def of_docker(folder):
    run("docker", "builder", "prune", "--all", "--force")
    run("docker", "build", "--no-cache", "--tag", "case", folder)
    listing = run("docker", "run", "--rm", "--user", "0", "--entrypoint", "bash", "case", "-c", LISTING)
    return facts(listing, json.loads(run("docker", "inspect", "case"))[0]["Config"])


def of_coppice(folder):
    built = json.loads(run("coppice", "images", "build", folder, "--tag", "case", "--allow-host", "*", "--json"))
    run("coppice", "new", "case", "--image", "case", "--no-dir", "--user", "0")
    listing = run("coppice", "exec", "case", LISTING)
    run("coppice", "discard", "case")
    return facts(listing, built["config"])


def builds_alike(name, folder):
    """What differs between two builds of Docker's own, such as a new key or file's time, only has to exist."""
    first, ours, second = of_docker(folder), of_coppice(folder), of_docker(folder)
    stable = {key for key in first | ours if first.get(key) == second.get(key)}
    different = sorted(key for key in stable if first.get(key) != ours.get(key))
    paths = sum(aspect == "kind" for _, aspect in stable)
    varying = sum(key[1] == "content" for key in first.keys() - stable)
    print(f"{name}: {paths} paths, {varying} with contents that vary under Docker, {len(different)} differences")
    for key in different:
        print(f"    {' '.join(key)}: {first.get(key)!r} under Docker, but {ours.get(key)!r}")
    return not different


def rewards(tasks, environment):
    name = environment.partition(".")[0]
    options = f"--agent oracle --env {environment} --jobs-dir jobs --job-name {name} -n2 -yq"
    run("harbor", "run", "--path", tasks, *options.split())
    trials = [json.loads(path.read_text()) for path in sorted(Path("jobs", name).glob("*/result.json"))]
    found = {it["task_name"]: it["exception_info"] or it["verifier_result"]["rewards"]["reward"] for it in trials}
    print(f"Harbor with {name}: {found}")
    return found


fixtures, *chosen = sys.argv[1:]
tasks = Path(shutil.copytree(Path(fixtures, "tasks"), "tasks")).absolute()
cases = {
    file.parent.relative_to(tasks).as_posix(): file.parent for file in sorted(tasks.glob("*/environment/**/Dockerfile"))
}
for file in sorted(Path(fixtures, "dockerfiles").iterdir()):
    cases[file.name] = Path("contexts", file.name).absolute()
    cases[file.name].mkdir(parents=True)
    shutil.copy(file, cases[file.name] / "Dockerfile")
    run("env", "-C", cases[file.name], "bash", "-ec", CONTEXT)

verdicts = [builds_alike(name, folder) for name, folder in cases.items() if not chosen or name.split("/")[0] in chosen]
if not chosen or "harbor" in chosen:
    verdicts.append(rewards(tasks, "docker") == rewards(tasks, "coppice.harbor:CoppiceEnvironment"))
sys.exit(not (verdicts and all(verdicts)))
