"""The model's own answers to a step's prompts. Each rank samples and grades its share, and all ranks get them all."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.records import RolloutCounts
from slurmtune_trainer.data.store import EvalPrompt, TokenSequence
from slurmtune_trainer.engine.continuous_batching import GenerationRequest
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.generation import fill_answers
from slurmtune_trainer.engine.micro_batches import split_over_ranks
from slurmtune_trainer.engine.sampling import Sampling
from slurmtune_trainer.metrics.graders.marks import Mark
from slurmtune_trainer.metrics.rewards import Rewards
from slurmtune_trainer.modeling.loading import positions_of
from slurmtune_trainer.tasks.base import Rollout, SamplingSettings, advantages_of
from slurmtune_trainer.training.distributed import ProcessGroup
from slurmtune_trainer.training.trainer import not_finite
from slurmtune_trainer.training.validation import TrainingRows

WhyToStop = Callable[[], StageError | None]


class SaveAndStopError(Exception):
    """Raised on all ranks, between two updates. What has been learned is to be saved, and `cause` then raised."""

    def __init__(self, cause: StageError) -> None:
        super().__init__(cause)
        self.cause = cause


@dataclass
class _Group:
    row: int
    question: EvalPrompt
    requests: list[GenerationRequest]


@dataclass
class Rollouts:
    settings: SamplingSettings
    seed: int
    rows: TrainingRows
    stops: list[int]
    rewards: Rewards | None
    engine: Engine
    group: ProcessGroup
    heartbeat: Callable[[], None]

    def sample(
        self, rows: list[int], steps_done: int, why_to_stop: WhyToStop, *, held_out: bool
    ) -> list[list[Rollout]]:
        """A group of answers for each row."""

        def heartbeat() -> None:
            self.heartbeat()
            if cause := why_to_stop():
                raise SaveAndStopError(cause)

        groups = self._groups(rows, 0 if held_out else steps_done + 1)
        own = split_over_ranks([len(group.requests[0].prompt) for group in groups], self.group.world_size)
        rollouts: dict[int, list[Rollout]] = {}
        abandoned = None
        try:
            mine = {index: groups[index] for index in own[self.group.rank]}
            rollouts = dict(zip(mine, self._answered(list(mine.values()), steps_done, heartbeat), strict=True))
        except SaveAndStopError as error:
            abandoned = error.cause.code, str(error.cause)
        for theirs, stopped in self.group.all_gather((rollouts, abandoned)):
            if stopped:
                raise SaveAndStopError(StageError(*stopped))
            rollouts |= theirs
        return [rollouts[index] for index in range(len(groups))]

    def _groups(self, rows: list[int], step: int) -> list[_Group]:
        """Validation is step 0, so that its random numbers are the same each time. A reward it measures greedily."""
        settings, positions = self.settings, positions_of(self.engine.model.config) or math.inf
        count, is_greedy = settings.per_prompt if step else 1, bool(self.rewards) and not step
        groups, drawn = [], Counter[int]()  # a batch may hold a row twice
        for row in rows:
            question, prompt = (found := self.rows.row(row)).question, found.prompt
            assert question
            limit = int(max(1, min(settings.max_new_tokens, positions - len(prompt))))
            keys = [(self.seed, step, row, drawn[row] + sample) for sample in range(count)]
            samplings = [None if is_greedy else Sampling(settings.temperature, key) for key in keys]
            groups.append(_Group(row, question, [GenerationRequest(prompt, limit, sampling=one) for one in samplings]))
            drawn[row] += count
        return groups

    def _answered(self, groups: list[_Group], steps_done: int, heartbeat: Callable[[], None]) -> list[list[Rollout]]:
        heartbeat()
        asked = [(group, request) for group in groups for request in group.requests]
        fill_answers(self.engine, [request for _, request in asked], self.stops, heartbeat)
        if not all(math.isfinite(sum(request.logprobs)) for _, request in asked):
            raise not_finite("probabilities of the answers became nan", steps_done)
        marks = [Mark()] * len(asked)
        if self.rewards:
            items = {group.row: self.rows.item(group.row) for group in groups}
            answers = [(group.question, items[group.row], request.answer) for group, request in asked]
            marks = self.rewards.marks(answers, heartbeat)
        rollouts = (self._rollout(request, mark) for (_, request), mark in zip(asked, marks, strict=True))
        return [[next(rollouts) for _ in group.requests] for group in groups]

    def _rollout(self, request: GenerationRequest, mark: Mark) -> Rollout:
        sequence = TokenSequence.answering(request.prompt, request.answer)
        return Rollout(sequence, request.logprobs, request.answer[-1] not in self.stops, mark.value, mark.error)


def mean_reward(groups: list[list[Rollout]]) -> float | None:
    rewards = [rollout.reward for group in groups for rollout in group if rollout.reward is not None]
    return fmean(rewards) if rewards else None


def counts_of(groups: list[list[Rollout]]) -> RolloutCounts:
    rollouts = [rollout for group in groups for rollout in group]
    return RolloutCounts(
        groups=len(groups),
        mixed_groups=sum(any(advantages_of(group)) for group in groups),
        answers=len(rollouts),
        tokens=sum(len(rollout.logprobs) for rollout in rollouts),
        capped=sum(rollout.capped for rollout in rollouts),
        failed=sum(rollout.failure is not None for rollout in rollouts),
    )
