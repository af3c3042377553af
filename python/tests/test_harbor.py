import asyncio
import json
import os
import subprocess
from pathlib import Path

from harbor.models.task.config import EnvironmentConfig, NetworkMode, NetworkPolicy
from harbor.models.trial.paths import TrialPaths
from images import base, layout
from support import Case, write

import coppice
from coppice.harbor import CoppiceEnvironment

TEST = """#!/bin/bash
[[ $(cat /app/answer) = seed ]] && kill -0 "$(cat /app/pid)"
echo $(($? == 0)) >/logs/verifier/reward.txt
"""


class Harbor(Case):
    def result(self, name, *options):
        line = (
            f"run --path task --env coppice.harbor:CoppiceEnvironment --jobs-dir jobs --job-name {name} --yes --quiet"
        )
        settings = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HARBOR_TELEMETRY": "0"}
        done = subprocess.run(
            ["harbor", *line.split(), *options], env=os.environ | settings, capture_output=True, text=True
        )
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        [folder] = Path("jobs", name).glob("task__*")
        return json.loads((folder / "result.json").read_text()), folder

    def trial(self, name, *options):
        result, folder = self.result(name, *options)
        self.assertIsNone(result["exception_info"])
        return result["verifier_result"]["rewards"]["reward"], json.loads((folder / "coppice.json").read_text())

    def test_a_trial_is_run_and_another_starts_from_one_of_its_steps(self):
        layout("oci", base(), WorkingDir="/app")
        write("task/task.toml", f'[environment]\ndocker_image = "{Path("oci").absolute()}"\nmemory = "2G"\ncpus = 1')
        write("task/instruction.md", "Answer, and leave a server running.")
        write("task/environment/seed", "seed")
        write("task/solution/solve.sh", "#!/bin/bash\ncp seed answer; sleep 600 &>/dev/null & echo $! >pid")
        write("task/tests/test.sh", TEST)
        reward, noted = self.trial("first", "--agent", "oracle")
        self.assertEqual((reward, coppice.Client().branches()), (1, []))

        run = coppice.revision(noted["rev"])
        solved = next(step for step in run.log() if "answer" not in [change.path for change in run.diff(step.step)])
        again = [
            self.trial(f"from-{n}", "--agent", "nop", "--ek", f"source={run.rev}@{n}")
            for n in (solved.step - 1, solved.step)
        ]
        self.assertEqual([reward for reward, _ in again], [0, 1])

    def test_a_task_with_only_a_dockerfile_is_built(self):
        layout("oci", base())
        write("task/task.toml", "")
        write("task/instruction.md", "Answer, and leave a server running.")
        write("task/environment/Dockerfile", f"FROM {Path('oci').absolute()}\nWORKDIR /app\nRUN echo seed >seed")
        write("task/solution/solve.sh", "#!/bin/bash\ncp seed answer; sleep 600 &>/dev/null & echo $! >pid")
        write("task/tests/test.sh", TEST)
        self.assertEqual(self.trial("built", "--agent", "oracle")[0], 1)

    def test_a_task_that_needs_a_second_user_is_never_scored_0(self):
        layout("oci", base(), WorkingDir="/app")
        write("task/task.toml", f'[environment]\ndocker_image = "{Path("oci").absolute()}"')
        write("task/instruction.md", "Make a file as app.")
        write("task/solution/solve.sh", "#!/bin/bash\nsetpriv --reuid app touch /tmp/answer")
        write(
            "task/tests/test.sh", "#!/bin/bash\necho $(($(stat -c %u /tmp/answer) == 1234)) >/logs/verifier/reward.txt"
        )
        result, _ = self.result("owners", "--agent", "oracle")
        if not os.getuid():
            return self.assertEqual(result["verifier_result"]["rewards"], {"reward": 1})
        # The user namespace that these tests run in has no subordinate ids.
        self.assertIsNone(result["verifier_result"])
        self.assertEqual(result["exception_info"]["exception_type"], "UserLackingError")
        self.assertIn("become uid 1234", result["exception_info"]["exception_message"])

    def test_commands_files_and_forks_are_as_harbor_expects(self):
        layout("oci", base(), WorkingDir="/home/app", User="app")
        write("up/é d/file", "up")

        def environment(**settings):
            paths, config = TrialPaths(Path("trial")), EnvironmentConfig(**settings)
            offline = NetworkPolicy(network_mode=NetworkMode.NO_NETWORK)
            return CoppiceEnvironment(Path("none").absolute(), "task", "a/trial", paths, config, network_policy=offline)

        async def use(box):
            async def printed(command, of=box, **options):
                return (await of.exec(command, **options)).stdout.strip()

            await box.start(force_build=False)
            done = await box.exec("cd /; kept=1; echo $A $PWD; echo bad >&2; exit 3", env={"A": "it's $HOME"})
            self.assertNotIn("s $HOME", (await box.branch.log(1))[0].model_dump_json())
            self.assertEqual((done.stdout, done.stderr, done.return_code), ("it's $HOME /\n", "bad\n", 3))
            self.assertEqual([await printed("echo $PWD$kept"), await printed("pwd", cwd="/etc")], ["/home/app", "/etc"])
            users = [await printed("echo $(id -u) $HOME", user=user) for user in (None, "root", "app")]
            app = f"{0 if os.getuid() else 1234} /home/app"
            self.assertEqual(users, [app, "0 /root", app])
            self.assertEqual((await box.exec("true", user="bob")).return_code, 126)
            with self.assertRaisesRegex(RuntimeError, "timed out after 1"):
                await box.exec("sleep 600 & echo $! >server; sleep 600; touch late", timeout_sec=1)
            self.assertEqual(await printed("kill -0 $(cat server) && ls"), "server")
            await box.exec("cd /; rm -r /home/app; mkdir /home/app; touch /home/app/new", user="root")
            self.assertEqual(await printed("ls"), "new")

            await box.upload_dir("up", "/new/place")
            await box.upload_file("up/é d/file", "/new/other name")
            fork = await box.fork()
            await fork.exec("echo fork >/new/other\\ name", user="root")
            await box.download_dir("/new", "down")
            await fork.download_file("/new/other name", "down/fork")
            self.assertEqual(
                [Path("down", name).read_text() for name in ("place/é d/file", "other name", "fork")],
                ["up", "up", "fork\n"],
            )
            with self.assertRaisesRegex(RuntimeError, "No such file"):
                await box.download_file("/absent", "absent")
            await fork.stop(delete=True)
            await box.stop(delete=False)

        asyncio.run(use(environment(docker_image="./oci")))
        self.assertEqual([branch.status().state for branch in coppice.Client().branches()], ["paused"])
        with self.assertRaisesRegex(ValueError, "neither a docker_image nor"):
            environment()
