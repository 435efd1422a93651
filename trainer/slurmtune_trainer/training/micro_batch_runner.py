"""Splits this rank's part of a batch into micro-batches that fit its memory, and runs the forward pass of each."""

import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from accelerate.utils.memory import clear_device_cache
from peft import PeftModel

from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine.attention import HoistedPrefix
from slurmtune_trainer.engine.engine import Engine, ForwardPass
from slurmtune_trainer.engine.micro_batches import split_over_ranks
from slurmtune_trainer.engine.packing import Schedule
from slurmtune_trainer.modeling.device import has_bf16
from slurmtune_trainer.modeling.loading import reshard
from slurmtune_trainer.planning.memory import CHECKPOINTED_SHARES, Layout
from slurmtune_trainer.tasks.base import LossFunction, Sample
from slurmtune_trainer.training.batch_scheduler import BatchScheduler
from slurmtune_trainer.training.distributed import ProcessGroup

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_DUMMY_BATCH = [TokenSequence([0, 0, 0], [False, True, True])]


class PassTooLargeError(Exception):
    """A sharded rank ran out of memory in a forward or backward pass, with micro-batches as large as `layout` says."""

    def __init__(self, layout: Layout, cause: Exception) -> None:
        super().__init__(cause)
        self.layout, self.cause = layout, cause


class MicroBatchRunner:
    def __init__(self, engine: Engine, layout: Layout, group: ProcessGroup, heartbeat: Callable[[], None]) -> None:
        self.engine, self.model, self.group, self._heartbeat = engine, engine.model, group, heartbeat
        self.forward_pass: ForwardPass = engine
        self.tokens_computed = 0
        """By this rank, over the whole job."""
        self._largest_splittable_tokens = layout.token_budget  # of the last `split`: see Schedule
        self.set_layout(layout)

    def set_layout(self, layout: Layout) -> None:
        self.layout = layout
        self.engine.configure(self.engine.optimizations, layout.checkpointed_share, selective=layout.selective)

    def split(self, samples: list[Sample]) -> list[Schedule]:
        """This rank's micro-batches, as indexes of `samples`. Each schedule hoists a prefix of its own, or none."""
        is_sharded = self.layout.mesh.is_sharded
        # No hoisting under FSDP, which gathers a layer for backward only through its output, and the prefix's backward
        # skips that. Nor for full tuning in bf16, as the prefix's graph would keep a second bf16 copy of the model.
        may_hoist = not (is_sharded or (has_bf16(self.model.device) and not isinstance(self.model, PeftModel)))
        scheduler = BatchScheduler(self.engine, samples, self.layout.token_budget, may_hoist_prefix=may_hoist)
        by_rank = split_over_ranks(scheduler.costs, self.group.world_size)
        mine = by_rank[self.group.rank]
        schedules = scheduler.schedules(mine)
        self._largest_splittable_tokens = max(schedule.largest_splittable_tokens for schedule in schedules)
        self.tokens_computed += sum(scheduler.costs[index] for index in mine)
        if is_sharded:  # each pass needs every rank's shards, so a rank with fewer micro-batches adds empty ones
            most = max(_count_passes(scheduler.schedules(own)) for own in by_rank)
            schedules[-1].batches.extend([[]] * (most - _count_passes(schedules)))
        return schedules

    def passes(self, samples: list[Sample]) -> int:
        """How many micro-batches this rank makes of them."""
        tokens_computed, count = self.tokens_computed, _count_passes(self.split(samples))
        self.tokens_computed = tokens_computed
        return count

    def micro_batches(self, samples: list[Sample]) -> Iterator[tuple[list[int], HoistedPrefix]]:
        """This rank's, each with its prefix, such as a system prompt. Take each backward before asking for the next."""
        for prefix_tokens, batches, _ in self.split(samples):
            prefix = self.forward_pass.prefill_prefix(prefix_tokens)
            yield from ((indexes, prefix) for indexes in batches)
            prefix.backward()  # the micro-batches left their gradients, if any, at the prefix's keys and values

    def forward(self, samples: list[Sample], prefix: HoistedPrefix, loss_function: LossFunction) -> torch.Tensor:
        """One loss for each sample of a micro-batch."""
        self._heartbeat()
        if not samples:  # an empty micro-batch still has to join in FSDP's collectives
            return self.forward_pass.forward(_DUMMY_BATCH).logprobs[:0]
        sequences = [sequence for sample in samples for sequence in sample.sequences]
        return loss_function(self.forward_pass.forward(sequences, prefix), samples)

    @torch.no_grad()
    def evaluate(self, samples: list[Sample], loss_function: LossFunction) -> torch.Tensor:
        """One loss for each sample of a whole batch, on every rank, with no gradients and no dropout."""
        losses = torch.zeros(len(samples), device=self.model.device)

        def compute_losses() -> None:
            for indexes, prefix in self.micro_batches(samples):
                losses[indexes] = self.forward([samples[index] for index in indexes], prefix, loss_function)

        was_training = self.model.training
        self.model.eval()
        self.retry_on_oom(compute_losses)
        self.model.train(was_training)
        reshard(self.model)  # with no backward pass, FSDP would leave the LM head gathered, and it would go stale
        self.group.all_reduce(losses)
        return losses

    def retry_on_oom(self, work: Callable[[], Result]) -> Result:
        """Retries with a layout that needs less memory. Not under FSDP, where the other ranks take part in `work`."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError as error:
                if self.layout.mesh.is_sharded:
                    raise PassTooLargeError(
                        self.layout._replace(token_budget=self._splittable_tokens), error
                    ) from error
                if not (leaner := self._leaner_layout()):
                    raise
            log.warning("Out of GPU memory: going on with %s", leaner)
            self.set_layout(leaner)
            clear_device_cache(garbage_collection=True)

    @property
    def _splittable_tokens(self) -> int:
        return min(self._largest_splittable_tokens, self.layout.token_budget)

    def _leaner_layout(self) -> Layout | None:
        """Halve the micro-batch, or at one sample use more gradient checkpointing."""
        layout = self.layout
        if self._splittable_tokens:
            return layout._replace(token_budget=self._splittable_tokens // 2)
        if more := [share for share in CHECKPOINTED_SHARES if share > layout.checkpointed_share]:
            return layout._replace(checkpointed_share=more[0])
        return layout._replace(selective=False) if layout.selective else None


def _count_passes(schedules: list[Schedule]) -> int:
    return sum(len(schedule.batches) for schedule in schedules)
