"""One model's samples of one metric. Each kind knows its estimate, and how to compare itself with the base model's."""

from collections import Counter
from dataclasses import dataclass
from typing import Protocol, Self

import numpy
from numpy.typing import NDArray

from slurmtune_trainer.metrics import answer_metrics, paired
from slurmtune_trainer.metrics.paired import Difference
from slurmtune_trainer.metrics.statistics import Estimate, per_token, proportion, share_of_tokens

_RESAMPLES = 2000
Counts = NDArray[numpy.int_]


class Observations(Protocol):
    def estimate(self) -> Estimate | None:
        """None if there is no sample."""

    def difference_from(self, base: Self) -> Difference | None: ...


@dataclass(frozen=True)
class Marks:
    """From 0 to 1 for each prompt, or None where the metric does not apply or could not be had."""

    marks: list[float | None]

    def estimate(self) -> Estimate | None:
        if not (marks := [mark for mark in self.marks if mark is not None]):
            return None
        return proportion(list(map(bool, marks))) if set(marks) <= {0, 1} else share_of_tokens(marks, [1] * len(marks))

    def difference_from(self, base: Self) -> Difference | None:
        pairs = [
            (was, now) for was, now in zip(base.marks, self.marks, strict=True) if was is not None and now is not None
        ]
        if not pairs:
            return None
        if {mark for pair in pairs for mark in pair} <= {0, 1}:
            return paired.of_verdicts([bool(was) for was, _ in pairs], [bool(now) for _, now in pairs])
        return paired.of_means([now - was for was, now in pairs], [1] * len(pairs))


@dataclass(frozen=True)
class PerToken:
    """For each row, a sum over its tokens."""

    sums: list[float]
    tokens: list[int]
    is_share: bool = False

    def estimate(self) -> Estimate | None:
        return (share_of_tokens if self.is_share else per_token)(self.sums, self.tokens) if self.sums else None

    def difference_from(self, base: Self) -> Difference | None:
        differences = [now - was for was, now in zip(base.sums, self.sums, strict=True)]
        return paired.of_means(differences, self.tokens) if differences else None


@dataclass(frozen=True)
class Labels:
    """Macro F1 is no mean over prompts, so it has bootstrap intervals and a permutation test."""

    references: list[str]
    answers: list[str]

    def estimate(self) -> Estimate | None:
        if not self.references:
            return None
        (references, answers), counts = self._grouped(self.answers)
        low, high = _ends(_macro_f1(references, answers, _resampled(counts)))
        value = answer_metrics.macro_f1(self.references, self.answers)
        return Estimate(round(value, 4), [round(min(low, value), 4), round(max(high, value), 4)], len(self.references))

    def difference_from(self, base: Self) -> Difference | None:
        if not self.references:
            return None
        (references, was, now), counts = self._grouped(base.answers, self.answers)
        value = float((_macro_f1(references, now, counts[None]) - _macro_f1(references, was, counts[None]))[0])
        samples = _resampled(counts)
        ends = _ends(_macro_f1(references, now, samples) - _macro_f1(references, was, samples))
        swapped = numpy.random.default_rng(0).binomial(counts, 0.5, (_RESAMPLES, len(counts)))
        weights, twice = numpy.hstack([counts - swapped, swapped]), numpy.tile(references, 2)
        one, other = (_macro_f1(twice, numpy.hstack(order), weights) for order in ((now, was), (was, now)))
        by_chance = numpy.abs(one - other)
        is_clear = bool(numpy.mean(by_chance >= abs(value) - 1e-9) < paired.ALPHA)
        return paired.agreeing(value, ends, is_clear, float(numpy.quantile(by_chance, 1 - paired.ALPHA)) or None)

    def _grouped(self, *sides: list[str]) -> tuple[Counts, Counts]:
        """Each combination of a reference and its answers that occurs, as label numbers, and how often it does."""
        labels = answer_metrics.labels_of(self.references)
        numbers: dict[str | None, int] = {label: number for number, label in enumerate(labels)}
        columns = [[answer_metrics.label_of(text, labels) for text in texts] for texts in (self.references, *sides)]
        counted = Counter(zip(*([numbers.get(label, -1) for label in column] for column in columns), strict=True))
        return numpy.array(list(counted)).T, numpy.array(list(counted.values()))


def _resampled(counts: Counts) -> Counts:
    return numpy.random.default_rng(0).multinomial(counts.sum(), counts / counts.sum(), _RESAMPLES)


def _macro_f1(references: Counts, answers: Counts, weights: Counts) -> NDArray[numpy.float64]:
    """One for each row of `weights`, over the labels that it has references of."""
    is_reference, is_answer = (1.0 * (side[:, None] == numpy.unique(references)) for side in (references, answers))
    expected, given, hits = weights @ is_reference, weights @ is_answer, weights @ (is_reference * is_answer)
    found: NDArray[numpy.float64] = (2 * hits / numpy.maximum(expected + given, 1)).sum(1) / (expected > 0).sum(1)
    return found


def _ends(values: NDArray[numpy.float64]) -> tuple[float, float]:
    low, high = numpy.quantile(values, [paired.ALPHA / 2, 1 - paired.ALPHA / 2])
    return float(low), float(high)
