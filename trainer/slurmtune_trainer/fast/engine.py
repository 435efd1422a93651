"""A model with the savings that fit it. Every loss and score comes from here; with no savings, by the plain path."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from slurmtune_api.results import Saving
from slurmtune_trainer.data.store import Sequence
from slurmtune_trainer.fast import head, last_layer, layers, lora, packs, products
from slurmtune_trainer.fast.attention import SIGHT, Keep, PackSight, Runs, by_sight
from slurmtune_trainer.fast.packs import Ask, Ints, Schedule
from slurmtune_trainer.fast.stem import Stem
from slurmtune_trainer.models import LanguageModel, autocast, sent
from slurmtune_trainer.planning.memory import LOGITS_AT_ONCE
from slurmtune_trainer.train.batches import longest_first, micro_batches


class Predictions(NamedTuple):
    """For each sequence, a sum over its answer tokens."""

    losses: Tensor
    hits: Tensor


Predict = Callable[[list[Sequence]], Predictions]


def ask_of(sequence: Sequence) -> Ask:
    at = numpy.flatnonzero(sequence.trained[1:])
    return Ask(numpy.array(sequence.tokens[: at.max(initial=0) + 1]), at)


class Engine:
    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.chunk_rows = max(LOGITS_AT_ONCE // model.config.get_text_config().vocab_size, 1)
        self._patches = ExitStack()
        self.adopt([])

    def adopt(self, savings: Collection[Saving], recompute: float = 0) -> None:
        """In place of the earlier ones. With none, the model is as it was loaded."""
        self._patches.close()
        self.savings, model, enter = list(savings), self.model, self._patches.enter_context
        self.refresh: Callable[[], None] = lambda: None
        """To call after the weights have changed."""
        self._judge: head.Judge = head.judged
        if "packing" in savings:
            enter(by_sight(model))
        if "oneDnn" in savings:
            enter(products.by_onednn(model))
        if "fusedLora" in savings:
            enter(lora.fused(model))
        if "foldedLora" in savings:
            linear = products.linear if "oneDnn" in savings else torch.nn.functional.linear
            self.refresh = enter(lora.folded(model, linear))
        if "lastLayer" in savings:
            enter(last_layer.at_picks_only(model))
        if "compiledLayers" in savings:
            enter(layers.compiled(model))
            self._judge = layers.compiled_for_training(head.judged)
        enter(layers.recomputed(model, recompute))

    def close(self) -> None:
        self.adopt([])

    def loads(self, groups: list[list[Ask]]) -> list[int]:
        """The work that each group of a step brings, in tokens."""
        if "packing" not in self.savings:
            return [len(group) * max(len(ask.tokens) for ask in group) for group in groups]
        share = "sharedPrefix" in self.savings
        common = packs.common_start([ask for group in groups for ask in group]) if share else 0
        return [packs.room(group, common, share=share) for group in groups]

    def schedule(self, groups: list[list[Ask]], budget: int, *, may_have_stem: bool = True) -> Schedule:
        if "packing" in self.savings:
            return packs.schedule(groups, budget, share="sharedPrefix" in self.savings, may_have_stem=may_have_stem)
        loads = self.loads(groups)
        batches = micro_batches(longest_first(loads), loads, budget)
        largest = max((len(batch) * loads[batch[0]] for batch in batches if len(batch) > 1), default=0)
        return Schedule(numpy.zeros(0, numpy.int64), batches, largest)

    def stem(self, tokens: Ints) -> Stem:
        stem = Stem(len(tokens))
        if stem.length:
            self.logits([Ask(tokens, numpy.array([stem.length - 1]))], keep=stem.keep)
        return stem

    def predict(self, sequences: list[Sequence], stem: Stem | None = None) -> Predictions:
        counts = [sum(sequence.trained[1:]) for sequence in sequences]
        sums = torch.stack([part.sum(0) for part in self.judged(sequences, stem).split(counts)])
        return Predictions(sums[:, 0], sums[:, 1].detach())

    def judged(self, sequences: list[Sequence], stem: Stem | None = None) -> Tensor:
        """For each answer token, its loss and whether it was the likeliest."""
        asks = list(map(ask_of, sequences))
        wanted = [numpy.array(sequence.tokens)[ask.at + 1] for sequence, ask in zip(sequences, asks, strict=True)]
        targets = sent(numpy.concatenate(wanted), self.model.device)
        if "chunkedLoss" not in self.savings or len(targets) <= self.chunk_rows:
            return self._judge(self.logits(asks, stem), targets)
        with head.in_chunks(self.model, targets, self.chunk_rows, self._judge) as found:
            self.logits(asks, stem)
        return found[0]

    def logits(self, asks: list[Ask], stem: Stem | None = None, keep: Keep | None = None) -> Tensor:
        """At the positions that are asked for. The head sees no others."""
        inputs, picks = self._packed(asks, stem or Stem(), keep) if "packing" in self.savings else self._padded(asks)

        def pick(_: torch.nn.Module, hidden: tuple[Tensor, ...]) -> Tensor:
            return hidden[0].flatten(0, 1).index_select(0, sent(picks, hidden[0].device)).unsqueeze(0)

        with self.model.get_output_embeddings().register_forward_pre_hook(pick), autocast(self.model.device):
            found: Tensor = self.model(**inputs, use_cache=False).logits
        return found.squeeze(0)

    def pack(self, asks: list[Ask], stem: Stem) -> packs.Pack:
        return packs.pack(asks, stem.length, share="sharedPrefix" in self.savings)

    def _packed(self, asks: list[Ask], stem: Stem, keep: Keep | None) -> tuple[dict[str, Any], Ints]:
        pack, device = self.pack(asks, stem), self.model.device
        sight = PackSight(pack, Runs(pack, pack.own, device), stem.leaves, keep, "flashAttention" in self.savings)
        tokens, positions = (sent(values[None], device) for values in (pack.tokens, pack.positions))
        return {"input_ids": tokens, "position_ids": positions, SIGHT: sight}, pack.picks

    def _padded(self, asks: list[Ask]) -> tuple[dict[str, Any], Ints]:
        """Padding is on the right, where causal attention never looks, so no mask is needed."""
        width = max(len(ask.tokens) for ask in asks)
        tokens = numpy.stack([numpy.pad(ask.tokens, (0, width - len(ask.tokens))) for ask in asks])
        picks = numpy.concatenate([row * width + ask.at for row, ask in enumerate(asks)])
        return {"input_ids": sent(tokens, self.model.device)}, picks
