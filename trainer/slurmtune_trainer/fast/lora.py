"""LoRA without PEFT's copies: it casts each input to fp32 and back, and scales and adds in passes of their own."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from slurmtune_trainer.fast.patches import forward_replaced
from slurmtune_trainer.models import LanguageModel

_ADAPTER = "default"


def plain_lora_layers(model: LanguageModel) -> list[Any]:
    """Those that add B(A(x)) to a linear layer's output, and nothing else."""
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, LoraLayer)
        and isinstance(layer.base_layer, torch.nn.Linear)
        and not hasattr(layer, "parameter_name")
        and _ADAPTER in layer.lora_A
        and not (layer.lora_variant or layer.lora_bias[_ADAPTER])
    ]


@contextmanager
def fused(model: LanguageModel) -> Iterator[None]:
    with ExitStack() as patches:
        for layer in plain_lora_layers(model):
            patches.enter_context(forward_replaced(layer, MethodType(_fused_forward, layer)))
        yield


def _fused_forward(layer: Any, inputs: Tensor) -> Tensor:
    down, up, scale = _parts(layer)
    rows = inputs.flatten(0, -2)
    low = layer.lora_dropout[_ADAPTER](rows) @ down.T
    return torch.addmm(layer.base_layer(rows), low, up.T, alpha=scale).view(*inputs.shape[:-1], len(up))


@contextmanager
def folded(model: LanguageModel, linear: Callable[..., Tensor]) -> Iterator[Callable[[], None]]:
    """For fp32 only, since bf16 would round a small update away. Yields what to call after the adapter has changed."""
    copies = {layer: torch.empty_like(layer.base_layer.weight) for layer in plain_lora_layers(model)}

    @torch.no_grad()
    def fold() -> None:
        for layer, copy in copies.items():
            down, up, scale = _parts(layer)
            torch.addmm(layer.base_layer.weight, up, down, alpha=scale, out=copy)

    def forward(layer: Any, inputs: Tensor) -> Tensor:
        output = linear(inputs, copies[layer], layer.base_layer.bias)
        found: Tensor = _AdapterGradients.apply(output, inputs.detach(), *_parts(layer))  # type: ignore[no-untyped-call]
        return found

    with ExitStack() as patches:
        for layer in copies:
            patches.enter_context(forward_replaced(layer, MethodType(forward, layer)))
        fold()
        yield fold


class _AdapterGradients(torch.autograd.Function):
    """Passes a folded layer's output on, and gives the adapter the gradients that it would have had unfolded."""

    @staticmethod
    def forward(context: Any, output: Tensor, inputs: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        context.save_for_backward(inputs, down, up)
        context.scale = scale
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        inputs, down, up = context.saved_tensors
        gradient, rows = gradients[0].flatten(0, -2), inputs.flatten(0, -2)
        of_down, of_up = (gradient @ up).T @ rows, gradient.T @ (rows @ down.T)
        return gradients[0], None, of_down * context.scale, of_up * context.scale, None


def _parts(layer: Any) -> tuple[Tensor, Tensor, float]:
    return layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight, layer.scaling[_ADAPTER]
