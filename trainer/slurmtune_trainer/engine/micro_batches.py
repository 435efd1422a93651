"""Splits a batch over ranks and, where rows are padded and not packed, into micro-batches."""

from collections.abc import Sequence

GPU_TOKEN_BUDGET, CPU_TOKEN_BUDGET = 8192, 768  # of a micro-batch; more would be no faster
LOGITS_AT_ONCE = 2**26  # tokens times vocabulary, in one chunk of the LM head


def split_over_ranks(lengths: Sequence[int], world_size: int) -> list[list[int]]:
    """Each rank's indexes, longest first. Each goes to the rank with the fewest tokens so far."""
    loads = [0] * world_size
    by_rank: list[list[int]] = [[] for _ in range(world_size)]
    for index in longest_first(lengths):
        lightest = loads.index(min(loads))
        loads[lightest] += lengths[index]
        by_rank[lightest].append(index)
    return by_rank


def longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])


def padded_micro_batches(indexes: Sequence[int], lengths: Sequence[int], token_budget: int) -> list[list[int]]:
    """Group indexes, given longest first, so that no micro-batch of several exceeds the budget once padded."""
    batches: list[list[int]] = []
    for index in indexes:
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= token_budget:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches
