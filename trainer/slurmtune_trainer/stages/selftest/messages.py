"""What a worker is told, and what it answers."""

from typing import Literal

from slurmtune_api.base import Model
from slurmtune_api.job_spec import JobSpec
from slurmtune_api.results import Plan, Scores
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.stages.selftest.cases import Kernels
from slurmtune_trainer.stages.selftest.results import Host


class Request(Model):
    action: Literal["join", "train", "score", "compare"]
    spec: JobSpec
    layout: Layout | None = None
    kernels: Kernels = "planned"
    stop_at: int | None = None
    """The step at which training is told to stop, as by a preemption."""
    tolerance: float = 0
    """For an optimization's difference from the plain path."""

    @property
    def needs_all_ranks(self) -> bool:
        return self.action in ("join", "train")


class Step(Model):
    number: int
    loss: float
    gradient_norm: float
    holdout_loss: float | None = None
    tokens: int = 0
    seconds: float = 0


class Comparison(Model):
    """Of one optimization with the plain path: relative differences, or why there are none."""

    losses: float = 0
    gradients: float = 0
    error: str | None = None


class Reply(Model):
    error: str | None = None
    trace: str | None = None
    host: Host | None = None
    steps: list[Step] = []
    plan: Plan | None = None
    dropped: dict[str, str] = {}
    """The optimizations that the start-up check turned off, and why."""
    peak_bytes: int | None = None
    scores: Scores | None = None
    comparisons: dict[str, Comparison] = {}
    unused: dict[str, str] = {}
    """The optimizations that this model does not support, and why."""
