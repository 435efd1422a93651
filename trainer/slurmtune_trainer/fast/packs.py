"""Lays rows end to end with no padding, each without the start that it has in common with the row before it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

Ints = NDArray[numpy.int64]
_LEAST_SHARED = 8
_SHARED_PER_OWN_TOKEN = 10  # a shared token takes room only for a copy of its keys and values
_STEM_REPAYS = 1 / 8  # of a micro-batch, which is about what one more pass through the layers costs


class Ask(NamedTuple):
    """Tokens to read, and the positions among them, in order, at which the next token is to be predicted."""

    tokens: Ints
    at: Ints


class Pack(NamedTuple):
    """Places count through the stem's tokens first, and then through the pack's."""

    tokens: Ints
    positions: Ints
    paths: list[Ints]
    """For each ask, the places of its tokens."""
    own: list[int]
    """For each ask, how many tokens at the end of its path it added to the pack."""
    picks: Ints
    """For each position that is asked for, its index in `tokens`."""
    stem_length: int


class Schedule(NamedTuple):
    stem: Ints
    """What all rows start with, if that is to be computed once for all micro-batches."""
    batches: list[list[int]]
    largest_divisible: int
    """The most tokens in memory during a micro-batch that could be split."""


def pack(asks: Sequence[Ask], stem_length: int = 0, *, share: bool) -> Pack:
    paths: list[Ints] = []
    path = numpy.arange(end := stem_length)
    borrowed = _borrowed(asks, stem_length, share=share)
    own = [len(ask.tokens) - shared for ask, shared in zip(asks, borrowed, strict=True)]
    for shared, count in zip(borrowed, own, strict=True):
        paths.append(path := numpy.concatenate([path[:shared], numpy.arange(end, end + count)]))
        end += count
    return Pack(
        tokens=numpy.concatenate([ask.tokens[shared:] for ask, shared in zip(asks, borrowed, strict=True)]),
        positions=numpy.concatenate([shared + numpy.arange(n) for shared, n in zip(borrowed, own, strict=True)]),
        paths=paths,
        own=own,
        picks=numpy.concatenate([path[ask.at] for path, ask in zip(paths, asks, strict=True)]) - stem_length,
        stem_length=stem_length,
    )


def common_start(asks: Sequence[Ask]) -> int:
    """How many tokens all have in common, before the first at which any is asked for a prediction."""
    in_common = [_in_common(one, other) for one, other in pairwise(asks)]
    return min([*in_common, *(int(ask.at.min(initial=len(ask.tokens) - 1)) for ask in asks)], default=0)


def room(asks: Sequence[Ask], stem_length: int = 0, *, share: bool) -> int:
    """The memory that a pack of these takes, in tokens."""
    return sum(_rooms(asks, _borrowed(asks, stem_length, share=share)))


def schedule(groups: Sequence[Sequence[Ask]], budget: int, *, share: bool, may_have_stem: bool) -> Schedule:
    """Micro-batches of whole groups. Sorted by their tokens, those with a common start are next to each other."""
    order = sorted(range(len(groups)), key=lambda index: groups[index][0].tokens.tobytes())
    asks = [ask for index in order for ask in groups[index]]
    without = _fill(groups, order, budget, _no_tokens(), share=share)
    length = common_start(asks) if share and may_have_stem else 0
    if length < _LEAST_SHARED or length * (len(without.batches) - 1) <= _STEM_REPAYS * budget:
        return without
    return _fill(groups, order, max(budget - length, budget // 4), asks[0].tokens[:length], share=share)


def _fill(groups: Sequence[Sequence[Ask]], order: list[int], budget: int, stem: Ints, *, share: bool) -> Schedule:
    batches: list[list[int]] = []
    taken = largest = 0
    for index in order:
        asks = [groups[batches[-1][-1]][-1], *groups[index]] if batches else []
        more = sum(_rooms(asks, _borrowed(asks, len(stem), share=share))[1:]) if asks else 0
        if batches and taken + more <= budget:
            batches[-1].append(index)
            taken += more
            largest = max(largest, len(stem) + taken)
        else:
            batches.append([index])
            taken = room(groups[index], len(stem), share=share)
    return Schedule(stem, batches, largest)


def _rooms(asks: Sequence[Ask], borrowed: list[int]) -> list[int]:
    return [len(ask.tokens) - n + n // _SHARED_PER_OWN_TOKEN for ask, n in zip(asks, borrowed, strict=True)]


def _borrowed(asks: Sequence[Ask], stem_length: int, *, share: bool) -> list[int]:
    in_common = (_in_common(one, other) if share else 0 for one, other in pairwise(asks))
    return [stem_length, *(count if count >= _LEAST_SHARED else 0 for count in in_common)]


def _in_common(one: Ask, other: Ask) -> int:
    length = min(len(one.tokens), len(other.tokens))
    differences = numpy.flatnonzero(one.tokens[:length] != other.tokens[:length])
    return int(differences[0]) if len(differences) else length


def _no_tokens() -> Ints:
    return numpy.zeros(0, numpy.int64)
