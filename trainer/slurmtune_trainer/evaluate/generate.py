"""Greedy answers to prompts: by `decoding` where the model can be packed, and by Transformers where it cannot."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase, StoppingCriteria, StoppingCriteriaList

from slurmtune_api.units import GIB
from slurmtune_trainer.evaluate.batching import in_batches
from slurmtune_trainer.evaluate.decoding import Request, decoded
from slurmtune_trainer.fast.engine import Engine
from slurmtune_trainer.fast.patches import bare
from slurmtune_trainer.models import autocast, positions_of, precision, setting
from slurmtune_trainer.planning.memory import CPU_MICRO_BATCH, FULL_MICRO_BATCH
from slurmtune_trainer.train.batches import longest_first, micro_batches

_CPU_CACHE_BYTES = 2 * GIB
_PADDED_TOKENS = {"cuda": 65536, "cpu": 8192}


class Written(NamedTuple):
    prompt: list[int]
    answer: list[int]
    """With the token that ended it, unless it was capped."""
    capped: bool


class _Heartbeat(StoppingCriteria):
    def __init__(self, beat: Callable[[], None]) -> None:
        self._beat = beat

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> Any:
        self._beat()
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def generate(
    engine: Engine,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[str],
    stop_token: str,
    max_new_tokens: int,
    beat: Callable[[], None],
) -> list[Written]:
    stops = stop_ids(tokenizer, stop_token, bare(engine.model).generation_config.eos_token_id)
    positions = positions_of(engine.model.config) or math.inf
    encoded = [tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts]
    requests = [Request(tokens, int(max(1, min(max_new_tokens, positions - len(tokens))))) for tokens in encoded]
    (_in_slots if "packing" in engine.savings else _padded)(engine, requests, stops, beat)
    return [Written(request.prompt, request.answer, request.answer[-1] not in stops) for request in requests]


def token_budget(engine: Engine) -> int:
    if engine.model.device.type == "cuda":
        return FULL_MICRO_BATCH
    return CPU_MICRO_BATCH if "packing" in engine.savings else 0


def _in_slots(engine: Engine, requests: list[Request], stops: list[int], beat: Callable[[], None]) -> None:
    left = {id(request): request for request in requests}
    longest = max((len(request.prompt) + request.limit for request in requests), default=1)
    slots, budget = max(min(_cached_tokens(engine) // longest, len(requests)), 1), token_budget(engine)
    while left:
        try:
            for request in decoded(engine, list(left.values()), stops, slots, budget, beat):
                del left[id(request)]
        except torch.OutOfMemoryError:
            if slots == 1:
                raise
            slots, budget = slots // 2, budget // 2


def _padded(engine: Engine, requests: list[Request], stops: list[int], beat: Callable[[], None]) -> None:
    base = bare(engine.model)
    # Replaced, not overridden: a model's own sampling and repetition penalty would bend the comparison.
    base.generation_config = GenerationConfig(do_sample=False, eos_token_id=stops, pad_token_id=stops[0])

    def write(batch: list[int]) -> list[list[int]]:
        limit = min(requests[index].limit for index in batch)
        return _continue(base, [requests[index].prompt for index in batch], limit, stops[0], beat)

    lengths = [len(request.prompt) + request.limit for request in requests]
    batches = micro_batches(longest_first(lengths), lengths, _PADDED_TOKENS[base.device.type])
    for batch, written in in_batches(batches, write):
        for index, tokens in zip(batch, written, strict=True):
            end = next((position + 1 for position, token in enumerate(tokens) if token in stops), len(tokens))
            requests[index].answer = tokens[:end]


def _cached_tokens(engine: Engine) -> int:
    """How many tokens' keys and values take half of what a GPU has left."""
    model, room = engine.model, _CPU_CACHE_BYTES
    if model.device.type == "cuda":
        room = (torch.cuda.get_device_properties(model.device).total_memory - torch.cuda.memory_allocated()) // 2
    size = partial(setting, model.config)
    heads = size("num_attention_heads") or 1
    width = (size("num_key_value_heads") or heads) * (size("head_dim") or size("hidden_size") // heads)
    return int(room // (2 * size("num_hidden_layers") * width * precision(model.device).itemsize))


def stop_ids(tokenizer: PreTrainedTokenizerBase, stop_token: str, own: int | list[int] | None) -> list[int]:
    ids = [
        tokenizer.convert_tokens_to_ids(stop_token),
        tokenizer.eos_token_id,
        *(own if isinstance(own, list) else [own]),
    ]
    return list(dict.fromkeys(token for token in ids if isinstance(token, int)))


def _continue(model: Any, prompts: list[list[int]], limit: int, pad: int, beat: Callable[[], None]) -> list[list[int]]:
    width = max(map(len, prompts))
    tokens = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    with autocast(model.device):
        output = model.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=limit,
            stopping_criteria=StoppingCriteriaList([_Heartbeat(beat)]),
        )
    written: list[list[int]] = output[:, width:].tolist()
    return written
