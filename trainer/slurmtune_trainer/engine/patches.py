"""Replaces the forward of any model's modules for a while, as for torch.compile and gradient checkpointing."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.fx.experimental import _config as shapes_config
from torch.utils.checkpoint import checkpoint

from slurmtune_trainer.engine import selective_checkpointing
from slurmtune_trainer.modeling.loading import LanguageModel, layers_of

Forward = Callable[..., Any]
_RECOMPILE_LIMIT = 32


@contextmanager
def forwards_replaced(forwards: Mapping[torch.nn.Module, Forward]) -> Iterator[None]:
    """A module's hooks, such as FSDP's, still run around its new forward."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = _as_function(forward) if isinstance(forward, partial) else forward
    try:
        yield
    finally:
        for module, previous in earlier.items():
            del vars(module)["forward"]
            vars(module).update({"forward": previous} if previous else {})


def _as_function(forward: Forward) -> Forward:
    """torch.compile knows a function by its code, but a partial by its identity, and would compile each layer anew."""
    return lambda *arguments, **options: forward(*arguments, **options)


def compiled_for_training(function: Forward) -> Forward:
    """Passes without gradients are too few to repay a second compilation."""
    # Projections of one input hand each other their outputs, which a recomputation need not do again.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Beyond its limit torch runs eagerly, and all functions under one decorator of Transformers count as one.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _RECOMPILE_LIMIT)
    # Or a first pack of 4,096 tokens would be taken for the model's width, and the next one compiled again.
    shapes_config.use_duck_shape = False
    return partial(_if_training, partial(_with_usual_input, torch.compile(function, dynamic=True)), function)


def compiled(model: LanguageModel) -> AbstractContextManager[None]:
    """Layer by layer, so that all share one compilation. The last is left to last_layer.py."""
    layers = layers_of(model)[:-1]
    # A compiler may reorder collectives, and ranks compile apart, each for the tokens that its experts get.
    sharded = [part for layer in layers for part in layer.children() if has_collectives(part)]
    uncompiled = {part: partial(_call_uncompiled, part.forward) for part in sharded}
    return forwards_replaced(uncompiled | {layer: compiled_for_training(layer.forward) for layer in layers})


def has_collectives(module: torch.nn.Module) -> bool:
    """Whether it holds what is sharded apart from its layer: spread experts, or the experts' adapters."""
    return any(isinstance(part, FSDPModule) for part in module.modules())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_uncompiled(forward: Forward, /, *arguments: Any, **options: Any) -> Any:
    return forward(*arguments, **options)


def _with_usual_input(function: Forward, first: torch.Tensor, /, *arguments: Any, **options: Any) -> Any:
    """A view would be compiled for anew, and so would the output of frozen embeddings, which needs no gradient."""
    if not first.requires_grad:
        first = first.detach().requires_grad_()
    elif first._base is not None:
        first = torch.ops.aten._unsafe_view(first.contiguous(), first.shape)
    return function(first, *arguments, **options)


def activation_checkpointing(
    model: LanguageModel, share: float, *, selective: bool = False
) -> AbstractContextManager[None]:
    """Gradient checkpointing of the first layers: when those are recomputed, the later ones have freed their memory."""
    layers = layers_of(model)
    first = layers[: math.ceil(share * len(layers))]
    if not selective:
        return forwards_replaced({layer: partial(_checkpointed, layer.forward) for layer in first})
    parts = [part for layer in first for part in selective_checkpointing.parts_of(layer)]
    return forwards_replaced({part: partial(selective_checkpointing.checkpointed, part.forward) for part in parts})


def _checkpointed(forward: Forward, /, *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(forward, *arguments, use_reentrant=False, **options)


def _if_training(training: Forward, otherwise: Forward, /, *arguments: Any, **options: Any) -> Any:
    return (training if torch.is_grad_enabled() else otherwise)(*arguments, **options)
