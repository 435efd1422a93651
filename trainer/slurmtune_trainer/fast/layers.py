"""Whole layers: compiled, so that norms, rotations and activations fuse, and recomputed where memory is short."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from slurmtune_trainer.fast.patches import forward_replaced, layers_of
from slurmtune_trainer.models import LanguageModel

Forward = Callable[..., Any]


def compiled_for_training(function: Forward) -> Forward:
    """Passes without gradients are too few to repay a second compilation."""
    return partial(_if_training, torch.compile(function, dynamic=True), function)


@contextmanager
def compiled(model: LanguageModel) -> Iterator[None]:
    """Layer by layer, so that all share one compilation. The last is left to `last_layer`."""
    with ExitStack() as patches:
        for layer in layers_of(model)[:-1]:
            patches.enter_context(forward_replaced(layer, compiled_for_training(layer.forward)))
        yield


@contextmanager
def recomputed(model: LanguageModel, share: float) -> Iterator[None]:
    """The first layers, since the others have freed their activations by the time that these are recomputed."""
    layers = layers_of(model)
    with ExitStack() as patches:
        for layer in layers[: math.ceil(share * len(layers))]:
            again = partial(checkpoint, layer.forward, use_reentrant=False)
            patches.enter_context(forward_replaced(layer, partial(_if_training, again, layer.forward)))
        yield


def _if_training(training: Forward, otherwise: Forward, /, *arguments: Any, **options: Any) -> Any:
    return (training if torch.is_grad_enabled() else otherwise)(*arguments, **options)
