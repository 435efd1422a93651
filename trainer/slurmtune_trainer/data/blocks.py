"""Pretraining data: documents end to end, cut into blocks, and no more of a source than the steps will use."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, islice, repeat, zip_longest

from slurmtune_api.recipe import Dataset, Recipe
from slurmtune_trainer.data.conversation import Example, UnusableRowError
from slurmtune_trainer.data.holdout import holdout_size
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
    recipe: Recipe, most: int | None, as_text: Callable[[Example], list[int]], tally: Tally
) -> Iterator[tuple[int, list[int]]]:
    """Each with the number of its source. Sources without a share take turns, since their sizes are not known."""
    streams = [
        zip(repeat(source), _packed(dataset, recipe.data.max_length, as_text, tally))
        for source, dataset in enumerate(recipe.datasets)
    ]
    shares = [dataset.share or 0 for dataset in recipe.datasets]
    in_turns = zip_longest(*(stream for stream, share in zip(streams, shares, strict=True) if not share))
    parts = [(filter(None, chain.from_iterable(in_turns)), 1 - sum(shares))] if not all(shares) else []
    scale = sum(shares) if all(shares) else 1
    for stream, share in [*parts, *zip(streams, shares, strict=True)]:
        if share:
            yield from islice(stream, most and math.ceil(most * share / scale))


def _packed(
    dataset: Dataset, length: int, as_text: Callable[[Example], list[int]], tally: Tally
) -> Iterator[list[int]]:
    waiting: list[int] = []
    for place, example in examples_of(dataset):
        tally.read += 1
        try:
            waiting += as_text(example)
        except UnusableRowError as cause:
            tally.skip(place, str(cause))
        whole = len(waiting) - len(waiting) % length
        yield from (waiting[start : start + length] for start in range(0, whole, length))
        del waiting[:whole]
    if len(waiting) > 1:
        yield waiting
