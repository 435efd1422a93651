"""Matrix products on x86 CPUs through oneDNN. torch's own choice, MKL, runs at half that speed on AMD's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from slurmtune_trainer.fast.patches import forward_replaced
from slurmtune_trainer.models import LanguageModel


@contextmanager
def by_onednn(model: LanguageModel) -> Iterator[None]:
    def forward(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
        return linear(inputs, layer.weight, layer.bias)

    with ExitStack() as patches:
        for layer in model.modules():
            if type(layer) is torch.nn.Linear:
                patches.enter_context(forward_replaced(layer, MethodType(forward, layer)))
        yield


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    found: Tensor = _Linear.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
    return found


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        (gradient,), (inputs, weight), needed = gradients, context.saved_tensors, context.needs_input_grad
        return (
            _product(gradient, weight.T, None) if needed[0] else None,
            gradient.flatten(0, -2).T @ inputs.flatten(0, -2) if needed[1] else None,
            gradient.flatten(0, -2).sum(0) if needed[2] else None,
        )


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    found: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return found
