"""A run, a sweep or an endpoint on a terminal. Every value is a Text, so that nothing is taken for markup."""

from collections.abc import Callable, Sequence

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from slurmtune_api.display import format_difference, format_hours, format_interval, format_score, format_value
from slurmtune_api.endpoint import EndpointStatus
from slurmtune_api.evaluation import Evaluation
from slurmtune_api.headline import headline, headline_metric
from slurmtune_api.kinds import Subject
from slurmtune_api.results import DatasetScores, Progress, Scores
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import RunStatus
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_api.text import escape_controls

_COLOURS = {"Succeeded": "green", "Serving": "green", "Failed": "red", "Suspended": "yellow", "Pending": "yellow"}
_VERDICT_COLOURS = {"better": "green", "worse": "red", "unclear": "dim"}
_BLOCKS, _CURVE_LINES = " ▁▂▃▄▅▆▇█", 4


def view(subject: Subject) -> RenderableType:
    status, state = subject.status, subject.status.state or "Pending"
    name = (subject.metadata.name, "bold")
    title = Text.assemble(name, "  ", (state, _COLOURS.get(state, "cyan")), f" {status.reason or ''}")
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    if isinstance(subject, FineTuneRun):
        _add_run(facts, subject)
    cost = "" if status.cost is None else f", cost {status.cost:,.2f}"
    facts.add_row("GPU hours", f"{status.display.gpu_hours or 0}{cost}")
    message = escape_controls(status.message or "This has yet to be reconciled.")
    parts: list[RenderableType] = [title, Text(message), Text(), facts]
    if isinstance(subject, FineTuneSweep):
        return Group(*parts, Text(), _leaderboard(subject))
    for label, value in _facts(subject.status).items():
        if value:
            facts.add_row(label, Text(value))
    if isinstance(subject, FineTuneRun) and (earlier := _earlier_results(subject)):
        facts.add_row("Earlier", Text(escape_controls("\n".join(earlier))))
    if isinstance(subject, FineTuneRun) and subject.status.scores:
        parts += _score_tables(subject.status.scores, subject.spec.scoring)
    return Group(*parts)


def _add_run(facts: Table, run: FineTuneRun) -> None:
    status = run.status
    if status.scores:  # a status from 0.1.0 has no headline of its own
        facts.add_row("Headline", Text(escape_controls(status.headline or headline(status.scores) or "none"), "bold"))
    for warning in status.warnings or []:
        facts.add_row("Warning", Text(escape_controls(warning), "yellow"))
    if status.progress and status.progress.total_steps:
        _add_progress(facts, status.progress, "Rows" if run.spec.predicts else "Steps")
    if status.finished_step:
        facts.add_row("Finished", Text(f"early, at step {status.finished_step}", "yellow"))
    if status.selected_step:
        facts.add_row("Selected", f"step {status.selected_step}, with the {status.best_measure}")
    if status.data and status.data.formats:
        facts.add_row("Format", Text(escape_controls(", ".join(status.data.formats))))


def _earlier_results(run: FineTuneRun) -> list[str]:
    """Newest first, each under the name that pull, chat and compare take."""
    lines = []
    for old in reversed(run.status.history):
        if old.fingerprint and (old.adapter_path or old.model_path or old.answers_path or old.predictions_path):
            notes = [old.headline, f"finished at step {old.finished_step}" if old.finished_step else None]
            notes += [old.reason if old.state == "Failed" else None, f"{format_hours(old.gpu_hours)} GPU hours"]
            lines.append(f"{run.metadata.name}@{old.fingerprint[:8]}  {', '.join(filter(None, notes))}")
    return lines


def _facts(status: RunStatus | EndpointStatus) -> dict[str, str | None]:
    job = status.jobs[-1] if status.jobs else None
    where = f", on {job.nodes}" if job and job.nodes else ""
    facts = {"Job": f"{job.id}: {job.stage}, attempt {job.attempt}{where}" if job else None}
    if isinstance(status, RunStatus):
        facts |= {"Adapter": status.adapter_path, "Model": status.model_path, "Report": status.report_path}
        facts |= {"Answers": status.answers_path, "Predictions": status.predictions_path}
    else:
        facts |= {"URL": status.url, "Address": status.address, "Models": ", ".join(status.models)}
    return facts | {"Log": status.log_path if status.state == "Failed" else None}


def _leaderboard(sweep: FineTuneSweep) -> Table:
    paths, objective = [parameter.path for parameter in sweep.spec.parameters], sweep.spec.objective
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ["Run", *(path.rpartition(".")[2] for path in paths), objective, "Headline", "State", "GPU hours"]:
        table.add_column(Text(heading), overflow="fold")
    for place in sweep.status.leaderboard:
        score = "" if place.objective is None else format_score(objective, place.objective)
        state = place.reason if place.state in ("Failed", "Suspended") else place.state
        values = [format_value(place.values.get(path, "")) for path in paths]
        cells = [place.name, *values, score, place.headline or "", state or "Pending", format_hours(place.gpu_hours)]
        table.add_row(*map(Text, cells), style="bold green" if place.name == sweep.status.best else None)
    return table


def _add_progress(facts: Table, progress: Progress, unit: str) -> None:
    bar = Table.grid(padding=(0, 1))
    steps = f"{progress.step}/{progress.total_steps}{f', {progress.eta} left' if progress.eta else ''}"
    bar.add_row(ProgressBar(progress.total_steps, progress.step, width=36), steps)
    facts.add_row(unit, bar)
    for title, curve in (("Train loss", progress.curve), ("Reward", progress.reward_curve)):
        if curve and len(curve) > 1:
            facts.add_row(title, Text(_curve(curve, progress.step)))
    if progress.holdout_curve:
        facts.add_row("Held-out loss", _held_out(progress.holdout_curve, min, "up"))
    if progress.holdout_reward_curve:
        facts.add_row("Held-out reward", _held_out(progress.holdout_reward_curve, max, "down"))
    if progress.answer_tokens is not None:
        mixed = [] if progress.mixed_groups is None else [f"rewards differ for {progress.mixed_groups:.0%} of prompts"]
        lengths = [f"{progress.answer_tokens:.0f} tokens", f"{progress.capped_answers or 0:.0%} cut off"]
        facts.add_row("Answers", ", ".join(lengths + mixed))
    speed = [f"{progress.tokens_per_second:,} tokens/s"] if progress.tokens_per_second else []
    speed += [] if progress.gpu_utilization is None else [f"GPUs {progress.gpu_utilization:.0%} busy"]
    speed += [] if progress.power_watts is None else [f"{progress.power_watts:,} W"]
    if speed:
        facts.add_row("Speed", ", ".join(speed))


def _curve(losses: list[float], step: int) -> str:
    """The scale is on the left, since a number at the right end would be read as the latest loss."""
    low, high, eighths = min(losses), max(losses), 8 * _CURVE_LINES
    heights = [1 + round((eighths - 1) * (loss - low) / (high - low or 1)) for loss in losses]
    lines = [
        "".join(2 * _BLOCKS[min(max(height - floor, 0), 8)] for height in heights)
        for floor in range(eighths - 8, -1, -8)
    ]
    labels = [f"max {high:g}", *[""] * (_CURVE_LINES - 2), f"min {low:g}", ""]
    first, last = "step 1", f"step {step}"
    lines.append(first + last.rjust(len(lines[0]) - len(first)) if len(losses) > 8 else f"steps 1 to {step}")
    return "\n".join(f"{label:{max(map(len, labels))}} {line}" for label, line in zip(labels, lines, strict=True))


def _held_out(curve: Sequence[Sequence[float]], best_of: Callable[..., Sequence[float]], worse: str) -> str:
    latest, best = curve[-1], best_of(curve, key=lambda point: point[1])
    words = [f"{value:g} at step {step:.0f}" for step, value in (latest, best)]
    return words[0] if latest[1] == best[1] else f"{words[0]}, {worse} from {words[1]}"


def _score_tables(scores: Scores, evaluation: Evaluation) -> list[RenderableType]:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("Score", overflow="fold")
    for heading in ("Base", "Tuned"):
        table.add_column(heading, justify="right", no_wrap=True)
    if any(part.changes for part in (scores, *scores.datasets.values())):
        table.add_column("Verdict", no_wrap=True)
        table.add_column("Change (95% interval)", overflow="fold")
    _add_scores(table, scores, indent="")
    for name, part in scores.datasets.items():
        table.add_row(Text(escape_controls(f"On {name}"), "bold"))
        _add_scores(table, part, indent="  ")
    asked_for = {*(grader.name for grader in evaluation.graders), *(one.task for one in evaluation.benchmarks)}
    is_whole = asked_for <= scores.tuned.measured().keys() and set(evaluation.dataset_names) <= scores.datasets.keys()
    return [Text(), table, *([] if is_whole else [Text("The report has the scores that are not here.", "dim")])]


def _add_scores(table: Table, scores: DatasetScores, indent: str) -> None:
    base, tuned = scores.base, scores.tuned
    before, after = base.measured(), tuned.measured()
    order = [headline_metric(scores), *tuned.graders, *tuned.failed_marks, *after]
    for metric in dict.fromkeys(filter(None, order)):
        values = [format_score(metric, side[metric]) if metric in side else "none" for side in (before, after)]
        cells = [Text(indent + escape_controls(metric)), *map(Text, values)]
        if change := scores.changes.get(metric):
            interval = f" ({format_interval(metric, change.interval)})" if change.interval else ""
            cells.append(Text(change.verdict, _VERDICT_COLOURS[change.verdict]))
            cells.append(Text(format_difference(metric, change.difference) + interval))
        table.add_row(*cells)
        if any(failed := [side.failed_marks.get(metric, 0) for side in (base, tuned)]):
            table.add_row(Text(f"{indent}  failed marks"), *(Text(str(count)) for count in failed), style="yellow")
    if scores.majority is not None:
        table.add_row(Text(f"{indent}majority label"), "", Text(f"{scores.majority:.1%}"), style="dim")
