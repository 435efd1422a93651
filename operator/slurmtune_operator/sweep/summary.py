"""What users read of a sweep: its state, hours, counts and leaderboard."""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import datetime

from slurmtune_api.display import format_hours, format_score
from slurmtune_api.kinds import UNREADABLE
from slurmtune_api.meta import condition
from slurmtune_api.results import LOWER_IS_BETTER
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import (
    MOST_LEADERS,
    Counts,
    FineTuneSweep,
    Place,
    Spending,
    SweepDisplay,
    SweepSpec,
    SweepState,
    SweepStatus,
)
from slurmtune_operator.conditions import standard_facts
from slurmtune_operator.sweep.grid import doubts
from slurmtune_operator.sweep.trials import Trial, is_owned

_GONE = "gone"
Headline = tuple[SweepState, str | None, str]


def is_suspended(spec: SweepSpec) -> bool:
    return spec.suspend or spec.template.suspend


def with_spending(sweep: FineTuneSweep, runs: Sequence[FineTuneRun]) -> SweepStatus:
    status = sweep.status.model_copy(deep=True)
    spent = {run.metadata.uid: _spending(run) for run in runs if run.status.total_gpu_hours}
    if gone := [spending for uid, spending in status.work.spent.items() if uid not in spent]:
        spent[_GONE] = _total(gone)
    total = _total(spent.values())
    status.work.spent, status.gpu_hours, status.cost = spent, total.gpu_hours, total.cost
    return status


def refused(sweep: FineTuneSweep, runs: Sequence[FineTuneRun], cause: str, now: datetime) -> SweepStatus:
    headline: Headline = "Failed", UNREADABLE if sweep.unreadable else "InvalidSweep", cause
    return _finished(sweep, with_spending(sweep, [run for run in runs if is_owned(run, sweep)]), headline, now)


def summarise(
    sweep: FineTuneSweep,
    status: SweepStatus,
    trials: Sequence[Trial],
    taken: Collection[str],
    removed: int,
    now: datetime,
) -> SweepStatus:
    status.runs = Counts(total=len(trials), **Counter[str](trial.standing for trial in trials))
    board = leaderboard(trials)
    eligible = {trial.point.name for trial in trials if trial.may_be_best}
    first = next((place for place in board if place.name in eligible and place.objective is not None), None)
    status.leaderboard, status.best = board[:MOST_LEADERS], first.name if first else None
    score = format_score(sweep.spec.objective, first.objective or 0) if first else None
    status.display = SweepDisplay(runs=f"{status.runs.succeeded}/{len(trials)}", objective=score)
    if status.runs.active or removed:
        headline = _under_way(sweep.spec, status, trials)
    elif taken and not is_suspended(sweep.spec):
        headline = "Pending", "NameTaken", f"The run {min(taken)} is not this sweep's. Delete it, or rename the sweep."
    else:
        headline = _at_rest(sweep.spec, status, trials)
    return _finished(sweep, status, headline, now)


def leaderboard(trials: Sequence[Trial]) -> list[Place]:
    """Every run that exists, best first."""
    ranked = []
    for trial in trials:
        if run := trial.run:
            status, metric = run.status, trial.sweep.spec.objective
            score = status.scores.tuned.value(metric) if status.scores and trial.has_its_recipe else None
            reason = "StoppedEarly" if trial.is_stopped_early and status.state == "Suspended" else status.reason
            facts = {"state": status.state, "reason": reason, "objective": score, "gpu_hours": status.gpu_hours}
            rank = (score or 0) * (1 if metric in LOWER_IS_BETTER else -1)
            place = Place(name=trial.point.name, values=trial.point.values, **facts)
            ranked.append(((score is None, not trial.may_be_best, rank), place))
    return [place for _, place in sorted(ranked, key=lambda entry: entry[0])]


def _under_way(spec: SweepSpec, status: SweepStatus, trials: Sequence[Trial]) -> Headline:
    if is_suspended(spec):
        return "Running", "Stopping", "Stopping the runs at a checkpoint."
    active = [trial.run.status for trial in trials if trial.run and trial.standing == "active"]
    if active and len(active) == status.runs.active and all(run.state == "Pending" and run.reason for run in active):
        return "Pending", active[0].reason, active[0].message or ""
    return "Running", None, _account(spec, status)


def _at_rest(spec: SweepSpec, status: SweepStatus, trials: Sequence[Trial]) -> Headline:
    counts, account = status.runs, _account(spec, status)
    if counts.waiting and is_suspended(spec):
        return "Suspended", "Suspended", f"{account} Set spec.suspend to false to go on."
    if counts.waiting:
        spent = f"{status.gpu_hours:.4g} of {spec.budget.gpu_hours or 0:g} GPU hours are spent"
        return "Suspended", "BudgetSpent", f"{account} {spent}. Raise budget.gpuHours to go on."
    if counts.succeeded:
        return "Succeeded", None, account
    if any(trial.standing == "stopped" and not trial.is_stopped_early for trial in trials):
        return "Suspended", "BudgetSpent", f"{account} Raise template.budget.gpuHours, or the tenant's limit, to go on."
    failed = next((trial.run for trial in trials if trial.run and trial.standing == "failed"), None)
    if not failed:
        return "Failed", "NoRunSucceeded", f"{account} Turn earlyStopping off to go on."
    note = " The objective counts as a rule of the gate." if failed.status.reason == "InvalidGate" else ""
    return "Failed", failed.status.reason, f"{account} {failed.metadata.name}: {failed.status.message}{note}"


def _account(spec: SweepSpec, status: SweepStatus) -> str:
    counts = ", ".join(f"{count} {standing}" for standing, count in status.runs if count and standing != "total")
    sentences = [f"Of {status.runs.total} runs: {counts}."]
    if status.best:
        sentences.append(f"The best is {status.best}, with {spec.objective} {status.display.objective}.")
    return " ".join([*sentences, *doubts(spec)])


def _finished(sweep: FineTuneSweep, status: SweepStatus, headline: Headline, now: datetime) -> SweepStatus:
    status.state, status.reason, status.message = headline
    status.conditions = [condition(*fact, status.conditions, now) for fact in standard_facts(status)]
    status.observed_generation, status.work.rerun = sweep.metadata.generation, sweep.rerun_or(status.work.rerun)
    status.display.gpu_hours = format_hours(status.gpu_hours)
    return status


def _spending(run: FineTuneRun) -> Spending:
    costs = [outcome.cost for outcome in [run.status, *run.status.history] if outcome.cost is not None]
    return Spending(gpu_hours=run.status.total_gpu_hours, cost=round(sum(costs), 6) if costs else None)


def _total(parts: Collection[Spending]) -> Spending:
    costs = [part.cost for part in parts if part.cost is not None]
    hours = round(sum(part.gpu_hours for part in parts), 6)
    return Spending(gpu_hours=hours, cost=round(sum(costs), 6) if costs else None)
