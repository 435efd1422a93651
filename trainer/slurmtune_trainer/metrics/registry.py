"""How each built-in metric follows from a model's outputs. Its name, unit and direction are in the API's results.py."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

from slurmtune_api.results import Metric
from slurmtune_trainer.metrics import answer_metrics
from slurmtune_trainer.metrics.observations import Labels, Marks, Observations, PerToken
from slurmtune_trainer.metrics.records import Answer, RowTotals, ScoredRow

_FEWEST_TO_TELL = 5


@dataclass(frozen=True)
class ModelOutputs:
    rows: list[ScoredRow]
    answers: list[Answer]
    chat: list[RowTotals]
    distances: list[ScoredRow] = field(default_factory=list)

    def of(self, dataset: str) -> Self:
        rows, distances = ([row for row in kind if row.dataset == dataset] for kind in (self.rows, self.distances))
        return type(self)(rows, [answer for answer in self.answers if answer.dataset == dataset], [], distances)

    @cached_property
    def texts(self) -> list[Answer]:
        """The answers whose reference is a text."""
        return [answer for answer in self.answers if answer.has_reference and not answer.reference_calls]

    @cached_property
    def totals(self) -> list[RowTotals]:
        return [row.answer for row in self.rows if row.answer]

    @cached_property
    def kind(self) -> str | None:
        """What their references are: labels, json, short or long."""
        return answer_metrics.kind_of([answer.reference for answer in self.texts]) if self.texts else None

    def texts_if(self, kind: str) -> list[Answer]:
        return self.texts if self.kind == kind else []

    def same_answers(self) -> int:
        """How many answers are one and the same, if nearly all are and the references differ. Otherwise 0."""
        if (total := len(self.answers)) < _FEWEST_TO_TELL:
            return 0
        given = max(Counter(answer.answer.strip() for answer in self.answers).values())
        expected = max(
            Counter(one.reference.strip() if one.has_reference else one.prompt for one in self.answers).values()
        )
        return given if given == total > expected or (given >= 0.9 * total and given - expected >= 0.2 * total) else 0


class MetricDefinition(NamedTuple):
    label: str
    description: str
    observe: Callable[[ModelOutputs], Observations]
    needs: str = "a row"
    """For the message when a gate names a metric that the rows cannot give."""


def _loss(rows: list[RowTotals]) -> PerToken:
    return PerToken([row.loss for row in rows], [row.tokens for row in rows])


def _token_accuracy(outputs: ModelOutputs) -> PerToken:
    totals = outputs.totals
    return PerToken([row.correct for row in totals], [row.tokens for row in totals], is_share=True)


def _call_verdicts(metric: Metric) -> Callable[[ModelOutputs], Marks]:
    return lambda outputs: Marks([answer.call_verdicts.get(metric) for answer in outputs.answers])


def _preferences(outputs: ModelOutputs) -> Marks:
    return Marks([row.answer.mean_loss < row.rejected.mean_loss for row in outputs.rows if row.answer and row.rejected])


def _labels(outputs: ModelOutputs) -> Labels:
    texts = outputs.texts_if("labels")
    return Labels([one.reference for one in texts], [one.answer for one in texts])


METRICS: dict[Metric, MetricDefinition] = {
    "exactMatch": MetricDefinition(
        "Exact match",
        "Answers that equal the reference",
        lambda outputs: Marks([answer_metrics.exact_match(one.answer, one.reference) for one in outputs.texts]),
        "a prompt whose answer is no call",
    ),
    "macroF1": MetricDefinition(
        "Macro F1", "The mean of each label's F1, so rare labels count too", _labels, "answers that are a few labels"
    ),
    "validJson": MetricDefinition(
        "Valid JSON",
        "Answers that parse as JSON",
        lambda outputs: Marks([answer_metrics.valid_json(one.answer) for one in outputs.texts_if("json")]),
        "answers that are JSON",
    ),
    "jsonFields": MetricDefinition(
        "JSON fields",
        "The reference's fields that the answer has right",
        lambda outputs: Marks(
            [answer_metrics.json_fields(one.answer, one.reference) for one in outputs.texts_if("json")]
        ),
        "answers that are JSON",
    ),
    "validCalls": MetricDefinition(
        "Valid calls",
        "Answers that parse, name offered tools and fit their schemas",
        _call_verdicts("validCalls"),
        "a prompt that needs a call",
    ),
    "exactCalls": MetricDefinition(
        "Exact calls",
        "Answers whose calls equal the reference",
        _call_verdicts("exactCalls"),
        "a prompt that needs a call",
    ),
    "falseCalls": MetricDefinition(
        "False calls",
        "Calls made where none was needed",
        _call_verdicts("falseCalls"),
        "a prompt that offers tools and needs none",
    ),
    "preferenceAccuracy": MetricDefinition(
        "Preference accuracy", "Pairs whose chosen answer is the likelier", _preferences, "a pair of answers"
    ),
    "loss": MetricDefinition(
        "Loss", "Per answer token, given the reference", lambda outputs: _loss(outputs.totals), "a reference"
    ),
    "accuracy": MetricDefinition(
        "Token accuracy", "Answer tokens predicted right, given the reference", _token_accuracy, "a reference"
    ),
    "chatLoss": MetricDefinition(
        "Chat loss",
        "Loss on the base model's answers to everyday prompts, which shows forgetting",
        lambda outputs: _loss(outputs.chat),
        "a conversation, and is no data set's own",
    ),
    "teacher.kl": MetricDefinition(
        "Distance to the teacher",
        "The KL divergence from the teacher's distribution, per answer token",
        lambda outputs: _loss([row.answer for row in outputs.distances if row.answer]),
        "the task distill, with an answer or a prompt",
    ),
}


def observe_all(outputs: ModelOutputs) -> dict[str, Observations]:
    return {name: metric.observe(outputs) for name, metric in METRICS.items()}
