import asyncio
import os

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox
from inspect_ai.util._sandbox import self_check
from support import Case, write

import coppice
from coppice.inspect_ai import CoppiceConfig, CoppiceSandbox

DEBIAN = f"{os.environ['TOOLS']}/debian.tar"
# Root may read and write any file, so Inspect's own Docker sandbox fails these as root too.
NOT_FOR_ROOT = {
    "test_read_file_not_allowed",
    *(f"test_write_{kind}_file_without_permissions" for kind in ("text", "binary")),
}
OF_OTHER_USERS = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
# Debian's `adduser` asks no question with this, and the least of Debian lacks it.
ADDUSER = """COPY --chmod=755 <<'END' /usr/bin/adduser
#!/bin/sh
for last; do :; done
[ $last = --help ] || useradd -m $last
END"""


class Inspect(Case):
    def check(self, config, names):
        async def each_in_its_own(name):
            boxes = await CoppiceSandbox.sample_init("task", config, {})
            try:
                await getattr(self_check, name)(boxes["default"])
            finally:
                await CoppiceSandbox.sample_cleanup("task", config, boxes, False)

        async def all_at_once():
            return await asyncio.gather(*map(each_in_its_own, names), return_exceptions=True)

        self.assertGreater(len(names), 2)
        self.assertEqual({name: repr(it) for name, it in zip(names, asyncio.run(all_at_once()), strict=True) if it}, {})

    def test_inspects_own_checks_pass(self):
        names = set(self_check.__all__)
        if os.getuid():
            return self.check(None, sorted(names - OF_OTHER_USERS))
        write("Dockerfile", f"FROM {DEBIAN}\n{ADDUSER}\nRUN useradd -m me\nUSER me\nWORKDIR /home/me")
        self.check("Dockerfile", sorted(names))
        self.check(CoppiceConfig(image=DEBIAN), sorted(names - NOT_FOR_ROOT - OF_OTHER_USERS))

    def test_an_evaluation_with_a_scripted_model(self):
        @scorer(metrics=[accuracy()])
        def wrote_the_answer():
            async def score(state, target):
                served = (await sandbox("db").exec(["cat", "/role"])).stdout
                return Score(value=float(await sandbox().read_file("answer") + served == target.text))

            return score

        def model(messages, *_):
            output = ModelOutput.for_tool_call("m", "bash", {"command": "cat given set-up >answer"})
            if messages[-1].role == "tool":
                output = ModelOutput.from_content("m", "done")
            # Or else Inspect would download a tokenizer.
            output.usage = ModelUsage()
            return output

        db = "sh -c 'printf db >/role; sleep 600'"
        services = (
            f"default: {{image: {DEBIAN}, command: sleep 600, init: true}}\n  db: {{image: {DEBIAN}, command: {db}}}"
        )
        write("compose.yaml", f"services:\n  {services}")
        samples = [Sample("go", target="1+db", files={"given": given}, setup="printf + >set-up") for given in "12"]
        task = inspect_ai.Task(
            samples, solver=[use_tools(bash()), generate()], scorer=wrote_the_answer(), sandbox="coppice"
        )
        [log] = inspect_ai.eval(task, get_model("mockllm/m", custom_outputs=model), display="none", log_dir="logs")
        self.assertEqual(log.status, "success", log.error)
        self.assertEqual([sample.scores["wrote_the_answer"].value for sample in log.samples], [1, 0])
        self.assertEqual(coppice.Client().branches(), [])
