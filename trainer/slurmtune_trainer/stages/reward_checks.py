"""Tries a run's rewards on its rows, and refuses those from which no GPU hour could teach anything."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy

from slurmtune_api.graders import Grader
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.records import PlanInputs
from slurmtune_trainer.data.store import Row, TokenizedData
from slurmtune_trainer.metrics.graders import grading
from slurmtune_trainer.metrics.graders.grading import evenly_spaced
from slurmtune_trainer.metrics.graders.marks import Sample
from slurmtune_trainer.metrics.graders.telling import Trial, has_reference, trial_of
from slurmtune_trainer.metrics.questions import perfect_answer, sample_of
from slurmtune_trainer.metrics.records import EvalSet
from slurmtune_trainer.runtime.reporter import Reporter
from slurmtune_trainer.tasks.base import task_for

_LOOKED_AT, _MARKED, _JUDGED = 10_000, 32, 4
_MEASURED, _TOLERATED_SHARE = 1000, 0.1
_COMPARING = ("exact", "contains", "number", "json", "calls")
_ANY_TEXT = "Let me think. I am not sure that I can answer this, but it might be one of 2 or 3 things."


class RewardChecks:
    def __init__(
        self, inputs: PlanInputs, cache: Path, reporter: Reporter, secrets: Collection[str], *, asks_judges: bool = True
    ) -> None:
        self._inputs, self._rewards, self._asks_judges = inputs, task_for(inputs.recipe).rewards, asks_judges
        self._reporter, self._heartbeat, self._secrets = reporter, reporter.heartbeat, secrets
        self._check = partial(grading.check, cache=cache, heartbeat=self._heartbeat, secret_variables=secrets)
        self._grade = partial(grading.grade, cache=cache, heartbeat=self._heartbeat, secret_variables=secrets)

    def run(self, tokens: TokenizedData, eval_set: EvalSet) -> list[str]:
        """Returns warnings, or raises InputError."""
        if not self._rewards:
            return []
        self._reporter.set_activity("trying the rewards")
        warnings = self._on_training_rows(tokens)
        validation = Path(self._inputs.validation_path or tokens.folder)
        for folder in dict.fromkeys([validation, *(Path(part.tokens_path) for part in eval_set.parts)]):
            warnings += self._on_held_out_rows(TokenizedData(folder), validates=folder == validation)
        return list(dict.fromkeys(warnings))

    def _on_training_rows(self, tokens: TokenizedData) -> list[str]:
        rows = numpy.unique(tokens.train_rows).tolist()
        samples = _samples(tokens, evenly_spaced(rows, _LOOKED_AT))
        usable = [self._usable(reward, samples) for reward in self._rewards]
        for reward, own in zip(self._rewards, usable, strict=True):
            if not own:
                raise grading.no_row_error(reward, samples)
            self._check_takes_any_text(reward, [samples[place] for place in evenly_spaced(list(own), _MARKED)])
        trials = [self._trial(reward, samples, own) for reward, own in zip(self._rewards, usable, strict=True)]
        warnings = self._conclude([trial for trial in trials if trial]) if all(trials) else []
        if without := len(samples) - len(set().union(*usable)):
            tried = "training rows" if len(samples) == len(rows) else "training rows that were tried"
            warnings.insert(0, f"No reward applies to {without} of the {len(samples)} {tried}, which teach nothing.")
        return warnings + self._length_warnings(tokens, evenly_spaced(rows, _MEASURED))

    def _check_takes_any_text(self, reward: Grader, samples: list[Sample]) -> None:
        """Code that takes the references and an empty answer can still fail on all that a model writes."""
        if reward.source:
            marks = self._grade(reward, [replace(sample, output_text=_ANY_TEXT) for sample in samples])
            if all(mark.error for mark in marks):
                found = f"Grader {reward.name}: on a wrong answer, {marks[0].error}."
                raise InputError("InvalidGrader", f"{found} Correct it, so that it marks any text.")

    def _length_warnings(self, tokens: TokenizedData, rows: list[int]) -> list[str]:
        """For rewards that want the row's whole answer, which one that is cut off cannot be."""
        whole = [one for one in self._rewards if one.type in _COMPARING and not (one.reference or one.json_schema)]
        limit = task_for(self._inputs.recipe).max_new_tokens
        lengths = [min(own) for row in rows if (own := _answer_lengths(tokens.row(row)))] if whole else []
        if (too_long := sum(length > limit for length in lengths)) <= _TOLERATED_SHARE * len(lengths):
            return []
        found = f"{too_long / len(lengths):.0%} of the references are longer than rft.maxNewTokens"
        return [f"{found}, so such an answer would be cut off. They have up to {max(lengths)} tokens."]

    def _on_held_out_rows(self, tokens: TokenizedData, *, validates: bool) -> list[str]:
        samples = _samples(tokens, tokens.contents.holdout[:_LOOKED_AT])
        idle = [reward.name for reward in self._rewards if samples and not self._usable(reward, samples)]
        recipe = self._inputs.recipe
        is_needed = validates and (recipe.data.validation or recipe.training.depends_on_validation)
        if is_needed and len(idle) == len(self._rewards):
            raise InputError(
                "InvalidGrader",
                f"No reward applies to the {len(samples)} rows to validate on, so there would be no held-out reward. "
                "Give data.validation rows like those of training.",
            )
        which = "the rows to validate on" if validates else "a set of evaluation.datasets"
        return [f"The reward {name} applies to none of {which}." for name in idle]

    def _usable(self, reward: Grader, samples: list[Sample]) -> dict[int, Sample]:
        """The rows that it applies to, by their place. It is run on a few, to find its own mistakes."""
        usable = grading.with_references(reward, samples, self._heartbeat, self._secrets)
        if usable and (self._asks_judges or reward.type != "judge"):
            self._check(reward, [samples[place] for place in evenly_spaced(list(usable), _MARKED)])
        return usable

    def _trial(self, reward: Grader, samples: list[Sample], usable: dict[int, Sample]) -> Trial | None:
        """None where no right answer is known."""
        is_judge = reward.type == "judge"
        known = [place for place in usable if has_reference(reward, samples[place])]
        places = evenly_spaced(known, _JUDGED if is_judge else _MARKED)
        if not places or (is_judge and not self._asks_judges):
            return None
        return trial_of(reward, [samples[at] for at in places], [usable[at] for at in places], self._grade)

    def _conclude(self, trials: list[Trial]) -> list[str]:
        if not any(trial.tells for trial in trials):
            name, first = self._rewards[0].name, trials[0]
            other = "" if first.other is None else f", another row's {first.other:.0%}"
            raise InputError(
                "InvalidReward",
                f"No reward marks a reference higher than a wrong answer: {name} gives a row's own answer "
                f"{first.reference:.0%}{other} and an empty one {first.empty:.0%}. Correct it, or add a reward that "
                "compares with the reference. If it wants answers in another form, write them so with "
                "template.completion, or list their column in ignore.",
            )
        if all(trial.other is not None and not trial.tells_from_other for trial in trials):
            return ["No reward marks a row's own answer higher than another row's, so only the form is learned."]
        return []


def _answer_lengths(row: Row) -> list[int]:
    runs = (run for sequence in row.sequences for is_answer, run in groupby(sequence.trained) if is_answer)
    return [len(list(run)) for run in runs]


def _samples(tokens: TokenizedData, rows: Sequence[int]) -> list[Sample]:
    asked = ((row, question) for row in rows if (question := tokens.row(row).question))
    return [sample_of(perfect_answer(one, tokens.contents.stop_token), tokens.item(row)) for row, one in asked]
