"""Replaces the forward of any model's modules for a while, as for torch.compile and gradient checkpointing."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from slurmtune_trainer.modeling.loading import LanguageModel, layers_of

Forward = Callable[..., Any]


@contextmanager
def forwards_replaced(forwards: Mapping[torch.nn.Module, Forward]) -> Iterator[None]:
    """A module's hooks, such as FSDP's, still run around its new forward."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, previous in earlier.items():
            del vars(module)["forward"]
            vars(module).update({"forward": previous} if previous else {})


def compiled_for_training(function: Forward) -> Forward:
    """Passes without gradients are too few to repay a second compilation."""
    return partial(_if_training, torch.compile(function, dynamic=True), function)


def compiled(model: LanguageModel) -> AbstractContextManager[None]:
    """Layer by layer, so that all share one compilation. The last is left to last_layer.py."""
    return forwards_replaced({layer: compiled_for_training(layer.forward) for layer in layers_of(model)[:-1]})


def activation_checkpointing(
    model: LanguageModel, share: float, *, selective: bool = False
) -> AbstractContextManager[None]:
    """Gradient checkpointing of the first layers: when those are recomputed, the later ones have freed their memory."""
    layers = layers_of(model)
    first = layers[: math.ceil(share * len(layers))]
    return forwards_replaced({layer: _checkpointed(layer.forward) for layer in first})


def _checkpointed(forward: Forward) -> Forward:
    return partial(_if_training, partial(checkpoint, forward, use_reentrant=False), forward)


def _if_training(training: Forward, otherwise: Forward, /, *arguments: Any, **options: Any) -> Any:
    return (training if torch.is_grad_enabled() else otherwise)(*arguments, **options)
