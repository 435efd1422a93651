from collections import Counter

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmtune_api.recipe import Dataset, Training
from slurmtune_trainer.data.sampler import rows_of_step, total_steps
from slurmtune_trainer.data.tokenize.holdout import choose_holdout, holdout_size, mix_sources
from slurmtune_trainer.engine.micro_batches import longest_first, padded_micro_batches, split_over_ranks

lengths = st.lists(st.integers(1, 500), min_size=1, max_size=40)


@given(st.integers(1, 60), st.integers(1, 70), st.integers(1, 3), st.integers(0, 9))
def test_each_epoch_trains_each_row_once(rows, batch_size, epochs, seed):
    training = Training(epochs=epochs, batch_size=batch_size, seed=seed)
    order = [row for step in range(total_steps(training, rows)) for row in rows_of_step(training, rows, step)]
    assert [sorted(order[start : start + rows]) for start in range(0, len(order), rows)] == [[*range(rows)]] * epochs


def test_the_order_of_rows_never_changes():
    """A checkpoint from an earlier release resumes into this order."""
    assert rows_of_step(Training(max_steps=9, batch_size=4), 10, 2) == [8, 9, 3, 1]


@given(lengths, st.integers(1, 9))
def test_ranks_share_a_step_whole_and_evenly(lengths, ranks):
    dealt = split_over_ranks(lengths, ranks)
    assert sorted(index for share in dealt for index in share) == [*range(len(lengths))]
    loads = [sum(lengths[index] for index in share) for share in dealt]
    assert max(loads) - min(loads) <= max(lengths)


@given(lengths, st.integers(0, 3000))
def test_micro_batches_keep_to_their_budget(lengths, budget):
    batches = padded_micro_batches(longest_first(lengths), lengths, budget)
    assert [index for batch in batches for index in batch] == longest_first(lengths)
    assert all(len(batch) == 1 or len(batch) * max(lengths[index] for index in batch) <= budget for batch in batches)


@given(st.lists(st.integers(0, 50), max_size=80), st.integers(0, 30))
def test_equal_prompts_stay_in_one_split(keys, size):
    held = Counter(keys[row] for row in choose_holdout(numpy.array(keys), numpy.array(keys), size))
    assert held.total() <= size
    assert all(count == keys.count(key) for key, count in held.items())


def test_chats_with_the_same_first_message_are_still_scored():
    assert len(choose_holdout(numpy.zeros(100), numpy.arange(100), 20)) == 20


@pytest.mark.parametrize(
    ("setting", "rows", "size"),
    [(None, 4, 0), (None, 50, 10), (None, 200, 20), (None, 5000, 100), (None, 10**6, 1000), (7, 9, 7), ("5%", 60, 3)],
)
def test_the_size_of_the_holdout(setting, rows, size):
    assert holdout_size(setting, rows) == size


@given(st.integers(1, 300), st.integers(1, 300), st.floats(0.05, 0.95), st.booleans())
def test_a_source_gets_its_share_and_repeats_no_row_before_all_have_come(first, second, share, both):
    datasets = [Dataset(source="/a", share=1 - share if both else None), Dataset(source="/b", share=share)]
    epoch = mix_sources(datasets, [numpy.arange(first), first + numpy.arange(second)])
    counts = numpy.bincount(epoch, minlength=first + second)
    assert abs(counts[first:].sum() - share * len(epoch)) <= 1
    assert numpy.ptp(counts[first:]) <= 1
    assert abs(len(epoch) - first - second) <= 1 if both else (counts[:first] == 1).all()
