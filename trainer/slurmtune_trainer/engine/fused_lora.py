"""LoRA with little memory traffic. PEFT's casts each input to fp32 and back, and scales and adds in separate kernels.

Here the base product is accumulated into the adapter's, so no output is copied or added in a pass of its own, and the
projections of one input, such as q, k and v, share one product with their A matrices and one input gradient.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from slurmtune_trainer.engine import onednn
from slurmtune_trainer.engine.patches import Forward, forwards_replaced
from slurmtune_trainer.engine.sum_of_products import sum_of_products
from slurmtune_trainer.modeling.loading import LanguageModel, layers_of

_ADAPTER = "default"
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))


def plain_lora_layers(model: LanguageModel) -> list[Any]:
    """The LoRA layers that add B(A(x)) to a linear layer's output, and nothing else."""
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, LoraLayer)
        and isinstance(layer.base_layer, torch.nn.Linear)
        and not hasattr(layer, "parameter_name")
        and _ADAPTER in layer.lora_A
        and not (layer.lora_variant or layer.lora_bias[_ADAPTER])
    ]


def fused(model: LanguageModel) -> AbstractContextManager[None]:
    layers = plain_lora_layers(model)
    forwards: dict[torch.nn.Module, Forward] = {
        layer: partial(_around_base, layer, hasattr(layer.base_layer, "quant_state")) for layer in layers
    }
    direct = {layer for layer in layers if _has_plain_base(layer)}
    for members in [*([layer] for layer in direct), *_with_same_input(model, direct)]:
        group = _Group(members)
        forwards |= {layer: partial(group.forward, index) for index, layer in enumerate(members)}
    return forwards_replaced(forwards)


def _has_plain_base(layer: Any) -> bool:
    """Whether the base layer is a frozen matrix that can be read without calling it, as no hook has to fetch it."""
    base = layer.base_layer
    is_patched = "forward" in vars(base) and not onednn.is_used_by(base)
    has_hooks = base._forward_pre_hooks or base._forward_hooks
    is_trained = any(weight.requires_grad for weight in base.parameters())
    return type(base) is torch.nn.Linear and not (is_patched or has_hooks or is_trained)


def _with_same_input(model: LanguageModel, layers: set[Any]) -> Iterator[list[Any]]:
    # last_layer.py gives the last queries fewer tokens than their keys. With dropout, each layer draws its own input.
    apart = {part for last in layers_of(model)[-1:] for name, part in last.named_modules() if name.endswith("q_proj")}
    layers = {layer for layer in layers - apart if not _dropout_of(layer)}
    for parent in model.modules():
        for names in _SAME_INPUT:
            members: list[Any] = [child for name, child in parent.named_children() if name in names and child in layers]
            if len({(layer.scaling[_ADAPTER], layer.in_features) for layer in members}) == 1:
                yield members


def _dropout_of(layer: Any) -> float:
    return getattr(layer.lora_dropout[_ADAPTER], "p", 0)


def _around_base(layer: Any, in_place: bool, inputs: Tensor) -> Tensor:
    """In place on a 4-bit layer's output. That of any other may be kept for its backward pass."""
    down, up, scale = layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight, layer.scaling[_ADAPTER]
    rows = inputs.flatten(0, -2)
    output = layer.base_layer(rows)
    low = layer.lora_dropout[_ADAPTER](rows).to(output.dtype) @ down.to(output.dtype).T
    add = output.addmm_ if in_place else output.addmm
    summed: Tensor = add(low, up.to(output.dtype).T, alpha=scale)
    return summed.view(*inputs.shape[:-1], len(up))


class _Group:
    """Projections of one input. The first that is called computes all, and the others collect their outputs."""

    def __init__(self, layers: list[Any]) -> None:
        self._layers = layers
        self._uses_onednn = onednn.is_used_by(layers[0].base_layer)
        self._waiting: list[tuple[Tensor, Tensor] | None] = [None] * len(layers)

    def forward(self, index: int, inputs: Tensor) -> Tensor:
        if waiting := self._waiting[index]:
            self._waiting[index] = None
            return waiting[1] if waiting[0] is inputs else self._project([self._layers[index]], inputs)[0]
        outputs = self._project(self._layers, inputs)
        for other, output in enumerate(outputs):
            if other != index:
                self._waiting[other] = inputs, output
        return outputs[index]

    def _project(self, layers: list[Any], inputs: Tensor) -> list[Tensor]:
        first, device = layers[0], inputs.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else first.base_layer.weight.dtype
        rows = inputs.flatten(0, -2).to(dtype)
        dropped = first.lora_dropout[_ADAPTER](rows) if first.training and _dropout_of(first) else None
        downs = [layer.lora_A[_ADAPTER].weight for layer in layers]
        down = (torch.cat(downs) if len(downs) > 1 else downs[0]).to(dtype)
        ups = [layer.lora_B[_ADAPTER].weight.to(dtype) for layer in layers]
        weights = [layer.base_layer.weight.to(dtype) for layer in layers]
        biases = [None if layer.base_layer.bias is None else layer.base_layer.bias.to(dtype) for layer in layers]
        settings = first.scaling[_ADAPTER], self._uses_onednn
        outputs = _Projections.apply(*settings, rows, dropped, down, *ups, *weights, *biases)  # type: ignore[no-untyped-call]
        return [output.view(*inputs.shape[:-1], output.shape[1]) for output in outputs]


class _Projections(torch.autograd.Function):
    """`down` is the A matrices, stacked. `matrices` are the B matrices, then the frozen weights, then their biases."""

    @staticmethod
    def forward(
        context: Any, scale: float, uses_onednn: bool, rows: Tensor, dropped: Any, down: Tensor, *matrices: Any
    ) -> tuple[Tensor, ...]:
        count, seen = len(matrices) // 3, rows if dropped is None else dropped
        ups, weights, biases = matrices[:count], matrices[count : 2 * count], matrices[2 * count :]
        low = (seen @ down.T) * scale
        context.save_for_backward(seen, low, down, *ups, *weights)
        context.scale, context.uses_onednn, context.has_dropout = scale, uses_onednn, dropped is not None
        lows = low.split([up.shape[1] for up in ups], dim=1)
        return tuple(
            sum_of_products([part, rows], [up.T, weight.T], bias, uses_onednn)
            for part, up, weight, bias in zip(lows, ups, weights, biases, strict=True)
        )

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        (seen, low, down, *matrices), count = context.saved_tensors, len(gradients)
        ups, weights = matrices[:count], matrices[count:]
        lows = low.split([up.shape[1] for up in ups], dim=1)
        of_ups = [gradient.T @ part for gradient, part in zip(gradients, lows, strict=True)]
        of_low = torch.cat([gradient @ up for gradient, up in zip(gradients, ups, strict=True)], dim=1) * context.scale
        of_rows = of_dropped = None
        if context.needs_input_grad[2] and context.has_dropout:
            of_rows, of_dropped = sum_of_products(list(gradients), weights, None, context.uses_onednn), of_low @ down
        elif context.needs_input_grad[2]:
            of_rows = sum_of_products([of_low, *gradients], [down, *weights], None, context.uses_onednn)
        return None, None, of_rows, of_dropped, of_low.T @ seen, *of_ups, *[None] * (2 * count)
