"""Trains a small model to mend failing services, by Tree-GRPO, on a processor. It needs the SDK's extra `trl`.

python3 examples/train/train.py
"""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

from coppice import meta
from coppice.trl import TreeGRPOConfig, TreeGRPOTrainer

# Each is one token for the default model.
NAMES = "mail web cache queue search proxy backup login print chat store clock music video photo wiki".split()
HELD_OUT_NAMES = "router forum calendar sensor camera shop radio weather news blog map bank".split()
# Both make 21 turns for a task, on average.
SHAPES: dict[str, dict[str, Any]] = {"tree": {"roots": 3, "siblings": 2}, "flat": {"roots": 7, "siblings": 0}}
EVALUATIONS = 4


def tasks_of(names: list[str], count: int, held_out: bool) -> list[meta.Task]:
    draw, project = random.Random(0), Path(__file__).with_name("project")
    ask = "exec 3<>/dev/tcp/127.0.0.1/7000; printf score >&3; cat <&3"
    check = meta.Check(ask, prints_reward=True, range=(0, 1), sees="processes")
    tasks = []
    for number in range(count):
        services = draw.sample(names, 4)
        env = {"SERVICES": " ".join(services), "FAULTS": " ".join(draw.choices(services, k=3))}
        name, setup = f"{'held-out' if held_out else 'task'}-{number}", "python3 -S services.py"
        tasks.append(meta.Task(project, "Name what failed.", check, name=name, setup=setup, env=env, held_out=held_out))
    return tasks


class Curve(TrainerCallback):
    """Evaluates at even steps of a budget of generated tokens, and stops at its end."""

    def __init__(self, trainer: TreeGRPOTrainer, tokens: int) -> None:
        self.trainer, self.tokens = trainer, tokens
        self.points: list[tuple[int, float]] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_evaluate = self.trainer.generated_tokens >= self.tokens * len(self.points) / EVALUATIONS
        control.should_training_stop = self.trainer.generated_tokens >= self.tokens

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" in logs:
            print(
                f"step {state.global_step}: {logs['generated_tokens']:.0f} tokens, reward {logs['reward']:.2f}",
                flush=True,
            )
        if "eval_reward" in logs:
            self.points.append((self.trainer.generated_tokens, logs["eval_reward"]))
            print(f"held-out reward: {logs['eval_reward']:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--method", choices=SHAPES, default="tree")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=2000, help="how many the policy may generate for training")
    parser.add_argument("--tasks-per-step", type=int, default=4)
    parser.add_argument("--layers", type=int, default=16, help="how many of the last layers are trained")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--held-out", type=int, default=16, help="how many tasks are held out")
    parser.add_argument("--vllm", metavar="URL", help="sample on this server, and send it each step's weights")
    parser.add_argument("--curve", type=Path, help="add the held-out rewards to this file, as a line of JSON")
    given = parser.parse_args()

    is_on_cpu = not torch.cuda.is_available()
    # On a processor without instructions for it, bfloat16 is much slower than float32.
    has_bf16 = not is_on_cpu or "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    # The sandboxes need cores too.
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // 2))
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16 if has_bf16 else torch.float32)
    model.requires_grad_(False)
    model.model.layers[-given.layers :].float().requires_grad_(True)
    config = TreeGRPOConfig(
        tempfile.mkdtemp(),
        **SHAPES[given.method],
        tasks_per_step=given.tasks_per_step,
        eval_roots=3,
        max_completion_length=2,
        max_steps=given.tokens,
        learning_rate=given.learning_rate,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        seed=given.seed,
        use_cpu=is_on_cpu,
        bf16=has_bf16,
        use_vllm=bool(given.vllm),
        vllm_mode="server",
        vllm_server_base_url=given.vllm,
        eval_on_start=True,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    tasks = tasks_of(NAMES, 48, held_out=False) + tasks_of(HELD_OUT_NAMES, given.held_out, held_out=True)
    agent, tokenizer = meta.Agent(["python3", "-S", "mend.py", "{prompt}"]), AutoTokenizer.from_pretrained(given.model)
    trainer = TreeGRPOTrainer(model, tasks, agent, config, processing_class=tokenizer, job=meta.Job(jobs=48))
    curve = Curve(trainer, given.tokens)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(curve)
    trainer.train()
    Path(config.output_dir).rmdir()
    if given.curve:
        with given.curve.open("a") as file:
            print(json.dumps({"method": given.method, "seed": given.seed, "points": curve.points}), file=file)


if __name__ == "__main__":
    main()
