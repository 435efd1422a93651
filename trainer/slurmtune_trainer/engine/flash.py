"""torch's varlen flash attention: with attention sinks, and by FlashAttention 3 or 4 in place of torch's own 2."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention as torch_attention
from torch.nn.attention.varlen import AuxRequest

from slurmtune_trainer.engine.optimizations import installed_flash_versions

log = logging.getLogger(__name__)
_VERSIONS_BY_CAPABILITY = {9: (3, 4), 10: (4,)}  # those that torch runs on Hopper and on Blackwell, the best first


@contextmanager
def latest_version(device: torch.device) -> Iterator[None]:
    """For the whole process, and so for SDPA too."""
    suitable = _VERSIONS_BY_CAPABILITY.get(_capability(device), ())
    if not (versions := [version for version in suitable if version in installed_flash_versions()]):
        raise RuntimeError("the installed version does not run on this GPU")
    torch_attention.activate_flash_attention_impl(f"FA{versions[0]}")
    _log_once(versions[0])
    try:
        yield
    finally:
        torch_attention.restore_flash_attention_impl()


def _capability(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


@cache
def _log_once(version: int) -> None:
    log.info("latestFlashAttention is FlashAttention %d", version)


class WithSinks(torch.autograd.Function):
    """A sink is one more logit for each head, which takes a share of the softmax and has no value.

    So it only adds to the softmax's denominator, whose log the kernel returns. torch drops any gradient through that.
    But the backward kernel works out the probabilities from the log-sum-exp that it is given, so with the sink in that
    and in the output, it returns the exact gradients.
    """

    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Any], options: Any, sinks: Tensor, *arguments: Any) -> Tensor:
        """`arguments` and `options` are those of `varlen_attn`, which is the `kernel`."""
        output, without_sinks = kernel(*arguments, return_aux=AuxRequest(lse=True), **options)
        logsumexp = torch.logaddexp(without_sinks, sinks.float()[:, None])  # [heads, tokens]
        scaled: Tensor = output * (without_sinks - logsumexp).exp().T[..., None].to(output.dtype)
        ctx.save_for_backward(*arguments[:3], scaled, logsumexp, *arguments[3:5], sinks)
        ctx.max_seqlens, ctx.scale, ctx.window = arguments[5:], options["scale"], list(options["window_size"])
        return scaled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, sinks = ctx.saved_tensors
        output, logsumexp = saved[3:5]
        gradient = gradient.contiguous()
        no_dropout = torch.zeros(2, dtype=torch.uint64, device=gradient.device)
        of_qkv = torch.ops.torch_attn._varlen_attn_backward(
            gradient, *saved, *ctx.max_seqlens, ctx.window == [-1, 0], no_dropout, ctx.scale, ctx.window
        )
        of_sinks = None
        if ctx.needs_input_grad[2]:
            shares = (sinks.float()[:, None] - logsumexp).exp()
            of_sinks = -(shares * (gradient * output).sum(-1, dtype=torch.float32).T).sum(1).to(sinks.dtype)
        return None, None, of_sinks, *of_qkv, None, None, None, None
