"""Packing for pretraining: concatenates documents and cuts them into blocks. Reads only what the steps will use."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, islice, repeat, zip_longest

from slurmtune_api.recipe import Dataset, Recipe
from slurmtune_trainer.data.examples import Example, UnusableRowError
from slurmtune_trainer.data.sources.dataset import items_of
from slurmtune_trainer.data.sources.findings import Findings
from slurmtune_trainer.data.tokenize.holdout import holdout_size
from slurmtune_trainer.data.tokenize.row_counter import RowCounter


def blocks_needed(recipe: Recipe) -> int | None:
    """Includes the held-out blocks. None if training goes by epochs, and so needs all."""
    if not recipe.training.max_steps:
        return None
    needed = total = recipe.training.max_steps * recipe.training.batch_size
    while (short := needed + holdout_size(recipe.data.holdout_rows, total) - total) > 0:
        total += short
    return total


def blocks_of(
    recipe: Recipe,
    limit: int | None,
    as_text: Callable[[Example], list[int]],
    counter: RowCounter,
    findings: list[Findings],
) -> Iterator[tuple[int, list[int]]]:
    """Yields (source index, block). Sources without a share are interleaved, since their sizes are not known."""
    streams = [
        zip(repeat(source), _packed(dataset, recipe.data.max_length, as_text, counter, findings[source]))
        for source, dataset in enumerate(recipe.datasets)
    ]
    shares = [dataset.share or 0 for dataset in recipe.datasets]
    interleaved = zip_longest(*(stream for stream, share in zip(streams, shares, strict=True) if not share))
    parts = [(filter(None, chain.from_iterable(interleaved)), 1 - sum(shares))] if not all(shares) else []
    scale = sum(shares) if all(shares) else 1
    for stream, share in [*parts, *zip(streams, shares, strict=True)]:
        if share:
            yield from islice(stream, limit and math.ceil(limit * share / scale))


def _packed(
    dataset: Dataset, length: int, as_text: Callable[[Example], list[int]], counter: RowCounter, findings: Findings
) -> Iterator[list[int]]:
    buffer: list[int] = []
    for location, _, example in items_of(dataset, "blocks", findings=findings):
        counter.read += 1
        try:
            buffer += as_text(example)
        except UnusableRowError as cause:
            counter.skip(location, str(cause))
        whole = len(buffer) - len(buffer) % length
        yield from (buffer[start : start + length] for start in range(0, whole, length))
        del buffer[:whole]
    if len(buffer) > 1:
        yield buffer
