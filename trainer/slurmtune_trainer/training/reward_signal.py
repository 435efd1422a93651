"""Ends a run whose rewards teach nothing, because they never differ or because their graders fail."""

from collections import Counter
from statistics import fmean

from slurmtune_api.evaluation import are_too_many_failed
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.records import LossHistory, RolloutCounts
from slurmtune_trainer.tasks.base import Rollout

_FEWEST_STEPS, _FEWEST_GROUPS, _RECENT_STEPS = 3, 32, 10
_FEWEST_ANSWERS = 100  # among fewer, a rare failure can reach a tenth by chance


def check_first_steps(history: LossHistory, total_steps: int) -> None:
    steps, groups = len(history.rollouts), sum(step.groups for step in history.rollouts)
    has_waited = steps >= min(_RECENT_STEPS, total_steps) or (steps >= _FEWEST_STEPS and groups >= _FEWEST_GROUPS)
    if has_waited and not any(step.mixed_groups for step in history.rollouts):
        found = f"In {steps} steps, none of {groups} prompts got answers with different rewards, so nothing is learned."
        raise InputError("NoRewardSignal", f"{found} {_advice(history)}")


def _advice(history: LossHistory) -> str:
    if not (rewards := [reward for reward in history.rewards if reward is not None]):
        return "No reward applied to their rows. Check each reward's reference and extract."
    if fmean(rewards) > 0.99:
        return "Every answer had the full reward. Use harder prompts, or a stricter reward."
    if 2 * sum(step.capped for step in history.rollouts) > sum(step.answers for step in history.rollouts):
        return (
            "Most answers were cut off. Raise rft.maxNewTokens, turn thinking off in model.chatTemplateKwargs, or "
            "start from a run of sft with model.fromRun."
        )
    if fmean(rewards) < 0.01:
        return "Every reward was 0. Start from a run of sft with model.fromRun, or add a reward for partial answers."
    return "Raise rft.temperature or rft.samples, or use a reward that tells answers apart."


def warning(history: LossHistory) -> str | None:
    recent = history.rollouts[-_RECENT_STEPS:] if history.rewards else []
    if failed := sum(step.failed for step in recent):
        return f"A reward failed on {failed} recent answers, which were left out. See the log."
    if len(recent) == _RECENT_STEPS and not any(step.mixed_groups for step in recent):
        return f"No prompt's rewards have differed for {_RECENT_STEPS} steps. Consider spec.finish."
    return None


def grading_failure(groups: list[list[Rollout]], earlier: list[RolloutCounts]) -> InputError | None:
    """For most of these answers, as when a judge is down, or for too many of the recent ones."""
    rollouts, recent = [rollout for group in groups for rollout in group], earlier[1 - _RECENT_STEPS :]
    if not (causes := Counter(rollout.failure for rollout in rollouts if rollout.failure)):
        return None
    failed, answers = causes.total(), len(rollouts)
    if 2 * failed <= answers:
        failed += sum(step.failed for step in recent)
        answers += sum(step.answers for step in recent)
        if answers < _FEWEST_ANSWERS or not are_too_many_failed(failed, answers):
            return None
    return InputError(
        "RewardFailed",
        f"Rewards failed on {failed} of the last {answers} answers. Most often {causes.most_common(1)[0][0]}. "
        "The steps so far are saved. Correct the reward, or if its server was down, rerun to go on.",
    )
