"""Samples from a Transformers model in the trainer's own process, many requests at a time."""

import json
import os
import queue
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import jinja2
import torch
from torch.nn.functional import pad
from transformers import DynamicCache, DynamicLayer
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


@dataclass
class _Prefix:
    """Tokens that the model has read, with each layer's keys and values for them."""

    ids: tuple[int, ...]
    layers: list[tuple[Any, Any]]


def _padded(lists: list[tuple[int, ...]], device: Any) -> tuple[Any, Any]:
    """On the left, and with the mask."""
    longest = max(map(len, lists))
    ids = [[0] * (longest - len(it)) + list(it) for it in lists]
    mask = [[0] * (longest - len(it)) + [1] * len(it) for it in lists]
    return torch.tensor(ids, dtype=torch.long, device=device), torch.tensor(mask, dtype=torch.long, device=device)


def _cache_of(shares: list[tuple[int, _Prefix]]) -> Any:
    """With that many tokens of each prefix, padded on the left."""
    longest, cache = max(count for count, _ in shares), DynamicCache()
    for layer in range(len(shares[0][1].layers)):
        keys, values = (
            torch.stack([pad(it.layers[layer][kind][:, :count], (0, 0, longest - count, 0)) for count, it in shares])
            for kind in (0, 1)
        )
        cache.update(keys, values, layer)
    return cache


class LocalModel:
    """It draws from the whole distribution at one temperature, which is what the loss assumes."""

    def __init__(self, model: Any, tokenizer: Any, *, temperature: float, batch_size: int, seed: int) -> None:
        self._model, self._tokenizer, self._temperature, self._batch_size = model, tokenizer, temperature, batch_size
        self._random = torch.Generator(model.device).manual_seed(seed)
        ends = model.generation_config.eos_token_id
        self._ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", 1 << 30)
        self._queue: queue.SimpleQueue[_Sequence | None] = queue.SimpleQueue()
        self._prefixes = deque[_Prefix](maxlen=2 * batch_size)
        self.in_use = threading.Lock()
        """Whoever trains the model holds this."""
        self.failure: Exception | None = None
        """The model's first, such as a full memory."""
        self._tokenizing, self._threads = threading.Lock(), torch.get_num_threads()
        self._worker = threading.Thread(target=self._work, name="coppice-model", daemon=True)
        self._worker.start()

    def close(self) -> None:
        self._queue.put(None)
        # A thread that is inside torch when Python exits aborts the process.
        self._worker.join()

    def forget_prefixes(self) -> None:
        """For a change of the weights."""
        with self.in_use:
            self._prefixes.clear()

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
                    self._queue.put(None)
            except queue.Empty:
                pass
            try:
                with self.in_use, torch.no_grad():
                    self._model.eval()
                    self._generate(batch)
            except Exception as error:
                self.failure = self.failure or error
                for it in batch:
                    if not it.done.done():
                        it.done.set_exception(RuntimeError(repr(error)))

    def _share_of(self, prompt: tuple[int, ...]) -> tuple[int, _Prefix]:
        """The prefix that has most of its start, and how much. Its last token is always read, for the logits."""
        shares = ((len(os.path.commonprefix([prompt[:-1], it.ids])), it) for it in self._prefixes)
        return max(shares, key=lambda share: share[0])

    def _keep(self, it: _Sequence, cache: Any, mask: Any, row: int) -> None:
        # A sliding window, or a recurrent state, can't be cut at a token.
        if all(type(layer) is DynamicLayer for layer in cache.layers):
            read = mask[row].nonzero()[:, 0]
            layers = [(layer.keys[row][:, read], layer.values[row][:, read]) for layer in cache.layers]
            self._prefixes.append(_Prefix((*it.prompt, *it.ids[:-1]), layers))

    def _generate(self, batch: list[_Sequence]) -> None:
        # A tree's runs often have the same prompt, which is then read once.
        prompts, device = list(dict.fromkeys(tuple(it.prompt) for it in batch)), self._model.device
        shares = [self._share_of(it) for it in prompts] if self._prefixes else []
        counts, cache = [count for count, _ in shares] or [0] * len(prompts), _cache_of(shares) if shares else None
        _, known = _padded([it[:count] for it, count in zip(prompts, counts, strict=True)], device)
        ids, new = _padded([it[count:] for it, count in zip(prompts, counts, strict=True)], device)
        mask, rows = torch.cat([known, new], 1), [prompts.index(tuple(it.prompt)) for it in batch]
        places = (mask.cumsum(1) - 1).clamp(min=0)[:, known.size(1) :]
        # With a slice in place of an index, torch copies a frozen head's weights for each row.
        last = torch.tensor([-1], device=device)
        while batch:
            out = self._model(
                ids,
                attention_mask=mask,
                position_ids=places,
                past_key_values=cache,
                use_cache=True,
                logits_to_keep=last,
            )
            logprobs = (out.logits[rows, -1].float() / self._temperature).log_softmax(-1)
            drawn = torch.multinomial(logprobs.exp(), 1, generator=self._random)
            chances = logprobs.gather(1, drawn)[:, 0].tolist()
            cache = out.past_key_values
            for it, row, token, logprob in zip(batch, rows, drawn[:, 0].tolist(), chances, strict=True):
                self._add(it, token, logprob)
                if it.done.done():
                    self._keep(it, cache, mask, row)
            going = [place for place, it in enumerate(batch) if not it.done.done()]
            kept = torch.tensor([rows[place] for place in going], dtype=torch.long, device=device)
            cache.reorder_cache(kept)
            batch, rows, ids = [batch[place] for place in going], list(range(len(going))), drawn[going]
            mask, places = torch.cat([mask[kept], torch.ones_like(ids)], 1), places[kept, -1:] + 1

    def _add(self, it: _Sequence, token: int, logprob: float) -> None:
        it.ids.append(token)
        it.logprobs.append(logprob)
        it.has_stopped = token in self._ends or any(stop in self._tokenizer.decode(it.ids) for stop in it.stops)
        if it.has_stopped or len(it.ids) >= it.most:
            it.done.set_result(None)
