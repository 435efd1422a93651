"""The JSON files in a run's folder. docs/architecture.md has the layout."""

from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Literal, TypeVar

from pydantic import ValidationError

from slurmtune_api.base import Model
from slurmtune_api.results import CURVE_POINTS, Metric, Metrics, Stage, Usage
from slurmtune_trainer.data.store import Sizes
from slurmtune_trainer.fingerprint import stamp
from slurmtune_trainer.integrity import is_whole
from slurmtune_trainer.planning.study import Study

Stored = TypeVar("Stored", bound=Model)


class Start(Model):
    """The weights that a run starts from."""

    model: str
    adapter: str | None = None
    commit: str | None = None
    digest: str
    """Of their content."""
    stamp: str

    def intact(self) -> bool:
        return stamp(*(Path(folder) for folder in (self.model, self.adapter) if folder)) == self.stamp


class Prepared(Study):
    """recipe.json: the inputs that prepare pinned."""

    format: Literal[1] = 1
    fingerprint: str
    start: Start
    tokens_path: str

    def inputs_intact(self) -> bool:
        return is_whole(Path(self.tokens_path), "tokens") and self.start.intact()


class Exam(Model):
    """exams/<settings>.json: the rows that prepare pinned for one `evaluation`."""

    format: Literal[1] = 1
    key: str
    """Names the scores: the content of the rows, and how they are asked."""
    tokens_path: str
    sizes: Sizes

    @property
    def rows(self) -> int:
        return self.sizes.summary.holdout_rows

    def tokens_intact(self) -> bool:
        return is_whole(Path(self.tokens_path), "tokens")

    def sized(self, study: Study) -> Study:
        """The study with these rows in place of those of training."""
        return study.model_copy(update={"sizes": self.sizes})


class Trained(Model):
    """training.json"""

    format: Literal[1] = 1
    losses: list[float] = []
    """Of each step, from step 1."""
    holdout_losses: dict[int, float] = {}
    """By the step after which they were measured."""

    def latest(self) -> tuple[float | None, float | None]:
        """The last loss in training, and on held-out rows."""
        training, held = self.losses[-1:], list(self.holdout_losses.values())[-1:]
        return round(training[0], 4) if training else None, round(held[0], 4) if held else None

    def holdout_curve(self) -> list[list[float]] | None:
        return [[step, float(f"{loss:.4g}")] for step, loss in self.holdout_losses.items()][-CURVE_POINTS:] or None

    def curve(self) -> list[float] | None:
        points = min(len(self.losses), CURVE_POINTS)
        ends = [len(self.losses) * point // points for point in range(points + 1)] if points else []
        return [float(f"{fmean(self.losses[start:end]):.3g}") for start, end in pairwise(ends)] or None


class Answer(Model):
    prompt: str
    """As the model saw it, with the template's marks, the system prompt and the tools."""
    asked: str
    """The last thing that the user said."""
    reference: str
    answer: str
    right: bool
    """It makes exactly the reference's calls, or rightly none. Where no tools are offered, it equals the reference."""
    capped: bool
    """It reached the length limit without ending."""


class Scored(Model):
    """scores/<key>/base.json and tuned.json"""

    format: Literal[1] = 1
    metrics: Metrics
    samples: dict[Metric, int]
    answers: list[Answer]
    own_chat: list[tuple[list[int], list[int]]] = []
    """The tokens of the bundled prompts and of this model's answers, where chatLoss needs them."""


class LastReport(Model):
    usage: Usage | None = None


class Attempt(Model):
    """jobs/<job name>.json: what a report needs of the ledger."""

    stage: Stage
    fingerprint: str | None = None
    started: float
    """In seconds since 1970."""
    seconds: float
    gpus: int
    price_per_hour: float | None = None
    exit_code: int | None = None
    """One of slurmtune_api.exits.Exit, or None for a job that still runs or was killed."""
    report: LastReport = LastReport()


def load(kind: type[Stored], path: Path) -> Stored | None:
    """None for a file that is missing or cut short."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        if error.errors()[0]["type"] != "json_invalid":
            raise
        return None
