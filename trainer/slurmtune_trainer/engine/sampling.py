"""From logits to the next token. The randomness comes from a request's key, so there is no state to save."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float
    key: tuple[int, ...]
    """Equal keys draw equal random numbers. Training gives (seed, step, row, sample)."""

    def __post_init__(self) -> None:
        if not self.temperature > 0:
            raise ValueError(f"a temperature must be above 0, not {self.temperature}")

    def uniforms(self, count: int) -> list[float]:
        """One number in [0, 1) for each position. Python promises the same ones in every release."""
        generator = random.Random(",".join(str(int(part)) for part in self.key))
        return [generator.random() for _ in range(count)]


def draws(samplings: Sequence[Sampling | None], positions: Sequence[int]) -> NDArray[numpy.float64]:
    return numpy.array(
        [
            (one.temperature, one.uniforms(position + 1)[-1]) if one else (1, -1)
            for one, position in zip(samplings, positions, strict=True)
        ],
        dtype=numpy.float64,
    )


def next_tokens(logits: Tensor, drawn: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's token and its log-probability."""
    temperatures, uniforms = drawn[:, :1], drawn[:, 1:]
    logprobs = (logits.float() / temperatures.float()).log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    sampled = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True).clamp(max=logits.shape[1] - 1)
    tokens = torch.where(uniforms < 0, logits.argmax(-1, keepdim=True), sampled)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]
