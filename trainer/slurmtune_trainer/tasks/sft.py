"""Supervised fine-tuning: the mean cross-entropy of the answer tokens."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from slurmtune_trainer.tasks.base import Sample, Task

if TYPE_CHECKING:
    from torch import Tensor

    from slurmtune_trainer.engine.engine import TokenScores


class Sft(Task[Sample]):
    title = "Supervised fine-tuning"

    def samples(self, rows: Iterable[int]) -> list[Sample]:
        return [Sample([sequence]) for row in rows for sequence in self.data.row(row).sequences]

    def losses(self, scores: TokenScores, samples: list[Sample]) -> Tensor:
        return -scores.sequence_logprobs

    def loss_divisor(self, samples: list[Sample]) -> int:
        return sum(sum(sample.sequences[0].trained) for sample in samples)


TASK = Sft
