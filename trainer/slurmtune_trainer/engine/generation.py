"""The sampler: by continuous batching where the model supports packing, and else by `model.generate`."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
from slurmtune_trainer.engine import graphs, micro_batches
from slurmtune_trainer.engine.cache_size import LOGIT_BYTES, CacheBudget
from slurmtune_trainer.engine.continuous_batching import Decoder, GenerationRequest, Heartbeat, grouped
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.linear_attention import state_bytes
from slurmtune_trainer.engine.sampling import draws, next_tokens, strategy_of
from slurmtune_trainer.modeling.device import autocast, precision, to_device
from slurmtune_trainer.modeling.loading import positions_of, setting, unwrap

log = logging.getLogger(__name__)
_CPU_KV_CACHE_BYTES = 2 * GIB
_PADDED_BATCH_TOKENS = {"cuda": 65536, "cpu": 8192}
Result = TypeVar("Result")


class Completion(NamedTuple):
    prompt: list[int]
    answer: list[int]
    """It ends with its stop token, unless it was capped by the limit on new tokens."""
    capped: bool


class _AnswerCollector(StoppingCriteria):
    """Has `model.generate` write the tokens that our sampling picks, and adds each to its request."""

    def __init__(self, requests: list[GenerationRequest], stops: list[int], heartbeat: Heartbeat) -> None:
        self._requests, self._stops, self._heartbeat = requests, stops, heartbeat
        self._ended = [False] * len(requests)
        _clear(requests)

    def choose(self, _: Tensor, logits: Tensor) -> Tensor:
        self._heartbeat()
        samplings = [request.sampling for request in self._requests]
        drawn = draws(samplings, [len(request.answer) for request in self._requests])
        tokens, logprobs = next_tokens(logits, to_device(drawn, logits.device), strategy_of(samplings))
        for row, (token, logprob) in enumerate(zip(tokens.tolist(), logprobs.tolist(), strict=True)):
            self._ended[row] = self._ended[row] or self._requests[row].add(token, logprob, self._stops)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        return torch.tensor(self._ended, device=input_ids.device)


def _clear(requests: list[GenerationRequest]) -> None:
    for request in requests:
        request.answer, request.logprobs = [], []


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
    with without_training(engine.model):
        for _ in _answered(engine, requests, stops, heartbeat):
            pass


@contextmanager
def without_training(model: torch.nn.Module) -> Iterator[None]:
    """Not inference mode: training could not use a tensor that a module had kept from there."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def _answered(
    engine: Engine, requests: list[GenerationRequest], stops: list[int], heartbeat: Heartbeat
) -> Iterator[GenerationRequest]:
    if any(not request.prompt or request.max_new_tokens < 1 for request in requests):
        raise ValueError("a request needs a prompt, and room for one new token")
    decode = _generate_continuously if "packing" in engine.optimizations else _generate_padded
    return decode(engine, requests, stops, heartbeat)


def token_budget(engine: Engine) -> int:
    """The most tokens in a micro-batch without gradients. 0 means one sequence at a time."""
    if engine.model.device.type == "cuda":
        return micro_batches.GPU_TOKEN_BUDGET
    return micro_batches.CPU_TOKEN_BUDGET if "packing" in engine.optimizations else 0


def prefill_budget(engine: Engine) -> int:
    """A CPU's micro-batch would often hold a single prompt, which then shares nothing."""
    return token_budget(engine) * (2 if engine.model.device.type == "cpu" else 1)


def _generate_continuously(
    engine: Engine, requests: list[GenerationRequest], stops: list[int], heartbeat: Heartbeat
) -> Iterator[GenerationRequest]:
    """Continuous batching. Out of memory, it starts the unfinished requests again with half as many at once."""
    unfinished = {id(request): request for request in requests}
    budget, tokens, slots, lanes = cache_budget(engine), prefill_budget(engine), len(requests), len(requests)
    while waiting := list(unfinished.values()):
        _clear(waiting)
        groups = grouped(waiting, lanes)
        slots, lanes = min(slots, len(groups)), max(map(len, groups))
        decoder = Decoder(engine, stops, budget, max_slots=slots, lanes=lanes, record=recorder(engine))
        try:
            for request in decoder.answer(groups, tokens, heartbeat):
                yield unfinished.pop(id(request))
        except graphs.CaptureError as error:
            give_up_graphs(engine, error)
        except torch.OutOfMemoryError:
            if decoder.peak_slots <= 1 and lanes == 1:
                raise
            slots, lanes = (decoder.peak_slots // 2, lanes) if decoder.peak_slots > 1 else (1, lanes // 2)
            tokens //= 2


def recorder(engine: Engine) -> graphs.Recorder | None:
    return graphs.record if "decodeGraph" in engine.optimizations else None


def give_up_graphs(engine: Engine, error: graphs.CaptureError) -> None:
    log.warning("Going on without decodeGraph, which failed: %s", error)
    engine.optimizations = [name for name in engine.optimizations if name != "decodeGraph"]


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


def cache_budget(engine: Engine) -> CacheBudget:
    """On a GPU, half of the free memory."""
    model, cache_bytes = engine.model, _CPU_KV_CACHE_BYTES
    if model.device.type == "cuda":
        cache_bytes = (torch.cuda.get_device_properties(model.device).total_memory - torch.cuda.memory_allocated()) // 2
    size = partial(setting, model.config)
    heads = size("num_attention_heads") or 1
    width = (size("num_key_value_heads") or heads) * (size("head_dim") or size("hidden_size") // heads)
    token_bytes = 2 * (size("num_hidden_layers") - len(engine.mixers)) * width * precision(model.device).itemsize
    sample_bytes = sum(map(state_bytes, engine.mixers)) + size("vocab_size") * LOGIT_BYTES
    return CacheBudget(cache_bytes, token_bytes, sample_bytes)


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
