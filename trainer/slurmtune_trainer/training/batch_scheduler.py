"""Lays a batch's samples out in micro-batches, so that a group, such as the answers to one prompt, computes it once."""

from slurmtune_trainer.engine.engine import Engine, forward_request
from slurmtune_trainer.engine.packing import ForwardRequest, Schedule, packed_size
from slurmtune_trainer.tasks.base import Sample


class BatchScheduler:
    def __init__(self, engine: Engine, samples: list[Sample], token_budget: int, *, may_hoist_prefix: bool) -> None:
        self._engine, self._budget, self._may_hoist = engine, token_budget, may_hoist_prefix
        self._shares_prefixes = "sharedPrefix" in engine.optimizations
        self._requests = [list(map(forward_request, sample.sequences)) for sample in samples]
        groups: dict[int, list[int]] = {}
        for index, sample in enumerate(samples):
            groups.setdefault(~index if sample.group is None else sample.group, []).append(index)
        # Sorted by their tokens, neighbours share the most.
        self._groups = [sorted(group, key=lambda i: self._requests[i][0].tokens.tobytes()) for group in groups.values()]
        self.costs = engine.token_costs(list(map(self._requests_of, self._groups)))
        """The tokens of each group. A sample that has none is a group by itself."""

    def schedules(self, groups: list[int]) -> list[Schedule]:
        """One for all these groups, or, where that computes less, one more for each that overflows a micro-batch."""
        together = [self._schedule(groups)]
        overflowing = [group for group in groups if len(self._groups[group]) > 1 and self.costs[group] > self._budget]
        if not (overflowing and self._may_hoist and self._shares_prefixes):
            return together
        rest = [group for group in groups if group not in overflowing]
        apart = [self._schedule(some) for some in [*([group] for group in overflowing), rest] if some]
        return min(together, apart, key=lambda schedules: sum(map(self._tokens, schedules)))

    def _schedule(self, groups: list[int]) -> Schedule:
        members, budget = self._groups, self._budget
        fitting = {group for group in groups if len(members[group]) > 1 and self.costs[group] <= budget}
        whole = fitting if self._shares_prefixes else set()
        parts = [
            part for group in groups for part in ([members[group]] if group in whole else [[i] for i in members[group]])
        ]
        requests = list(map(self._requests_of, parts))
        prefix, batches, largest = self._engine.schedule(requests, budget, may_hoist_prefix=self._may_hoist)
        indexes = [[index for part in batch for index in parts[part]] for batch in batches]
        return Schedule(prefix, indexes, max([largest, *(self.costs[group] for group in whole)]))

    def _tokens(self, schedule: Schedule) -> int:
        hoisted = len(schedule.prefix_tokens)
        return hoisted + sum(packed_size(self._requests_of(batch), hoisted, share=True) for batch in schedule.batches)

    def _requests_of(self, indexes: list[int]) -> list[ForwardRequest]:
        return [request for index in indexes for request in self._requests[index]]
