"""Samples from a Transformers model in the trainer's own process, many requests at a time."""

import json
import queue
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import jinja2
import torch
from trl.chat_template_utils import add_response_schema, parse_response

from ._chat_server import Completion, Rejected, messages_of
from ._wire import Json

# A batch is begun once no request has come for this long.
_GATHER_SECONDS = 0.05


@dataclass
class _Sequence:
    prompt: list[int]
    most: int
    stops: list[str]
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    has_stopped: bool = False
    done: Future[None] = field(default_factory=Future)


class LocalModel:
    """It draws from the whole distribution at one temperature, which is what the loss assumes."""

    def __init__(self, model: Any, tokenizer: Any, *, temperature: float, batch_size: int, seed: int) -> None:
        self._model, self._tokenizer, self._temperature, self._batch_size = model, tokenizer, temperature, batch_size
        self._random = torch.Generator(model.device).manual_seed(seed)
        ends = model.generation_config.eos_token_id
        self._ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", 1 << 30)
        self._queue: queue.SimpleQueue[_Sequence | None] = queue.SimpleQueue()
        self.in_use = threading.Lock()
        """Whoever trains the model holds this."""
        self._tokenizing, self._threads = threading.Lock(), torch.get_num_threads()
        threading.Thread(target=self._work, name="coppice-model", daemon=True).start()

    def close(self) -> None:
        self._queue.put(None)

    def _prompt_of(self, request: Json) -> list[int]:
        options = {"tools": request.get("tools") or None, **request.get("chat_template_kwargs", {})}
        try:
            if options["tools"] and not self._reads_calls():
                add_response_schema(self._tokenizer)
            return list(
                self._tokenizer.apply_chat_template(
                    messages_of(request), add_generation_prompt=True, return_dict=False, **options
                )
            )
        except (ValueError, jinja2.TemplateError) as error:
            raise Rejected(f"the model's chat template can't take this request or its tools: {error}") from error

    def _reads_calls(self) -> bool:
        return any(getattr(self._tokenizer, name, None) for name in ("response_schema", "response_template"))

    def complete(self, request: Json) -> Completion:
        with self._tokenizing:
            prompt = self._prompt_of(request)
        if len(prompt) >= self._context:
            raise Rejected(
                f"this model's maximum context length is {self._context} tokens, and the prompt has {len(prompt)}"
            )
        most = min(
            int(request.get("max_completion_tokens") or request.get("max_tokens") or 256), self._context - len(prompt)
        )
        stops = request.get("stop") or []
        it = _Sequence(prompt, most, [str(stop) for stop in ([stops] if isinstance(stops, str) else stops) if stop])
        self._queue.put(it)
        it.done.result()
        text, calls = self._tokenizer.decode(it.ids, skip_special_tokens=True), []
        for stop in it.stops:
            text = text.partition(stop)[0]
        if request.get("tools") and it.has_stopped:
            message = parse_response(self._tokenizer, it.ids, prefix=prompt)
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = [(function["name"], json.dumps(function.get("arguments", {}))) for function in functions]
            text = message.get("content") or "" if calls else text
        return Completion(prompt, it.ids, it.logprobs, text, not it.has_stopped, calls)

    def _work(self) -> None:
        torch.set_num_threads(self._threads)
        while first := self._queue.get():
            batch = [first]
            try:
                while len(batch) < self._batch_size and (more := self._queue.get(timeout=_GATHER_SECONDS)):
                    batch.append(more)
                if len(batch) < self._batch_size:
                    self.close()
            except queue.Empty:
                pass
            try:
                with self.in_use, torch.no_grad():
                    self._model.eval()
                    self._generate(batch)
            except Exception as error:
                for it in batch:
                    if not it.done.done():
                        it.done.set_exception(RuntimeError(repr(error)))

    def _generate(self, batch: list[_Sequence]) -> None:
        # A tree's runs often have the same prompt, which is then read once.
        prompts, device = list(dict.fromkeys(tuple(it.prompt) for it in batch)), self._model.device
        longest = max(map(len, prompts))
        ids = torch.tensor([[0] * (longest - len(it)) + list(it) for it in prompts], device=device)
        mask = torch.tensor([[0] * (longest - len(it)) + [1] * len(it) for it in prompts], device=device)
        places, cache = (mask.cumsum(1) - 1).clamp(min=0), None
        rows = [prompts.index(tuple(it.prompt)) for it in batch]
        while batch:
            out = self._model(
                ids, attention_mask=mask, position_ids=places, past_key_values=cache, use_cache=True, logits_to_keep=1
            )
            logprobs = (out.logits[rows, -1].float() / self._temperature).log_softmax(-1)
            drawn = torch.multinomial(logprobs.exp(), 1, generator=self._random)
            chances = logprobs.gather(1, drawn)[:, 0].tolist()
            for it, token, logprob in zip(batch, drawn[:, 0].tolist(), chances, strict=True):
                self._add(it, token, logprob)
            going = [place for place, it in enumerate(batch) if not it.done.done()]
            kept = torch.tensor([rows[place] for place in going], dtype=torch.long, device=device)
            cache = out.past_key_values
            cache.reorder_cache(kept)
            batch, rows, ids = [batch[place] for place in going], list(range(len(going))), drawn[going]
            mask, places = torch.cat([mask[kept], torch.ones_like(ids)], 1), places[kept, -1:] + 1

    def _add(self, it: _Sequence, token: int, logprob: float) -> None:
        it.ids.append(token)
        it.logprobs.append(logprob)
        it.has_stopped = token in self._ends or any(stop in self._tokenizer.decode(it.ids) for stop in it.stops)
        if it.has_stopped or len(it.ids) >= it.most:
            it.done.set_result(None)
