"""Each metric's base and tuned score, with its paired verdict, as the report and the model card show them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from slurmtune_api.display import format_difference, format_interval, format_score
from slurmtune_api.graders import Grader, GraderType
from slurmtune_api.headline import headline_metric
from slurmtune_api.results import LOSSES, LOWER_IS_BETTER, Change, DatasetScores, Metrics
from slurmtune_trainer.metrics.records import ALL_ROWS
from slurmtune_trainer.metrics.registry import METRICS
from slurmtune_trainer.reporting.report_data import ReportData

_GRADER_MEANINGS: dict[GraderType, str] = {
    "exact": "Answers that equal the reference",
    "contains": "Answers that hold the reference",
    "regex": "Answers that match a pattern",
    "number": "Answers whose last number is the reference's",
    "json": "The reference's fields that the answer has right",
    "calls": "Answers whose calls equal the reference",
    "judge": "The mean of another model's marks",
    "python": "The mean of a Python function's marks",
}


class Definition(NamedTuple):
    kind: Literal["built-in", "grader", "benchmark"]
    label: str
    meaning: str
    """It may become public, so it holds none of a grader's settings."""


@dataclass(frozen=True)
class Score:
    metric: str
    value: float | None
    """None for a grader that could mark none of this model's answers."""
    interval: list[float]
    failed_marks: int

    @property
    def text(self) -> str:
        return "none" if self.value is None else format_score(self.metric, self.value)

    @property
    def range(self) -> str:
        return " to ".join(format_score(self.metric, end) for end in self.interval)


@dataclass(frozen=True)
class Comparison:
    metric: str
    definition: Definition
    samples: int | None
    base: Score
    tuned: Score
    change: Change | None
    """None in scores from 0.1.0, and where no prompt has a mark for both models."""
    smallest_gain: float | None
    teacher: Score | None = None

    @property
    def label(self) -> str:
        return self.definition.label

    @property
    def title(self) -> str:
        return self.label if self.definition.kind == "built-in" else f"{self.definition.kind.title()} {self.label}"

    @property
    def lower_is_better(self) -> bool:
        return self.metric in LOWER_IS_BETTER

    @property
    def verdict(self) -> str | None:
        return self.change.verdict if self.change else None

    @property
    def difference(self) -> str:
        if self.change:
            return format_difference(self.metric, self.change.difference)
        if self.base.value is None or self.tuned.value is None:
            return ""
        return format_difference(self.metric, self.tuned.value - self.base.value)

    @property
    def difference_range(self) -> str:
        return format_interval(self.metric, self.change.interval if self.change else None)

    @property
    def smallest_gain_text(self) -> str:
        return format_difference(self.metric, self.smallest_gain).lstrip("+") if self.smallest_gain else ""

    def percent_of_bar(self, value: float) -> float:
        """A share's bar ends at 100%, and a loss's at the largest value that is drawn."""
        drawn = [
            end for side in (self.base, self.tuned, self.teacher) if side for end in (side.value or 0, *side.interval)
        ]
        full = (max(drawn) or 1) if self.metric in LOSSES else 1
        return round(100 * min(max(value / full, 0), 1), 2)


@dataclass(frozen=True)
class ScoreSheet:
    dataset: str | None
    """None for all the scored rows together."""
    scores: DatasetScores
    rows: dict[str, Comparison]
    """By metric: the headline, then graders, built-in metrics and benchmarks."""

    @property
    def headline(self) -> Comparison:
        return next(iter(self.rows.values()))


def score_sheets(run: ReportData) -> list[ScoreSheet]:
    """That of all rows comes first."""
    if not run.scores:
        return []
    parts: dict[str | None, DatasetScores] = {None: run.scores}
    sheets = [_sheet(run, dataset, scores) for dataset, scores in (parts | run.scores.datasets).items()]
    return [sheet for sheet in sheets if sheet.rows]  # prompts that no grader marks have no score


def _sheet(run: ReportData, dataset: str | None, scores: DatasetScores) -> ScoreSheet:
    definitions, gains, rows = _definitions(run, scores), run.smallest_gains.get(dataset or ALL_ROWS, {}), {}
    teacher = run.teacher.get(dataset or ALL_ROWS)
    for metric in dict.fromkeys(filter(None, [headline_metric(scores), *definitions])):
        base, tuned = _score(scores.base, metric), _score(scores.tuned, metric)
        if any(side.value is not None or side.failed_marks for side in (base, tuned)):
            samples, change = scores.samples.get(metric), scores.changes.get(metric)
            own = _score(teacher, metric) if teacher and teacher.value(metric) is not None else None
            rows[metric] = Comparison(metric, definitions[metric], samples, base, tuned, change, gains.get(metric), own)
    return ScoreSheet(dataset, scores, rows)


def _score(metrics: Metrics, metric: str) -> Score:
    return Score(metric, metrics.value(metric), metrics.intervals.get(metric, []), metrics.failed_marks.get(metric, 0))


def _definitions(run: ReportData, scores: DatasetScores) -> dict[str, Definition]:
    found = {grader.name: Definition("grader", grader.name, _meaning(grader)) for grader in run.graders}
    found |= {name: Definition("built-in", metric.label, metric.description) for name, metric in METRICS.items()}
    if not scores.headline_metric:  # stored by 0.1.0
        found["chatLoss"] = found["chatLoss"]._replace(meaning="Loss on plain conversations, perhaps the task's own")
    for task in scores.tuned.benchmarks:
        name = run.benchmarks[task].metric if task in run.benchmarks else "score"
        found[task] = Definition("benchmark", task, f"lm-evaluation-harness's {name}")
    return found


def _meaning(grader: Grader) -> str:
    return _GRADER_MEANINGS[grader.type] if grader.json_schema is None else "Answers that fit a JSON Schema"
