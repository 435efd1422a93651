"""Inference in batches of like length, which are halved when a GPU cannot hold them."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from slurmtune_trainer.train.batches import longest_first, micro_batches

Result = TypeVar("Result")


def in_batches(
    lengths: Sequence[int], token_budget: int, work: Callable[[list[int]], Result]
) -> Iterator[tuple[list[int], Result]]:
    """Each batch of indexes, with what `work` made of it."""
    waiting = micro_batches(longest_first(lengths), lengths, token_budget)
    while waiting:
        batch = waiting.pop()
        try:
            yield batch, work(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            waiting += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
