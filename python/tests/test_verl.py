"""The real verl, as far as it runs without a GPU."""

import asyncio
import json
import os
from pathlib import Path

import hydra
import verl
from omegaconf import OmegaConf
from support import AGENT, Case, write
from tiny_model import tiny_model
from transformers import PreTrainedTokenizerFast
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker
from verl.protocol import DataProto
from verl.workers.rollout.replica import TokenOutput


class Verl(Case):
    def test_its_own_worker_gets_a_runs_tokens_and_reward(self):
        model, asked = tiny_model(), []
        tokenizer = PreTrainedTokenizerFast.from_pretrained(model)

        class Server:
            """In place of the vLLM or SGLang that verl would start on its GPUs."""

            async def generate(self, request_id, *, prompt_ids, sampling_params):
                asked.append((request_id, prompt_ids))
                call = {"name": "bash", "arguments": {"command": "echo $WORD | tee said"}}
                is_first = "<tool_call>" not in tokenizer.decode(prompt_ids)
                # With a space that the chat template wouldn't give back.
                ids = tokenizer.encode(
                    (f"<tool_call> {json.dumps(call)}</tool_call>" if is_first else "ok") + "<|im_end|>"
                )
                return TokenOutput(token_ids=ids, log_probs=[-0.5] * len(ids), stop_reason="completed")

        tool = {"name": "bash", "description": "", "parameters": {"type": "object", "properties": {}, "required": []}}
        program = AGENT.replace(
            '"messages": messages', f'"messages": messages, "tools": {[{"type": "function", "function": tool}]}'
        )
        write("project/file")
        tasks = "".join(f"[[task]]\nname = '{word}'\nenv.WORD = '{word}'\n" for word in ("right", "wrong"))
        write("tasks.toml", f"dir = 'project'\nprompt = 'go'\ncheck = 'grep right said'\n{tasks}")
        loop = {"name": "coppice", "_target_": "coppice.verl.CoppiceAgentLoop", "tasks": os.path.abspath("tasks.toml")}
        OmegaConf.save([loop | {"agent": {"program": ["python3", "-c", program]}}], "loops.yaml")
        rollout = [
            "name=vllm",
            "agent.agent_loop_config_path=loops.yaml",
            "agent.default_agent_loop=coppice",
            "calculate_log_probs=True",
        ]
        with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
            config = hydra.compose(
                "ppo_trainer",
                [f"actor_rollout_ref.model.path={model}", *(f"actor_rollout_ref.rollout.{it}" for it in rollout)],
            )
        samples = {"extra_info": [{"task": "right"}, {"task": "wrong"}], "raw_prompt": ["", ""]}

        async def generate():
            return await AgentLoopWorker(config, Server()).generate_sequences(DataProto.from_dict(non_tensors=samples))

        batch = asyncio.run(generate()).batch
        self.assertEqual(batch["rm_scores"].sum(1).tolist(), [1, 0])
        for place, word in enumerate(["right", "wrong"]):
            ids, is_own = batch["responses"][place], batch["response_mask"][place].bool()
            self.assertRegex(tokenizer.decode(ids[is_own]), r"^<tool_call> \{.*</tool_call><\|im_end\|>ok<\|im_end\|>$")
            self.assertIn(word, tokenizer.decode(ids[~is_own]))
            self.assertEqual(set(batch["rollout_log_probs"][place][is_own].tolist()), {-0.5})
            whole = batch["input_ids"][place][batch["attention_mask"][place].bool()].tolist()
            self.assertIn(whole[:-3], [prompt for _, prompt in asked])
        self.assertEqual(len({request for request, _ in asked}), 2)
