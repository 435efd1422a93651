"""Which waiting runs start now: within maxParallel, the shares of the QoS and the budget, and after cache warm-up."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from slurmtune_api.base import digest
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import SweepSpec
from slurmtune_operator.run.workloads import is_prepared
from slurmtune_operator.sweep import budgets
from slurmtune_operator.sweep.grid import overlaps
from slurmtune_operator.sweep.trials import Trial

_INPUTS = ("profile", "env", "task", "model", "distill.teacher", "datasets", "data", "evaluation", "output", "tracking")
_ABOUT_INPUTS = re.compile(
    r"(Dataset|Hub|Tracker|Parent)\w+|Model(NotFound|Gated)|Invalid(Data|Dataset|Model|Gate)|\w+(Tokens|Rows)"
)
_HARMLESS = (
    *(f"training.{field}" for field in ("learningRate", "batchSize", "schedule", "warmup", "weightDecay", "seed")),
    *("training.maxGradNorm", "lora.alpha", "lora.dropout", "dpo.beta", "retries", "budget.gpuHours"),
)


def start_trials(spec: SweepSpec, trials: Sequence[Trial], free_hours: float, running: int) -> Iterator[FineTuneRun]:
    """Runs that have begun come first, since only a run that ends gives a score."""
    waiting = sorted((trial for trial in trials if trial.phase == "waiting"), key=lambda trial: trial.starts_over)
    warmup, usual = CacheWarmup(trials), budgets.median_hours([trial.run for trial in trials if trial.run])
    given = Counter(trial.qos for trial in trials)
    active = Counter(trial.qos for trial in trials if trial.phase == "active")
    for place, trial in enumerate(waiting):
        if running >= spec.max_parallel:
            return
        qos = _qos_for(trial, spec, given, active, len(trials))
        if warmup.must_wait(trial) or (spec.qos and not qos):
            continue
        gpu_hours = None
        if spec.budget.gpu_hours:
            slots = min(spec.max_parallel - running, len(waiting) - place)
            if not (allocation := _allocate(trial, free_hours, slots, usual, is_alone=not running)):
                continue
            gpu_hours, free_hours = allocation
        warmup.started(trial)
        given[qos] += qos != trial.qos
        active[qos] += 1
        running, trial.phase = running + 1, "active"
        yield trial.wanted(qos, gpu_hours)


def _qos_for(
    trial: Trial, spec: SweepSpec, given: Counter[str | None], active: Counter[str | None], runs: int
) -> str | None:
    def portion(name: str, whole: int) -> int:
        return math.ceil(round(whole * spec.qos[name] / sum(spec.qos.values()), 6))

    options = [trial.qos] if trial.qos else [name for name in spec.qos if given[name] < portion(name, runs)]
    with_room = [name for name in options if active[name] < portion(name, spec.max_parallel)]
    return min(with_room, key=lambda name: ((given[name] + 0.5) / spec.qos[name], name), default=None)


def _allocate(trial: Trial, free: float, slots: int, usual: float, *, is_alone: bool) -> tuple[float, float] | None:
    """The run's budget, and what is free after that. Beside others, it starts only with enough to finish."""
    run, spec = trial.run, trial.point.spec
    counted = budgets.counted_hours(run) if run and not trial.starts_over else 0
    least = budgets.min_hours_to_resume(run) if run and counted else budgets.min_job_hours(spec)
    own_limit = spec.budget.gpu_hours or math.inf
    needed = min(max(least, min(usual, counted + free) if is_alone else usual), own_limit) - counted
    may_be_done = run and run.status.work.next == "done"  # which prepare finds out with no GPU
    if needed > free + 1e-9 and spec.resources.gpus and not may_be_done:
        return None
    share = free / max(1, min(slots, free // max(needed, 1e-6)))
    gpu_hours = min(budgets.rounded(counted + share), own_limit)
    return gpu_hours, free - max(gpu_hours - counted, 0)


def skip_shared_failures(trials: Sequence[Trial]) -> None:
    """Marks as skipped the trials that share, with one that failed in prepare, every value that could be the cause."""
    prepared = [trial for trial in trials if _is_prepared(trial)]
    for failed in trials:
        if not (failed.run and failed.phase == "failed") or _is_prepared(failed):
            continue
        reason, paths = failed.run.status.reason, list(failed.point.values)
        is_about_inputs = _ABOUT_INPUTS.fullmatch(reason or "")
        suspects = _input_paths(failed) if is_about_inputs else [path for path in paths if path not in _HARMLESS]
        failed_key = _key(failed, suspects)
        if reason != "Cancelled" and all(_key(trial, suspects) != failed_key for trial in prepared):
            for trial in trials:
                if trial.phase == "waiting" and _key(trial, suspects) == failed_key:
                    trial.phase = "skipped"


class CacheWarmup:
    """One run prepares first, so that the others find its downloads and tokenized data in the cache."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self._cached = {_inputs(trial) for trial in trials if _is_prepared(trial)}
        self._warming = {_inputs(trial) for trial in trials if trial.phase == "active"} - self._cached
        self._pending = {_inputs(trial) for trial in trials if trial.run and trial.run.status.state == "Pending"}

    def must_wait(self, trial: Trial) -> bool:
        # The very first goes alone, since runs on other data may still share its model.
        return _inputs(trial) in self._warming or bool(self._warming - self._pending and not self._cached)

    def started(self, trial: Trial) -> None:
        self._warming |= {_inputs(trial)} - self._cached


def _is_prepared(trial: Trial) -> bool:
    return bool(trial.run and is_prepared(trial.run) and not trial.starts_over)


def _input_paths(trial: Trial) -> list[str]:
    return [path for path in trial.point.values if overlaps(path, *_INPUTS)]


def _inputs(trial: Trial) -> str:
    return _key(trial, _input_paths(trial))


def _key(trial: Trial, paths: list[str]) -> str:
    return digest([trial.point.values[path] for path in paths])
