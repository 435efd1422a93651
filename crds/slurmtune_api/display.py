"""The columns of `kubectl get`, which can show a field but not format it."""

import json
from collections.abc import Sequence

from slurmtune_api.results import LOSSES
from slurmtune_api.status import Display, RunStatus, WorkloadStatus


def format_hours(hours: float) -> str:
    return f"{hours:.1f}" if hours >= 10 else f"{hours:.3f}" if 0 < hours < 0.1 else f"{hours:.2f}"


def format_score(metric: str, value: float) -> str:
    return f"{value:.3f}" if metric in LOSSES else f"{value:.1%}"


def format_difference(metric: str, difference: float) -> str:
    """That of two shares is in percentage points."""
    return _signed(metric, difference) + ("" if metric in LOSSES else " points")


def format_interval(metric: str, ends: Sequence[float] | None) -> str:
    return " to ".join(_signed(metric, end) for end in ends or [])


def _signed(metric: str, value: float) -> str:
    return f"{value:+z.3f}" if metric in LOSSES else f"{100 * value:+z.1f}"


def format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def display(status: WorkloadStatus) -> Display:
    progress, shown = status.progress, Display(gpu_hours=format_hours(status.gpu_hours))
    if progress and progress.total_steps:
        shown.progress = f"{progress.step}/{progress.total_steps}"
    if status.jobs:
        shown.job = str(status.jobs[-1].id)
    if isinstance(status, RunStatus) and (scores := status.scores):
        shown.accuracy = None if scores.tuned.accuracy is None else f"{scores.tuned.accuracy:.1%}"
        if scores.base.valid_calls is not None and scores.tuned.valid_calls is not None:
            shown.valid_calls = f"{scores.base.valid_calls:.0%} -> {scores.tuned.valid_calls:.0%}"
    return shown
