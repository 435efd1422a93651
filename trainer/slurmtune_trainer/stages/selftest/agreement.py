"""How near two runs of one recipe came to each other, and how near they have to."""

import math
from pathlib import Path
from typing import NamedTuple

from slurmtune_trainer.stages.selftest.messages import Step


class Tolerances(NamedTuple):
    """Relative differences."""

    loss: float
    gradient_norm: float
    weights: float
    """Adam makes a whole step of any gradient's sign, so rounding shows in the weights far more than in the loss."""
    resumed_weights: float
    """Where nothing differs but the resume."""
    optimization: float


FP32 = Tolerances(loss=1e-3, gradient_norm=0.01, weights=0.05, resumed_weights=0.01, optimization=0.01)
BF16 = Tolerances(loss=0.02, gradient_norm=0.05, weights=0.5, resumed_weights=0.15, optimization=0.2)


def loss_difference(steps: list[Step], reference: list[Step]) -> float:
    return max(abs(ours.loss / theirs.loss - 1) for ours, theirs in zip(steps, reference, strict=True))


def gradient_norm_difference(steps: list[Step], reference: list[Step]) -> float:
    """At the first step, where the weights are the same. Adam would hide a gradient that is off by a factor."""
    return abs(steps[0].gradient_norm / reference[0].gradient_norm - 1)


def weights_difference(result: Path, reference: Path, base: Path | None) -> float:
    """As a share of how far the reference has moved from `base`. An adapter has none, and its lora_B starts at zero."""
    from safetensors.torch import load_file

    ours, theirs, start = (
        {name: weight for file in folder.glob("*.safetensors") for name, weight in load_file(file).items()}
        if folder
        else {}
        for folder in (result, reference, base)
    )
    if {name: weight.shape for name, weight in ours.items()} != {name: weight.shape for name, weight in theirs.items()}:
        return math.inf
    apart = math.hypot(*(float((ours[name] - weight).norm()) for name, weight in theirs.items()))
    moves = (weight - start.get(name, 0) for name, weight in theirs.items() if name in start or "lora_B" in name)
    moved = math.hypot(*(float(move.norm()) for move in moves))
    return apart / moved if moved else math.inf
