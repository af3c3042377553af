"""A real cluster of two nodes, each with its own store, and its own pid namespace so that one kill ends it all."""

import json
import os
import re
import subprocess
import threading
from collections import Counter
from pathlib import Path

import ray
from support import AGENT, Case, bash, cli, eventually, write

import coppice
from coppice import meta
from coppice.ray import Cluster

ADDRESS = "10.0.0.1:6379"
NODE = "--block --node-ip-address 10.0.0.1 --num-cpus 1 --object-store-memory 80000000 --disable-usage-stats"
# It keeps one token in memory from its start, and one for each of its steps.
STEPS = [bash("echo $PPID $RANDOM$RANDOM >>trail"), bash("echo $RANDOM$RANDOM >>trail")]


class TwoNodes(Case):
    def start_node(self, name, options):
        store, apart = os.path.abspath(f"../store-{name}"), "unshare --pid --fork --mount-proc --kill-child"
        command = f"{apart} {'--map-current-user' if os.getuid() else ''} ray start {NODE} {options}"
        node = subprocess.Popen(command.split(), env=os.environ | {"COPPICE_HOME": store}, stdout=subprocess.DEVNULL)
        self.addCleanup(node.wait)
        self.addCleanup(node.kill)
        return node, coppice.Client(store)

    def setUp(self):
        super().setUp()
        _, self.first = self.start_node(
            "first", "--head --include-dashboard false --min-worker-port 11000 --max-worker-port 11999"
        )
        self.doomed, self.second = self.start_node(
            "second", f"--address {ADDRESS} --min-worker-port 12000 --max-worker-port 12999"
        )
        ray.init(ADDRESS, _node_ip_address="10.0.0.1", log_to_driver=False)
        self.addCleanup(ray.shutdown)
        eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == 2)
        self.cluster = self.enterContext(Cluster("../remote"))

    def job(self, name, jobs=2):
        return meta.Job(name=name, jobs=jobs, cluster=self.cluster)

    def agent(self, script):
        self.server = self.model(script)
        return meta.Agent(["python3", "-c", AGENT], upstream=self.server.url, model="m")

    def ran_on(self, client):
        """The branches that committed steps there."""
        with client.watch(cursor=0, follow=False) as notices:
            return {notice.branch for notice in notices if notice.event.type == "model_response"}

    def test_jobs_spread_and_outlive_a_node(self):
        for part in self.explore, self.optimize, self.forks_stay_warm, self.team, self.pool, self.a_node_is_killed:
            with self.subTest(part.__name__):
                part()

    def explore(self):
        agent = self.agent(lambda text: [STEPS[0], bash("touch good" if "HINT" in text else "true")])
        write("locked/file")
        run = coppice.run(agent.program, upstream=agent.upstream, policy=coppice.Policy(gates=["echo >>../gate"]))
        run.wait()
        source = run.at(2).fork(paused=True, policy=coppice.Policy(read_only=["locked"]))
        check, gated = "test -e good && ! touch locked/file", len(Path("../gate").read_text())
        done = meta.explore(source, check, [meta.Strategy(), meta.Strategy(say="HINT")], samples=2, job=self.job("e"))
        self.assertEqual([trial.reward for trial in done.trials], [1, 1, 0, 0])
        self.assertEqual([len(self.ran_on(node)) for node in (self.first, self.second)], [2, 2])
        self.assertGreaterEqual(len(Path("../gate").read_text()), gated + 8)
        best = coppice.branch(done.trials[0].branch)
        self.assertEqual((best.read_text("trail"), best.show().notes[0].reward), (run.read_text("trail"), 1))
        self.assertEqual(best.at(2).fork().wait(), 0)
        self.assertEqual(self.first.branches() + self.second.branches(), [])

    def optimize(self):
        edit = {"action": "propose", "edits": [{"path": "how", "new": "echo right"}], "fixes": ["a", "b"]}
        agent = self.agent(lambda text: json.dumps(edit) if "You improve" in text else [STEPS[0], bash("sh how >said")])
        write("../workflow/how", "echo wrong")
        tasks = [meta.Task(".", "work", "grep right said", name=name) for name in "ab"]
        done = meta.optimize("../workflow", tasks, agent, job=self.job("o", jobs=1))
        self.assertEqual((done.winner, done.variants[-1].forked_at, done.job.failures), (1, {"a": 4, "b": 4}, []))
        self.assertEqual(coppice.branch("o.a.v1").read_text("said"), "right\n")
        self.assertTrue(
            all(any(name.startswith("o.") for name in self.ran_on(node)) for node in (self.first, self.second))
        )

    def team(self):
        def script(text):
            me = re.search(r"You are (w\d) of", text)[1]
            if re.search("The main line (is merged|changes none)", text.split('"role": "assistant"')[0]):
                return [bash("team post FACT $(echo part-*); team done")]
            return [bash(f"[ -e part-{me} ] || {{ touch part-{me}; team propose {me}; }}; team sync")]

        check = meta.Check("ls | grep -c part- || :", prints_reward=True)
        job = meta.Job(name="t", jobs=1, total_calls=100, cluster=self.cluster)
        done = meta.team(".", "parts", check, self.agent(script), workers=2, stagger=0, nudge=1, job=job)
        self.assertEqual((done.ended, done.score.reward), ("every worker is done", 2))
        self.assertEqual([proposal.verdict.type for proposal in done.proposals], ["merged"] * 2)
        self.assertIn("FACT part-w1 part-w2", cli("team", "board", "t"))
        self.assertTrue(
            all(any(name.startswith("t.w") for name in self.ran_on(node)) for node in (self.first, self.second))
        )

    def pool(self):
        tasks = [meta.Task(".", "work", "test -s trail", name=name) for name in "ab"]
        options = {"roots": 2, "siblings": 1, "token_ids": False, "warm": 1, "job": self.job("p", jobs=1)}
        with meta.Pool(tasks, self.agent(STEPS), **options) as pool:
            pool.submit("a")
            eventually(lambda: self.server.requests)
            pool.hold()
            pool.resume("1")
            groups = [pool.get(), *pool.sample(["b", "a"])]
        rows = [row for group in groups for row in group.rows]
        self.assertEqual([row.reward for row in rows], [1] * 12)
        self.assertEqual({turn.weights for row in rows[4:] for turn in row.turns}, {"1"})
        for node in self.first, self.second:
            self.assertTrue(any(name.startswith("p.g") for name in self.ran_on(node)))
            self.assertEqual(node.branches(), [])

    def rollout(self, job, agent, siblings):
        tasks = [meta.Task(".", "work", meta.Check("head -1 trail | tr -d ' '", prints_reward=True), name="t")]
        done = meta.rollout(tasks, agent, roots=2, siblings=siblings, token_ids=False, out="../rows", job=job)
        self.assertTrue(done.job.is_finished, done.job)
        return [json.loads(line) for line in Path(done.out).read_text().splitlines()]

    def forks_stay_warm(self):
        self.rollout(self.job("w", jobs=4), self.agent(STEPS), siblings=2)
        families = [
            Counter(name.split(".")[2] for name in self.ran_on(node) if name[0] == "w")
            for node in (self.first, self.second)
        ]
        self.assertEqual([list(family.values()) for family in families], [[3], [3]])

    def a_node_is_killed(self):
        """While it alone has a root with siblings to do: at its second one, or before the other could take them."""
        lock, begun = threading.Lock(), {self.first: set(), self.second: set()}

        def is_time():
            for node, names in begun.items():
                names.update(branch.name for branch in node.branches() if re.fullmatch(r"k\..*\.s\d", branch.name))
            return len(begun[self.second]) >= 2 or len(begun[self.first]) >= 3

        def script(_):
            with lock:
                if self.doomed.poll() is None and is_time():
                    self.doomed.kill()
                    self.doomed.wait()
            return STEPS

        rows = self.rollout(self.job("k", jobs=1), self.agent(script), siblings=3)
        self.assertIsNotNone(self.doomed.poll())
        self.assertEqual(
            [(row["root"], row["sibling"]) for row in rows],
            [(root, sibling) for root in (1, 2) for sibling in (None, 1, 2, 3)],
        )
        # A sibling that was forked after the first command has its root's reward, and so isn't one of a lost root.
        roots = {row["root"]: row["reward"] for row in rows if row["sibling"] is None}
        self.assertTrue(all(row["reward"] == roots[row["root"]] for row in rows if row["fork_turn"] > 1))
