"""The columns of `kubectl get`, which can show a field but not format it."""

from slurmtune_api.status import Display, RunStatus


def display(status: RunStatus) -> Display:
    progress, scores, hours = status.progress, status.scores, status.gpu_hours
    shown = Display(gpu_hours=f"{hours:.1f}" if hours >= 10 else f"{hours:.3f}" if 0 < hours < 0.1 else f"{hours:.2f}")
    if progress and progress.total_steps:
        shown.progress = f"{progress.step}/{progress.total_steps}"
    if status.jobs:
        shown.job = str(status.jobs[-1].id)
    if scores:
        shown.accuracy = f"{scores.tuned.accuracy:.1%}"
        if scores.base.valid_calls is not None and scores.tuned.valid_calls is not None:
            shown.valid_calls = f"{scores.base.valid_calls:.0%} -> {scores.tuned.valid_calls:.0%}"
    return shown
