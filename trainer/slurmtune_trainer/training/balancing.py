"""A mixture's router balancing loss, as Transformers defines it and TRL adds it, but over the global batch.

It is the sum over experts of an expert's load, which has no gradient, times its mean routing probability. TRL takes
both from one micro-batch, so its result depends on the GPU count. Here the load is counted first, on all ranks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch import Tensor

from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine.attention import HoistedPrefix
from slurmtune_trainer.engine.engine import TokenScores
from slurmtune_trainer.modeling.device import to_device
from slurmtune_trainer.modeling.loading import setting, unwrap
from slurmtune_trainer.tasks.base import LossFunction, Sample
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner

COUNTED_SAMPLES = 32  # counting costs a forward pass, and these many give the load of a larger batch well enough


class BalancingLoss:
    def __init__(self, runner: MicroBatchRunner, coefficient: float) -> None:
        self._runner, self._coefficient = runner, coefficient
        self._top_k = setting(runner.model.config, "num_experts_per_tok")
        self._router_logits: list[Tensor] = []
        self._counts: Tensor | None = None
        self._batch_tokens = 0

    def begin_step(self, samples: list[Sample]) -> None:
        """Counts how many tokens each expert gets, unless the step's own forward pass can."""
        runner, self._counts = self._runner, None
        self._batch_tokens = sum(len(sequence.tokens) for sample in samples for sequence in sample.sequences)
        # Only sharded ranks are in lockstep, and so can sum their counts between forward and backward.
        if runner.layout.mesh.is_sharded and len(samples) <= COUNTED_SAMPLES and runner.passes(samples) == 1:
            return
        by_micro_batch: dict[int, Tensor] = {}

        def count(_: TokenScores, batch: list[Sample]) -> Tensor:
            for sample in batch:  # they are counted again after running out of memory
                by_micro_batch.pop(id(sample), None)
            by_micro_batch[id(batch[0])] = self._count(self._probabilities(batch))
            return torch.zeros(len(batch), device=runner.model.device)

        with self._recording():
            runner.evaluate(list(map(_with_last_token, samples[:COUNTED_SAMPLES])), count)
        self._counts = self._summed_over_ranks(list(by_micro_batch.values()))

    def forward(self, samples: list[Sample], prefix: HoistedPrefix, task_loss: LossFunction) -> tuple[Tensor, Tensor]:
        """A micro-batch's task losses, and its part of the batch's balancing loss."""
        whole = list(map(_with_last_token, samples))
        with self._recording():
            losses = self._runner.forward(whole, prefix, lambda scores, _: task_loss(_without_last(scores), samples))
        probabilities = self._probabilities(whole) if samples else None
        self._router_logits = []
        if self._counts is None:
            self._counts = self._summed_over_ranks([] if probabilities is None else [self._count(probabilities)])
        if probabilities is None:
            return losses, losses.new_zeros(())
        load = self._counts * self._top_k / self._counts.sum()
        mean_probability = probabilities.sum(1).mean(0) / self._batch_tokens
        return losses, self._coefficient * len(load) * (load * mean_probability).sum()

    @contextmanager
    def _recording(self) -> Iterator[None]:
        def ask(_: object, arguments: Any, options: dict[str, Any]) -> Any:
            return arguments, options | {"output_router_logits": True}

        def keep(_: object, __: object, output: Any) -> None:
            self._router_logits = list(output.router_logits)

        decoder = unwrap(self._runner.model).get_decoder()
        with decoder.register_forward_pre_hook(ask, with_kwargs=True), decoder.register_forward_hook(keep):
            yield

    def _probabilities(self, samples: list[Sample]) -> Tensor:
        """Of the last forward pass, as (layers, tokens, experts), without padding."""
        lengths = numpy.array([len(sequence.tokens) - 1 for sample in samples for sequence in sample.sequences])
        logits = torch.stack([layer.flatten(0, -2) for layer in self._router_logits])
        if "packing" not in self._runner.engine.optimizations:
            real = numpy.flatnonzero(numpy.arange(lengths.max()) < lengths[:, None])
            logits = logits.index_select(1, to_device(real, logits.device))
        assert logits.shape[1] == lengths.sum(), "every token has to pass every router once"
        return logits.softmax(-1, dtype=torch.float32)

    def _count(self, probabilities: Tensor) -> Tensor:
        chosen = probabilities.detach().topk(self._top_k).indices.flatten()
        return chosen.new_zeros(probabilities.shape[-1]).scatter_add_(0, chosen, torch.ones_like(chosen))

    def _summed_over_ranks(self, counts: list[Tensor]) -> Tensor:
        experts = setting(self._runner.model.config, "num_local_experts", "num_experts", "n_routed_experts")
        total = sum(counts, torch.zeros(experts, dtype=torch.int64, device=self._runner.model.device))
        self._runner.group.all_reduce(total)
        return total


def _with_last_token(sample: Sample) -> Sample:
    """The engine stops before the last answer token, which a router must see too. So one more is made up."""
    sequences = [TokenSequence([*one.tokens, 0], [*one.trained, True]) for one in sample.sequences]
    return replace(sample, sequences=sequences)


def _without_last(scores: TokenScores) -> TokenScores:
    logprobs, is_argmax = (torch.cat([part[:-1] for part in values.split(scores.lengths)]) for values in scores[:2])
    return TokenScores(logprobs, is_argmax, [length - 1 for length in scores.lengths])
