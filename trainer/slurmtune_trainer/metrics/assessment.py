"""Compares the base and the tuned model, from what each has stored. It needs no model, and no GPU."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from slurmtune_api.base import Json
from slurmtune_api.results import LOWER_IS_BETTER, Change, DatasetScores, Metrics, Scores, Verdict
from slurmtune_trainer.metrics import answer_metrics
from slurmtune_trainer.metrics.benchmarks.result import BenchmarkResult
from slurmtune_trainer.metrics.graders.marks import Mark
from slurmtune_trainer.metrics.observations import Marks, Observations
from slurmtune_trainer.metrics.paired import Difference
from slurmtune_trainer.metrics.records import ALL_ROWS, Assessment, ModelScores
from slurmtune_trainer.metrics.registry import ModelOutputs, observe_all
from slurmtune_trainer.metrics.statistics import Estimate


@dataclass(frozen=True)
class Evidence:
    """All that is known of one model."""

    outputs: ModelOutputs
    marks: Mapping[str, list[Mark]] = field(default_factory=dict)
    """For each grader, one for each answer."""
    benchmarks: Mapping[str, BenchmarkResult] = field(default_factory=dict)

    def of(self, dataset: str) -> Self:
        own = [index for index, answer in enumerate(self.outputs.answers) if answer.dataset == dataset]
        marks = {grader: [marks[index] for index in own] for grader, marks in self.marks.items()}
        return type(self)(self.outputs.of(dataset), marks)

    def observations(self) -> dict[str, Observations]:
        found = observe_all(self.outputs)
        found |= {grader: Marks([mark.value for mark in marks]) for grader, marks in self.marks.items()}
        for task, result in self.benchmarks.items():
            found[task] = Marks([mark for _, mark in sorted(result.by_question.items())])
        return found

    def estimates(self, observations: Mapping[str, Observations]) -> dict[str, Estimate]:
        found = {name: estimate for name, observed in observations.items() if (estimate := observed.estimate())}
        # A group of tasks may weigh its questions otherwise, and the harness's own figure is the one to quote.
        return found | {task: found[task]._replace(value=round(one.value, 4)) for task, one in self.benchmarks.items()}

    def metrics(self, estimates: Mapping[str, Estimate]) -> Metrics:
        fields: Json = {"graders": {}, "benchmarks": {}}
        for name, estimate in estimates.items():
            group = "graders" if name in self.marks else "benchmarks" if name in self.benchmarks else None
            (fields[group] if group else fields)[name] = estimate.value
        failures = {grader: sum(mark.error is not None for mark in marks) for grader, marks in self.marks.items()}
        return Metrics(
            **fields,
            failed_marks={grader: count for grader, count in failures.items() if count},
            capped_answers=sum(answer.capped for answer in self.outputs.answers),
            intervals={name: estimate.interval for name, estimate in estimates.items() if estimate.interval},
        )


def outputs_of(scored: ModelScores) -> ModelOutputs:
    return ModelOutputs(scored.rows, scored.answers, scored.chat, scored.distances)


def assess(base: Evidence, tuned: Evidence, datasets: Collection[str], teacher: Evidence | None = None) -> Assessment:
    sides = {ALL_ROWS: (base, tuned)} | {name: (base.of(name), tuned.of(name)) for name in datasets}
    compared = {name: _compare(*both) for name, both in sides.items()}
    named = {name: compared[name][0] for name in datasets}
    scores = Scores(**dict(compared[ALL_ROWS][0]), datasets=named)
    collapsed = (_one_answer_warning(name, evidence.outputs) for name, (_, evidence) in sides.items())
    teachers = {ALL_ROWS: teacher} | {name: teacher.of(name) for name in datasets} if teacher else {}
    of_teacher = {name: own.metrics(own.estimates(own.observations())) for name, own in teachers.items()}
    failed = of_teacher[ALL_ROWS].failed_marks if teacher else {}
    left_out = [f"The grader {name} failed on {count} of the teacher's answers." for name, count in failed.items()]
    return Assessment(
        scores=scores,
        marks={name: list(zip(marks, tuned.marks[name], strict=True)) for name, marks in base.marks.items()},
        smallest_gains={name: gains for name, (_, gains) in compared.items()},
        warnings=[*list(filter(None, collapsed))[:1], *_failure_warnings(scores), *left_out],
        teacher=of_teacher,
    )


def _compare(base: Evidence, tuned: Evidence) -> tuple[DatasetScores, dict[str, float]]:
    before, after, outputs = base.observations(), tuned.observations(), tuned.outputs
    was, now = base.estimates(before), tuned.estimates(after)
    differences = {name: found for name in now if (found := after[name].difference_from(before[name]))}
    labels = [answer.reference for answer in outputs.texts_if("labels")]
    scores = DatasetScores(
        base=base.metrics(was),
        tuned=tuned.metrics(now),
        changes={name: change_of(name, difference) for name, difference in differences.items()},
        majority=round(answer_metrics.majority(labels), 4) if labels else None,
        rows=len(outputs.rows),
        prompts=len(outputs.answers),
        samples={name: estimate.samples for name, estimate in now.items()},
        headline_metric=_headline_metric(tuned, {name: now[name].samples for name in now if name in was}),
    )
    return scores, {name: round(one.smallest_clear, 4) for name, one in differences.items() if one.smallest_clear}


def change_of(metric: str, difference: Difference) -> Change:
    is_better = (difference.value < 0) == (metric in LOWER_IS_BETTER)
    verdict: Verdict = "unclear" if not difference.is_clear else "better" if is_better else "worse"
    interval = [round(end, 4) + 0.0 for end in difference.interval] if difference.interval else None
    return Change(difference=round(difference.value, 4) + 0.0, interval=interval, verdict=verdict)


def _headline_metric(tuned: Evidence, samples: Mapping[str, int]) -> str:
    """The first grader, or else the way of being right that most of the rows have."""
    if grader := next((name for name in tuned.marks if name in samples), None):
        return grader
    # A long answer can be right in other words than the reference's.
    candidates = ["exactCalls", "preferenceAccuracy", *(["exactMatch"] if tuned.outputs.kind != "long" else [])]
    shares = {
        name: samples[name] / len(tuned.outputs.rows if name == "preferenceAccuracy" else tuned.outputs.answers)
        for name in candidates
        if name in samples
    }
    return max(shares, key=shares.__getitem__, default="teacher.kl" if "teacher.kl" in samples else "accuracy")


def _one_answer_warning(dataset: str, outputs: ModelOutputs) -> str | None:
    if not (given := outputs.same_answers()):
        return None
    total = len(outputs.answers)
    where = f" of {dataset}" if dataset else ""
    return f"The tuned model gives the same answer to {given} of {total} prompts{where}. Check the data and the rate."


def _failure_warnings(scores: Scores) -> list[str]:
    failed = Counter(scores.base.failed_marks) + Counter(scores.tuned.failed_marks)
    return [
        f"The grader {name} failed on {count} of {2 * scores.prompts} answers, which its mean leaves out. "
        "answers.jsonl has the causes."
        for name, count in failed.items()
    ]
