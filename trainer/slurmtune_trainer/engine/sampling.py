"""From logits to the next token. The randomness comes from a request's key, so there is no state to save."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

Strategy = Literal["greedy", "sample", "top_p"]  # the costliest that a batch needs. Each can do those before it
_BLOCK = 256
_ALMOST_ONE = 1 - 2**-52


@dataclass(frozen=True)
class Sampling:
    temperature: float
    key: tuple[int, ...]
    """Equal keys draw equal random numbers. Training gives (seed, step, row, sample)."""
    top_p: float = 1

    def __post_init__(self) -> None:
        if not (self.temperature > 0 and 0 < self.top_p <= 1):
            raise ValueError(f"sampling needs a temperature above 0, and a top_p above 0 and at most 1: {self}")

    def uniform(self, position: int) -> float:
        """The number in [0, 1) that picks the answer's token at this position."""
        name = ",".join(str(int(part)) for part in (*self.key, position))
        return (int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) >> 11) / 2**53


def strategy_of(samplings: Sequence[Sampling | None]) -> Strategy:
    if any(one and one.top_p < 1 for one in samplings):
        return "top_p"
    return "sample" if any(samplings) else "greedy"


def draws(samplings: Sequence[Sampling | None], positions: Sequence[int]) -> NDArray[numpy.float64]:
    """Each row's temperature, top_p and uniform number. That of a greedy row is negative."""
    rows = zip(samplings, positions, strict=True)
    drawn = [(one.temperature, one.top_p, one.uniform(position)) if one else (1, 1, -1) for one, position in rows]
    return numpy.array(drawn, dtype=numpy.float64)


def next_tokens(logits: Tensor, drawn: Tensor, strategy: Strategy) -> tuple[Tensor, Tensor]:
    """Each row's token, and its log-probability at the row's temperature, before top_p cuts any."""
    temperatures, top_ps, uniforms = drawn.split(1, dim=1)
    (top, tokens), temperatures = logits.max(-1, keepdim=True), temperatures.float()
    weights = (logits - top.float()).div_(temperatures).exp_()
    total = weights.sum(-1, keepdim=True)
    if strategy != "greedy":
        weights = _nucleus(weights, top_ps) if strategy == "top_p" else weights
        tokens = torch.where(uniforms < 0, tokens, _inverse_cdf(weights, uniforms))
    logprobs = (logits.gather(1, tokens) - top.float()) / temperatures - total.log()
    return tokens[:, 0], logprobs[:, 0]


def _inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Finds the block, then the token in it, since a running sum over a whole vocabulary is slow."""
    rows, size = weights.shape
    blocks = (pad(weights, (0, -size % _BLOCK)) if size % _BLOCK else weights).view(rows, -1, _BLOCK)
    block, uniforms = _pick(blocks.sum(-1), uniforms)
    within, _ = _pick(blocks.gather(1, block[..., None].expand(-1, -1, _BLOCK))[:, 0], uniforms)
    return (block * _BLOCK + within).clamp(max=size - 1)


def _pick(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The index at which the running sum passes this share of the total, and how far into that weight it does."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)  # near the total, fp32 would round rare tokens away
    targets = shares.clamp(0, _ALMOST_ONE) * cumulative[:, -1:]
    index = torch.searchsorted(cumulative, targets, right=True).clamp(max=weights.shape[1] - 1)  # as after NaN
    return index, 1 - (cumulative.gather(1, index) - targets) / weights.gather(1, index)


def _nucleus(weights: Tensor, top_ps: Tensor) -> Tensor:
    """Keeps the likeliest tokens that together reach top_p, and any that tie with the last of them."""
    ordered = weights.sort(descending=True).values
    least = ordered.gather(1, _pick(ordered, top_ps)[0]) * (top_ps < 1)
    return weights * (weights >= least)
