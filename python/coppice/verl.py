"""An agent loop for verl, in which any agent works on a coppice task. It needs verl itself.

In the file that `actor_rollout_ref.rollout.agent.agent_loop_config_path` names:

    - name: coppice
      _target_: coppice.verl.CoppiceAgentLoop
      tasks: /data/tasks.toml
      agent: {program: [python3, /data/agent.py, "{prompt}"]}
      job: {jobs: 32, max_steps: 30}

Each sample names its task in `extra_info.task`. verl takes one reward for a run and groups the runs itself, so this is
flat GRPO.
"""

import asyncio
import atexit
import dataclasses
import json
import threading
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput
from verl.experimental.agent_loop.tool_parser import ToolParser
from verl.tools.schemas import OpenAIFunctionToolSchema

from . import meta
from ._chat_server import ChatServer, Completion, Rejected, messages_of
from ._errors import CoppiceError
from ._threads import in_thread
from ._wire import Json

__all__ = ["CoppiceAgentLoop"]

# The field of a request that says which sample it is of.
_RUN_FIELD = "user"
_MAX_AHEAD = 4096


@dataclass
class _Run:
    loop: "CoppiceAgentLoop"
    event_loop: asyncio.AbstractEventLoop
    sampling_params: Json
    conversations: list[tuple[list[Json], list[int]]] = field(default_factory=list)
    """The messages of each one's latest request, and its tokens up to the end of the reply."""
    extra_fields: Json = field(default_factory=dict)
    seconds: float = 0


_runs: dict[str, _Run] = {}
# verl makes a loop for each sample, and those of one worker share these.
_pools: dict[str, meta.Pool] = {}
_opening = threading.Lock()


def _complete(request: Json) -> Completion:
    if not (run := _runs.get(request.get(_RUN_FIELD, ""))):
        raise Rejected("its sample has ended")
    return asyncio.run_coroutine_threadsafe(run.loop._complete(run, request), run.event_loop).result()


def _pool_of(settings: Json) -> meta.Pool:
    with _opening:
        if (key := json.dumps(settings, sort_keys=True)) not in _pools:
            agent = meta.Agent(**{"model": "policy", **settings["agent"]})
            agent = dataclasses.replace(agent, upstream=ChatServer(_complete).url)
            job = meta.Job(**settings["job"])
            _pools[key] = meta.Pool(settings["tasks"], agent, roots=1, siblings=0, ahead=_MAX_AHEAD, job=job)
            atexit.register(_pools[key].close)
        return _pools[key]


class CoppiceAgentLoop(AgentLoopBase):
    """`agent` has the fields of a `meta.Agent`, and `job` those of a `meta.Job`."""

    def __init__(self, *args: Any, tasks: str, agent: Any = None, job: Any = None, **options: Any) -> None:
        super().__init__(*args, **options)
        given = OmegaConf.create({"tasks": tasks, "agent": agent or {}, "job": job or {}})
        self._settings: Json = OmegaConf.to_container(given, resolve=True)

    async def _prompt_of(self, run: _Run, messages: list[Json], tools: list[Json] | None) -> list[int]:
        """The model's own tokens are kept as it made them, wherever a request goes on from an earlier one."""
        for place, (asked, ids) in enumerate(run.conversations):
            seen = len(asked) + 1
            is_reply = [it["role"] == "assistant" for it in messages[len(asked) :]]
            if messages[: len(asked)] == asked and is_reply == [True] + [False] * max(1, len(messages) - seen):
                del run.conversations[place]
                merged, *_ = await self.ct_merge_context_msg(
                    messages[:seen], messages, ids, [1] * len(ids), tools=tools
                )
                return list(merged.token_ids)
        ids = await in_thread(self.continuous_token_builder.build_initial_tokens, messages, tools=tools)
        if len(ids) > (most := self.rollout_config.prompt_length):
            raise Rejected(f"the maximum context length of a first prompt is {most} tokens, and this has {len(ids)}")
        return list(ids)

    async def _complete(self, run: _Run, request: Json) -> Completion:
        config, messages, tools = self.rollout_config, messages_of(request), request.get("tools") or None
        prompt = await self._prompt_of(run, messages, tools)
        if (room := config.prompt_length + config.response_length - len(prompt)) <= 0:
            raise Rejected(f"the prompt's {len(prompt)} tokens exceed the maximum context length")
        most = min(room, int(request.get("max_completion_tokens") or request.get("max_tokens") or room))
        start, params = time.monotonic(), run.sampling_params | {"logprobs": True, "max_tokens": most}
        made = await self.server_manager.generate(
            request_id=request[_RUN_FIELD], prompt_ids=prompt, sampling_params=params
        )
        run.seconds += time.monotonic() - start
        if made.stop_reason == "aborted" or not made.token_ids:
            raise RuntimeError("verl's server gave up on the request")
        run.conversations.append((messages, prompt + made.token_ids))
        earliest = {name: value for name, value in run.extra_fields.items() if name.startswith("min_")}
        run.extra_fields |= made.extra_fields | earliest
        text, calls = self.tokenizer.decode(made.token_ids, skip_special_tokens=True), []
        if tools:
            parser = ToolParser.get_tool_parser(config.multi_turn.format, self.tokenizer)
            schemas = [OpenAIFunctionToolSchema.model_validate(tool) for tool in tools]
            said, found = await parser.extract_tool_calls(made.token_ids, schemas)
            calls = [(call.name, call.arguments) for call in found]
            text = said.replace(self.tokenizer.eos_token, "") if calls else text
        is_cut_off = len(made.token_ids) >= most and made.token_ids[-1] != self.tokenizer.eos_token_id
        return Completion(prompt, made.token_ids, made.log_probs, text, is_cut_off, calls)

    def _output_of(self, run: _Run, row: meta.Row) -> Any:
        most, about = self.rollout_config.response_length, {"acc": float(row.check.passed)}
        return AgentLoopOutput(
            prompt_ids=row.prompt_ids,
            response_ids=row.completion_ids[:most],
            response_mask=row.env_mask[:most],
            response_logprobs=row.logprobs[:most],
            reward_score=row.reward,
            num_turns=2 * len(row.turns),
            metrics=AgentLoopMetrics(generate_sequences=run.seconds),
            extra_fields=run.extra_fields
            | {"reward_extra_info": about, "turn_scores": [], "tool_rewards": [], "rev": row.rev},
        )

    async def run(self, sampling_params: Json, **sample: Any) -> Any:
        if not (task := (sample.get("extra_info") or {}).get("task")):
            raise CoppiceError("a sample names no task", "give each the name of one as extra_info.task")
        pool, key = await in_thread(_pool_of, self._settings), uuid.uuid4().hex
        run = _runs[key] = _Run(self, asyncio.get_running_loop(), sampling_params)
        tree = None
        try:
            tree = pool.submit(task, settings={_RUN_FIELD: key})
            group = await in_thread(pool.get, tree)
        finally:
            del _runs[key]
            if tree:
                pool.cancel(tree)
        rows = [row for row in group.rows if len(row.prompt_ids) <= self.rollout_config.prompt_length]
        if not rows:
            causes = "; ".join(failure.cause for failure in group.job.failures) or "none of its turns has tokens"
            raise CoppiceError(f"the run of {task} has no result: {causes}")
        outputs = [self._output_of(run, row) for row in rows]
        # Only the newer trainer takes several sequences for one run.
        return outputs if len(outputs) > 1 and self.config.trainer.get("use_v1") else outputs[-1]
