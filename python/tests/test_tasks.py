import asyncio
import datetime
import os
import pickle
from dataclasses import dataclass
from pathlib import Path

from support import Case, bash, cli, eventually, finish, write

import coppice
from coppice import (
    Folder,
    GitRepo,
    Hidden,
    Hosts,
    May,
    ReadOnly,
    ReadWrite,
    Refuse,
    Run,
    TaskError,
    ToolCallIntent,
    task,
)


@dataclass
class Report:
    count: int
    day: datetime.date


@task
def survey(repo: May[GitRepo, ReadOnly], topic: str = "é") -> Report:
    """Count the files."""


@task
def edit(repo: May[GitRepo, ReadWrite], goal: str) -> str:
    """Edit the project."""


class Tasks(Case):
    def model(self, script):
        model = super().model(script)
        os.environ.update(COPPICE_MODEL="m", COPPICE_UPSTREAM=model.url)
        return model

    def test_the_models_name_decides_the_protocol_and_thoughts_go_back(self):
        for options, field in [
            ({"model": "gpt-6.2-sol"}, "encrypted_content"),
            ({"model": "claude-sonnet-5-6"}, "tool_result"),
            ({"model": "gemini-3.8-flash", "api": "gemini"}, "thoughtSignature"),
        ]:
            model = self.model([bash("echo $((6 * 7))"), finish(1), finish("done")])
            self.assertEqual(edit.using(**options)(GitRepo("."), "x").value, "done")
            for part in field, "42", "valid string":
                self.assertIn(part, str(model.requests[2]))

    def test_it_acts_on_what_a_server_says_in_place_of_an_answer(self):
        def stopped(reason):
            return 200, [], {"choices": [{"message": {"content": "half"}, "finish_reason": reason}]}

        busy, inside = (429, [("retry-after", "0")], {}), (200, [("retry-after", "0")], {"error": {"message": "busy"}})
        mishaps = [busy] * 7 + [inside, stopped("length")]
        model = self.model(lambda _: mishaps.pop(0) if mishaps else [[], finish("done")])
        self.assertEqual(edit(GitRepo("."), "x").value, "done")
        self.assertIn("cut off", model.requests[-1]["messages"][-1]["content"])
        for response, words in [
            (stopped("content_filter"), "refused to answer"),
            (stopped("length"), "4 replies in a row were cut off"),
            ((200, [], {"error": {"type": "invalid_request_error", "message": "its own words"}}), "its own words"),
            (busy, "status 429"),
        ]:
            self.model(lambda _, response=response: response)
            with self.assertRaisesRegex(TaskError, words):
                edit.using(model_retries=1)(GitRepo("."), "x")

    def test_the_value_is_validated_and_the_kernel_keeps_the_repo_read_only(self):
        write("a", "kept")
        attack = "python3 -c 'import os; os.truncate(\"a\", 0)'; rm a; touch b; cat a"
        turns = [bash(attack), finish({"count": "1", "day": "2030-01-02"}), finish({"count": 1, "day": "2030-01-02"})]
        model = self.model(turns)
        run = survey(GitRepo("."))
        self.assertEqual((run.value, run.diff()), (Report(1, datetime.date(2030, 1, 2)), []))
        self.assertEqual(model.results()[0].count("Read-only file system"), 3)
        self.assertIn("value.count: Input should be a valid integer", model.results()[1])
        prompt = model.requests[0]["messages"][1]["content"]
        for part in "Count the files.", 'topic = "é"', f"{Path.cwd()} (read-only":
            self.assertIn(part, prompt)

        self.assertRaisesRegex(coppice.Conflict, "only narrow", edit, run.repo, "goal")
        self.assertEqual(survey.using(model="claude-x")(".").value.count, 1)
        self.assertTrue(model.requests[-1]["messages"][-1]["content"][0]["is_error"])

    def test_changes_wait_until_they_are_applied(self):
        self.model(lambda text: [bash("echo two >>f" if "second" in text else "echo one >f"), finish("done")])
        first = edit(".", "first")
        second = edit(first.repo, "second")
        self.assertEqual((os.listdir(), first.read_text("f")), ([], "one\n"))
        second.apply()
        self.assertEqual(Path("f").read_text(), "one\ntwo\n")
        self.assertEqual(pickle.loads(pickle.dumps(second)).value, "done")

    def test_grants_name_paths_and_hosts(self):
        for path in "src/a", "src/gen/a", "tests/a", ".env":
            write(path, "text")
        server = super().model([])

        @task
        def narrow(
            repo: May[Folder, ReadWrite("src"), ReadOnly("src/gen"), Hidden(".env", "absent"), Hosts(server.url[7:])],
        ) -> None:
            """Try it all."""

        model = self.model(
            [bash(f"exec 2>&-; touch src/b src/gen/b tests/b; cat .env; curl -s {server.url}"), ("finish", {})]
        )
        self.assertEqual([change.path for change in narrow(".").diff()], ["src/b"])
        self.assertEqual(model.results(), ["real\n[status 0]"])

    def test_a_contract_that_cannot_be_kept_is_refused_at_once(self):
        def undocumented() -> int: ...
        def unenforced(path: May[str, ReadOnly]) -> int:
            """."""

        def buried(repo: May[GitRepo, ReadOnly] | None) -> int:
            """."""

        def torn(repo: May[GitRepo, ReadOnly, ReadWrite]) -> int:
            """."""

        def ignored(repo: May[GitRepo, ReadWrite, [Hidden(".env")]]) -> int:
            """."""

        async def awaited() -> int:
            """."""

        for function in undocumented, unenforced, buried, torn, ignored, awaited:
            self.assertRaises(TypeError, task, function)
        self.model([])
        self.assertRaises(ValueError, survey, ".", topic=3)
        self.assertRaises(TypeError, survey.using, policy=coppice.Policy(file="policy.toml"))
        self.assertRaises(TypeError, survey.using(uses=[lambda: 1]), ".")
        self.assertRaises(coppice.NotFound, survey, "missing")
        self.assertEqual(coppice.Client().branches(), [])

    def test_a_task_without_a_value_fails_and_can_be_retried(self):
        self.model(lambda text: [finish("late")] if "HINT" in text else [finish(0)] * 9 if "stubborn" in text else [])
        self.assertRaisesRegex(TaskError, "refused 5 times", edit, ".", "stubborn")
        with self.assertRaisesRegex(TaskError, "without calling `finish`") as failure:
            edit(".", "silent")
        self.assertEqual(failure.exception.run.retry(1, "HINT").value, "late")
        self.assertEqual(str(pickle.loads(pickle.dumps(failure.exception))), str(failure.exception))

    def test_a_guard_outlasts_a_pause_and_reaches_forks(self):
        def guard(call: ToolCallIntent):
            return Refuse("no") if "barred" in str(call.arguments) else None

        self.model([bash("touch a"), bash("touch barred"), finish(0), finish("done")])
        with self.assertRaisesRegex(TaskError, "budget") as failure:
            edit.using(handlers=[guard], max_steps=3)(".", "goal")
        run = failure.exception.run
        self.assertRaises(TaskError, getattr, run, "value")
        run.resume()
        self.assertEqual((run.wait(), run.value), (0, "done"))
        fork = run.at(1).fork()
        fork.wait()
        self.assertEqual([[change.path for change in each.diff()] for each in (run, fork)], [["a"], ["a"]])

    def test_a_task_calls_tasks_and_functions_with_no_more_than_its_own_rights(self):
        async def double(number: int) -> int:
            """Double it."""
            return 2 * number

        def no_sudo(call: ToolCallIntent):
            return Refuse("no sudo") if "sudo" in str(call.arguments) else None

        @task(uses=[edit, double], handlers=[no_sudo])
        def lead(repo: May[GitRepo, ReadWrite("src")]) -> int:
            """Delegate."""

        write("src/a")
        inner = [bash("sudo touch src/root"), bash("cp src/a src/b; touch top"), finish("copied")]
        outer = [
            bash("echo 1 >src/a"),
            ("edit", {"goal": "copy"}),
            ("double", {"number": 4}),
            bash("cat src/b"),
            finish(8),
        ]
        model = self.model(lambda text: outer if "Delegate." in text else inner)
        run = lead(".")
        self.assertEqual(model.results()[1:], ["copied", "8", "1\n\n[status 0]"])
        self.assertEqual([change.path for change in run.diff()], ["src/a", "src/b"])
        self.assertTrue(any("no sudo" in str(request) for request in model.requests))
        self.assertEqual([branch.name for branch in coppice.Client().branches()], [run.name])

    def test_a_meta_agent_reads_and_forks_a_run(self):
        @task
        def repair(run: May[Run[str], ReadWrite]) -> bool:
            """Mend the run."""

        @task
        def judge(run: Run[str]) -> bool:
            """Mend the run."""

        meta = [("run_log", {}), ("run_read", {"path": "f"}), ("run_fork", {"step": 1, "say": "HINT"}), finish(True)]
        model = self.model(lambda text: meta if "Mend" in text else [bash(f"echo {'HINT' in text} >f"), finish("done")])
        failed = edit(".", "goal")
        self.assertTrue(repair(failed).value)
        log, text, outcome = model.results()
        self.assertEqual(
            ("echo False >f" in log, text, "returned 'done'" in outcome, "+True" in outcome),
            (True, "False\n", True, True),
        )
        self.assertRaisesRegex(TypeError, "as many rights", judge.using(uses=[repair]), failed)
        judge(failed)
        self.assertEqual(model.results()[2], "There is no tool run_fork here.")

    def test_a_task_works_on_an_image(self):
        model = self.model([bash(f"test -e {os.environ['TOOLS']} || echo apart; pwd >made"), finish("done")])
        done = edit.using(image=f"{os.environ['TOOLS']}/debian.tar")(".", "goal")
        self.assertIn("apart", model.results()[0])
        self.assertEqual([change.path for change in done.diff()], ["made"])

    def test_cancelling_a_task_pauses_it_and_ends_its_sub_task(self):
        self.model(lambda text: [bash("sleep 600") if "inner" in text else ("edit", {"goal": "inner"})])

        async def work():
            running = asyncio.create_task(edit.using(uses=[edit]).aio(".", "outer"))
            await asyncio.to_thread(eventually, lambda: "sleep 600" in cli("ps"))
            running.cancel()

        asyncio.run(work())
        eventually(lambda: [branch["state"] for branch in coppice.Client().call("branches")] == ["paused"])
