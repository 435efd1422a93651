"""A sweep's budget, handed out as budgets of its runs.

What has been spent and what active runs may yet spend never add up to more than the budget. A run's own budget holds
with no operator, so the sweep's does too.
"""

import math
from collections.abc import Sequence
from statistics import median

from slurmtune_api.run import FineTuneRun, RunSpec
from slurmtune_operator.run.edits import is_prepared

_SHORTEST_TURN_SECONDS = 20
_ROUNDING_SECONDS = 2  # Slurm counts whole seconds, so a job may end just past its budget


def counted_hours(run: FineTuneRun) -> float:
    """What counts against the run's budget. Until prepare has spoken, the count may start again at zero."""
    return run.status.gpu_hours if is_prepared(run) else 0


def unspent(run: FineTuneRun) -> float:
    return max((run.spec.budget.gpu_hours or math.inf) - counted_hours(run), 0)


def shortest_turn(spec: RunSpec) -> float:
    return spec.resources.gpus * _SHORTEST_TURN_SECONDS / 3600


def least_to_go_on(run: FineTuneRun) -> float:
    """A job stops short of its budget to save, and no other starts for that remainder."""
    return max(run.status.gpu_hours, run.status.work.spent_budget or 0) + shortest_turn(run.spec)


def is_at_own_limit(run: FineTuneRun, wanted: RunSpec) -> bool:
    """Whether the template's budget or the tenant's has stopped it, so that no more of the sweep's would help."""
    if run.status.reason != "BudgetSpent":
        return False
    given, own = run.spec.budget.gpu_hours or math.inf, wanted.budget.gpu_hours or math.inf
    return given >= min(own, least_to_go_on(run))


def usual_hours(runs: Sequence[FineTuneRun]) -> float:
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
