"""Paired verdicts, by seeded simulation."""

import math
import random

import pytest

from slurmtune_trainer.metrics import paired
from slurmtune_trainer.metrics.answer_metrics import macro_f1
from slurmtune_trainer.metrics.observations import Labels, Marks, PerToken


def simulated(fixed, broken, trials=1000, prompts=200, base=0.6):
    """`fixed` and `broken` are shares of all prompts."""
    chance = random.Random(0)
    kinds, weights = [(0, 1), (1, 0), (1, 1), (0, 0)], [fixed, broken, base - broken, 1 - base - fixed]
    return [paired.of_verdicts(*zip(*chance.choices(kinds, weights, k=prompts), strict=True)) for _ in range(trials)]


def test_a_gain_of_8_points_on_200_prompts_is_found_and_its_interval_holds_it():
    found = simulated(fixed=0.10, broken=0.02)
    assert sum(one.is_clear and one.value > 0 for one in found) >= 850
    assert sum(one.interval[0] <= 0.08 <= one.interval[1] for one in found) >= 940
    assert all(one.is_clear == (abs(one.value) >= one.smallest_clear - 1e-9) for one in found)
    assert all(one.is_clear != (one.interval[0] <= 0 <= one.interval[1]) for one in found)


@pytest.mark.parametrize("churn", [0.02, 0.06, 0.2])
def test_with_no_real_change_a_verdict_is_rare(churn):
    assert sum(one.is_clear for one in simulated(fixed=churn, broken=churn)) <= 50


@pytest.mark.parametrize(("fixed", "is_clear"), [(24, True), (6, True), (5, False), (0, False)])
def test_fixing_some_answers_and_breaking_none(fixed, is_clear):
    found = paired.of_verdicts([True] * 120 + [False] * 80, [True] * (120 + fixed) + [False] * (80 - fixed))
    assert (found.value, found.is_clear, found.smallest_clear) == (fixed / 200, is_clear, 0.03)


def test_the_sign_test_is_the_binomial_tail():
    assert paired._sign_test(20, 4) == pytest.approx(2 * sum(math.comb(24, k) for k in range(5)) / 2**24)


def test_losses_are_compared_row_by_row_however_much_the_rows_differ():
    chance, clear, covered = random.Random(0), {0: 0, -0.05: 0}, 0
    for gain in [*clear] * 500:
        tokens = [chance.randint(1, 50) for _ in range(40)]
        base = [count * chance.uniform(0.1, 6) for count in tokens]
        tuned = [loss + count * chance.gauss(gain, 0.05) for loss, count in zip(base, tokens, strict=True)]
        found = PerToken(tuned, tokens).difference_from(PerToken(base, tokens))
        clear[gain] += found.is_clear
        covered += found.interval[0] <= gain <= found.interval[1]
    assert (clear[0] <= 35, clear[-0.05] >= 490, covered >= 930) == (True, True, True)


def test_a_few_rows_that_agree_prove_nothing():
    assert not Marks([0.9] * 5).difference_from(Marks([0.1] * 5)).is_clear
    assert Marks([0.9] * 6).difference_from(Marks([0.1] * 6)).is_clear


def test_a_missing_mark_takes_its_pair_out_and_is_not_0():
    base, tuned = Marks([0, 0, None, 1]), Marks([1, None, 1, 1])
    assert (tuned.estimate().value, tuned.estimate().samples, tuned.difference_from(base).value) == (1, 3, 0.5)
    assert (Marks([None]).estimate(), Marks([None]).difference_from(Marks([1]))) == (None, None)


def test_macro_f1_is_compared_in_pairs_too():
    chance, clear = random.Random(0), {0.6: 0, 0.9: 0}

    def answers(references, right):
        return [label if chance.random() < right else chance.choice("abc?") for label in references]

    for right in [*clear] * 40:
        references = chance.choices("abc", [6, 3, 1], k=150)
        base, tuned = answers(references, 0.6), answers(references, right)
        found = Labels(references, tuned).difference_from(Labels(references, base))
        assert found.value == pytest.approx(macro_f1(references, tuned) - macro_f1(references, base))
        clear[right] += found.is_clear
    assert (clear[0.6] <= 4, clear[0.9] >= 36) == (True, True)
