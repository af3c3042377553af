import asyncio
import os

from support import Case, write

import coppice
from coppice import aio, meta


def cell(code):
    return "ipython", {"code": code}


class Sessions(Case):
    def test_one_is_asked_forked_and_rolled_back(self):
        model = self.model([cell("x = 41; open('made', 'w').write('yes')"), [], cell("print(x + 1)")])
        with coppice.session(model="m", upstream=model.url) as session:
            self.assertEqual((session.ask("begin"), session.branch.read_text("made")), ("well", "yes"))

            async def go_on():
                again = await aio.Client().session(session.name)
                await (await again.fork()).ask("go on")

            asyncio.run(go_on())
            self.assertIn("42", model.results()[-1])
            session.rollback(0)
            self.assertEqual((session.branch.diff(), session.status().has_work), ([], False))
        self.assertRaises(coppice.NotFound, session.status)

    def test_a_limit_is_raised(self):
        model = self.model([cell("1")] * 9)
        with self.assertRaisesRegex(coppice.Conflict, "has stopped"):
            coppice.session(model="m", upstream=model.url, max_steps=1).ask("begin")

    def test_evolve_keeps_a_harness_that_gains(self):
        model = self.model(lambda text: [cell("open('done', 'w')")] if "the secret" in text else [])
        os.mkdir("project")
        os.mkdir("harness")
        write("candidate/notes/hint.md", "Know the secret.")
        tasks = [meta.Task("project", "work", meta.Check("test -e done"), name="a", held_out=True)]
        done = meta.evolve(tasks, harness="harness", candidate="candidate", model="m", upstream=model.url)
        self.assertEqual((done.is_gain, [pair.rewards for pair in done.pairs]), (True, [(0, 1)] * 5))
