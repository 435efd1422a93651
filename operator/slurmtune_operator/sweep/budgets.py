"""A sweep's budget, handed out as budgets of its runs.

What has been spent and what active runs may yet spend never add up to more than the budget. A run's own budget holds
with no operator, so the sweep's does too.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from statistics import median

from slurmtune_api.run import FineTuneRun, RunSpec
from slurmtune_api.status import Outcome
from slurmtune_api.sweep import FineTuneSweep, Spending, SweepStatus
from slurmtune_operator.run.workloads import is_prepared

_DELETED_RUNS = "gone"
_MIN_JOB_SECONDS = 20
_ROUNDING_SECONDS = 2  # Slurm counts whole seconds, so a job may end just past its budget


def counted_hours(run: FineTuneRun) -> float:
    """What counts against the run's budget. Until prepare has pinned the inputs, the count may restart at zero."""
    return run.status.gpu_hours if is_prepared(run) else 0


def unspent(run: FineTuneRun) -> float:
    return max((run.spec.budget.gpu_hours or math.inf) - counted_hours(run), 0)


def min_job_hours(spec: RunSpec) -> float:
    return spec.resources.gpus * _MIN_JOB_SECONDS / 3600


def min_hours_to_resume(run: FineTuneRun) -> float:
    """A job stops short of its budget to save, and no other starts for that remainder."""
    return max(run.status.gpu_hours, run.status.work.spent_budget or 0) + min_job_hours(run.spec)


def is_at_own_limit(run: FineTuneRun, wanted: RunSpec) -> bool:
    """Whether the template's budget or the tenant's has stopped it, so that no more of the sweep's would help."""
    if run.status.reason != "BudgetSpent":
        return False
    given, own = run.spec.budget.gpu_hours or math.inf, wanted.budget.gpu_hours or math.inf
    return given >= min(own, min_hours_to_resume(run))


def median_hours(runs: Sequence[FineTuneRun]) -> float:
    """What a run takes from start to end: as measured, or else as planned."""
    measured = [run.status.gpu_hours for run in runs if run.status.work.next == "done"]
    return median(measured or [run.status.plan.estimated_gpu_hours for run in runs if run.status.plan] or [0])


def cut_to(left: float, active: Sequence[FineTuneRun]) -> list[tuple[FineTuneRun, float]]:
    """Lower budgets, if the active runs may spend more than is left."""
    slack = sum(run.spec.resources.gpus for run in active) * _ROUNDING_SECONDS / 3600
    if sum(map(unspent, active)) <= (left := max(left, 0)) + slack:
        return []
    claims = [(run, min(unspent(run), left)) for run in active if unspent(run)]
    scale = left / max(sum(claim for _, claim in claims), left) if left else 0
    cuts = [(run, rounded(counted_hours(run) + scale * claim)) for run, claim in claims]
    return [(run, hours) for run, hours in cuts if hours < (run.spec.budget.gpu_hours or math.inf)]


def rounded(hours: float) -> float:
    return max(math.floor(hours * 1e6), 1) / 1e6


def with_spending(sweep: FineTuneSweep, runs: Sequence[FineTuneRun]) -> SweepStatus:
    status = sweep.status.model_copy(deep=True)
    used = {run.metadata.uid: run.status for run in runs if run.status.total_gpu_hours}
    spent = {uid: _spending(own.total_gpu_hours, [own, *own.history]) for uid, own in used.items()}
    if gone := [spending for uid, spending in status.work.spent.items() if uid not in spent]:
        spent[_DELETED_RUNS] = _total(gone)
    total = _total(spent.values())
    status.work.spent, status.gpu_hours, status.cost = spent, total.gpu_hours, total.cost
    return status


def _spending(gpu_hours: float, parts: Iterable[Spending | Outcome]) -> Spending:
    costs = [part.cost for part in parts if part.cost is not None]
    return Spending(gpu_hours=round(gpu_hours, 6), cost=round(sum(costs), 6) if costs else None)


def _total(parts: Collection[Spending]) -> Spending:
    return _spending(sum(part.gpu_hours for part in parts), parts)
