import asyncio
import json
import threading
from pathlib import Path

from support import AGENT, Case, bash, eventually, write

import coppice
from coppice import meta


class MetaAgents(Case):
    def agent(self, script):
        self.server = self.model(script)
        return meta.Agent(["python3", "-c", AGENT], upstream=self.server.url, model="chosen")

    def test_what_is_no_agent_is_named(self):
        self.assertRaisesRegex(TypeError, "is an Agent", meta.rollout, "tasks.toml", ["python3"], out="rows")
        self.assertRaisesRegex(TypeError, "list of words", meta.rollout, "tasks.toml", meta.Agent("a b"), out="rows")

    def test_each_is_a_call(self):
        agent = self.agent(lambda text: [bash("true"), bash("touch good" if "HINT" in text else "touch bad")])
        write("hidden/check", "! ls bad")
        check = meta.Check("sh $CHECKS/check", files="hidden", timeout=30)

        supervised = meta.supervise(".", ["work"], check, agent, rounds=0)
        self.assertEqual((supervised.score.passed, supervised.workers[0].ending.status), (False, 0))
        self.assertEqual((supervised.job.retried_runs, supervised.job.retried_checks), (0, 0))
        run = coppice.branch(supervised.workers[0].branch)
        found = meta.bisect(run, check)
        (note,) = run.at(found.last_good + 1).show().notes
        self.assertEqual((note.type, note.by, note.action), ("decided", "bisect", "blame"))
        explored = meta.explore(run.at(found.last_good), check, [meta.Strategy(), meta.Strategy(say="HINT")])
        self.assertEqual(
            [(trial.strategy, trial.reward) for trial in explored.trials],
            [(meta.Strategy(say="HINT"), 1), (meta.Strategy(), 0)],
        )
        self.assertEqual(meta.export(explored.trials[0].rev)["extra"]["reward"], 1)

        progress, tasks = [], [meta.Task(".", "work", "true", name="t")]
        job = meta.Job(on_progress=progress.append)
        done = meta.rollout(tasks, agent, roots=1, siblings=1, token_ids=False, out="rows", job=job)
        rows = [json.loads(line) for line in Path(done.out).read_text().splitlines()]
        self.assertEqual(
            ([row["sibling"] for row in rows], progress[-1]),
            ([None, 1], meta.Progress(task=f"{done.job.name}: runs", done=2, total=2)),
        )
        optimized = meta.optimize("hidden/check", tasks, agent)
        self.assertEqual((optimized.variants[0].rewards, optimized.job.is_finished), ({"t": 1}, True))
        self.assertEqual({request["model"] for request in self.server.requests}, {"chosen"})

        with self.assertRaisesRegex(coppice.Invalid, "number of roots"):
            meta.rollout(tasks, agent, roots=0)

    def test_cancelling_pauses_the_agents(self):
        is_over = threading.Event()
        self.addCleanup(is_over.set)
        agent = self.agent(lambda _: is_over.wait() and [])

        async def cancel():
            job = asyncio.create_task(meta.aio.rollout([meta.Task(".", "", "true")], agent, roots=1))
            await asyncio.to_thread(eventually, lambda: self.server.requests)
            job.cancel()
            await asyncio.wait([job])
            return [branch["state"] for branch in coppice.Client().call("branches")]

        self.assertEqual(asyncio.run(cancel()), ["paused", "paused"])
