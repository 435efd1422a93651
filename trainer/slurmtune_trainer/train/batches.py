"""Which rows a step trains on, and how they are split over ranks and micro-batches.

A step's rows depend on the seed and the step alone, so neither a resume nor the GPU count changes them.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy
from numpy.typing import NDArray

from slurmtune_api.recipe import Training


def rows_to_train(training: Training, rows: int) -> int:
    if training.max_steps:
        return training.max_steps * training.batch_size
    return max(1, round(rows * (training.epochs or 1)))


def total_steps(training: Training, rows: int) -> int:
    return math.ceil(rows_to_train(training, rows) / training.batch_size)


def rows_of_step(training: Training, rows: int, step: int) -> list[int]:
    """Steps count from 0. Epochs follow each other with no gap, so only the very last batch can be short."""
    first = step * training.batch_size
    positions = range(first, min(first + training.batch_size, rows_to_train(training, rows)))
    return [int(_epoch_order(training.seed, position // rows, rows)[position % rows]) for position in positions]


def rows_in_use(training: Training, rows: int) -> NDArray[numpy.int_]:
    """Those that any step trains on."""
    return _epoch_order(training.seed, 0, rows)[: rows_to_train(training, rows)]


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, rows: int) -> NDArray[numpy.int_]:
    # RandomState's stream is frozen for good; Generator's may change with NumPy.
    return numpy.random.RandomState([seed, epoch]).permutation(rows)


def shares(lengths: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's indexes, longest first. Each goes to the rank with the fewest tokens so far."""
    loads = [0] * ranks
    dealt: list[list[int]] = [[] for _ in range(ranks)]
    for index in longest_first(lengths):
        lightest = loads.index(min(loads))
        loads[lightest] += lengths[index]
        dealt[lightest].append(index)
    return dealt


def longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])


def micro_batches(indexes: Sequence[int], lengths: Sequence[int], token_budget: int) -> list[list[int]]:
    """Group indexes, given longest first, so that no group of several exceeds the budget once padded."""
    batches: list[list[int]] = []
    for index in indexes:
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= token_budget:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches
