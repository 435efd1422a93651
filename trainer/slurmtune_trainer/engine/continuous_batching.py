"""Greedy decoding with continuous batching: as a request ends, its slot in the KV cache goes to a waiting one.

Each turn of the loop is either a prefill, which packs new prompts and gives each its first token, or a decode step,
which gives every running request one more token.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from slurmtune_trainer.engine.attention import ATTENTION_METADATA, KvByLayer, LayerAttention
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.linear_attention import RECURRENCE, Step
from slurmtune_trainer.engine.packing import ForwardRequest, Pack
from slurmtune_trainer.engine.sampling import Sampling, draws, next_tokens
from slurmtune_trainer.modeling.device import autocast, precision, to_device

Heartbeat = Callable[[], None]  # tells the launcher's watchdog that this rank is alive
_REFILL_SHARE = 0.75  # refill once at most this share of the slots is busy, to prefill several prompts together


@dataclass
class GenerationRequest:
    prompt: list[int]
    max_new_tokens: int
    answer: list[int] = field(default_factory=list)
    is_complete: Callable[[list[int]], bool] | None = None
    """Whether an answer may end here without a stop token, as at a stop string."""
    sampling: Sampling | None = None
    """None is greedy."""
    logprobs: list[float] = field(default_factory=list)
    """Of each token of the answer, at the sampling's temperature."""

    def has_ended(self, stops: list[int]) -> bool:
        if self.answer[-1] in stops or len(self.answer) == self.max_new_tokens:
            return True
        return bool(self.is_complete and self.is_complete(self.answer))

    @property
    def position(self) -> int:
        """The position of the newest token, which is not in the KV cache yet."""
        return len(self.prompt) + len(self.answer) - 1


class _KvCache:
    """Each layer's keys and values, as [slots, heads, positions, head_dim]. Slot i is that of `running[i]`."""

    def __init__(self, slots: int, positions: int) -> None:
        self._slots, self._positions = slots, positions
        self.layers: KvByLayer = {}
        self.states: dict[torch.nn.Module, Tensor] = {}
        """Of a hybrid's convolutions and delta rules, as [slots, ...]."""

    def fill(self, slot_ids: list[int], pack: Pack, module: torch.nn.Module, key: Tensor, value: Tensor) -> None:
        """Copies one layer's keys and values from a packed prefill into the slots of its prompts."""
        if module not in self.layers:
            empty = (kv.new_zeros(self._slots, kv.shape[1], self._positions, kv.shape[2]) for kv in (key, value))
            self.layers[module] = next(empty), next(empty)
        lengths = [len(path) for path in pack.kv_indices]
        targets = numpy.repeat(slot_ids, lengths), numpy.concatenate(list(map(numpy.arange, lengths)))
        token_slots, positions, sources = to_device(
            numpy.stack([*targets, numpy.concatenate(pack.kv_indices)]), key.device
        )
        for stored, part in zip(self.layers[module], (key, value), strict=True):
            stored[token_slots, :, positions] = part[sources]

    def fill_states(self, slot_ids: list[int], module: torch.nn.Module, states: Tensor) -> None:
        if module not in self.states:
            self.states[module] = states.new_zeros(self._slots, *states.shape[1:])
        self.states[module][to_device(numpy.array(slot_ids), states.device)] = states

    def move(self, source: int, target: int, length: int) -> None:
        for stored in self.states.values():
            stored[target] = stored[source]
        for stored in (part for parts in self.layers.values() for part in parts):
            stored[target, :, :length] = stored[source, :, :length]


@dataclass(frozen=True)
class _DecodeMetadata:
    """The attention metadata of a decode step: writes each new token's key and value to the cache, then attends."""

    cache: _KvCache
    slot_ids: Tensor
    positions: Tensor
    distances: Tensor

    def attend(self, attention: LayerAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        slot_ids, positions, distances = (
            part.to(query.device) for part in (self.slot_ids, self.positions, self.distances)
        )
        cached = []
        for stored, part in zip(self.cache.layers[attention.module], (key, value), strict=True):
            stored[slot_ids, :, positions] = part.squeeze(2).to(stored.dtype)
            cached.append(stored[: len(slot_ids), :, : distances.shape[-1]])
        return attention(query.to(precision(query.device)), cached[0], cached[1], distances)


@dataclass(frozen=True)
class _DecodeRecurrence:
    """Takes the state of each running request one token further."""

    cache: _KvCache

    def convolve(self, step: Step, hidden: Tensor, weight: Tensor, bias: Tensor | None, activation: Any) -> Tensor:
        tails = self.cache.states[step.module][: len(hidden)]
        tails.copy_(torch.cat([tails[:, 1:], hidden.transpose(1, 2)], dim=1))
        output: Tensor = step.reference(tails.transpose(1, 2), weight, bias, activation=activation)
        return output[..., -1:]

    def delta_rule(self, step: Step, inputs: list[Tensor], normalize: bool) -> Tensor:
        states = self.cache.states[step.module][: len(inputs[0])]
        options = {"initial_state": states, "output_final_state": True, "use_qk_l2norm_in_kernel": normalize}
        with torch.autocast(states.device.type, enabled=False):  # rounding errors would add up in the state
            output_and_final: tuple[Tensor, Tensor] = step.reference(*inputs, chunk_size=1, **options)
        states.copy_(output_and_final[1])
        return output_and_final[0]


def decode_continuously(
    engine: Engine, requests: list[GenerationRequest], stops: list[int], slots: int, budget: int, heartbeat: Heartbeat
) -> Iterator[GenerationRequest]:
    """Yields each request as it ends. At most `slots` run at once, and a prefill's pack has `budget` tokens."""
    # A decode step costs as much as its longest sequence, so similar lengths run together, the longest first.
    waiting = sorted(requests, key=lambda request: len(request.prompt))
    cache = _KvCache(
        min(slots, len(requests)), max(len(request.prompt) + request.max_new_tokens for request in requests)
    )
    running: list[GenerationRequest] = []
    while waiting or running:
        heartbeat()
        if waiting and len(running) <= _REFILL_SHARE * slots:
            new = [waiting.pop() for _ in range(min(slots - len(running), len(waiting)))]
            _prefill(engine, cache, new, len(running), budget, heartbeat)
            running += new
        else:
            _decode_step(engine, cache, running)
        for slot, request in reversed(list(enumerate(running))):
            if request.has_ended(stops):
                if (last := running.pop()) is not request:  # the last one fills the gap, so the slots stay contiguous
                    cache.move(len(running), slot, last.position)
                    running[slot] = last
                yield request


def _prefill(
    engine: Engine, cache: _KvCache, new: list[GenerationRequest], first_slot: int, budget: int, heartbeat: Heartbeat
) -> None:
    requests = [ForwardRequest(numpy.array(one.prompt), numpy.array([len(one.prompt) - 1])) for one in new]
    schedule = engine.schedule([[request] for request in requests], budget)
    prefix = engine.prefill_prefix(schedule.prefix_tokens)
    for batch in schedule.batches:
        heartbeat()
        packed = [requests[index] for index in batch]
        slot_ids = [first_slot + index for index in batch]
        fills = partial(cache.fill, slot_ids, engine.pack(packed, prefix)), partial(cache.fill_states, slot_ids)
        for index in batch:
            new[index].answer, new[index].logprobs = [], []
        _extend([new[index] for index in batch], engine.logits(packed, prefix, *fills))


def _extend(requests: list[GenerationRequest], logits: Tensor) -> None:
    drawn = draws([one.sampling for one in requests], [len(one.answer) for one in requests])
    tokens, logprobs = next_tokens(logits, to_device(drawn, logits.device))
    for request, token, logprob in zip(requests, tokens.tolist(), logprobs.tolist(), strict=True):
        request.answer.append(token)
        request.logprobs.append(logprob)


def _decode_step(engine: Engine, cache: _KvCache, running: list[GenerationRequest]) -> None:
    model = engine.model
    newest = numpy.array([[request.answer[-1], request.position, slot] for slot, request in enumerate(running)])
    tokens, positions, slot_ids = to_device(newest, model.device).unbind(1)
    distances = positions[:, None, None, None] - torch.arange(newest[:, 1].max() + 1, device=model.device)
    metadata: dict[str, object] = {ATTENTION_METADATA: _DecodeMetadata(cache, slot_ids, positions, distances)}
    if engine.mixers:
        metadata[RECURRENCE] = _DecodeRecurrence(cache)
    with autocast(model.device):
        logits = model(input_ids=tokens[:, None], position_ids=positions[:, None], use_cache=False, **metadata).logits
    _extend(running, logits[:, 0])
