"""Graders as rewards: an answer's reward is the weighted mean of the marks that apply to its row."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from slurmtune_api.base import Json, digest
from slurmtune_api.meta import RERUN_ANNOTATION
from slurmtune_api.recipe import Reward
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.store import EvalPrompt
from slurmtune_trainer.metrics.graders import grading
from slurmtune_trainer.metrics.graders.marker import Marker
from slurmtune_trainer.metrics.graders.marks import GraderError, Mark, Sample

ReadAnswer = Callable[[EvalPrompt, Json, list[int]], Sample]
"""From a prompt, its row and an answer's tokens, what graders are given."""


def rewards_digest(rewards: Sequence[Reward]) -> str | None:
    """Without what only decides whether a reward can be asked, so that correcting it loses no step."""
    asked = (reward.model_copy(update={"timeout": None, "key_variable": None}) for reward in rewards)
    return digest(list(map(grading.identity, asked))) if rewards else None


def edit_warnings(rewards: Sequence[Reward], pinned_digest: str | None) -> list[str]:
    with suppress(InputError):  # a source that cannot be read shows as failed marks
        if rewards_digest(rewards) != pinned_digest:
            return ["A reward's source has changed since training, so its score is not of the code that was learned."]
    return []


def check_unchanged(rewards: Sequence[Reward], pinned_digest: str | None) -> None:
    """The fingerprint stands for the code as prepare read it."""
    if rewards_digest(rewards) != pinned_digest:
        advice = (
            f"Put the earlier code back, or train with the new. Either way, then set the annotation {RERUN_ANNOTATION}."
        )
        raise InputError("InputsChanged", f"A reward's source has changed since this run was prepared. {advice}")


class Rewards:
    def __init__(self, rewards: Sequence[Reward], read: ReadAnswer, cache: Path, secrets: Collection[str]) -> None:
        """Loads their code once, so that an edit to its file cannot change a run under way."""
        self._rewards, self._read, self._cache = rewards, read, cache
        self._heartbeat: Callable[[], None] = lambda: None
        self._markers = [Marker(reward, lambda: self._heartbeat(), secrets) for reward in rewards]
        for reward, marker in zip(rewards, self._markers, strict=True):
            try:
                marker.load()
            except GraderError as error:
                error.log_detail(reward.name)
                raise InputError("RewardFailed", f"Reward {reward.name}: {error}. See the log.") from error

    def marks(self, answers: Sequence[tuple[EvalPrompt, Json, list[int]]], heartbeat: Callable[[], None]) -> list[Mark]:
        self._heartbeat = heartbeat
        samples = [self._read(*answer) for answer in answers]
        by_reward = [
            grading.marks_by(reward, marker, samples, self._cache, heartbeat)
            for reward, marker in zip(self._rewards, self._markers, strict=True)
        ]
        return [self._combined(marks) for marks in zip(*by_reward, strict=True)]

    def _combined(self, marks: Sequence[Mark]) -> Mark:
        """With one mark missing, the others would not be comparable to those of the answer's siblings."""
        pairs = list(zip(self._rewards, marks, strict=True))
        if error := next((f"in {reward.name}, {mark.error}" for reward, mark in pairs if mark.error), None):
            return Mark(error=error)
        weighted = [(mark.value, reward.weight) for reward, mark in pairs if mark.value is not None]
        return Mark(value=min(fmean(*zip(*weighted, strict=True)), 1)) if weighted else Mark()
