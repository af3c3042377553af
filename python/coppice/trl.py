"""Tree-GRPO with TRL. It needs the extra `trl`.

    trainer = TreeGRPOTrainer("Qwen/Qwen3-4B", "tasks.toml", meta.Agent(["mini", "-y", "-t", "{prompt}"]), config)
    trainer.train()

Each step samples trees from a `meta.Pool`, and puts their rows through TRL's own loss with an advantage for each token.
"""

import contextlib
import dataclasses
import math
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from accelerate.utils import broadcast_object_list
from datasets import Dataset
from torch.utils.data import DataLoader
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import pad, use_adapter

from . import meta
from ._chat_server import ChatServer
from ._errors import CoppiceError
from ._local_model import LocalModel
from ._policy import PathLike

__all__ = ["TreeGRPOConfig", "TreeGRPOTrainer"]

# The other losses are means over rows.
_MEANS_OVER_TOKENS = ("bnpo", "cispo", "dapo")
# Whatever the agent asks for, the loss takes each token for a free draw.
_FREE_DRAWS = {"top_p": 1.0} | dict.fromkeys(
    ("top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias")
)


@dataclass
class TreeGRPOConfig(GRPOConfig):
    """`per_device_train_batch_size` rows go through the model at a time, and `max_completion_length` is of one turn."""

    tasks_per_step: int = 8
    roots: int = 8
    siblings: int = 4
    """With 0 it is flat GRPO."""
    fork_at: str = "uniform"
    eval_roots: int = 4
    """Runs of each held-out task in an evaluation."""

    def __post_init__(self) -> None:
        refusals = {
            "max_steps must be given, since there are no epochs": self.max_steps <= 0,
            "tasks_per_step must be 1 or more": self.tasks_per_step < 1,
            "raise tasks_per_step, and not gradient_accumulation_steps": self.gradient_accumulation_steps != 1,
            "top_p, top_k, min_p and repetition_penalty would bias the gradient": (
                self.top_p,
                self.top_k or 0,
                self.min_p or 0,
                self.repetition_penalty,
            )
            != (1, 0, 0, 1),
            "vespo and off_policy_mask_threshold need one advantage for a whole row": self.loss_type == "vespo"
            or self.off_policy_mask_threshold is not None,
            "agents can reach vLLM only with vllm_mode='server'": self.use_vllm and self.vllm_mode != "server",
        }
        if faults := [message for message, holds in refusals.items() if holds]:
            raise ValueError("; ".join(faults))
        # These describe TRL's groups of one size, and only have to pass its checks.
        self.num_generations, self.steps_per_generation, self.generation_batch_size = 2, 2, None
        self.num_generations_eval = 1
        super().__post_init__()


def _no_reward(**_: object) -> list[float]:
    raise NotImplementedError("rewards come from the tasks' checks")


def _tokens_made(row: meta.Row) -> int:
    return sum(row.env_mask)


class TreeGRPOTrainer(GRPOTrainer):
    """Without `use_vllm`, the agents are served by the model that is trained, in this process.

    Other keywords, such as `peft_config` and `callbacks`, are those of `GRPOTrainer`.
    """

    def __init__(
        self,
        model: Any,
        tasks: PathLike | Sequence[meta.Task],
        agent: meta.Agent,
        args: TreeGRPOConfig,
        *,
        job: meta.Job | None = None,
        **options: Any,
    ) -> None:
        blank = Dataset.from_dict({"prompt": [""]})
        super().__init__(model, _no_reward, args, train_dataset=blank, eval_dataset=blank, **options)
        self._tasks, self._agent, self._job = tasks, agent, job or meta.Job(jobs=32)
        if self.is_deepspeed_enabled:
            raise ValueError("DeepSpeed updates the weights after each batch of rows, and not after all of a step's")
        if agent.upstream:
            raise ValueError("the trainer serves its own weights, so the agent takes no upstream")
        if not args.use_vllm and (self.is_fsdp_enabled or self._job.cluster or args.fork_at == "entropy"):
            raise ValueError("FSDP, a cluster and forks by entropy need use_vllm=True")
        self._pool: meta.Pool | None = None
        self._local: LocalModel | None = None
        self._batches: list[tuple[dict[str, Any], float]] | None = None
        self.groups: list[meta.Group] = []
        """Those of the latest step or evaluation."""

    @property
    def generated_tokens(self) -> int:
        """By the policy, for training. A checkpoint keeps the count."""
        return int(self.state.num_input_tokens_seen)

    @contextlib.contextmanager
    def _sampling(self) -> Iterator[None]:
        """Keeps a pool in the main process, unless there is one already."""
        if self._pool or not self.accelerator.is_main_process:
            yield
            return
        args, model = self.args, self.accelerator.unwrap_model(self.model)
        with contextlib.ExitStack() as stack:
            if self.use_vllm:
                client = self.vllm_generation.vllm_client
                upstream, name = client.base_url, client.model
            else:
                size = self._job.jobs or 8
                local = LocalModel(
                    model,
                    self._tokenizer,
                    temperature=args.temperature,
                    batch_size=size,
                    seed=args.seed + self.state.global_step,
                )
                stack.callback(local.close)
                server = stack.enter_context(contextlib.closing(ChatServer(local.complete)))
                upstream, name, self._local = server.url, "policy", local
            settings = {"max_tokens": args.max_completion_length, **self._agent.settings, **_FREE_DRAWS}
            settings["temperature"] = args.temperature
            if args.chat_template_kwargs:
                settings["chat_template_kwargs"] = args.chat_template_kwargs
            agent = dataclasses.replace(self._agent, upstream=upstream, model=name, settings=settings)
            shape = {"roots": args.roots, "siblings": args.siblings, "fork_at": args.fork_at, "seed": args.seed}
            self._pool = stack.enter_context(meta.Pool(self._tasks, agent, ahead=256, job=self._job, **shape))
            try:
                yield
            finally:
                self._pool = self._local = None

    def train(self, *args: Any, **options: Any) -> Any:
        with self._sampling():
            return super().train(*args, **options)

    def get_train_dataloader(self) -> Any:
        return DataLoader([{"step": step} for step in range(self.args.max_steps)])

    def _tasks_of_step(self, tasks: list[str]) -> list[str]:
        """Each pass over the tasks has its own order, which depends only on the seed."""
        count = self.args.tasks_per_step
        first = self.state.global_step // self.num_iterations * count
        places = [divmod(place, len(tasks)) for place in range(first, first + count)]
        orders = {lap: random.Random(f"{self.args.seed} {lap}").sample(tasks, len(tasks)) for lap in dict(places)}
        return [orders[lap][place] for lap, place in places]

    def _sample(self, mode: Literal["train", "eval"]) -> list[meta.Row]:
        """With the present weights. Every process gets all the rows."""
        if self.use_vllm and self._last_loaded_step != self.state.global_step:
            self.vllm_generation.sync_weights()
            self._last_loaded_step: int = self.state.global_step
        if self._local:
            self._local.forget_prefixes()
        groups: list[meta.Group] = []
        if pool := self._pool:
            name = self.vllm_generation.vllm_client.model if self.use_vllm else None
            pool.resume(f"{self.state.global_step}" + (f" {name}" if name else ""), model=name)
            if not (pool.tasks if mode == "train" else pool.held_out):
                raise CoppiceError("every task is held out" if mode == "train" else "no task is held out")
            if mode == "train":
                groups = list(pool.sample(self._tasks_of_step(pool.tasks)))
            else:
                groups = list(pool.sample(pool.held_out, roots=self.args.eval_roots, siblings=0))
        # Its runs may have been scored as they stood, which would blame the policy.
        if self._local and self._local.failure:
            raise self._local.failure
        [self.groups] = broadcast_object_list([groups])
        rows = [row for group in self.groups for row in group.rows]
        failures = [failure for group in self.groups for failure in group.job.failures]
        if not rows:
            raise CoppiceError("no run has a result" + "".join(f"; {it.work}: {it.cause}" for it in failures[:3]))
        runs = {(row.tree, row.root, row.sibling): row for row in rows}.values()
        roots, metrics = [run for run in runs if run.sibling is None] or list(runs), self._metrics[mode]
        metrics["reward"].append(statistics.fmean(run.reward for run in roots))
        for name in {name for run in roots for name in run.parts}:
            metrics[f"parts/{name}"].append(statistics.fmean(run.parts[name] for run in roots if name in run.parts))
        metrics["failures"].append(len(failures))
        return rows

    def _inputs_of(self, rows: Sequence[meta.Row]) -> dict[str, Any]:
        def padded(lists: list[list[Any]], side: str = "right", dtype: Any = torch.long) -> Any:
            return pad([torch.tensor(it, dtype=dtype) for it in lists], 0, side).to(self.accelerator.device)

        # A row's prompt ends where the shortest does, so that no padding comes before any token.
        start = min(len(row.prompt_ids) for row in rows)

        def rest(field: str, dtype: Any) -> Any:
            return padded([[0] * (len(row.prompt_ids) - start) + getattr(row, field) for row in rows], dtype=dtype)

        completions = [row.prompt_ids[start:] + row.completion_ids for row in rows]
        inputs = {
            "prompt_ids": padded([row.prompt_ids[:start] for row in rows]),
            "prompt_mask": padded([[1] * start for _ in rows]),
            "completion_ids": padded(completions),
            "completion_mask": padded([[1] * len(ids) for ids in completions]),
            "tool_mask": rest("env_mask", torch.long),
            "advantages": rest("advantages", torch.float32),
            "sampling_per_token_logps": rest("logprobs", torch.float32),
        }
        # With this, TRL's loss is the mean over these rows' own tokens.
        scale = self.accelerator.num_processes * self.args.steps_per_generation
        inputs["num_items_in_batch"] = inputs["tool_mask"].sum() * scale
        if self.num_iterations > 1:
            inputs["old_per_token_logps"] = self._logprobs(self.model, inputs)
        if self.beta and self.ref_model is not None:
            inputs["ref_per_token_logps"] = self._logprobs(self.ref_model, inputs)
        elif self.beta:
            model = self.accelerator.unwrap_model(self.model)
            with use_adapter(model, adapter_name="ref" if "ref" in model.peft_config else None):
                inputs["ref_per_token_logps"] = self._logprobs(self.model, inputs)
        return inputs

    def _logprobs(self, model: Any, inputs: dict[str, Any]) -> Any:
        ids, mask = (torch.cat([inputs[f"prompt_{it}"], inputs[f"completion_{it}"]], 1) for it in ("ids", "mask"))
        with torch.no_grad():
            return self._get_per_token_logps_and_entropies(model, ids, mask, inputs["completion_ids"].size(1))[0]

    def _batches_of(self, rows: Sequence[meta.Row]) -> list[tuple[dict[str, Any], float]]:
        """This process's, each with its share of the step's loss. Every process has as many."""

        def weight(some: Sequence[meta.Row]) -> int:
            return sum(map(_tokens_made, some)) if self.loss_type in _MEANS_OVER_TOKENS else len(some)

        # A row without any advantage still counts in the mean, and adds nothing to the gradient.
        has_other_terms = self.beta or self._entropy_bonus_enabled or self.aux_loss_enabled
        useful = [row for row in rows if has_other_terms or any(row.advantages)]
        useful.sort(key=lambda row: len(row.prompt_ids) + len(row.completion_ids))
        size, processes = self.args.per_device_train_batch_size, self.accelerator.num_processes
        count = max(1, math.ceil(len(useful) / size / processes)) * processes
        own = [useful[place * size :][:size] for place in range(self.accelerator.process_index, count, processes)]
        return [(self._inputs_of(some or rows[:1]), processes * weight(some) / weight(rows)) for some in own]

    def _backward(self, model: Any, batches: list[tuple[dict[str, Any], float]]) -> Any:
        model.train()
        self.current_gradient_accumulation_steps, total = 1, torch.zeros((), device=self.accelerator.device)
        for inputs, share in batches:
            with self.compute_loss_context_manager():
                loss = self.compute_loss(model, inputs) * share
            self.accelerator.backward(loss)
            total += loss.detach()
        return total

    def backward(self, rows: Sequence[meta.Row]) -> float:
        """Adds the gradient of any number of rows to the model's, and returns their loss."""
        return float(self._backward(self.model_wrapped, self._batches_of(rows)))

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        rows = None
        if self._batches is None or self.state.global_step % self.num_iterations == 0:
            rows = self._sample("train")
            self.state.num_input_tokens_seen += sum(map(_tokens_made, rows))
            self._metrics["train"]["generated_tokens"] = [self.generated_tokens]
        # A request that its agent has given up on may still be answered.
        with self._local.in_use if self._local else contextlib.nullcontext():
            self._batches = self._batches_of(rows) if rows else self._batches or []
            return self._backward(model, self._batches)

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        """The mean reward on the held-out tasks, as `eval_reward`."""
        start = time.monotonic()
        with self._sampling():
            self._sample("eval")
        self.model.eval()
        metrics = {"eval_runtime": time.monotonic() - start}
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics
