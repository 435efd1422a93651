"""The decoder's KV cache, and how a decode step's layers write and read it.

A slot holds one prompt, once, and after it the new tokens of all the prompt's samples, in the order of their writing.
A mask shows each sample the prompt and its own tokens. So one product reads a prompt for all its samples, and the
model's own attention still serves, with its windows, caps and sinks.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from slurmtune_trainer.engine.attention import KvByLayer, LayerAttention
from slurmtune_trainer.engine.linear_attention import Step
from slurmtune_trainer.engine.packing import Pack
from slurmtune_trainer.modeling.device import precision, to_device


class CacheShape(NamedTuple):
    slots: int
    entries: int
    rows: int
    """A row is one running sample."""


class KvCache:
    def __init__(self) -> None:
        self.shape = CacheShape(0, 0, 0)
        self.layers: KvByLayer = {}
        """Each layer's keys and values, as [slots, heads, entries, head_dim]."""
        self.states: dict[torch.nn.Module, Tensor] = {}
        """Of a hybrid's convolutions and delta rules, as [rows, ...]."""

    def resize(self, shape: CacheShape) -> None:
        """Keeps what fits. It goes layer by layer, so that the cache is never there twice."""
        self.shape = shape
        for module, parts in self.layers.items():
            self.layers[module] = tuple(_resized(kv, shape.slots, kv.shape[1], shape.entries) for kv in parts)
        for module, states in self.states.items():
            self.states[module] = _resized(states, shape.rows)

    def fill(self, slots: list[int], pack: Pack, module: torch.nn.Module, key: Tensor, value: Tensor) -> None:
        """Copies one layer's keys and values from a packed prefill into the slots of its prompts."""
        if module not in self.layers:
            count, entries, _ = self.shape
            self.layers[module] = tuple(kv.new_zeros(count, kv.shape[1], entries, kv.shape[2]) for kv in (key, value))
        lengths = [len(path) for path in pack.kv_indices]
        targets = numpy.repeat(slots, lengths), numpy.concatenate(list(map(numpy.arange, lengths)))
        token_slots, positions, sources = to_device(
            numpy.stack([*targets, numpy.concatenate(pack.kv_indices)]), key.device
        )
        for stored, part in zip(self.layers[module], (key, value), strict=True):
            stored[token_slots, :, positions] = part[sources]

    def fill_states(self, rows: list[int], prompts: list[int], module: torch.nn.Module, states: Tensor) -> None:
        """Gives each row the state of its prompt."""
        if module not in self.states:
            self.states[module] = states.new_zeros(self.shape.rows, *states.shape[1:])
        targets, sources = to_device(numpy.array([rows, prompts]), states.device)
        self.states[module][targets] = states[sources]

    def move_slot(self, source: int, target: int, entries: int) -> None:
        for stored in (part for parts in self.layers.values() for part in parts):
            stored[target, :, :entries] = stored[source, :, :entries]

    def move_row(self, source: int, target: int) -> None:
        for stored in self.states.values():
            stored[target] = stored[source]


def _resized(old: Tensor, *sizes: int) -> Tensor:
    new = old.new_zeros(*sizes, *old.shape[len(sizes) :])
    common = tuple(slice(min(pair)) for pair in zip(old.shape, new.shape, strict=True))
    new[common] = old[common]
    return new


@dataclass(frozen=True)
class DecodeMetadata:
    """The attention metadata of a decode step: writes each new token's key and value to the cache, then attends."""

    cache: KvCache
    places: Tensor
    """Each row's slot, its lane there, and the entry for its new token, as [3, rows]."""
    grid: Tensor
    """The row in each lane, as [slots, lanes]."""
    distances: Tensor
    """From each lane's token to each entry, as [slots, 1, lanes, entries]. Negative where it may not look."""
    _masks: dict[tuple[object, ...], Tensor] = field(default_factory=dict)

    def attend(self, attention: LayerAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (slots, lanes, entries), grid = self.places.to(query.device), self.grid.to(query.device)
        cached = []
        for stored, part in zip(self.cache.layers[attention.module], (key, value), strict=True):
            stored[slots, :, entries] = part.squeeze(2).to(stored.dtype)
            cached.append(stored[: len(grid), :, : self.distances.shape[-1]])
        query = query.squeeze(2).to(precision(query.device))[grid].transpose(1, 2)
        if attention.is_eager:
            output = attention(query, cached[0], cached[1], self.distances.to(query.device))
        else:
            mask = self._mask(attention, query, query.shape[1] // key.shape[1])
            output = attention.by_key_head(query, cached[0], cached[1], mask)
        return output[slots, lanes].unsqueeze(1)

    def _mask(self, attention: LayerAttention, query: Tensor, group_size: int) -> Tensor:
        """Made once for all the layers that are alike."""
        if (kind := (attention.window, group_size, query.device)) not in self._masks:
            mask = attention.mask(self.distances.to(query.device), query.dtype)
            self._masks[kind] = mask.repeat(1, 1, group_size, 1) if mask.shape[2] > 1 else mask
        return self._masks[kind]


@dataclass(frozen=True)
class DecodeRecurrence:
    """Takes the state of each row one token further."""

    cache: KvCache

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
