"""The files that scoring stores in a run's folder. docs/architecture.md has the layout."""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from slurmtune_api.base import Json, Model
from slurmtune_api.results import Metric, Metrics, Scores
from slurmtune_trainer.core.integrity import is_intact
from slurmtune_trainer.core.records import DataSizes, PlanInputs
from slurmtune_trainer.metrics.benchmarks import is_fetched
from slurmtune_trainer.metrics.graders.marks import Mark

ALL_ROWS = ""
"""In place of a data set's name."""


class EvalPart(Model):
    """A named data set, or all the rows that belong to none."""

    name: str | None = None
    tokens_path: str


class SourceRow(Model):
    location: str = ""
    row: Json = {}
    """As in its file, with every column."""


class EvalSet(Model):
    """exams/<settings>.json: what prepare pinned for one `evaluation`."""

    format: Literal[1] = 1
    key: str
    """Names the answers: a hash of the rows, and of how they are asked."""
    tokens_path: str
    sizes: DataSizes
    parts: list[EvalPart] = []
    """Empty in a file from 0.1.0."""
    released_key: str | None = None
    """The key under which 0.1.0 would have stored its scores, if it knew all of these settings."""
    verdict_key: str = ""
    """Names the verdict: a hash of the graders, the benchmarks and `asked`."""
    asked: list[SourceRow] = []
    """The row behind each generated answer."""
    benchmarks: dict[str, str] = {}
    """For each benchmark, a hash of its content and settings."""
    sampled_tokens: int = 0
    """The longest answer that training samples. Scoring gives at least that room."""
    has_teacher: bool = False
    """Whether a third model is scored."""

    @property
    def rows(self) -> int:
        return self.sizes.summary.holdout_rows

    def is_intact(self, cache: Path) -> bool:
        has_tokens = bool(self.parts) and all(is_intact(Path(part.tokens_path), "tokens") for part in self.parts)
        return has_tokens and all(is_fetched(key, cache) for key in self.benchmarks.values())

    def plan_inputs(self, inputs: PlanInputs) -> PlanInputs:
        """The plan inputs, with this eval set's sizes in place of the training data's."""
        return inputs.model_copy(update={"sizes": self.sizes})


class RowTotals(NamedTuple):
    """Sums over the answer tokens of one row, with teacher forcing."""

    loss: float
    correct: float
    tokens: int

    @property
    def mean_loss(self) -> float:
        return self.loss / self.tokens


class ScoredRow(Model):
    dataset: str | None = None
    answer: RowTotals | None = None
    """None for a row with only a prompt."""
    rejected: RowTotals | None = None


class Answer(Model):
    prompt: str
    """Rendered by the chat template, with special tokens, the system prompt and the tools."""
    asked: str
    """The last user message."""
    reference: str
    answer: str
    """Like the reference, without thinking or the template's marks, unless the reference is a call."""
    right: bool
    """It makes exactly the reference's calls, or rightly none. Where no tools are offered, it equals the reference."""
    capped: bool
    """Generation reached maxNewTokens without a stop token."""
    dataset: str | None = None
    generated: str | None = None
    """All that the model wrote, where that is more than `answer`."""
    calls: str = "[]"
    """As JSON text, since a model may write values that cannot be stored otherwise. {} is one that does not parse."""
    reference_calls: list[Json] = []
    call_verdicts: dict[Metric, bool] = {}
    has_reference: bool = Field(True, exclude_if=bool)
    """False for a row that has only a prompt. Only graders can judge its answer."""


class ModelScores(Model):
    """scores/<key>/SIDE.json: all that needs the model. Every score can be worked out again from it."""

    format: Literal[1] = 1
    metrics: Metrics
    """The built-in ones, over all rows."""
    samples: dict[Metric, int]
    answers: list[Answer]
    own_chat: list[tuple[list[int], list[int]]] = []
    """The tokens of the bundled prompts, and of the base model's answers to them."""
    rows: list[ScoredRow] = []
    chat: list[RowTotals] = []
    """The totals on `own_chat`."""
    distances: list[ScoredRow] = []
    """Where there is a teacher: for each answer, the totals of the divergence from it."""


class Assessment(Model):
    """scores/<key>/verdict-<key>.json: both models compared."""

    format: Literal[1] = 1
    scores: Scores
    marks: dict[str, list[tuple[Mark, Mark]]] = {}
    """For each grader, the base and the tuned model's mark for each answer."""
    smallest_gains: dict[str, dict[str, float]] = {}
    """For each data set and metric, the smallest difference that would have had a clear verdict."""
    warnings: list[str] = []
    teacher: dict[str, Metrics] = {}
    """A teacher's own scores, for each data set."""

    @property
    def has_failed_marks(self) -> bool:
        return any(side.failed_marks for side in (self.scores.base, self.scores.tuned, *self.teacher.values()))
