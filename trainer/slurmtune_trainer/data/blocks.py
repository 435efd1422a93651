"""Pretraining data: documents end to end, cut into blocks, and no more of a source than the steps will use."""

import hashlib
import math
from array import array
from collections.abc import Callable, Iterator
from itertools import islice

from slurmtune_api.recipe import Dataset, Recipe
from slurmtune_trainer.data.conversation import Example, UnusableRowError
from slurmtune_trainer.data.holdout import PromptKeys, holdout_size
from slurmtune_trainer.data.sources import examples_of
from slurmtune_trainer.data.tally import Tally


def blocks_needed(recipe: Recipe) -> int | None:
    """With the hold-out. None if training goes by epochs, and so needs all."""
    if not recipe.training.max_steps:
        return None
    needed = total = recipe.training.max_steps * recipe.training.batch_size
    while (short := needed + holdout_size(recipe.data.holdout_rows, total) - total) > 0:
        total += short
    return total


def blocks_of(
    dataset: Dataset, length: int, most: int | None, as_text: Callable[[Example], list[int]], tally: Tally
) -> Iterator[tuple[list[int], PromptKeys]]:
    for block in islice(_packed(dataset, length, as_text, tally), most and math.ceil(most * (dataset.share or 1))):
        key = hashlib.sha256(array("i", block)).digest()[:8]
        yield block, PromptKeys(key, key)


def _packed(
    dataset: Dataset, length: int, as_text: Callable[[Example], list[int]], tally: Tally
) -> Iterator[list[int]]:
    waiting: list[int] = []
    for place, example in examples_of(dataset):
        try:
            waiting += as_text(example)
        except UnusableRowError as cause:
            tally.skip(place, str(cause))
        whole = len(waiting) - len(waiting) % length
        yield from (waiting[start : start + length] for start in range(0, whole, length))
        del waiting[:whole]
    if len(waiting) > 1:
        yield waiting
