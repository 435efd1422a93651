"""The size of the decoder's KV cache (see kv_cache.py), without torch, so that a plan can count it."""

import math
from typing import NamedTuple

LOGIT_BYTES = 16  # for each running sample and each token of the vocabulary, while the next token is picked
_MAX_LANES = 16  # a sample attends over all its slot's answers, masked, so a slot's work grows as their square
_ALIGNMENT = 16  # SDPA's kernel would pad a mask of another length in every layer


class CacheBudget(NamedTuple):
    total_bytes: int
    token_bytes: int
    """One token's keys and values, in all attention layers."""
    sample_bytes: int
    """What a running sample takes besides: its logits, and a hybrid's state."""

    def slots(self, entries: int, lanes: int) -> int:
        """How many slots of this size fit. One always may."""
        return max(self.total_bytes // (entries * self.token_bytes + lanes * self.sample_bytes), 1)


def lanes_for(samples: int) -> int:
    """How many of a prompt's samples share one slot."""
    return math.ceil(samples / math.ceil(samples / _MAX_LANES))


def slot_entries(prompt_tokens: int, new_tokens: int) -> int:
    """The most that a slot holds, with the new tokens of all its samples."""
    return math.ceil((prompt_tokens + new_tokens) / _ALIGNMENT) * _ALIGNMENT


def cache_bytes(
    token_bytes: int,
    *,
    prompts: int,
    prompt_tokens: int,
    samples: int,
    new_tokens: int,
    state_bytes: int = 0,
    vocabulary: int = 0,
) -> int:
    """With all `prompts` running at once, each with `samples` answers that reach their limit.

    `prompt_tokens` is of the longest prompt, and `state_bytes` is a hybrid's state for one sequence.
    """
    lanes = lanes_for(samples)
    slot = slot_entries(prompt_tokens, lanes * new_tokens) * token_bytes
    return prompts * math.ceil(samples / lanes) * (slot + lanes * (state_bytes + vocabulary * LOGIT_BYTES))
