"""Runs the code of a bf16 GPU on fake tensors, which have the real shapes and take no memory."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from slurmtune_api.results import Optimization
from slurmtune_trainer.engine import recurrence
from slurmtune_trainer.engine.optimizations import optimizations_for
from slurmtune_trainer.modeling import device

_CHUNK_TOKENS = 64
_BACKWARD_TEMPORARIES = 14  # of the values' size, with the chunks' states


@contextmanager
def fake_gpu() -> Iterator[None]:
    """The tensors are a CPU's: where torch has no CUDA, autograd ends the process over a fake CUDA tensor."""
    with (
        mock.patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True),  # it logs what it raises
        mock.patch.object(device, "has_bf16", lambda _: True),
        mock.patch.object(recurrence, "library", lambda: (_convolution, _delta_rule)),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield


def traceable_optimizations(unsupported: Mapping[Optimization, str], *, adapter: bool) -> list[Optimization]:
    """A later FlashAttention needs its GPU, and keeps the same tensors."""
    used = optimizations_for(unsupported, "bf16 gpu", adapter=adapter).used
    return [optimization for optimization in used if optimization != "latestFlashAttention"]


# Fake tensors cannot enter flash-linear-attention's Triton kernels. These allocate what its source does.


def _convolution(tokens: Tensor, weight: Tensor, _: Tensor | None, **__: Any) -> tuple[Tensor, None]:
    return _Kernel.apply(1, tokens, weight), None  # type: ignore[no-untyped-call]


def _delta_rule(query: Tensor, key: Tensor, value: Tensor, *gates: Tensor, **_: Any) -> tuple[Tensor, None]:
    within_chunks = value.new_empty(*value.shape[:-1], _CHUNK_TOKENS)
    inputs = value, query, key, *gates, within_chunks
    return _Kernel.apply(_BACKWARD_TEMPORARIES, *inputs), None  # type: ignore[no-untyped-call]


class _Kernel(torch.autograd.Function):
    """Keeps its inputs, and returns a tensor like the first."""

    @staticmethod
    def forward(ctx: Any, temporaries: int, *inputs: Tensor) -> Tensor:
        ctx.temporaries = temporaries
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _temporaries = gradient.new_empty(ctx.temporaries, *gradient.shape)
        return None, *map(torch.empty_like, ctx.saved_tensors)
