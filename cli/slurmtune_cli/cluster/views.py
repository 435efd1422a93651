"""A run, a sweep or an endpoint on a terminal. Every value is a Text, so that nothing is taken for markup."""

from typing import get_args

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from slurmtune_api.display import format_hours, format_score, format_value
from slurmtune_api.endpoint import EndpointStatus
from slurmtune_api.kinds import Subject
from slurmtune_api.results import Metric, Progress, Scores
from slurmtune_api.status import RunStatus
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_api.text import escape_controls

_COLOURS = {"Succeeded": "green", "Serving": "green", "Failed": "red", "Suspended": "yellow", "Pending": "yellow"}
_BLOCKS, _CURVE_LINES = " ▁▂▃▄▅▆▇█", 4


def view(subject: Subject) -> RenderableType:
    status, state = subject.status, subject.status.state or "Pending"
    name = (subject.metadata.name, "bold")
    title = Text.assemble(name, "  ", (state, _COLOURS.get(state, "cyan")), f" {status.reason or ''}")
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    if isinstance(status, RunStatus) and status.progress and status.progress.total_steps:
        _add_progress(facts, status.progress)
    cost = "" if status.cost is None else f", cost {status.cost:,.2f}"
    facts.add_row("GPU hours", f"{status.display.gpu_hours or 0}{cost}")
    message = escape_controls(status.message or "No operator has seen this yet.")
    parts: list[RenderableType] = [title, Text(message), Text(), facts]
    if isinstance(subject, FineTuneSweep):
        return Group(*parts, Text(), _leaderboard(subject))
    for label, value in _facts(subject.status).items():
        if value:
            facts.add_row(label, Text(value))
    return Group(*parts)


def _facts(status: RunStatus | EndpointStatus) -> dict[str, str | None]:
    job = status.jobs[-1] if status.jobs else None
    where = f", on {job.nodes}" if job and job.nodes else ""
    facts = {"Job": f"{job.id}: {job.stage}, attempt {job.attempt}{where}" if job else None}
    if isinstance(status, RunStatus):
        scores = _scores(status.scores) if status.scores else None
        facts |= {"Scores": scores, "Adapter": status.adapter_path, "Model": status.model_path}
    else:
        facts |= {"URL": status.url, "Address": status.address, "Models": ", ".join(status.models)}
    return facts | {"Log": status.log_path if status.state == "Failed" else None}


def _leaderboard(sweep: FineTuneSweep) -> Table:
    paths, objective = [parameter.path for parameter in sweep.spec.parameters], sweep.spec.objective
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ["Run", *(path.rpartition(".")[2] for path in paths), objective, "State", "GPU hours"]:
        table.add_column(Text(heading), overflow="fold")
    for place in sweep.status.leaderboard:
        score = "" if place.objective is None else format_score(objective, place.objective)
        state = place.reason if place.state in ("Failed", "Suspended") else place.state
        values = [format_value(place.values.get(path, "")) for path in paths]
        cells = [place.name, *values, score, state or "Pending", format_hours(place.gpu_hours)]
        table.add_row(*map(Text, cells), style="bold green" if place.name == sweep.status.best else None)
    return table


def _add_progress(facts: Table, progress: Progress) -> None:
    bar = Table.grid(padding=(0, 1))
    steps = f"{progress.step}/{progress.total_steps}{f', {progress.eta} left' if progress.eta else ''}"
    bar.add_row(ProgressBar(progress.total_steps, progress.step, width=36), steps)
    facts.add_row("Steps", bar)
    if progress.curve and len(progress.curve) > 1:
        facts.add_row("Loss", Text(_curve(progress.curve)))
    speed = [f"{progress.tokens_per_second:,} tokens/s"] if progress.tokens_per_second else []
    speed += [] if progress.gpu_utilization is None else [f"GPUs {progress.gpu_utilization:.0%} busy"]
    speed += [] if progress.power_watts is None else [f"{progress.power_watts:,} W"]
    if speed:
        facts.add_row("Speed", ", ".join(speed))


def _curve(losses: list[float]) -> str:
    low, high, eighths = min(losses), max(losses), 8 * _CURVE_LINES
    heights = [1 + round((eighths - 1) * (loss - low) / (high - low or 1)) for loss in losses]
    lines = [
        "".join(2 * _BLOCKS[min(max(height - floor, 0), 8)] for height in heights)
        for floor in range(eighths - 8, -1, -8)
    ]
    return "\n".join([f"{lines[0]} {high:g}", *lines[1:-1], f"{lines[-1]} {low:g}"])


def _scores(scores: Scores) -> str:
    pairs = {metric: (scores.base.value(metric), scores.tuned.value(metric)) for metric in get_args(Metric)}
    return "\n".join(
        f"{metric} {format_score(metric, base)} -> {format_score(metric, tuned)}"
        for metric, (base, tuned) in pairs.items()
        if base is not None and tuned is not None
    )
