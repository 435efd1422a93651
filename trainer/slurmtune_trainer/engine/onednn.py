"""Matrix products on x86 CPUs through oneDNN. torch's own choice, MKL, runs at half that speed on AMD's."""

from contextlib import AbstractContextManager
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from slurmtune_trainer.engine.patches import forwards_replaced
from slurmtune_trainer.modeling.loading import LanguageModel


def onednn_linear(model: LanguageModel) -> AbstractContextManager[None]:
    layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear]
    return forwards_replaced({layer: MethodType(_forward, layer) for layer in layers})


def is_used_by(layer: torch.nn.Module) -> bool:
    return getattr(layer.forward, "__func__", None) is _forward


def _forward(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight, layer.bias)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = _Linear.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
    return output


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return matmul(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        (gradient,), (inputs, weight), needed = gradients, context.saved_tensors, context.needs_input_grad
        return (
            matmul(gradient, weight.T, None) if needed[0] else None,
            gradient.flatten(0, -2).T @ inputs.flatten(0, -2) if needed[1] else None,
            gradient.flatten(0, -2).sum(0) if needed[2] else None,
        )


def matmul(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output
