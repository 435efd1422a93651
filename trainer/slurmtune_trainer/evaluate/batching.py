"""Inference in batches, which are halved when a GPU cannot hold them."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

Result = TypeVar("Result")


def in_batches(batches: Sequence[list[int]], work: Callable[[list[int]], Result]) -> Iterator[tuple[list[int], Result]]:
    """Each batch of indexes, with what `work` made of it."""
    waiting = list(batches)
    while waiting:
        batch = waiting.pop()
        try:
            yield batch, work(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            waiting += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
