"""Greedy decoding with no padding and no idle rows: prompts are read in packs, and free slots are refilled."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy
import torch
from torch import Tensor

from slurmtune_trainer.fast.attention import SIGHT, Attention, KeysAndValues
from slurmtune_trainer.fast.engine import Engine
from slurmtune_trainer.fast.packs import Ask, Pack
from slurmtune_trainer.models import autocast, precision, sent

_REFILL_AT = 0.75  # of the slots. Prompts that are read together share their start and fill a pack


@dataclass
class Request:
    prompt: list[int]
    limit: int
    answer: list[int] = field(default_factory=list)

    @property
    def position(self) -> int:
        """That of the newest token."""
        return len(self.prompt) + len(self.answer) - 1


class _Cache:
    """Each layer's keys and values, as [slots, heads, positions, width]. The live rows are in the first slots."""

    def __init__(self, slots: int, positions: int) -> None:
        self._size = slots, positions
        self.layers: KeysAndValues = {}

    def fill(self, slots: list[int], pack: Pack, module: torch.nn.Module, key: Tensor, value: Tensor) -> None:
        if module not in self.layers:
            empty = (
                part.new_zeros(self._size[0], part.shape[1], self._size[1], part.shape[2]) for part in (key, value)
            )
            self.layers[module] = next(empty), next(empty)
        lengths = [len(path) for path in pack.paths]
        indexes = [
            numpy.repeat(slots, lengths),
            *map(numpy.concatenate, [list(map(numpy.arange, lengths)), pack.paths]),
        ]
        rows, positions, places = sent(numpy.stack(indexes), key.device)
        for stored, part in zip(self.layers[module], (key, value), strict=True):
            stored[rows, :, positions] = part[places]

    def move(self, source: int, target: int, length: int) -> None:
        for stored in (part for parts in self.layers.values() for part in parts):
            stored[target, :, :length] = stored[source, :, :length]


@dataclass(frozen=True)
class _StepSight:
    cache: _Cache
    rows: Tensor
    positions: Tensor
    distances: Tensor

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, positions, distances = (part.to(query.device) for part in (self.rows, self.positions, self.distances))
        seen = []
        for stored, part in zip(self.cache.layers[attention.module], (key, value), strict=True):
            stored[rows, :, positions] = part.squeeze(2).to(stored.dtype)
            seen.append(stored[: len(rows), :, : distances.shape[-1]])
        return attention(query.to(precision(query.device)), seen[0], seen[1], distances)


def decoded(
    engine: Engine, requests: list[Request], stops: Collection[int], slots: int, budget: int, beat: Callable[[], None]
) -> Iterator[Request]:
    """Each request as its answer ends. A step costs as much as its longest row, so the longest go first."""
    waiting = sorted(requests, key=lambda request: len(request.prompt))
    cache = _Cache(min(slots, len(requests)), max(len(request.prompt) + request.limit for request in requests))
    live: list[Request] = []
    while waiting or live:
        beat()
        if waiting and len(live) <= _REFILL_AT * slots:
            new = [waiting.pop() for _ in range(min(slots - len(live), len(waiting)))]
            _read(engine, cache, new, len(live), budget, beat)
            live += new
        else:
            _step(engine, cache, live)
        for slot, request in reversed(list(enumerate(live))):
            if request.answer[-1] in stops or len(request.answer) == request.limit:
                if (last := live.pop()) is not request:
                    cache.move(len(live), slot, last.position)
                    live[slot] = last
                yield request


def _read(engine: Engine, cache: _Cache, new: list[Request], first: int, budget: int, beat: Callable[[], None]) -> None:
    asks = [Ask(numpy.array(request.prompt), numpy.array([len(request.prompt) - 1])) for request in new]
    schedule = engine.schedule([[ask] for ask in asks], budget)
    stem = engine.stem(schedule.stem)
    for batch in schedule.batches:
        beat()
        own = [asks[index] for index in batch]
        fill = partial(cache.fill, [first + index for index in batch], engine.pack(own, stem))
        for index, token in zip(batch, engine.logits(own, stem, fill).argmax(-1).tolist(), strict=True):
            new[index].answer = [token]


def _step(engine: Engine, cache: _Cache, live: list[Request]) -> None:
    model = engine.model
    newest = numpy.array([[request.answer[-1], request.position, slot] for slot, request in enumerate(live)])
    tokens, positions, rows = sent(newest, model.device).unbind(1)
    distances = positions[:, None, None, None] - torch.arange(newest[:, 1].max() + 1, device=model.device)
    sight = {SIGHT: _StepSight(cache, rows, positions, distances)}
    with autocast(model.device):
        logits = model(input_ids=tokens[:, None], position_ids=positions[:, None], use_cache=False, **sight).logits
    for request, token in zip(live, logits[:, 0].argmax(-1).tolist(), strict=True):
        request.answer.append(token)
