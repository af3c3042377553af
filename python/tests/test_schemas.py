"""The published schemas, against what the daemon really sends and what the SDK's classes expect."""

import json
import subprocess
import sys
from pathlib import Path

from jsonschema import Draft202012Validator
from support import AGENT, Case, bash, cli

import coppice
from coppice import Answer, Policy, _event_models, events
from coppice._wire import Wire

FOLDER = Path(__file__).absolute().parents[2] / "schema"
EVENTS, API = (json.loads((FOLDER / f"{name}.json").read_text()) for name in ("events", "api"))


def validator(document, part):
    return Draft202012Validator({"$defs": document["$defs"], "allOf": [part]})


class Schemas(Case):
    def test_the_published_files_are_current(self):
        for name, published in ("events", EVENTS), ("api", API):
            Draft202012Validator.check_schema(published)
            self.assertTrue(
                json.loads(cli("schema", name)) == published, f"run: coppice schema {name} >schema/{name}.json"
            )

    def test_real_traffic_fits(self):
        traffic, lines = [], Wire.lines

        def recorded(wire, route, request, data=b""):
            for line in lines(wire, route, request, data):
                traffic.append((route, request, json.loads(json.dumps(line))))
                yield line

        self.addCleanup(setattr, Wire, "lines", lines)
        Wire.lines = recorded
        model = self.model(
            lambda _: [bash("barred"), bash("faked"), bash("touch undone"), bash(f"curl {model.url} >f")]
        )
        policy = Policy(
            hosts=[model.url[7:]],
            gates=["tee -a asked | grep -qv barred"],
            reviews=['tee -a asked | grep -qv \'"path":"undone\''],
        )
        run = coppice.run(
            ["python3", "-c", AGENT],
            upstream=model.url,
            policy=policy,
            handlers=[lambda intent: Answer() if "faked" in str(getattr(intent, "arguments", "")) else None],
        )
        run.wait()
        fork = run.fork(policy=Policy(hosts=[]))
        fork.exec("echo a | tee a", undo="true")
        run.merge(fork)
        fork.rollback(-2)
        run.show(), run.log(), run.diff(patches=True), run.apply(), fork.discard(), run.handlers[0].release()
        coppice.Client().call("policy", rev=run.name)
        notices = list(coppice.watch(cursor=0, follow=False))

        self.assertGreaterEqual(len({notice.event.type for notice in notices}), 18)
        for notice in notices:
            self.assertNotIn(type(notice.event), (events.Event, events.Marked))
            self.assertEqual(notice.event.model_extra, {})
        for route, request, line in traffic:
            validator(API, API["operations"][route]["request"]).validate(request)
            Draft202012Validator(API).validate(line)
            if line["type"] == "done":
                validator(API, API["operations"][route]["result"]).validate(line["result"])
        for line in cli("watch", "--from", "0", "--no-follow", "--json").splitlines():
            validator(EVENTS, {"$ref": "#/$defs/Notice"}).validate(json.loads(line))
        for line in Path("asked").read_text().splitlines():
            validator(EVENTS, {"$ref": "#/$defs/Intent"}).validate(json.loads(line))
        for wrong in {"type": "command"}, {"type": "nonsense"}, {"type": "agent_exited", "status": "0"}:
            self.assertFalse(Draft202012Validator(EVENTS).is_valid(wrong))

    def test_a_later_daemons_types_and_words_are_read(self):
        later = [{"type": "later"}, {"type": "steered", "order": "later"}]
        step = events.StepIntent.model_validate({"branch": "b", "id": "0", "events": later, "changes": []})
        self.assertEqual([type(event) for event in step.events], [events.Event, events.Steered])
        self.assertEqual(step.events[1].order, "later")

    def test_the_event_classes_are_current(self):
        made = subprocess.check_output([sys.executable, FOLDER.parent / "scripts/generate_events.py"], text=True)
        self.assertTrue(made == Path(_event_models.__file__).read_text(), "run scripts/generate_events.py, as it says")
        for variant in EVENTS["$defs"]["Event"]["oneOf"]:
            name = variant["properties"]["type"]["const"].title().replace("_", "")
            self.assertTrue(issubclass(getattr(events, name), events.Event))
