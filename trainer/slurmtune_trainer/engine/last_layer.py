"""Runs the last layer's queries and MLP only where logits are wanted, since no token attends to its output."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy
from torch import Tensor

from slurmtune_trainer.engine.attention import ATTENTION_METADATA, PackMetadata
from slurmtune_trainer.engine.patches import forwards_replaced, has_collectives
from slurmtune_trainer.modeling.device import to_device
from slurmtune_trainer.modeling.loading import LanguageModel, layers_of

_TOKENWISE_MODULES = ("self_attn.q_proj", "self_attn.o_proj", "mlp")
_MAX_SHARE = 0.9  # of the tokens. Beyond it, gathering and scattering them costs more than it saves


def only_at_logit_indices(model: LanguageModel) -> AbstractContextManager[None]:
    layer = layers_of(model)[-1]
    original, modules = layer.forward, [module for name, module in layer.named_modules() if name in _TOKENWISE_MODULES]
    # Ranks must reach the collectives of sharded experts in one order, so there no rank may take the shortcut.
    max_share = 1 if any(map(has_collectives, modules)) else _MAX_SHARE

    def forward(hidden: Tensor, *arguments: Any, **options: Any) -> Any:
        metadata = options[ATTENTION_METADATA]
        logit_indices = numpy.unique(metadata.pack.logit_indices) if isinstance(metadata, PackMetadata) else None
        if logit_indices is None or not 0 < len(logit_indices) <= max_share * hidden.shape[1]:
            return original(hidden, *arguments, **options)
        indices = to_device(logit_indices, hidden.device)
        with forwards_replaced({module: partial(_forward_at, indices, module.forward) for module in modules}):
            return original(hidden, *arguments, **options | {ATTENTION_METADATA: metadata.for_last_layer()})

    return forwards_replaced({layer: forward})


def _forward_at(indices: Tensor, forward: Any, hidden: Tensor) -> Any:
    """Runs `forward` on these tokens alone. The others' outputs are zeros."""
    output = forward(hidden.index_select(1, indices.to(hidden.device)))
    values, *rest = output if isinstance(output, tuple) else [output]  # some MoE layers also return router scores
    full = values.new_zeros(*hidden.shape[:2], values.shape[2]).index_copy_(1, indices.to(values.device), values)
    return (full, *rest) if isinstance(output, tuple) else full
