"""Distillation: the mean KL divergence from a teacher, over the whole vocabulary at each answer token.

On the rows' answers it is the forward KL. On the student's own answers it is the reverse KL.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from slurmtune_api.base import Json
from slurmtune_api.recipe import BaseModelSpec, is_hub_id
from slurmtune_trainer.tasks.base import Rollout, Sample, SamplingSettings
from slurmtune_trainer.tasks.sft import Sft

if TYPE_CHECKING:
    from slurmtune_trainer.engine.distillation import Teacher
    from slurmtune_trainer.engine.engine import Engine, ForwardPass


class Distill(Sft):
    title = "Distillation"
    allows_dropout = False  # the teacher has none, and noise would pass for a distance

    @property
    def sampling(self) -> SamplingSettings | None:
        distill = self.recipe.distill
        return SamplingSettings(1, 1.0, distill.max_new_tokens) if distill.on_policy else None

    def samples_of_rollouts(self, groups: list[list[Rollout]]) -> list[Sample]:
        return [Sample([rollout.sequence]) for group in groups for rollout in group]

    def teacher(self) -> BaseModelSpec:
        own, given = self.recipe.model, self.recipe.distill.teacher
        fields = given.choices() if given else {"source": own.source, "revision": own.revision}
        return BaseModelSpec(**fields, trust_remote_code=own.trust_remote_code)

    def settings(self) -> dict[str, str]:
        teacher, distill = self.teacher(), self.recipe.distill
        # A model card is public, so it names no path.
        name = str(teacher.source) if is_hub_id(teacher.source) else "a model that is not on the Hub"
        name += ", with an adapter" * bool(teacher.adapter)
        own = f"reverse KL on the student's answers of up to {distill.max_new_tokens:,} tokens"
        return {"Teacher": name, "Loss": own if distill.on_policy else "forward KL on the rows' answers"}

    def fingerprint_parts(self) -> Json:
        distill = self.recipe.distill
        return {"distill": {"maxNewTokens": distill.max_new_tokens} if distill.on_policy else {"onPolicy": False}}

    def forward_pass(self, engine: Engine, teacher: Teacher | None) -> ForwardPass:
        from slurmtune_trainer.engine.distillation import DistillationPass

        assert teacher
        return DistillationPass(engine, teacher, reverse=self.recipe.distill.on_policy)


TASK = Distill
