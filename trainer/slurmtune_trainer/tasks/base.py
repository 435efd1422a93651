"""What a task has to say for itself. Nothing outside this folder asks which task a run has.

The task `x` is the module `x` here, whose `TASK` is its class. Its name, defaults and settings (`spec.x`) are in the
API's recipe.py. Planning reads tasks too, and must stay quick, so a task imports torch only where it computes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import import_module
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from slurmtune_api.base import Json
from slurmtune_api.recipe import BaseModelSpec, Recipe, Reward
from slurmtune_trainer.core.records import RowKind
from slurmtune_trainer.data.store import Rows, TokenSequence

if TYPE_CHECKING:
    from torch import Tensor

    from slurmtune_trainer.engine.distillation import Teacher
    from slurmtune_trainer.engine.engine import Engine, ForwardPass, TokenScores

_ROUNDING = 1e-9  # AdamW would scale up an advantage that is only the mean's rounding error


@dataclass(frozen=True)
class Sample:
    """Sequences that give one loss together, and so must share a micro-batch."""

    sequences: list[TokenSequence]
    group: int | None = field(default=None, kw_only=True)
    """Samples of one group start alike. They go to one rank and, if they fit, into one micro-batch."""

    @property
    def has_gradient(self) -> bool:
        """One without is not computed, though it counts in `loss_divisor`."""
        return True


class SamplingSettings(NamedTuple):
    per_prompt: int
    temperature: float
    max_new_tokens: int


@dataclass(frozen=True)
class Rollout:
    """An answer of the model in training."""

    sequence: TokenSequence
    """The prompt and the answer, of which the answer is trained."""
    logprobs: list[float]
    """The sampler's, for each token of the answer."""
    capped: bool
    reward: float | None = None
    """None where no reward applies to the row, or one failed."""
    failure: str | None = None


def advantages_of(group: list[Rollout]) -> list[float]:
    """Each reward less the group's mean. An answer with no reward has none, and is left out of that mean."""
    rewards = [rollout.reward for rollout in group if rollout.reward is not None]
    mean = fmean(rewards) if rewards else 0
    centred = (0 if rollout.reward is None else rollout.reward - mean for rollout in group)
    return [advantage if abs(advantage) > _ROUNDING else 0 for advantage in centred]


SampleT = TypeVar("SampleT", bound=Sample)
LossFunction = Callable[["TokenScores", list[Any]], "Tensor"]
Precompute = Callable[[str, Callable[[Iterable[int]], list[Any]], LossFunction], dict[int, float]]
"""Takes a name, what makes one sample of each row, and a function of the samples' scores. Gives that function's value
under the initial weights, for every row that the run will use. The values are saved beside the checkpoints."""


@dataclass
class Task(ABC, Generic[SampleT]):
    recipe: Recipe

    title: ClassVar[str]
    row_kind: ClassVar[RowKind] = "conversations"
    allows_dropout: ClassVar[bool] = True
    sequences_per_sample: ClassVar[int] = 1
    """For the plan's memory."""
    extra_forward_passes: ClassVar[int] = 0
    """For the plan's GPU hours."""

    @property
    def sampling(self) -> SamplingSettings | None:
        """If set, each step begins by sampling answers to its rows, and trains on `samples_of_rollouts`."""
        return None

    @property
    def rewards(self) -> list[Reward]:
        """They mark each rollout. Validation then measures the reward, in place of the loss."""
        return []

    @property
    def needs_answers(self) -> bool:
        """False for a task that samples its own. Its rows then have `Row.prompt`, and `Rows.item` works."""
        return not self.sampling

    @property
    def max_new_tokens(self) -> int:
        """The longest answer that it samples, and so the room that scoring gives."""
        return self.sampling.max_new_tokens if self.sampling else 0

    def settings(self) -> dict[str, str]:
        """Its own settings, for the report and the model card."""
        return {}

    def fingerprint_parts(self) -> Json:
        """Its own settings, where they change the weights."""
        return {}

    def setup(self, data: Rows, precompute: Precompute) -> None:
        """Called on every rank before the first step, and before a checkpoint is loaded."""
        self.data = data

    def samples(self, rows: Iterable[int]) -> list[SampleT]:
        """For a task with no `sampling`."""
        raise NotImplementedError

    def samples_of_rollouts(self, groups: list[list[Rollout]]) -> list[SampleT]:
        """For a task with `sampling`. A group has the answers to one prompt."""
        raise NotImplementedError

    def step_values(self) -> dict[str, float]:
        """What else trackers get of the step that has just ended."""
        return {}

    @abstractmethod
    def losses(self, scores: TokenScores, samples: list[SampleT]) -> Tensor:
        """One for each sample of a micro-batch, before `loss_divisor`. `scores` covers their sequences, in order."""

    @abstractmethod
    def loss_divisor(self, samples: list[SampleT]) -> int:
        """What the sum of a whole batch's losses is divided by, however the batch is split."""

    def teacher(self) -> BaseModelSpec | None:
        """A second, frozen model. It is pinned, planned for, loaded and scored with the first."""
        return None

    def forward_pass(self, engine: Engine, teacher: Teacher | None) -> ForwardPass:
        """What gives `losses` its scores."""
        return engine


def task_for(recipe: Recipe) -> Task[Any]:
    task: Task[Any] = import_module(f"{__package__}.{recipe.task}").TASK(recipe)
    return task
