"""A fused LoRA forward. PEFT's casts each input to fp32 and back, and scales and adds in separate kernels."""

from contextlib import AbstractContextManager
from types import MethodType
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from slurmtune_trainer.engine.patches import forwards_replaced
from slurmtune_trainer.modeling.loading import LanguageModel

_ADAPTER = "default"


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
    return forwards_replaced({layer: MethodType(_fused_forward, layer) for layer in plain_lora_layers(model)})


def _fused_forward(layer: Any, inputs: Tensor) -> Tensor:
    down, up, scale = layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight, layer.scaling[_ADAPTER]
    rows = inputs.flatten(0, -2)
    low = layer.lora_dropout[_ADAPTER](rows) @ down.T
    return torch.addmm(layer.base_layer(rows), low, up.T, alpha=scale).view(*inputs.shape[:-1], len(up))
