"""Runs an agent. If the check fails afterwards, forks it at ever earlier steps with the failure as a hint.

python fork_a_failed_run.py 'pytest -q' claude -p 'Fix the failing test' --allowedTools Bash,Edit,Write
"""

import os
import sys

import coppice

check, *agent = sys.argv[1:]

attempt = run = coppice.run(agent, upstream=os.environ.get("COPPICE_UPSTREAM"))
run.wait()
# The last step is the agent's exit, so there is nothing to tell it there.
steps = list(range(1, run.status().step))

while True:
    with attempt.fork() as trial:
        result = trial.exec(check)
    if result.ok:
        break
    if not steps:
        sys.exit(f"no fork of {run.name} passes the check")
    print(f"{attempt.name} fails, so trying again from step {steps[-1]}")
    attempt = run.at(steps.pop()).fork(
        say=f"Mind that `{check}` must pass. It printed:\n{result.stdout}{result.stderr}"
    )
    attempt.wait()

print(f"{attempt.name} passes; applied", *(change.path for change in attempt.apply()))
