"""The decode step: one more token for each row.

It reads and writes only tensors that stay in place, and feeds itself, so the host need not look between steps.
"""

from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from slurmtune_trainer.engine.attention import ATTENTION_METADATA
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.graphs import Recorder, Work
from slurmtune_trainer.engine.kv_cache import DecodeMetadata, DecodeRecurrence, KvCache
from slurmtune_trainer.engine.linear_attention import RECURRENCE
from slurmtune_trainer.engine.sampling import Strategy, next_tokens
from slurmtune_trainer.modeling.device import autocast, to_device

PROMPT, NOBODY = -1, -2  # the owners of entries that all of a slot's rows see, and that none does


class StepInputs(NamedTuple):
    """All that the host has to say for several steps."""

    rows: NDArray[Any]
    """[7, rows]: each one's token, its position, its number among its slot's samples, by how many entries its slot
    grows in a step, and then as `DecodeMetadata.places`."""
    grid: NDArray[Any]
    entries: NDArray[Any]
    """[2, slots, entries]: the position and the owner of each, also of those that these steps will write."""
    drawn: NDArray[Any]
    """[steps, rows, 3], from `sampling.draws`."""


class DecodeStep:
    def __init__(
        self, engine: Engine, cache: KvCache, like: StepInputs, strategy: Strategy, record: Recorder | None
    ) -> None:
        self._engine, self._cache, self._strategy, self._record = engine, cache, strategy, record
        device = engine.model.device
        self._inputs = [torch.empty_like(torch.from_numpy(part), device=device) for part in like]
        self._index = torch.zeros(1, dtype=torch.int64, device=device)
        self._outputs = torch.zeros(*like.drawn.shape[:2], 2, dtype=torch.float64, device=device)
        self._replay: Work | None = None

    def fits(self, inputs: StepInputs, strategy: Strategy) -> bool:
        return strategy == self._strategy and [one.shape for one in inputs] == [one.shape for one in self._inputs]

    def run(self, inputs: StepInputs, steps: int) -> list[list[list[float]]]:
        """Each step's token and log-probability for each row. Only here does the host wait for the device."""
        for stored, part in zip(self._inputs, inputs, strict=True):
            stored.copy_(to_device(part, stored.device))
        self._index.zero_()
        for _ in range(steps):
            if self._replay:
                self._replay()
            elif self._record:
                self._replay = self._record(self._step)
            else:
                self._step()
        return self._outputs[:steps].tolist()

    def _step(self) -> None:
        model, (rows, grid, (key_positions, key_owners), drawn) = self._engine.model, self._inputs
        tokens, positions, owners, strides, _, _, entries = rows
        is_seen = (key_owners[:, None] == PROMPT) | (key_owners[:, None] == owners[grid][..., None])
        distances = torch.where(is_seen, positions[grid][..., None] - key_positions[:, None], -1)[:, None]
        metadata: dict[str, object] = {ATTENTION_METADATA: DecodeMetadata(self._cache, rows[4:], grid, distances)}
        if self._engine.mixers:
            metadata[RECURRENCE] = DecodeRecurrence(self._cache)
        with autocast(model.device):
            output = model(input_ids=tokens[:, None], position_ids=positions[:, None], use_cache=False, **metadata)
        logits = output.logits[:, 0].to(tokens.device)
        chosen, logprobs = next_tokens(logits, drawn.index_select(0, self._index)[0], self._strategy)
        self._outputs.index_copy_(0, self._index, torch.stack([chosen.double(), logprobs.double()], dim=1)[None])
        tokens.copy_(chosen)
        positions.add_(1)
        entries.add_(strides)
        self._index.add_(1)
