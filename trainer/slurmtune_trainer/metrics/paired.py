"""Whether tuning changed a metric. Both models answer the same prompts, so the samples are their differences.

Two overlapping intervals say much less: they also hold the spread between easy and hard prompts, which cancels here.
"""

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from slurmtune_trainer.metrics.statistics import Z, t_quantile

ALPHA = 0.05
_FEWEST_CHANGED = 6  # five samples all move one way by chance once in 16 times


class Difference(NamedTuple):
    """Tuned minus base."""

    value: float
    interval: tuple[float, float] | None
    is_clear: bool
    smallest_clear: float | None
    """How large a difference would have to be, for these samples to show it."""


def of_verdicts(base: Sequence[bool], tuned: Sequence[bool]) -> Difference:
    """McNemar's exact test, with Tango's score interval."""
    pairs, total = list(zip(base, tuned, strict=True)), len(base)
    gained, lost = pairs.count((False, True)), pairs.count((True, False))
    value = (gained - lost) / total

    def z_score(true: float) -> float:
        linear = -gained - lost + (2 * total - gained + lost) * true
        share_lost = (math.sqrt(max(0, linear**2 + 8 * total * lost * true * (1 - true))) - linear) / (4 * total)
        return (gained - lost - total * true) / math.sqrt(max(1e-18, total * (2 * share_lost + true * (1 - true))))

    ends = _crossing(lambda true: z_score(true) > Z, -1, value), _crossing(lambda true: z_score(true) > -Z, value, 1)
    fewer = min(gained, lost)
    needed = next(lead for lead in count(int(Z * math.sqrt(2 * fewer))) if _sign_test(fewer + lead, fewer) < ALPHA)
    smallest = needed / total if 2 * fewer + needed <= total else None
    return agreeing(value, ends, _sign_test(gained, lost) < ALPHA, smallest)


def of_means(differences: Sequence[float], weights: Sequence[int]) -> Difference:
    """Student's paired t-test, for marks and for sums over tokens. Each difference is a sum of `weights` terms."""
    samples, value = len(differences), sum(differences) / sum(weights)
    if samples < 2:
        return Difference(value, None, False, None)
    squares = sum((one - value * weight) ** 2 for one, weight in zip(differences, weights, strict=True))
    margin = t_quantile(samples - 1) * math.sqrt(squares * samples / (samples - 1)) / sum(weights)
    has_enough = sum(abs(one) > 1e-9 for one in differences) >= _FEWEST_CHANGED
    is_clear = has_enough and abs(value) > margin
    return agreeing(value, (value - margin, value + margin), is_clear, margin if has_enough and margin else None)


def agreeing(value: float, ends: tuple[float, float], is_clear: bool, smallest: float | None) -> Difference:
    """With few samples a test is stricter than its interval, which then widens to hold 0."""
    is_clear = is_clear and not ends[0] <= 0 <= ends[1]
    return Difference(value, ends if is_clear else (min(ends[0], 0.0), max(ends[1], 0.0)), is_clear, smallest)


def _sign_test(one: int, other: int) -> float:
    """The chance that a fair coin splits this unevenly, or more so, either way."""
    flips = one + other
    whole = math.lgamma(flips + 1) - flips * math.log(2)
    tail = (whole - math.lgamma(heads + 1) - math.lgamma(flips - heads + 1) for heads in range(min(one, other) + 1))
    return min(1.0, 2 * sum(map(math.exp, tail)))


def _crossing(is_before: Callable[[float], bool], low: float, high: float) -> float:
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if is_before(middle) else (low, middle)
    return (low + high) / 2
