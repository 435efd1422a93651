"""Scores as rows of numbers, because they have to pass through a job's Comment, and their names would fill it.

A metric or a data set is given by its place in the run's evaluation. A score is in ten-thousandths.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Self, get_args

from slurmtune_api.base import Json, Model, digest
from slurmtune_api.evaluation import Evaluation
from slurmtune_api.headline import headline_metric
from slurmtune_api.results import BUILT_IN_METRICS, DatasetScores, Scores, Verdict

Cells = list[int | float | None]
_VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
_SCALE = 10_000


class Detail(IntEnum):
    """How many cells a row has. Its first two say which data set and which metric it is."""

    NONE = 0
    VALUES = 4  # base and tuned
    CHANGE = 11  # the verdict, the difference and its interval, the samples, and each side's failed marks
    INTERVALS = 15  # each side's own


class ScoreTable(Model):
    names: str
    """A digest of the names, so that no score is read under another after an edit."""
    sets: list[Cells]
    """For all rows, then each named set: rows, prompts, each side's capped answers, majority, the headline's metric."""
    rows: list[Cells]

    @classmethod
    def ever_smaller(cls, scores: Scores, evaluation: Evaluation) -> Iterator[Self]:
        """The whole table, and then ever less of it. The last has only what status cannot do without."""
        names, datasets = evaluation.metric_names, [None, *evaluation.dataset_names]
        parts = {dataset: part for dataset in datasets if (part := scores.of(dataset))}
        sets = [_set_cells(parts[dataset], names) if dataset in parts else [] for dataset in datasets]
        rows = {
            (dataset, metric): [datasets.index(dataset), names.index(metric), *_row_cells(part, metric)]
            for dataset, part in parts.items()
            for metric in names
            if metric in part.base.measured() | part.tuned.measured() | part.tuned.failed_marks
        }
        least = {key: Detail.VALUES if key[1] in ("loss", "accuracy") else Detail.NONE for key in rows}
        least |= dict.fromkeys([*evaluation.required_scores, (None, headline_metric(scores) or "")], Detail.CHANGE)
        detail = dict.fromkeys(rows, Detail.INTERVALS)

        def kept() -> list[Cells]:
            return [_trimmed(cells[: detail[key]]) for key, cells in rows.items() if detail[key]]

        yield (whole := cls(names=_names_digest(evaluation), sets=sets, rows=kept()))
        for level in (Detail.CHANGE, Detail.VALUES, Detail.NONE):
            for key in reversed(rows):
                if least[key] <= level:
                    detail[key] = level
                    yield cls(names=whole.names, sets=sets, rows=kept())

    def unpacked(self, evaluation: Evaluation) -> Scores | None:
        """None if the table belongs to another evaluation, or is forged."""
        if self.names != _names_digest(evaluation) or not self.rows:
            return None
        try:
            parts = {place: _read_set(cells, evaluation) for place, cells in enumerate(self.sets) if cells}
            for place, metric, *cells in self.rows:
                _read_row(cells, parts[_index(place)], evaluation.metric_names[_index(metric)], evaluation)
            named = {evaluation.dataset_names[place - 1]: part for place, part in parts.items() if place}
            return Scores.model_validate(parts[0] | {"datasets": named})
        except (ValueError, LookupError, TypeError, OverflowError):
            return None


def _names_digest(evaluation: Evaluation) -> str:
    """Without the built-in metrics, of which a later release may have more."""
    return digest([evaluation.metric_names[: -len(BUILT_IN_METRICS)], evaluation.dataset_names])[:6]


def _set_cells(scores: DatasetScores, names: list[str]) -> Cells:
    counts = [scores.rows, scores.prompts, scores.base.capped_answers, scores.tuned.capped_answers]
    leading = names.index(scores.headline_metric) if scores.headline_metric else None
    return [*counts, _scaled(scores.majority), leading]


def _read_set(cells: Cells, evaluation: Evaluation) -> Json:
    rows, prompts, base_capped, tuned_capped, majority, leading = cells
    return {
        "base": {"cappedAnswers": base_capped},
        "tuned": {"cappedAnswers": tuned_capped},
        "rows": rows,
        "prompts": prompts,
        "majority": _unscaled(majority),
        "headlineMetric": None if leading is None else evaluation.metric_names[_index(leading)],
    }


def _row_cells(scores: DatasetScores, metric: str) -> Cells:
    sides, change, unknown = (scores.base, scores.tuned), scores.changes.get(metric), [None, None]
    return [
        *(_scaled(side.value(metric)) for side in sides),
        _VERDICTS.index(change.verdict) if change else None,
        *map(_scaled, [change.difference, *(change.interval or unknown)] if change else [None, *unknown]),
        scores.samples.get(metric),
        *(side.failed_marks.get(metric, 0) for side in sides),
        *(_scaled(end) for side in sides for end in side.intervals.get(metric, unknown)),
    ]


def _read_row(cells: Cells, scores: Json, metric: str, evaluation: Evaluation) -> None:
    base, tuned, verdict, difference, low, high, samples, *rest = cells + [None] * (Detail.INTERVALS - 2 - len(cells))
    group = "graders" if any(grader.name == metric for grader in evaluation.graders) else "benchmarks"
    for side, value, failed, ends in (("base", base, rest[0], rest[2:4]), ("tuned", tuned, rest[1], rest[4:])):
        if value is not None:
            holder = scores[side] if metric in BUILT_IN_METRICS else scores[side].setdefault(group, {})
            holder[metric] = _unscaled(value)
        if failed:
            scores[side].setdefault("failedMarks", {})[metric] = failed
        if None not in ends:
            scores[side].setdefault("intervals", {})[metric] = list(map(_unscaled, ends))
    if verdict is not None:
        interval = None if low is None else [_unscaled(low), _unscaled(high)]
        change = {"difference": _unscaled(difference), "interval": interval, "verdict": _VERDICTS[_index(verdict)]}
        scores.setdefault("changes", {})[metric] = change
    if samples is not None:
        scores.setdefault("samples", {})[metric] = samples


def _trimmed(cells: Cells) -> Cells:
    while cells[-1] is None:
        cells = cells[:-1]
    return cells


def _scaled(value: float | None) -> int | float | None:
    if value is None:
        return None
    return round(value * _SCALE) if abs(value) < 1000 else float(f"{value * _SCALE:.3g}")  # a loss that has diverged


def _unscaled(cell: float | None) -> float | None:
    return None if cell is None else cell / _SCALE


def _index(cell: float | None) -> int:
    if not isinstance(cell, int) or cell < 0:
        raise ValueError("not a place in a list")
    return cell
