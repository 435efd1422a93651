"""Which rows each step trains on.

A step's rows depend on the seed and the step alone, so neither a resume nor the GPU count changes them.
"""

import math
from functools import lru_cache

import numpy
from numpy.typing import NDArray

from slurmtune_api.recipe import Training


def rows_to_train(training: Training, row_count: int) -> int:
    if training.max_steps:
        return training.max_steps * training.batch_size
    return max(1, round(row_count * (training.epochs or 1)))


def total_steps(training: Training, row_count: int) -> int:
    return math.ceil(rows_to_train(training, row_count) / training.batch_size)


def full_steps(training: Training, row_count: int) -> int:
    """Those with a whole batch. A longer run has more rows in the last of the others."""
    return rows_to_train(training, row_count) // training.batch_size


def is_due(every: int | str, step: int, training: Training, row_count: int) -> bool:
    """`every` is a number of steps, or epoch for each step in which one ends."""
    return times_due(every, step, training, row_count) > times_due(every, step - 1, training, row_count)


def times_due(every: int | str, steps: int, training: Training, row_count: int) -> int:
    if isinstance(every, int):
        return steps // every
    return min(steps * training.batch_size, rows_to_train(training, row_count)) // row_count


def rows_of_step(training: Training, row_count: int, step: int) -> list[int]:
    """Steps count from 0. Epochs follow each other with no gap, so only the very last batch can be short."""
    first = step * training.batch_size
    positions = range(first, min(first + training.batch_size, rows_to_train(training, row_count)))
    return [
        int(_epoch_order(training.seed, position // row_count, row_count)[position % row_count])
        for position in positions
    ]


def rows_in_use(training: Training, row_count: int) -> NDArray[numpy.int_]:
    """The rows that any step trains on."""
    return _epoch_order(training.seed, 0, row_count)[: rows_to_train(training, row_count)]


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, row_count: int) -> NDArray[numpy.int_]:
    # RandomState's stream is frozen for good; Generator's may change with NumPy.
    return numpy.random.RandomState([seed, epoch]).permutation(row_count)
