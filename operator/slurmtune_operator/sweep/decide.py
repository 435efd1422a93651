"""Given a sweep and its runs, its next status and the runs to write or delete. Pure, like a run's decision."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from slurmtune_api.placement import Budget
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import STOPPED_EARLY_ANNOTATION, FineTuneSweep, SweepSpec, SweepStatus
from slurmtune_operator.sweep import budgets, summary
from slurmtune_operator.sweep.early_stopping import why_behind
from slurmtune_operator.sweep.grid import InvalidSweepError
from slurmtune_operator.sweep.scheduler import skip_shared_failures, start_trials
from slurmtune_operator.sweep.trials import Trial, edited, has_unread_hours, is_active, is_owned, trials_of


@dataclass(frozen=True)
class SweepDecision:
    status: SweepStatus
    writes: list[FineTuneRun] = field(default_factory=list)
    deletions: list[FineTuneRun] = field(default_factory=list)


def decide(
    sweep: FineTuneSweep, labelled: Sequence[FineTuneRun], taken: Collection[str], now: datetime
) -> SweepDecision:
    """`taken` are the names of runs that are not the sweep's."""
    spec, owned = sweep.spec, [run for run in labelled if is_owned(run, sweep)]
    try:
        trials = trials_of(sweep, labelled)
    except InvalidSweepError as error:
        stops = [_suspended(run) for run in owned if spec.suspend and _can_be_stopped(run)]
        return SweepDecision(summary.invalid_status(sweep, owned, str(error), now), stops)
    names = {trial.point.name for trial in trials}
    removed = [run for run in owned if run.metadata.name not in names]
    runs = [*removed, *(trial.run for trial in trials if trial.run)]
    status = budgets.with_spending(sweep, owned)
    for trial in trials:
        trial.phase = "skipped" if trial.point.name in taken else trial.phase
    skip_shared_failures(trials)

    active = [run for run in runs if is_active(run)]
    left = (spec.budget.gpu_hours or math.inf) - status.gpu_hours
    # A run is deleted only at rest, so that all its hours are on the sweep's record.
    edits = [*(_suspended(run) for run in removed if _can_be_stopped(run)), *_edits_for_active_runs(spec, trials)]
    writes = {run.metadata.name: run for run in [*edits, *_made_readable(spec, trials, runs)]}
    for run, hours in budgets.cut_to(left, active) if spec.budget.gpu_hours else []:
        writes[run.metadata.name] = edited(writes.get(run.metadata.name, run), budget=Budget(gpu_hours=hours))
    if not summary.is_suspended(spec):
        free = max(left - sum(map(budgets.unspent, active)), 0) if spec.budget.gpu_hours else math.inf
        writes |= {run.metadata.name: run for run in start_trials(spec, trials, free, len(active))}
    deletions = [run for run in removed if not is_active(run)]
    return SweepDecision(
        summary.update_summary(sweep, status, trials, taken, len(removed), now), [*writes.values()], deletions
    )


def _edits_for_active_runs(spec: SweepSpec, trials: Sequence[Trial]) -> Iterator[FineTuneRun]:
    """The edits that active runs need."""
    progress = {trial.point.name: trial.run.status.progress for trial in trials if trial.run and not trial.starts_over}
    curves = {name: own.holdout_by_share() for name, own in progress.items() if own}
    for trial in trials:
        if not ((run := trial.run) and _can_be_stopped(run)):
            continue
        own, may_stop_early = progress.get(trial.point.name), spec.early_stopping and run.status.state == "Training"
        others = (curve for name, curve in curves.items() if name != trial.point.name)
        # A new recipe would get the run's whole budget again, so it waits to be scheduled anew.
        if summary.is_suspended(spec) or trial.starts_over or (spec.qos and not trial.qos):
            yield _suspended(run)
        elif may_stop_early and run.is_seen and own and (why := why_behind(own, others)):
            yield edited(run, {STOPPED_EARLY_ANNOTATION: why}, suspend=True)
        else:
            wanted = trial.wanted(trial.qos, run.spec.budget.gpu_hours if spec.budget.gpu_hours else None)
            if (wanted.metadata, wanted.spec.choices()) != (run.metadata, run.spec.choices()):
                yield wanted


def _made_readable(spec: SweepSpec, trials: Sequence[Trial], runs: Sequence[FineTuneRun]) -> Iterator[FineTuneRun]:
    """Suspended, so that each reads its ledger and does no more."""
    wanted = {trial.point.name: trial.point.spec for trial in trials}
    for run in filter(has_unread_hours, runs):
        readable = FineTuneRun(metadata=run.metadata, spec=wanted.get(run.metadata.name, spec.template))
        yield edited(readable, profile=run.spec.profile, budget=run.spec.budget, suspend=True)


def _can_be_stopped(run: FineTuneRun) -> bool:
    return not (run.is_at_rest or run.spec.suspend or run.metadata.deletion_timestamp)


def _suspended(run: FineTuneRun) -> FineTuneRun:
    return edited(run, suspend=True)
