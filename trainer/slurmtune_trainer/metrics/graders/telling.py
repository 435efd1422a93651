"""Whether a grader marks a row's reference higher than a wrong answer. A reward that does not teaches nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from slurmtune_api.graders import Grader
from slurmtune_trainer.metrics.graders.marker import column_text
from slurmtune_trainer.metrics.graders.marks import Mark, Sample

Grade = Callable[[Grader, Sequence[Sample]], list[Mark]]
# A row often has only the result, which a model is asked to write in one of these ways.
_FORMS = ("{}", "<answer>{}</answer>", "\\boxed{{{}}}", "#### {}")
_MARGIN = 1e-9


class Trial(NamedTuple):
    """Mean marks on the same rows."""

    reference: float
    empty: float
    other: float | None
    """Of another row's reference. None if all rows have the same."""

    @property
    def tells_from_empty(self) -> bool:
        return self.reference > self.empty + _MARGIN

    @property
    def tells_from_other(self) -> bool:
        return self.other is not None and self.reference > self.other + _MARGIN

    @property
    def tells(self) -> bool:
        return self.tells_from_empty or self.tells_from_other


def has_reference(grader: Grader, sample: Sample) -> bool:
    return bool(sample.reference.strip() or sample.reference_calls or _column(grader, sample).strip())


def trial_of(grader: Grader, rows: Sequence[Sample], referenced: Sequence[Sample], grade: Grade) -> Trial:
    """`referenced` are the same rows from `Marker.with_reference`. Gives the first way to answer that tells."""
    ways = [(grader, rows, [replace(row, reference=row.reference or _column(grader, row)) for row in rows])]
    if grader.reference or grader.extract:
        # What the grader compares with is an answer as it stands after `extract`.
        ways.append((grader.model_copy(update={"extract": None, "reference": None}), referenced, list(referenced)))
    forms = _FORMS if grader.type in ("python", "regex") else _FORMS[:1]
    trials = []
    for form in forms:
        for one, asked, right in ways:
            trials.append(_trial(one, asked, right, form, grade))
            if trials[-1].tells_from_other:
                return trials[-1]
    return next((trial for trial in trials if trial.tells), trials[0])


def _column(grader: Grader, sample: Sample) -> str:
    return (grader.reference and column_text(sample.item, grader.reference)) or ""


def _trial(grader: Grader, rows: Sequence[Sample], right: Sequence[Sample], form: str, grade: Grade) -> Trial:
    def mean_mark(answers: Sequence[Sample], form: str) -> float:
        answered = [
            replace(row, output_text=form.format(answer.reference), output_tools=answer.reference_calls)
            for row, answer in zip(ordered, answers, strict=True)
        ]
        return fmean(mark.value or 0 for mark in grade(grader, answered))

    # The same answers, moved by half the list. So few stay equal, and a grader that ignores the row has one mean.
    order = sorted(range(len(rows)), key=lambda index: (right[index].reference, str(right[index].reference_calls)))
    ordered, own, half = [rows[index] for index in order], [right[index] for index in order], len(rows) // 2
    differ = (own[0].reference, own[0].reference_calls) != (own[-1].reference, own[-1].reference_calls)
    other = mean_mark(own[half:] + own[:half], form) if differ else None
    return Trial(mean_mark(own, form), mean_mark([Sample()] * len(rows), "{}"), other)
