"""Greedy answers to prompts, in batches of like length."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from transformers import GenerationConfig, PreTrainedTokenizerBase, StoppingCriteria, StoppingCriteriaList

from slurmtune_trainer.evaluate.batching import in_batches
from slurmtune_trainer.models import LanguageModel, autocast, positions_of

_TOKEN_BUDGET = {"cuda": 65536, "cpu": 8192}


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
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[str],
    stop_token: str,
    max_new_tokens: int,
    beat: Callable[[], None],
) -> list[Written]:
    base: Any = model.get_base_model() if isinstance(model, PeftModel) else model  # PEFT's layers are inside it
    stops = _stop_ids(tokenizer, stop_token, base.generation_config.eos_token_id)
    # Replaced, not overridden: a model's own sampling and repetition penalty would bend the comparison.
    base.generation_config = GenerationConfig(do_sample=False, eos_token_id=stops, pad_token_id=stops[0])
    encoded = [tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts]
    lengths = [len(tokens) + max_new_tokens for tokens in encoded]
    answers: dict[int, Written] = {}

    def write(batch: list[int]) -> list[list[int]]:
        return _continue(base, [encoded[index] for index in batch], max_new_tokens, stops[0], beat)

    for batch, written in in_batches(lengths, _TOKEN_BUDGET[model.device.type], write):
        for index, tokens in zip(batch, written, strict=True):
            end = next((position + 1 for position, token in enumerate(tokens) if token in stops), len(tokens))
            answers[index] = Written(encoded[index], tokens[:end], tokens[end - 1] not in stops)
    return [answers[index] for index in range(len(prompts))]


def _stop_ids(tokenizer: PreTrainedTokenizerBase, stop_token: str, own: int | list[int] | None) -> list[int]:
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
    if positions := positions_of(model.config):
        limit = max(1, min(limit, positions - width))
    with autocast(model.device):
        output = model.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=limit,
            stopping_criteria=StoppingCriteriaList([_Heartbeat(beat)]),
        )
    written: list[list[int]] = output[:, width:].tolist()
    return written
