"""Given a sweep and its runs, its next status and the runs to write or delete. Pure, like a run's decision."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from slurmtune_api.placement import Budget
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import STOPPED_EARLY_ANNOTATION, FineTuneSweep, SweepSpec, SweepStatus
from slurmtune_operator.sweep import allowances, summary
from slurmtune_operator.sweep.grid import InvalidSweepError
from slurmtune_operator.sweep.scouting import skip_shared_mistakes
from slurmtune_operator.sweep.stopping import why_behind
from slurmtune_operator.sweep.trials import Trial, edited, is_owned, trials_of
from slurmtune_operator.sweep.turns import starts


@dataclass(frozen=True)
class Decision:
    status: SweepStatus
    writes: list[FineTuneRun] = field(default_factory=list)
    deletions: list[FineTuneRun] = field(default_factory=list)


def decide(sweep: FineTuneSweep, labelled: Sequence[FineTuneRun], taken: Collection[str], now: datetime) -> Decision:
    """`taken` are the names of runs that are not the sweep's."""
    spec, owned = sweep.spec, [run for run in labelled if is_owned(run, sweep)]
    try:
        trials = trials_of(sweep, labelled)
    except InvalidSweepError as error:
        stops = [_suspended(run) for run in owned if spec.suspend and _can_be_stopped(run)]
        return Decision(summary.refused(sweep, owned, str(error), now), stops)
    names = {trial.point.name for trial in trials}
    removed = [run for run in owned if run.metadata.name not in names]
    runs = [*removed, *(trial.run for trial in trials if trial.run)]
    status = summary.with_spending(sweep, owned)
    for trial in trials:
        trial.standing = "skipped" if trial.point.name in taken else trial.standing
    skip_shared_mistakes(trials)

    active = [run for run in runs if run.metadata.deletion_timestamp or not run.is_at_rest]
    left = (spec.budget.gpu_hours or math.inf) - status.gpu_hours
    # A run is deleted only at rest, so that all its hours are on the sweep's record.
    edits = [*(_suspended(run) for run in removed if _can_be_stopped(run)), *_steered(spec, trials)]
    writes = {run.metadata.name: run for run in edits}
    for run, hours in allowances.cut_to(left, active) if spec.budget.gpu_hours else []:
        writes[run.metadata.name] = edited(writes.get(run.metadata.name, run), budget=Budget(gpu_hours=hours))
    if not summary.is_suspended(spec):
        free = max(left - sum(map(allowances.unspent, active)), 0) if spec.budget.gpu_hours else math.inf
        writes |= {run.metadata.name: run for run in starts(spec, trials, free, len(active))}
    deletions = [run for run in removed if run.is_at_rest and not run.metadata.deletion_timestamp]
    return Decision(summary.summarise(sweep, status, trials, taken, len(removed), now), [*writes.values()], deletions)


def _steered(spec: SweepSpec, trials: Sequence[Trial]) -> Iterator[FineTuneRun]:
    """The edits that active runs need."""
    progress = {trial.point.name: trial.run.status.progress for trial in trials if trial.run and not trial.starts_over}
    curves = {name: own.holdout_by_share() for name, own in progress.items() if own}
    for trial in trials:
        if not ((run := trial.run) and _can_be_stopped(run)):
            continue
        own, is_judged = progress.get(trial.point.name), spec.early_stopping and run.status.state == "Training"
        others = (curve for name, curve in curves.items() if name != trial.point.name)
        # A new recipe would get the run's whole budget again, so it waits for a turn of its own.
        if summary.is_suspended(spec) or trial.starts_over or (spec.qos and not trial.qos):
            yield _suspended(run)
        elif is_judged and run.is_seen and own and (why := why_behind(own, others)):
            yield edited(run, {STOPPED_EARLY_ANNOTATION: why}, suspend=True)
        else:
            wanted = trial.wanted(trial.qos, run.spec.budget.gpu_hours if spec.budget.gpu_hours else None)
            if (wanted.metadata, wanted.spec.choices()) != (run.metadata, run.spec.choices()):
                yield wanted


def _can_be_stopped(run: FineTuneRun) -> bool:
    return not (run.is_at_rest or run.spec.suspend or run.metadata.deletion_timestamp)


def _suspended(run: FineTuneRun) -> FineTuneRun:
    return edited(run, suspend=True)
