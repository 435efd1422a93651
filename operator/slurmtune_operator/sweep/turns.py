"""Which waiting runs start now: within maxParallel, the shares of the QoS, and the budget."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import SweepSpec
from slurmtune_operator.sweep import allowances
from slurmtune_operator.sweep.scouting import Scouts
from slurmtune_operator.sweep.trials import Trial


def starts(spec: SweepSpec, trials: Sequence[Trial], free_hours: float, under_way: int) -> Iterator[FineTuneRun]:
    """Runs that have begun come first, since only a run that ends gives a score."""
    waiting = sorted((trial for trial in trials if trial.standing == "waiting"), key=lambda trial: trial.starts_over)
    scouts, usual = Scouts(trials), allowances.usual_hours([trial.run for trial in trials if trial.run])
    given = Counter(trial.qos for trial in trials)
    active = Counter(trial.qos for trial in trials if trial.standing == "active")
    for place, trial in enumerate(waiting):
        if under_way >= spec.max_parallel:
            return
        qos = _qos_for(trial, spec, given, active, len(trials))
        if scouts.must_wait(trial) or (spec.qos and not qos):
            continue
        allowance = None
        if spec.budget.gpu_hours:
            seats = min(spec.max_parallel - under_way, len(waiting) - place)
            if not (grant := _grant(trial, free_hours, seats, usual, is_alone=not under_way)):
                continue
            allowance, free_hours = grant
        scouts.started(trial)
        given[qos] += qos != trial.qos
        active[qos] += 1
        under_way, trial.standing = under_way + 1, "active"
        yield trial.wanted(qos, allowance)


def _qos_for(
    trial: Trial, spec: SweepSpec, given: Counter[str | None], active: Counter[str | None], runs: int
) -> str | None:
    def portion(name: str, whole: int) -> int:
        return math.ceil(round(whole * spec.qos[name] / sum(spec.qos.values()), 6))

    options = [trial.qos] if trial.qos else [name for name in spec.qos if given[name] < portion(name, runs)]
    with_room = [name for name in options if active[name] < portion(name, spec.max_parallel)]
    return min(with_room, key=lambda name: ((given[name] + 0.5) / spec.qos[name], name), default=None)


def _grant(trial: Trial, free: float, seats: int, usual: float, *, is_alone: bool) -> tuple[float, float] | None:
    """The run's budget, and what is free after that. Beside others, it starts only with enough to finish."""
    run, spec = trial.run, trial.point.spec
    counted = allowances.counted_hours(run) if run and not trial.starts_over else 0
    least = allowances.least_to_go_on(run) if run and counted else allowances.shortest_turn(spec)
    own_limit = spec.budget.gpu_hours or math.inf
    needed = min(max(least, min(usual, counted + free) if is_alone else usual), own_limit) - counted
    may_be_done = run and run.status.work.next == "done"  # which prepare finds out with no GPU
    if needed > free + 1e-9 and spec.resources.gpus and not may_be_done:
        return None
    share = free / max(1, min(seats, free // max(needed, 1e-6)))
    allowance = min(allowances.rounded(counted + share), own_limit)
    return allowance, free - max(allowance - counted, 0)
