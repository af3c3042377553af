"""The real TRL, and the example, on a tiny model."""

import contextlib
import io
import json
import math
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from support import AGENT, Case
from tiny_model import SIZE, tiny_model
from transformers import TrainerCallback

from coppice import meta
from coppice.trl import TreeGRPOConfig, TreeGRPOTrainer

EXAMPLE = Path(__file__).absolute().parents[2] / "examples/train"


def row(prompt, completion, advantages):
    """An advantage of None is for a token that the model didn't make."""
    return meta.Row.model_construct(
        prompt_ids=prompt,
        completion_ids=completion,
        env_mask=[int(it is not None) for it in advantages],
        advantages=[it or 0.0 for it in advantages],
        logprobs=[0.0] * len(completion),
    )


# A root whose advantage changes at its fork, its sibling, and a run without any.
ROWS = [
    row([1, 2], [3, 4, 5, 6, 7], [1.0, 1.0, None, -0.5, -0.5]),
    row([1, 2, 3, 4, 5], [8], [2.0]),
    row([9], [3, 4, 5], [0.0, 0.0, 0.0]),
]


class Trl(Case):
    def trainer(self, tasks=(), agent=None, **options):
        usual = {"max_steps": 1, "use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
        return TreeGRPOTrainer(tiny_model(), tasks, agent or meta.Agent(), TreeGRPOConfig("../out", **usual | options))

    def test_the_loss_is_the_one_worked_out_by_hand(self):
        # On its own samples each ratio is 1, so a token's loss is its advantage, negated. There are 4 + 1 + 3 tokens.
        by_token, by_row = -(1 + 1 - 0.5 - 0.5 + 2) / 8, -(1 / 4 + 2 / 1 + 0) / 3
        for size in 1, 2, 8:
            for kind, expected in ("dapo", by_token), ("bnpo", by_token), ("grpo", by_row):
                trainer = self.trainer(loss_type=kind, per_device_train_batch_size=size)
                self.assertAlmostEqual(trainer.backward(ROWS), expected, 6, (kind, size))
        # This one weighs each logprob, which is -ln SIZE for a model that knows nothing.
        trainer = self.trainer(loss_type="cispo", epsilon_high=5)
        torch.nn.init.zeros_(trainer.model.lm_head.weight)
        self.assertAlmostEqual(trainer.backward(ROWS), 3 * math.log(SIZE) / 8, 5)

    def test_each_token_has_its_own_advantage_in_the_gradient(self):
        trainer = self.trainer(per_device_train_batch_size=2, beta=0.1)
        trainer.backward(ROWS)
        weight = trainer.model.lm_head.weight
        found, weight.grad = weight.grad, None
        for each in ROWS:
            ids = torch.tensor([each.prompt_ids + each.completion_ids])
            logprobs = trainer.model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
            (-(logprobs[len(each.prompt_ids) - 1 :] * torch.tensor(each.advantages)).sum() / 8).backward()
        torch.testing.assert_close(found, weight.grad)

    def test_what_would_bias_the_gradient_is_refused(self):
        for option in {"top_p": 0.9}, {"gradient_accumulation_steps": 2}, {"loss_type": "vespo"}:
            self.assertRaisesRegex(
                ValueError, str(next(iter(option.values()))) + "|" + next(iter(option)), self.trainer, **option
            )

    def test_each_batch_is_sampled_by_the_newest_weights(self):
        program = (
            "import json, os, urllib.request\n"
            "messages = [{'role': 'user', 'content': 'go'}]\n"
            "for _ in range(2):\n"
            "    body = json.dumps({'model': 'm', 'messages': messages, 'temperature': 0, 'seed': 1}).encode()\n"
            "    reply = json.load(urllib.request.urlopen(os.environ['OPENAI_BASE_URL'] + '/chat/completions', body))\n"
            "    messages += [reply['choices'][0]['message'], {'role': 'user', 'content': 'more'}]\n"
            "open('said', 'w').write(json.dumps(messages))"
        )
        tasks = [meta.Task(".", "go", meta.Check("cksum <said | cut -c1-3", prints_reward=True))]
        shape = {"tasks_per_step": 1, "roots": 3, "siblings": 1, "max_completion_length": 3, "temperature": 0.7}
        trainer = self.trainer(tasks, meta.Agent(["python3", "-c", program]), max_steps=3, learning_rate=0.02, **shape)
        seen, first = [], trainer.model.lm_head.weight.detach().clone()

        class Watcher(TrainerCallback):
            def on_pre_optimizer_step(self, *_, **__):
                for each in trainer.groups[0].rows:
                    ids = torch.tensor([each.prompt_ids + each.completion_ids])
                    logits = trainer.model(ids).logits[0, len(each.prompt_ids) - 1 : -1].detach() / 0.7
                    own = logits.log_softmax(-1)[range(len(logits)), each.completion_ids] * torch.tensor(each.env_mask)
                    torch.testing.assert_close(own, torch.tensor(each.logprobs), atol=1e-4, rtol=1e-4)
                seen.append({turn.weights for each in trainer.groups[0].rows for turn in each.turns})

        trainer.add_callback(Watcher())
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.train()
        self.assertEqual(seen, [{"0"}, {"1"}, {"2"}])
        self.assertGreater((trainer.model.lm_head.weight - first).abs().max(), 0.02)

    def test_a_failure_of_the_model_ends_the_training_and_is_no_reward(self):
        tasks, program = [meta.Task(".", "", "false")], AGENT.replace('"work"', '"work " * 50')
        shape = {"tasks_per_step": 1, "roots": 1, "siblings": 0, "max_completion_length": 1}
        trainer = self.trainer(tasks, meta.Agent(["python3", "-c", program]), **shape)

        def run_out(_, ids):
            if ids[0].size(1) > 100:
                raise MemoryError

        trainer.model.get_input_embeddings().register_forward_pre_hook(run_out)
        self.assertRaises(MemoryError, trainer.train)

    def test_the_example(self):
        words = f"train.py --model {tiny_model()} --tokens 1 --held-out 1 --tasks-per-step 1 --curve ../curve".split()
        with mock.patch.object(sys, "argv", words), contextlib.redirect_stdout(io.StringIO()):
            runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")
        [(start, _), (end, _)] = json.loads(Path("../curve").read_text())["points"]
        self.assertTrue(start == 0 < end)
