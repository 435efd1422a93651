import math
import random

import pytest

from slurmtune_trainer.metrics.statistics import per_token, proportion

# From Newcombe, "Two-sided confidence intervals for the single proportion" (1998).
WILSON = [(81, 263, [0.2553, 0.3662]), (15, 148, [0.0624, 0.1605]), (0, 20, [0, 0.1611]), (1, 29, [0.0061, 0.1718])]
STUDENT = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 10: 2.228, 30: 2.042, 120: 1.980}


@pytest.mark.parametrize(("hits", "count", "interval"), [*WILSON, (20, 20, [0.8389, 1])])
def test_a_proportion_has_wilsons_interval(hits, count, interval):
    assert proportion([True] * hits + [False] * (count - hits)) == (round(hits / count, 4), interval, count)


@pytest.mark.parametrize(("freedom", "t"), STUDENT.items())
def test_rows_of_one_length_have_students_interval(freedom, t):
    # One row apart from the others by the number of rows gives a standard error of exactly 1.
    rows = freedom + 1
    estimate = per_token([100 + rows] + [100] * freedom, [1] * rows)
    assert estimate.value == 101
    assert estimate.interval[1] - 101 == pytest.approx(t, rel=0.02)


def test_a_mean_weighs_tokens_and_keeps_within_its_bounds():
    assert per_token([1, 9], [2, 10], most=1) == (0.8333, [0, 1], 2)
    assert per_token([3], [2]) == (1.5, None, 1)


def coverage(estimate, truth):
    intervals = [estimate().interval for _ in range(1000)]
    return sum(low <= truth <= high for low, high in intervals) / len(intervals)


@pytest.mark.parametrize(("share", "count"), [(0.5, 30), (0.95, 200)])
def test_a_proportions_interval_covers_the_truth(share, count):
    draw = random.Random(0)
    assert 0.93 <= coverage(lambda: proportion([draw.random() < share for _ in range(count)]), share) <= 0.98


@pytest.mark.parametrize("rows", [10, 60])
def test_a_means_interval_covers_the_truth_when_tokens_of_a_row_go_together(rows):
    draw = random.Random(0)

    def estimate():
        tokens = [draw.randint(5, 60) for _ in range(rows)]
        return per_token([draw.gauss(draw.gauss(2, 0.4) * count, math.sqrt(count)) for count in tokens], tokens)

    assert 0.92 <= coverage(estimate, 2) <= 0.98
