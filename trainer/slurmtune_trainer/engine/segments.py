"""A pack as a tree of segments, for layers that carry a state from token to token.

The requests ABCD and ABEF pack as ABCDEF, whose segments are AB, CD and EF. Both CD and EF start from AB's final state.
"""

import numpy

from slurmtune_trainer.engine.packing import IntArray, Pack

ROOT = -1  # the parent of a segment that follows the hoisted prefix, or nothing


class Segments:
    def __init__(self, pack: Pack) -> None:
        paths = [path - pack.prefix_length for path in pack.kv_indices]
        # The token before each token. A negative index counts back from the end of the hoisted prefix.
        self._previous = numpy.arange(len(pack.tokens)) - 1
        for path, new in zip(paths, pack.query_lengths, strict=True):
            if new:
                self._previous[path[-new]] = path[-new - 1] if len(path) > new else -1
        self.request_ends = numpy.array([path[-1] for path in paths])
        """Each request's last token."""
        jumps = self._previous[self._previous != numpy.arange(len(pack.tokens)) - 1]
        ends = numpy.union1d(self.request_ends, jumps[jumps >= 0])
        self.lengths: list[int] = numpy.diff(ends, prepend=-1).tolist()
        self.predecessors: IntArray = self._previous[ends + 1 - self.lengths]
        """The token before each segment."""
        parents = numpy.where(self.predecessors < 0, ROOT, numpy.searchsorted(ends, self.predecessors))
        self.parents: list[int] = parents.tolist()
        self.last_of_requests: list[int] = numpy.searchsorted(ends, self.request_ends).tolist()

    def windows(self, last_tokens: IntArray, width: int) -> IntArray:
        """For each of these tokens, the `width` tokens of its request that end with it."""
        columns = [last_tokens]
        while len(columns) < width:
            columns.append(numpy.where(columns[-1] < 0, columns[-1] - 1, self._previous[columns[-1].clip(0)]))
        return numpy.stack(columns[::-1], axis=1)

    def waves(self) -> list[list[int]]:
        """The fewest groups of segments such that a parent is in an earlier group. All leaves are in the last."""
        heights = [0] * len(self.parents)
        for segment, parent in reversed(list(enumerate(self.parents))):
            if parent != ROOT:
                heights[parent] = max(heights[parent], heights[segment] + 1)
        levels = range(max(heights), -1, -1)
        return [[segment for segment, height in enumerate(heights) if height == level] for level in levels]
