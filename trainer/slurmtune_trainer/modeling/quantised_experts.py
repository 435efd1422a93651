"""QLoRA's 4 bits for fused experts. bitsandbytes converts only linear layers, which are a small part of a mixture."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from slurmtune_trainer.modeling.experts import Multiply, is_fused_experts, is_inputs_first, stack_names, take_over

_MAX_ELEMENTS = 2**30  # bitsandbytes' kernels count in 32 bits


def quantising_experts() -> RemovableHandle:
    """While it is entered, each stack is quantised as it is loaded, so that they never lie side by side in 16 bits."""

    def quantise(experts: Any, name: str, weight: torch.nn.Parameter) -> None:
        is_loaded = not weight.is_meta and all(weight.stride())
        if is_loaded and is_fused_experts(experts) and name in stack_names(experts):
            take_over(experts)
            experts.quantised[name] = QuantisedStack(weight.data, is_inputs_first(experts))
            # PEFT reads its shape. One number stands for all, and whatever computed with it would show.
            weight.requires_grad_(False).data = weight.new_full((), math.nan).expand(weight.shape)

    return register_module_parameter_registration_hook(quantise)


class QuantisedStack:
    """In NF4 with double quantisation, as the linear layers are."""

    def __init__(self, stack: Tensor, inputs_first: bool) -> None:
        from bitsandbytes.functional import quantize_4bit

        parts = stack.split(max(_MAX_ELEMENTS // stack[0].numel(), 1))
        self._parts = [quantize_4bit(part.contiguous(), compress_statistics=True, quant_type="nf4") for part in parts]
        self._inputs_first, self._shape = inputs_first, stack.shape

    def dequantised(self) -> Tensor:
        """As (experts, inputs, outputs)."""
        from bitsandbytes.functional import dequantize_4bit

        parts = [dequantize_4bit(*part).reshape(-1, *self._shape[1:]) for part in self._parts]
        stack = torch.cat(parts) if len(parts) > 1 else parts[0]
        return stack if self._inputs_first else stack.mT

    # A compiled graph might keep the dequantised stack.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, rows: Tensor, multiply: Multiply) -> Any:
        return _Product.apply(rows, self, multiply)  # type: ignore[no-untyped-call]


class _Product(torch.autograd.Function):
    """Dequantises again for the backward pass. Autograd would keep every layer's stack in 16 bits until then."""

    @staticmethod
    def forward(context: Any, rows: Tensor, stack: QuantisedStack, multiply: Multiply) -> Tensor:
        context.stack, context.multiply = stack, multiply
        return multiply(rows, stack.dequantised().to(rows.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.multiply(gradient.contiguous(), context.stack.dequantised().to(gradient.dtype).mT), None, None
