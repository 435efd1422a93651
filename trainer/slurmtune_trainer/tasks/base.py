"""What a task has to say for itself. Nothing outside this folder asks which task a run has.

The task `x` is the module `x` here, whose `TASK` is its class. Its name, defaults and settings (`spec.x`) are in the
API's recipe.py. Planning reads tasks too, and must stay quick, so a task imports torch only where it computes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from slurmtune_api.base import Json
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.records import RowKind
from slurmtune_trainer.data.store import Rows, TokenSequence

if TYPE_CHECKING:
    from torch import Tensor

    from slurmtune_trainer.engine.engine import TokenScores


@dataclass(frozen=True)
class Sample:
    """Sequences that give one loss together, and so must share a micro-batch."""

    sequences: list[TokenSequence]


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
    def needs_answers(self) -> bool:
        """False for a task that samples its own. Its rows then have `Row.prompt`, and `Rows.item` works."""
        return True

    @property
    def max_new_tokens(self) -> int:
        """The longest answer that it samples, and so the room that scoring gives."""
        return 0

    def settings(self) -> dict[str, str]:
        """Its own settings, for the report and the model card."""
        return {}

    def fingerprint_parts(self) -> Json:
        """Its own settings, where they change the weights."""
        return {}

    def setup(self, data: Rows, precompute: Precompute) -> None:
        """Called on every rank before the first step, and before a checkpoint is loaded."""
        self.data = data

    @abstractmethod
    def samples(self, rows: Iterable[int]) -> list[SampleT]: ...

    @abstractmethod
    def losses(self, scores: TokenScores, samples: list[SampleT]) -> Tensor:
        """One for each sample of a micro-batch, before `loss_divisor`. `scores` covers their sequences, in order."""

    @abstractmethod
    def loss_divisor(self, samples: list[SampleT]) -> int:
        """What the sum of a whole batch's losses is divided by, however the batch is split."""


def task_for(recipe: Recipe) -> Task[Any]:
    task: Task[Any] = import_module(f"{__package__}.{recipe.task}").TASK(recipe)
    return task
