"""Direct preference optimization, with the sigmoid loss.

The reference is the model before step 1. Its margins are computed once, ahead of training, so no second model is held.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy

from slurmtune_api.base import Json
from slurmtune_trainer.data.store import Rows
from slurmtune_trainer.tasks.base import Precompute, Sample, Task

if TYPE_CHECKING:
    from torch import Tensor

    from slurmtune_trainer.engine.engine import TokenScores


@dataclass(frozen=True)
class PairSample(Sample):
    row: int
    chosen_count: int
    """How many of the sequences belong to the chosen answer. The rest are the rejected one's."""


class Dpo(Task[PairSample]):
    title = "Preference tuning (DPO)"
    row_kind = "pairs"
    allows_dropout = False  # the reference had none, and noise would pass for a preference
    sequences_per_sample = 2
    extra_forward_passes = 1

    def settings(self) -> dict[str, str]:
        return {"Beta": f"{self.recipe.dpo.beta:g}"}

    def fingerprint_parts(self) -> Json:
        return {"dpo": self.recipe.dpo.choices()}

    def setup(self, data: Rows, precompute: Precompute) -> None:
        super().setup(data, precompute)
        self._reference_margins = precompute("reference", self.samples, _margins)

    def samples(self, rows: Iterable[int]) -> list[PairSample]:
        pairs = ((row, self.data.row(row)) for row in rows)
        return [PairSample(pair.sequences + pair.rejected, row, len(pair.sequences)) for row, pair in pairs]

    def losses(self, scores: TokenScores, samples: list[PairSample]) -> Tensor:
        from torch.nn.functional import logsigmoid

        from slurmtune_trainer.modeling.device import to_device

        margins = _margins(scores, samples)
        reference = numpy.array([self._reference_margins[pair.row] for pair in samples], numpy.float32)
        return -logsigmoid(self.recipe.dpo.beta * (margins - to_device(reference, margins.device)))

    def loss_divisor(self, samples: list[PairSample]) -> int:
        return len(samples)


def _margins(scores: TokenScores, pairs: list[PairSample]) -> Tensor:
    """For each pair, the log-probability of its chosen answer minus that of its rejected one."""
    import torch

    sizes = [size for pair in pairs for size in (pair.chosen_count, len(pair.sequences) - pair.chosen_count)]
    answers = torch.stack([answer.sum() for answer in scores.sequence_logprobs.split(sizes)])
    return answers[::2] - answers[1::2]


TASK = Dpo
