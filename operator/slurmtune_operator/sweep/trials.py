"""A trial: one combination of a sweep's values, its run, and its phase."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Literal

from slurmtune_api.base import GROUP, digest
from slurmtune_api.meta import RERUN_ANNOTATION, Metadata, Owner
from slurmtune_api.recipe import Recipe
from slurmtune_api.results import LOWER_IS_BETTER
from slurmtune_api.run import FineTuneRun, RunSpec
from slurmtune_api.sweep import (
    ALL_REWARDS,
    STOPPED_EARLY_ANNOTATION,
    SWEEP_LABEL,
    VALUES_ANNOTATION,
    FineTuneSweep,
    Place,
)
from slurmtune_operator.run.observe import unexplained_job
from slurmtune_operator.sweep import budgets
from slurmtune_operator.sweep.grid import InvalidSweepError, Point, Values, points

Phase = Literal["waiting", "active", "succeeded", "failed", "stopped", "skipped"]
_PASSED_ON_RERUN = f"{GROUP}/sweep-rerun"  # a run's own annotation is also its user's to set


def is_owned(run: FineTuneRun, sweep: FineTuneSweep) -> bool:
    return any(owner.uid == sweep.metadata.uid for owner in run.metadata.owner_references)


def has_unread_hours(run: FineTuneRun) -> bool:
    """It takes a job to read a lost job's hours from the ledger, and an unreadable spec starts none."""
    return bool(run.unreadable and unexplained_job(run.status))


def is_active(run: FineTuneRun) -> bool:
    """Whether its hours may still grow, so that it keeps its share of the budget."""
    return bool(run.metadata.deletion_timestamp) or not run.is_at_rest or has_unread_hours(run)


def values_of(run: FineTuneRun) -> Values:
    with suppress(ValueError, TypeError):
        return dict(json.loads(run.metadata.annotations.get(VALUES_ANNOTATION, "{}")))
    return {}


def edited(run: FineTuneRun, annotations: dict[str, str] | None = None, **changes: object) -> FineTuneRun:
    metadata = run.metadata.model_copy(update={"annotations": run.metadata.annotations | (annotations or {})})
    return run.model_copy(update={"metadata": metadata, "spec": run.spec.model_copy(update=changes)})


@dataclass
class Trial:
    sweep: FineTuneSweep
    point: Point
    run: FineTuneRun | None
    phase: Phase = "waiting"

    def __post_init__(self) -> None:
        self.phase = self._phase(self.run) if self.run else "waiting"

    @property
    def qos(self) -> str | None:
        """Which of the sweep's QoS the run has been given."""
        qos = self.run.spec.scheduling.qos if self.run else None
        return qos if qos in self.sweep.spec.qos else None

    @property
    def rerun(self) -> str:
        return self.sweep.rerun_or(self.sweep.status.work.rerun)

    @cached_property
    def has_its_recipe(self) -> bool:
        return bool(self.run and self.run.spec.choices(Recipe) == self.point.spec.choices(Recipe))

    @property
    def starts_over(self) -> bool:
        """Whether the sweep now wants other weights of the run, or its inputs read again."""
        is_rerun = self.run and self.run.metadata.annotations.get(_PASSED_ON_RERUN, "") != self.rerun
        return bool(is_rerun) or not self.has_its_recipe

    @property
    def may_be_best(self) -> bool:
        if not (self.run and self.has_its_recipe and self.run.is_seen and self.run.status.state == "Succeeded"):
            return False
        return not (self.run.status.finished_step or self.point.spec.evaluation.breaches(self.run.status.scores))

    @property
    def is_stopped_early(self) -> bool:
        is_marked = self.run and self.run.spec.suspend and STOPPED_EARLY_ANNOTATION in self.run.metadata.annotations
        return bool(is_marked) and self.sweep.spec.early_stopping and not self.starts_over

    def wanted(self, qos: str | None, gpu_hours: float | None) -> FineTuneRun:
        """The run as it should be while it is active."""
        sweep, run, name = self.sweep.metadata, self.run, self.point.name
        metadata = run.metadata.model_copy(deep=True) if run else Metadata(name=name, namespace=sweep.namespace)
        metadata.labels[SWEEP_LABEL] = sweep.name
        metadata.owner_references = [Owner(kind=self.sweep.kind, name=sweep.name, uid=sweep.uid)]
        metadata.annotations.pop(STOPPED_EARLY_ANNOTATION, None)
        metadata.annotations[VALUES_ANNOTATION] = json.dumps(self.point.values)
        if metadata.annotations.get(_PASSED_ON_RERUN, "") != self.rerun:
            metadata.annotations |= {_PASSED_ON_RERUN: self.rerun, RERUN_ANNOTATION: self.rerun}
        return FineTuneRun(metadata=metadata, spec=self._spec(qos, gpu_hours))

    def _spec(self, qos: str | None, gpu_hours: float | None) -> RunSpec:
        finish = bool(self.run and self.run.spec.finish and not self.starts_over)
        spec = self.point.spec.model_copy(deep=True, update={"suspend": False, "finish": finish})
        spec.scheduling.qos = qos or spec.scheduling.qos
        spec.budget.gpu_hours = min(filter(None, [spec.budget.gpu_hours, gpu_hours]), default=None)
        return spec

    def _phase(self, run: FineTuneRun) -> Phase:
        if is_active(run):
            return "active"
        status, wanted = run.status, self.point.spec
        if self.starts_over or not is_owned(run, self.sweep):
            return "waiting"
        if status.work.next == "done":  # so an edit to its placement would change nothing
            if (run.spec.evaluation, run.spec.output) != (wanted.evaluation, wanted.output):
                return "waiting"
            return "succeeded" if status.state == "Succeeded" else "failed"
        if status.state == "Failed":
            same = self._spec(self.qos, None)
            same.budget, same.suspend = run.spec.budget, run.spec.suspend
            has_lost_its_qos = self.sweep.spec.qos and not self.qos
            return "waiting" if has_lost_its_qos or same.choices() != run.spec.choices() else "failed"
        return "stopped" if self.is_stopped_early or budgets.is_at_own_limit(run, wanted) else "waiting"


def trials_of(sweep: FineTuneSweep, labelled: Sequence[FineTuneRun]) -> list[Trial]:
    found, spare = points(sweep, map(values_of, labelled)), {run.metadata.name: run for run in labelled}
    named, by_recipe = {point.name: spare.pop(point.name, None) for point in found}, defaultdict(list)
    for run in spare.values():
        by_recipe[digest(run.spec.choices(Recipe))].append(run)
    trials = []
    for point in found:
        # A new parameter changes every name. A run that has had its value all along stays, under its old one.
        alike = by_recipe[digest(point.spec.choices(Recipe))] if spare and not named[point.name] else []
        if renamed := next((run for run in alike if _agree(values_of(run), point.values)), None):
            alike.remove(renamed)
        own = renamed or named[point.name]
        trials.append(Trial(sweep, point._replace(name=own.metadata.name) if own else point, own))
    return trials


def _agree(one: Values, other: Values) -> bool:
    return all(one[path] == other[path] for path in one.keys() & other.keys())


def trials_on_record(sweep: FineTuneSweep, labelled: Sequence[FineTuneRun]) -> list[Trial]:
    """Also after an edit that has made the sweep invalid."""
    try:
        return trials_of(sweep, labelled)
    except InvalidSweepError:
        return [Trial(sweep, Point(run.metadata.name, values_of(run), run.spec), run) for run in labelled]


def _score(run: FineTuneRun, objective: str) -> float | None:
    if not (scores := run.status.scores):
        return None
    if objective != ALL_REWARDS:
        return scores.tuned.value(objective)
    # A reward counts for as many answers as it applies to.
    weights = {reward.name: reward.weight * scores.samples.get(reward.name, 0) for reward in run.spec.rft.rewards}
    if not all(name in scores.tuned.graders and weight for name, weight in weights.items()):
        return None
    return round(fmean([scores.tuned.graders[name] for name in weights], list(weights.values())), 4)


def leaderboard(trials: Sequence[Trial]) -> list[Place]:
    """Every run that exists, best first."""
    ranked = []
    for trial in trials:
        if run := trial.run:
            status, metric = run.status, trial.sweep.spec.objective
            score = _score(run, metric) if trial.has_its_recipe else None
            reason = "StoppedEarly" if trial.is_stopped_early and status.state == "Suspended" else status.reason
            facts = {"state": status.state, "reason": reason, "objective": score, "gpu_hours": status.gpu_hours}
            rank = (score or 0) * (1 if metric in LOWER_IS_BETTER else -1)
            headline = status.headline if trial.has_its_recipe else None
            place = Place(name=trial.point.name, values=trial.point.values, headline=headline, **facts)
            ranked.append(((score is None, not trial.may_be_best, rank), place))
    return [place for _, place in sorted(ranked, key=lambda entry: entry[0])]
