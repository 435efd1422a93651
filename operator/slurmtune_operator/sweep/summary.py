"""What users read of a sweep: its state, hours, counts and leaderboard."""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import datetime

from slurmtune_api.display import format_hours, format_score
from slurmtune_api.kinds import UNREADABLE
from slurmtune_api.meta import condition
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import MOST_LEADERS, Counts, FineTuneSweep, SweepDisplay, SweepSpec, SweepState, SweepStatus
from slurmtune_operator.status import standard_conditions
from slurmtune_operator.sweep.budgets import with_spending
from slurmtune_operator.sweep.grid import caveats
from slurmtune_operator.sweep.trials import Trial, is_owned, leaderboard

Headline = tuple[SweepState, str | None, str]


def is_suspended(spec: SweepSpec) -> bool:
    return spec.suspend or spec.template.suspend


def invalid_status(sweep: FineTuneSweep, runs: Sequence[FineTuneRun], cause: str, now: datetime) -> SweepStatus:
    headline: Headline = "Failed", UNREADABLE if sweep.unreadable else "InvalidSweep", cause
    return _update_headline(sweep, with_spending(sweep, [run for run in runs if is_owned(run, sweep)]), headline, now)


def update_summary(
    sweep: FineTuneSweep, status: SweepStatus, trials: list[Trial], taken: Collection[str], removed: int, now: datetime
) -> SweepStatus:
    status.runs = Counts(total=len(trials), **Counter[str](trial.phase for trial in trials))
    board = leaderboard(trials)
    eligible = {trial.point.name for trial in trials if trial.may_be_best}
    first = next((place for place in board if place.name in eligible and place.objective is not None), None)
    status.leaderboard, status.best = board[:MOST_LEADERS], first.name if first else None
    score = format_score(sweep.spec.objective, first.objective or 0) if first else None
    status.display = SweepDisplay(runs=f"{status.runs.succeeded}/{len(trials)}", objective=score)
    if status.runs.active or removed:
        headline = _headline_while_running(sweep.spec, status, trials)
    elif taken and not is_suspended(sweep.spec):
        headline = "Pending", "NameTaken", f"The run {min(taken)} is not this sweep's. Delete it, or rename the sweep."
    else:
        headline = _headline_at_rest(sweep.spec, status, trials)
    return _update_headline(sweep, status, headline, now)


def _headline_while_running(spec: SweepSpec, status: SweepStatus, trials: Sequence[Trial]) -> Headline:
    if is_suspended(spec):
        return "Running", "Stopping", "Stopping the runs at a checkpoint."
    active = [trial.run.status for trial in trials if trial.run and trial.phase == "active"]
    if active and len(active) == status.runs.active and all(run.state == "Pending" and run.reason for run in active):
        return "Pending", active[0].reason, active[0].message or ""
    return "Running", None, _describe(spec, status)


def _headline_at_rest(spec: SweepSpec, status: SweepStatus, trials: Sequence[Trial]) -> Headline:
    counts, overview = status.runs, _describe(spec, status)
    if counts.waiting and is_suspended(spec):
        return "Suspended", "Suspended", f"{overview} To go on, use slurmtune resume or unset spec.suspend."
    if counts.waiting:
        spent = f"{status.gpu_hours:.4g} of {spec.budget.gpu_hours or 0:g} GPU hours are spent"
        return "Suspended", "BudgetSpent", f"{overview} {spent}. Raise budget.gpuHours to go on."
    if counts.succeeded:
        return "Succeeded", None, overview
    if any(trial.phase == "stopped" and not trial.is_stopped_early for trial in trials):
        return (
            "Suspended",
            "BudgetSpent",
            f"{overview} Raise template.budget.gpuHours, or the tenant's limit, to go on.",
        )
    failed = next((trial.run for trial in trials if trial.run and trial.phase == "failed"), None)
    if not failed:
        return "Failed", "NoRunSucceeded", f"{overview} Turn earlyStopping off to go on."
    note = " The objective counts as a rule of the gate." if failed.status.reason == "InvalidGate" else ""
    return "Failed", failed.status.reason, f"{overview} {failed.metadata.name}: {failed.status.message}{note}"


def _describe(spec: SweepSpec, status: SweepStatus) -> str:
    counts = ", ".join(f"{count} {phase}" for phase, count in status.runs if count and phase != "total")
    sentences = [f"Of {status.runs.total} runs: {counts}."]
    if status.best:
        sentences.append(f"The best is {status.best}, with {spec.objective} {status.display.objective}.")
    return " ".join([*sentences, *caveats(spec)])


def _update_headline(sweep: FineTuneSweep, status: SweepStatus, headline: Headline, now: datetime) -> SweepStatus:
    status.state, status.reason, status.message = headline
    status.conditions = [condition(*fact, status.conditions, now) for fact in standard_conditions(status)]
    status.observed_generation, status.work.rerun = sweep.metadata.generation, sweep.rerun_or(status.work.rerun)
    status.display.gpu_hours = format_hours(status.gpu_hours)
    return status
