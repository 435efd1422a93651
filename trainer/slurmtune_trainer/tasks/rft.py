"""Reinforcement fine-tuning: each answer's token losses, times its advantage over the other answers to its prompt.

This is GRPO with centred rewards and no KL term. Each batch of samples gives one update, so there is no ratio to clip.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy

from slurmtune_api.base import Json
from slurmtune_api.recipe import Reward
from slurmtune_trainer.tasks.base import Rollout, Sample, SamplingSettings, Task, advantages_of

if TYPE_CHECKING:
    from torch import Tensor

    from slurmtune_trainer.engine.engine import TokenScores

_LARGEST_RATIO = 2.0


@dataclass(frozen=True)
class RolloutSample(Sample):
    advantage: float
    """Summed over `copies`."""
    sampler_logprobs: list[float]
    copies: int = 1
    """How often its group had this very answer."""

    @property
    def has_gradient(self) -> bool:
        return self.advantage != 0


class Rft(Task[RolloutSample]):
    title = "Reinforcement fine-tuning"
    allows_dropout = False  # the sampler had none
    _sampler_gap: Tensor | None = None

    @property
    def sampling(self) -> SamplingSettings:
        rft = self.recipe.rft
        return SamplingSettings(rft.samples, rft.temperature, rft.max_new_tokens)

    @property
    def rewards(self) -> list[Reward]:
        return self.recipe.rft.rewards

    def settings(self) -> dict[str, str]:
        rft = self.recipe.rft
        names = [reward.name + (f" (weight {reward.weight:g})" * (reward.weight != 1)) for reward in rft.rewards]
        answers = f"{rft.samples} a prompt, at temperature {rft.temperature:g}, of up to {rft.max_new_tokens:,} tokens"
        return {"Rewards": ", ".join(names), "Samples": answers}

    def fingerprint_parts(self) -> Json:
        from slurmtune_trainer.metrics.rewards import rewards_digest

        return {"rft": self.recipe.rft.choices() | {"rewards": rewards_digest(self.rewards)}}

    def samples_of_rollouts(self, groups: list[list[Rollout]]) -> list[RolloutSample]:
        samples: dict[tuple[int, ...], RolloutSample] = {}
        for number, group in enumerate(groups):
            for rollout, advantage in zip(group, advantages_of(group), strict=True):
                if same := samples.get(key := (number, *rollout.sequence.tokens)):
                    samples[key] = replace(same, advantage=same.advantage + advantage, copies=same.copies + 1)
                else:
                    samples[key] = RolloutSample([rollout.sequence], advantage, rollout.logprobs, group=number)
        return list(samples.values())

    def losses(self, scores: TokenScores, samples: list[RolloutSample]) -> Tensor:
        from slurmtune_trainer.modeling.device import to_device

        device = scores.logprobs.device
        sampled = numpy.concatenate([sample.sampler_logprobs for sample in samples], dtype=numpy.float32)
        advantages = numpy.array([sample.advantage for sample in samples], numpy.float32)
        # In bf16 the sampler's distribution is not quite this one. The importance ratio makes up for that.
        gap = scores.logprobs.detach() - to_device(sampled, device)
        if scores.logprobs.requires_grad:  # the check after the last update has other weights than the sampler had
            self._sampler_gap = gap.abs().mean()
        weighted = gap.exp().clamp(max=_LARGEST_RATIO) * scores.logprobs
        return -to_device(advantages, device) * scores.sum_by_sequence(weighted)

    def loss_divisor(self, samples: list[RolloutSample]) -> int:
        return sum(sample.copies * len(sample.sampler_logprobs) for sample in samples)

    def step_values(self) -> dict[str, float]:
        gap, self._sampler_gap = self._sampler_gap, None
        return {} if gap is None else {"train/sampler_gap": float(gap)}


TASK = Rft
