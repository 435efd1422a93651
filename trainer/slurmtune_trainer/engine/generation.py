"""Greedy generation: by continuous batching where the model supports packing, and else by `model.generate`."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedTokenizerBase,
    StoppingCriteria,
    StoppingCriteriaList,
)

from slurmtune_api.units import GIB
from slurmtune_trainer.engine import micro_batches
from slurmtune_trainer.engine.continuous_batching import GenerationRequest, Heartbeat, decode_continuously
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.linear_attention import state_bytes
from slurmtune_trainer.engine.sampling import draws, next_tokens
from slurmtune_trainer.modeling.device import autocast, precision, to_device
from slurmtune_trainer.modeling.loading import positions_of, setting, unwrap

_CPU_KV_CACHE_BYTES = 2 * GIB
_PADDED_BATCH_TOKENS = {"cuda": 65536, "cpu": 8192}
Result = TypeVar("Result")


class Completion(NamedTuple):
    prompt: list[int]
    answer: list[int]
    """It ends with its stop token, unless it was capped by the limit on new tokens."""
    capped: bool


class _AnswerCollector(StoppingCriteria):
    """`model.generate` calls it at each token. It adds that token to each request that has not ended."""

    def __init__(self, requests: list[GenerationRequest], stops: list[int], heartbeat: Heartbeat) -> None:
        self._requests, self._stops, self._heartbeat = requests, stops, heartbeat
        self._ended = [False] * len(requests)
        for request in requests:
            request.answer, request.logprobs = [], []

    def choose(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        drawn = draws([one.sampling for one in self._requests], [len(one.answer) for one in self._requests])
        tokens, self._logprobs = next_tokens(scores, to_device(drawn, scores.device))
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0)

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> Any:
        self._heartbeat()
        for row, (request, token) in enumerate(zip(self._requests, input_ids[:, -1].tolist(), strict=True)):
            if not self._ended[row]:
                request.answer.append(token)
                request.logprobs.append(float(self._logprobs[row]))
                self._ended[row] = request.has_ended(self._stops)
        return torch.tensor(self._ended, device=input_ids.device)


def generate(
    engine: Engine,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[str],
    stop_token: str,
    max_new_tokens: int,
    heartbeat: Heartbeat,
) -> list[Completion]:
    stops = stop_ids(tokenizer, stop_token, unwrap(engine.model).generation_config.eos_token_id)
    encoded = [tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts]
    by_index = dict(completions(engine, encoded, stops, max_new_tokens, heartbeat))
    return [by_index[index] for index in range(len(prompts))]


def completions(
    engine: Engine, prompts: Sequence[list[int]], stops: list[int], max_new_tokens: int, heartbeat: Heartbeat
) -> Iterator[tuple[int, Completion]]:
    """Yields each prompt's index and completion as soon as it ends."""
    max_length = positions_of(engine.model.config) or math.inf
    requests = [GenerationRequest(ids, int(max(1, min(max_new_tokens, max_length - len(ids))))) for ids in prompts]
    indexes = {id(request): index for index, request in enumerate(requests)}
    for request in _answered(engine, requests, stops, heartbeat):
        yield indexes[id(request)], Completion(request.prompt, request.answer, request.answer[-1] not in stops)


def fill_answers(engine: Engine, requests: list[GenerationRequest], stops: list[int], heartbeat: Heartbeat) -> None:
    """Without dropout or gradients. `heartbeat` may raise to abandon the work."""
    modes = {module: module.training for module in engine.model.modules()}
    try:
        engine.model.eval()
        with torch.no_grad():
            for _ in _answered(engine, requests, stops, heartbeat):
                pass
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def _answered(
    engine: Engine, requests: list[GenerationRequest], stops: list[int], heartbeat: Heartbeat
) -> Iterator[GenerationRequest]:
    decode = _generate_continuously if "packing" in engine.optimizations else _generate_padded
    return decode(engine, requests, stops, heartbeat)


def token_budget(engine: Engine) -> int:
    """The most tokens in a micro-batch without gradients. 0 means one sequence at a time."""
    if engine.model.device.type == "cuda":
        return micro_batches.GPU_TOKEN_BUDGET
    return micro_batches.CPU_TOKEN_BUDGET if "packing" in engine.optimizations else 0


def _generate_continuously(
    engine: Engine, requests: list[GenerationRequest], stops: list[int], heartbeat: Heartbeat
) -> Iterator[GenerationRequest]:
    """Continuous batching. Out of memory, it starts the unfinished requests again with half the KV cache slots."""
    unfinished = {id(request): request for request in requests}
    longest = max((len(request.prompt) + request.max_new_tokens for request in requests), default=1)
    slots, budget = max(min(_kv_cache_slots(engine, longest), len(requests)), 1), token_budget(engine)
    while unfinished:
        try:
            for request in decode_continuously(engine, list(unfinished.values()), stops, slots, budget, heartbeat):
                yield unfinished.pop(id(request))
        except torch.OutOfMemoryError:
            if slots == 1:
                raise
            slots, budget = slots // 2, budget // 2


def _generate_padded(
    engine: Engine, requests: list[GenerationRequest], stops: list[int], heartbeat: Heartbeat
) -> Iterator[GenerationRequest]:
    """Transformers' `generate`, on left-padded batches of similar lengths."""
    model: Any = unwrap(engine.model)
    # Replaced, not overridden: a model's own sampling and repetition penalty would bias the comparison.
    settings = GenerationConfig(do_sample=False, eos_token_id=stops, pad_token_id=stops[0])

    def generate_batch(batch: list[int]) -> None:
        prompts = [requests[index].prompt for index in batch]
        collector = _AnswerCollector([requests[index] for index in batch], stops, heartbeat)
        hooks = {
            "stopping_criteria": StoppingCriteriaList([collector]),
            "logits_processor": LogitsProcessorList([collector.choose]),
        }
        width = max(map(len, prompts))
        ids = torch.tensor([[stops[0]] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=ids.device)
        own, model.generation_config = model.generation_config, settings
        try:
            with autocast(model.device):
                model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=limits[batch[0]], **hooks)
        finally:
            model.generation_config = own

    limits = [request.max_new_tokens for request in requests]
    lengths = [len(request.prompt) + request.max_new_tokens for request in requests]
    budget = _PADDED_BATCH_TOKENS[model.device.type]
    # A batch has one limit: a row that has ended is still fed padding, which would run past a model's last position.
    by_limit = groupby(sorted(micro_batches.longest_first(lengths), key=limits.__getitem__), key=limits.__getitem__)
    for _, indexes in by_limit:
        batches = micro_batches.padded_micro_batches(list(indexes), lengths, budget)
        for batch, _ in halving_on_oom(batches, generate_batch):
            yield from (requests[index] for index in batch)


def _kv_cache_slots(engine: Engine, tokens: int) -> int:
    """How many sequences of this length the KV cache may hold: on a GPU, as many as fit in half of the free memory."""
    model, cache_bytes = engine.model, _CPU_KV_CACHE_BYTES
    if model.device.type == "cuda":
        cache_bytes = (torch.cuda.get_device_properties(model.device).total_memory - torch.cuda.memory_allocated()) // 2
    size = partial(setting, model.config)
    heads = size("num_attention_heads") or 1
    width = (size("num_key_value_heads") or heads) * (size("head_dim") or size("hidden_size") // heads)
    token_bytes = 2 * (size("num_hidden_layers") - len(engine.mixers)) * width * precision(model.device).itemsize
    return int(cache_bytes // (tokens * token_bytes + sum(map(state_bytes, engine.mixers))))


def stop_ids(tokenizer: PreTrainedTokenizerBase, stop_token: str, eos_ids: int | list[int] | None) -> list[int]:
    configured = eos_ids if isinstance(eos_ids, list) else [eos_ids]
    ids = [tokenizer.convert_tokens_to_ids(stop_token), tokenizer.eos_token_id, *configured]
    return list(dict.fromkeys(token for token in ids if isinstance(token, int)))


def halving_on_oom(
    batches: Sequence[list[int]], work: Callable[[list[int]], Result]
) -> Iterator[tuple[list[int], Result]]:
    """Yields each batch of indexes with the result of `work`. A batch that runs out of memory is split in two."""
    waiting = list(batches)
    while waiting:
        batch = waiting.pop()
        try:
            yield batch, work(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            waiting += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
