"""Runs the model over this rank's share of some pieces, in micro-batches that fit its memory."""

import gc
import logging
from collections.abc import Callable, Iterator

import torch
from torch.distributed.fsdp import FSDPModule

from slurmtune_trainer.data.store import Sequence
from slurmtune_trainer.models import LanguageModel
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.train.batches import micro_batches, shares
from slurmtune_trainer.train.loss import predict
from slurmtune_trainer.train.objectives import Piece
from slurmtune_trainer.train.ranks import Ranks

log = logging.getLogger(__name__)
Measure = Callable[[LanguageModel, list[Piece]], torch.Tensor]
_FILLER = [Sequence([0, 0, 0], [False, True, True])]


class Passes:
    def __init__(self, model: LanguageModel, layout: Layout, ranks: Ranks, beat: Callable[[], None]) -> None:
        self.model, self.ranks, self._beat = model, ranks, beat
        self._largest_divisible = 0
        self.adopt(layout)

    def adopt(self, layout: Layout) -> None:
        self.layout = layout
        if layout.recompute and not self.model.is_activation_checkpointing:
            self.model.activation_checkpointing_enable({"use_reentrant": False})

    def leaner(self) -> Layout | None:
        """What to try after the last pass ran out of memory."""
        if self._largest_divisible:
            return self.layout._replace(token_budget=self._largest_divisible // 2)
        return None if self.layout.recompute else self.layout._replace(recompute=True)

    def over(self, pieces: list[Piece], measure: Measure, seed: int = 0) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Each micro-batch's indexes, and what was measured of those pieces."""
        lengths = [piece.padded_tokens for piece in pieces]
        everyone = [
            micro_batches(share, lengths, self.layout.token_budget) for share in shares(lengths, self.ranks.count)
        ]
        own = everyone[self.ranks.rank]
        self._largest_divisible = max((len(batch) * lengths[batch[0]] for batch in own if len(batch) > 1), default=0)
        for batch in own:
            self._beat()
            torch.manual_seed(hash((seed, batch[0])))  # dropout then needs no saved state
            yield batch, measure(self.model, [pieces[index] for index in batch])
        if self.layout.sharded:
            # The others need this rank's shards for each of their passes. This one adds nothing to any sum.
            for _ in range(max(map(len, everyone)) - len(own)):
                yield [], predict(self.model, _FILLER).losses[:0]

    def retrying(self, work: Callable[[], None]) -> None:
        """With whole copies no other rank is involved, so this one can try again, and the job keeps its GPUs."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.layout.sharded or not (leaner := self.leaner()):
                    raise
            log.warning("Out of GPU memory: going on with %s", leaner)
            self.adopt(leaner)
            gc.collect()
            torch.cuda.empty_cache()

    @torch.no_grad()
    def measured(self, pieces: list[Piece], measure: Measure) -> torch.Tensor:
        """A value for each piece, on every rank, with nothing learned."""
        values = torch.zeros(len(pieces), device=self.model.device)

        def fill() -> None:
            for batch, found in self.over(pieces, measure):
                values[batch] = found

        was_training = self.model.training
        self.model.eval()
        self.retrying(fill)
        self.model.train(was_training)
        for part in self.model.modules():
            if isinstance(part, FSDPModule):
                part.reshard()  # with no backward pass, the head would stay gathered, and go stale
        self.ranks.sum_in_place(values)
        return values
