"""The forward pass: from sequences to the log-probability of each of their answer tokens. It knows no loss.

With no optimizations it is the plain path, a padded batch through the model as Transformers loaded it.
"""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import numpy
import torch
from torch import Tensor

from slurmtune_api.results import Optimization
from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine import (
    attention,
    chunked_loss,
    flash,
    fused_lora,
    last_layer,
    linear_attention,
    onednn,
    packing,
    patches,
)
from slurmtune_trainer.engine.attention import (
    ATTENTION_METADATA,
    HoistedPrefix,
    KvCallback,
    PackMetadata,
    VarlenIndices,
)
from slurmtune_trainer.engine.micro_batches import LOGITS_AT_ONCE, longest_first, padded_micro_batches
from slurmtune_trainer.engine.packing import ForwardRequest, IntArray, Schedule
from slurmtune_trainer.engine.recurrence import PackRecurrence, StateCallback
from slurmtune_trainer.modeling import experts
from slurmtune_trainer.modeling.device import autocast, to_device
from slurmtune_trainer.modeling.loading import LanguageModel


class TokenScores(NamedTuple):
    """One entry for each answer token, with the sequences end to end."""

    logprobs: Tensor
    is_argmax: Tensor
    lengths: list[int]
    """How many entries each sequence has."""

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        return torch.stack([part.sum() for part in values.split(self.lengths)])

    @property
    def sequence_logprobs(self) -> Tensor:
        return self.sum_by_sequence(self.logprobs)


class ForwardPass(Protocol):
    """What scores a micro-batch: the engine, or a task's own pass through it."""

    def prefill_prefix(self, tokens: IntArray) -> HoistedPrefix: ...

    def forward(self, sequences: list[TokenSequence], prefix: HoistedPrefix | None = None) -> TokenScores: ...


def forward_request(sequence: TokenSequence) -> ForwardRequest:
    """The logits at one position predict the next token, and nothing past the last answer token is needed."""
    positions = numpy.flatnonzero(sequence.trained[1:])
    return ForwardRequest(numpy.array(sequence.tokens[: positions.max(initial=0) + 1]), positions)


class Engine:
    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.chunk_tokens = max(LOGITS_AT_ONCE // model.config.get_text_config().vocab_size, 1)
        self.mixers = linear_attention.mixers_of(model)
        self.temperature = 1.0
        """`forward` divides the logits by it."""
        self._patches = ExitStack()
        self.configure([])

    def configure(
        self, optimizations: Collection[Optimization], checkpointed_share: float = 0, *, selective: bool = False
    ) -> None:
        """Patches the model for these optimizations, and gradient checkpointing, in place of earlier patches."""
        self._patches.close()
        self.optimizations, model, enter = list(optimizations), self.model, self._patches.enter_context
        self._scorer: chunked_loss.Scorer = chunked_loss.score_tokens
        enter(linear_attention.routed(self.mixers))
        if "packing" in optimizations:
            enter(attention.custom_attention(model))
        if "latestFlashAttention" in optimizations:
            enter(flash.latest_version(model.device))
        if "groupedExperts" in optimizations:
            enter(experts.grouped(model))
        if "oneDnn" in optimizations:
            enter(onednn.onednn_linear(model))
        if "fusedLora" in optimizations:
            enter(fused_lora.fused(model))
        if "lastLayer" in optimizations:
            enter(last_layer.only_at_logit_indices(model))
        if "compiledLayers" in optimizations:
            enter(patches.compiled(model))
            self._scorer = patches.compiled_for_training(chunked_loss.score_tokens)
        enter(patches.activation_checkpointing(model, checkpointed_share, selective=selective))

    def close(self) -> None:
        self.configure([])
        self._patches.close()

    def token_costs(self, groups: list[list[ForwardRequest]]) -> list[int]:
        """How many tokens each group adds to a step. A group's requests must share a micro-batch."""
        if "packing" not in self.optimizations:
            return [len(group) * max(len(request.tokens) for request in group) for group in groups]
        share = "sharedPrefix" in self.optimizations
        common = packing.common_prefix_length([request for group in groups for request in group]) if share else 0
        return [packing.packed_size(group, common, share=share) for group in groups]

    def schedule(self, groups: list[list[ForwardRequest]], budget: int, *, may_hoist_prefix: bool = True) -> Schedule:
        """Splits the groups into micro-batches of at most `budget` tokens."""
        if "packing" in self.optimizations:
            share = "sharedPrefix" in self.optimizations
            return packing.schedule(groups, budget, share=share, may_hoist_prefix=may_hoist_prefix)
        costs = self.token_costs(groups)
        batches = padded_micro_batches(longest_first(costs), costs, budget)
        largest = max((len(batch) * costs[batch[0]] for batch in batches if len(batch) > 1), default=0)
        return Schedule(packing.NO_TOKENS, batches, largest)

    def prefill_prefix(self, tokens: IntArray) -> HoistedPrefix:
        """Computes the keys and values of a hoisted prefix once, for all micro-batches to attend to."""
        prefix = HoistedPrefix(len(tokens))
        if prefix.length:
            request = ForwardRequest(tokens, numpy.array([prefix.length - 1]))
            self.logits([request], kv_callback=prefix.store, state_callback=prefix.store)
        return prefix

    def forward(self, sequences: list[TokenSequence], prefix: HoistedPrefix | None = None) -> TokenScores:
        requests = list(map(forward_request, sequences))
        answers = [numpy.array(one.tokens[1:])[one.trained[1:]] for one in sequences]
        targets = to_device(numpy.concatenate(answers), self.model.device)
        if "chunkedLoss" not in self.optimizations or len(targets) <= self.chunk_tokens:
            scores = self._score(self.logits(requests, prefix), targets)
        else:
            with chunked_loss.chunked_head(self.model, targets, self.chunk_tokens, self._score) as outputs:
                self.logits(requests, prefix)  # for its effect: the patched LM head puts the scores in `outputs`
            scores = outputs[0]
        return TokenScores(scores[:, 0], scores[:, 1].detach(), list(map(len, answers)))

    def _score(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self._scorer(logits if self.temperature == 1 else logits.float() / self.temperature, targets)

    def logits(
        self,
        requests: list[ForwardRequest],
        prefix: HoistedPrefix | None = None,
        kv_callback: KvCallback | None = None,
        state_callback: StateCallback | None = None,
    ) -> Tensor:
        """Runs the model. A hook gives the LM head only the hidden states of the requested positions."""
        packs = "packing" in self.optimizations
        inputs, indices = (
            self._packed(requests, prefix, kv_callback, state_callback) if packs else self._padded(requests)
        )

        def select(_: torch.nn.Module, hidden: tuple[Tensor, ...]) -> Tensor:
            return hidden[0].flatten(0, 1).index_select(0, to_device(indices, hidden[0].device)).unsqueeze(0)

        with self.model.get_output_embeddings().register_forward_pre_hook(select), autocast(self.model.device):
            # When packed, each layer's attention ends up in `PackMetadata.attend`.
            logits: Tensor = self.model(**inputs, use_cache=False).logits
        recurrence = inputs.get(linear_attention.RECURRENCE)
        if recurrence and len(recurrence.reached) < linear_attention.count_steps(self.mixers):
            raise RuntimeError("a layer was not told where each row starts")
        return logits.squeeze(0)

    def pack(self, requests: list[ForwardRequest], prefix: HoistedPrefix) -> packing.Pack:
        return packing.pack(requests, prefix.length, share="sharedPrefix" in self.optimizations)

    def _packed(
        self,
        requests: list[ForwardRequest],
        prefix: HoistedPrefix | None,
        kv_callback: KvCallback | None,
        state_callback: StateCallback | None,
    ) -> tuple[dict[str, Any], IntArray]:
        pack, device = self.pack(requests, prefix := prefix or HoistedPrefix()), self.model.device
        varlen = VarlenIndices(pack, pack.query_lengths, device)
        metadata = PackMetadata(pack, varlen, prefix.leaves, kv_callback, "flashAttention" in self.optimizations)
        tokens, positions = (to_device(values[None], device) for values in (pack.tokens, pack.positions))
        inputs: dict[str, Any] = {"input_ids": tokens, "position_ids": positions, ATTENTION_METADATA: metadata}
        if self.mixers:
            kernels = "linearAttention" in self.optimizations
            inputs[linear_attention.RECURRENCE] = PackRecurrence(pack, prefix.leaves, state_callback, kernels=kernels)
        return inputs, pack.logit_indices

    def _padded(self, requests: list[ForwardRequest]) -> tuple[dict[str, Any], IntArray]:
        """Padding is on the right, where causal attention never looks, so no mask is needed."""
        width = max(len(request.tokens) for request in requests)
        tokens = numpy.stack([numpy.pad(request.tokens, (0, width - len(request.tokens))) for request in requests])
        indices = numpy.concatenate([row * width + request.logit_positions for row, request in enumerate(requests)])
        return {"input_ids": to_device(tokens, self.model.device)}, indices
