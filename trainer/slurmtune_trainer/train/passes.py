"""Runs the model over this rank's share of some pieces, in micro-batches that fit its memory."""

import gc
import logging
from collections.abc import Callable, Iterator
from functools import partial

import torch
from peft import PeftModel

from slurmtune_trainer.data.store import Sequence
from slurmtune_trainer.fast.engine import Engine, Predict, ask_of
from slurmtune_trainer.models import has_bf16, reshard
from slurmtune_trainer.planning.memory import RECOMPUTED_SHARES, Layout
from slurmtune_trainer.train.batches import shares
from slurmtune_trainer.train.objectives import Piece
from slurmtune_trainer.train.ranks import Ranks

log = logging.getLogger(__name__)
Measure = Callable[[Predict, list[Piece]], torch.Tensor]
_FILLER = [Sequence([0, 0, 0], [False, True, True])]


class Passes:
    def __init__(self, engine: Engine, layout: Layout, ranks: Ranks, beat: Callable[[], None]) -> None:
        self.engine, self.model, self.ranks, self._beat = engine, engine.model, ranks, beat
        self.tokens_computed = 0
        """By this rank, in all its passes."""
        self._largest_divisible = 0
        self.adopt(layout)

    def adopt(self, layout: Layout) -> None:
        self.layout = layout
        self.engine.adopt(self.engine.savings, layout.recompute)

    def leaner(self) -> Layout | None:
        """What to try after the last pass ran out of memory."""
        if self._largest_divisible:
            return self.layout._replace(token_budget=min(self._largest_divisible, self.layout.token_budget) // 2)
        steps = RECOMPUTED_SHARES[-1:] if self.layout.sharded else RECOMPUTED_SHARES  # there each try is a new job
        return next((self.layout._replace(recompute=share) for share in steps if share > self.layout.recompute), None)

    def over(self, pieces: list[Piece], measure: Measure, seed: int = 0) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Each micro-batch's indexes, and what was measured of those pieces. Gradients are whole only at the end."""
        engine, sharded = self.engine, self.layout.sharded
        groups = [list(map(ask_of, piece.sequences)) for piece in pieces]
        loads = engine.loads(groups)
        everyone = shares(loads, self.ranks.count)
        # FSDP gathers a layer for its backward pass only through the layer's output, which a stem's pass skips.
        # And where all weights are cast to bf16, a stem's graph would keep a second cast of them.
        casts_all = has_bf16(self.model.device) and not isinstance(self.model, PeftModel)
        schedule = partial(engine.schedule, budget=self.layout.token_budget, may_have_stem=not (sharded or casts_all))
        own = everyone[self.ranks.rank]
        stem_tokens, batches, self._largest_divisible = schedule([groups[index] for index in own])
        self.tokens_computed += sum(loads[index] for index in own)

        engine.refresh()
        stem = engine.stem(stem_tokens)
        for batch in ([own[place] for place in places] for places in batches):
            self._beat()
            torch.manual_seed(hash((seed, batch[0])))  # dropout then needs no saved state
            yield batch, measure(partial(engine.predict, stem=stem), [pieces[index] for index in batch])
        stem.backward()
        if sharded:
            # The others need this rank's shards for each of their passes. This one adds nothing to any sum.
            most = max(len(schedule([groups[index] for index in share]).batches) for share in everyone)
            for _ in range(most - len(batches)):
                yield [], engine.predict(_FILLER).losses[:0]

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
        reshard(self.model)  # with no backward pass, the head would stay gathered, and go stale
        self.ranks.sum_in_place(values)
        return values
