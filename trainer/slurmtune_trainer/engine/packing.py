"""Sequence packing: requests lie end to end with no padding, and a prefix that neighbours share is there only once.

The requests ABCD and ABEF pack as ABCDEF, with the position ids 012323. F attends to A, B, E and itself.
A prefix that all requests share can also be hoisted: computed once, ahead of all micro-batches, and left out of each.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

IntArray = NDArray[numpy.int64]
NO_TOKENS: IntArray = numpy.zeros(0, numpy.int64)
_MIN_SHARED_TOKENS = 8
_SHARED_TOKENS_COSTING_ONE_NEW = 10  # in memory: a shared token needs only a copy of its keys and values
_PREFIX_PASS_COST = 1 / 8  # of a micro-batch, which is about what one more pass through the layers costs


class ForwardRequest(NamedTuple):
    """Input ids, and the positions among them, in order, at which logits are wanted."""

    tokens: IntArray
    logit_positions: IntArray


Groups = Sequence[Sequence[ForwardRequest]]  # a group, such as a DPO pair, is never split over micro-batches


class Pack(NamedTuple):
    """One packed micro-batch. A layer's keys and values are those of the hoisted prefix, then those of `tokens`."""

    tokens: IntArray
    positions: IntArray
    kv_indices: list[IntArray]
    """For each request, the indices of the keys and values that it attends to: its shared tokens, then its new ones."""
    query_lengths: list[int]
    """For each request, how many new tokens it added to `tokens`."""
    logit_indices: IntArray
    """The index in `tokens` of each logit position of each request."""
    prefix_length: int


class Schedule(NamedTuple):
    prefix_tokens: IntArray
    """The tokens of the hoisted prefix. Empty if there is none."""
    batches: list[list[int]]
    """The micro-batches, as indexes of groups."""
    largest_splittable_tokens: int
    """The tokens of the largest micro-batch of several groups, which could be split if memory runs out. 0 if none."""


def pack(requests: Sequence[ForwardRequest], prefix_length: int = 0, *, share: bool) -> Pack:
    """`prefix_length` is that of the hoisted prefix. With `share`, a request reuses the start of the one before it."""
    tokens, positions, kv_indices, logits = [], [], [], []
    path = numpy.arange(end := prefix_length)
    for request, shared in zip(requests, _shared_lengths(requests, prefix_length, share=share), strict=True):
        tokens.append(new := request.tokens[shared:])
        positions.append(shared + numpy.arange(len(new)))
        kv_indices.append(path := numpy.concatenate([path[:shared], numpy.arange(end, end + len(new))]))
        logits.append(path[request.logit_positions] - prefix_length)
        end += len(new)
    join = numpy.concatenate
    return Pack(join(tokens), join(positions), kv_indices, list(map(len, tokens)), join(logits), prefix_length)


def common_prefix_length(requests: Sequence[ForwardRequest]) -> int:
    """How many leading tokens all requests share, short of the first position at which any wants logits."""
    matching = [_matching_length(one, other) for one, other in pairwise(requests)]
    first_logits = [int(request.logit_positions.min(initial=len(request.tokens) - 1)) for request in requests]
    return min(matching + first_logits, default=0)


def packed_size(requests: Sequence[ForwardRequest], prefix_length: int = 0, *, share: bool) -> int:
    """The memory that a pack of these requests takes, in tokens."""
    return sum(_token_costs(requests, prefix_length, share=share))


def schedule(groups: Groups, budget: int, *, share: bool, may_hoist_prefix: bool) -> Schedule:
    """Splits groups into micro-batches of `budget` tokens, and hoists their common prefix if that repays its pass."""
    # Sorted by their tokens, groups that share a prefix are neighbours.
    order = sorted(range(len(groups)), key=lambda index: groups[index][0].tokens.tobytes())
    requests = [request for index in order for request in groups[index]]
    unhoisted = _fill_greedily(groups, order, budget, NO_TOKENS, share=share)
    length = common_prefix_length(requests) if share and may_hoist_prefix else 0
    if length < _MIN_SHARED_TOKENS or length * (len(unhoisted.batches) - 1) <= _PREFIX_PASS_COST * budget:
        return unhoisted
    return _fill_greedily(groups, order, max(budget - length, budget // 4), requests[0].tokens[:length], share=share)


def _fill_greedily(groups: Groups, order: list[int], budget: int, prefix: IntArray, *, share: bool) -> Schedule:
    batches: list[list[int]] = []
    used = largest = 0
    for index in order:
        # What a group costs depends on what it shares with the micro-batch's last request.
        requests = [groups[batches[-1][-1]][-1], *groups[index]] if batches else []
        cost = sum(_token_costs(requests, len(prefix), share=share)[1:]) if requests else 0
        if batches and used + cost <= budget:
            batches[-1].append(index)
            used += cost
            largest = max(largest, len(prefix) + used)
        else:
            batches.append([index])
            used = packed_size(groups[index], len(prefix), share=share)
    return Schedule(prefix, batches, largest)


def _token_costs(requests: Sequence[ForwardRequest], prefix_length: int, *, share: bool) -> list[int]:
    lengths = zip(requests, _shared_lengths(requests, prefix_length, share=share), strict=True)
    return [len(request.tokens) - shared + shared // _SHARED_TOKENS_COSTING_ONE_NEW for request, shared in lengths]


def _shared_lengths(requests: Sequence[ForwardRequest], prefix_length: int, *, share: bool) -> list[int]:
    """How many leading tokens each request reuses: the first from the hoisted prefix, the rest from the one before."""
    matching = (_matching_length(one, other) if share else 0 for one, other in pairwise(requests))
    return [prefix_length, *(length if length >= _MIN_SHARED_TOKENS else 0 for length in matching)]


def _matching_length(one: ForwardRequest, other: ForwardRequest) -> int:
    length = min(len(one.tokens), len(other.tokens))
    differences = numpy.flatnonzero(one.tokens[:length] != other.tokens[:length])
    return int(differences[0]) if len(differences) else length
