"""Show a run on the cluster: its state, progress, loss and scores.

On a terminal it follows the run until it ends. Ctrl-C stops only the display.
"""

import argparse
import time
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from slurmtune_api.results import Progress, Scores
from slurmtune_api.run import FineTuneRun
from slurmtune_cli.cluster import kubectl
from slurmtune_cli.output import print_result

_COLOURS = {"Succeeded": "green", "Failed": "red", "Suspended": "yellow", "Pending": "yellow"}
_BLOCKS, _CURVE_LINES = " ▁▂▃▄▅▆▇█", 4
_SHARES = ("accuracy", "validCalls", "exactCalls", "falseCalls", "preferenceAccuracy")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the run")
    parser.add_argument("-w", "--watch", action="store_true", help="follow the run, also when not on a terminal")
    parser.add_argument("--once", action="store_true", help="show it once, also on a terminal")
    kubectl.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    console = Console(highlight=False)
    is_live = console.is_terminal and not (arguments.output or arguments.once)
    looks = _looks(kubectl.Kubectl(arguments), arguments.name, follow=is_live or arguments.watch)
    if is_live:
        with Live(console=console, auto_refresh=False) as live:
            for run in looks:
                live.update(view(run), refresh=True)
    else:
        said = ""
        for run in looks:
            if arguments.watch and said != (said := f"{run.status.state or 'Pending'}: {run.status.message or ''}"):
                Console(stderr=True, soft_wrap=True).print(Text(said))
        if arguments.output:
            print_result(run.status.model_dump(mode="json", exclude_none=True, exclude={"work"}), arguments.output)
        else:
            console.print(view(run))
    return int(run.status.state == "Failed")


def _looks(cluster: kubectl.Kubectl, name: str, *, follow: bool) -> Iterator[FineTuneRun]:
    while True:
        yield (run := cluster.run(name))
        if not follow or run.is_at_rest:
            return
        time.sleep(kubectl.POLL_SECONDS)


def view(run: FineTuneRun) -> RenderableType:
    """Every value is a Text, so that nothing in a message is taken for markup."""
    status, state = run.status, run.status.state or "Pending"
    title = Text.assemble(
        (run.metadata.name, "bold"), "  ", (state, _COLOURS.get(state, "cyan")), f" {status.reason or ''}"
    )
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    if status.progress and status.progress.total_steps:
        _add_progress(facts, status.progress)
    cost = "" if status.cost is None else f", cost {status.cost:,.2f}"
    job = status.jobs[-1] if status.jobs else None
    rows = {
        "GPU hours": f"{status.display.gpu_hours or 0}{cost}",
        "Job": job and f"{job.id}: {job.stage}, attempt {job.attempt}{f', on {job.nodes}' if job.nodes else ''}",
        "Scores": status.scores and _scores(status.scores),
        "Adapter": status.adapter_path,
        "Model": status.model_path,
        "Log": status.log_path if state == "Failed" else None,
    }
    for label, value in rows.items():
        if value:
            facts.add_row(label, Text(value))
    return Group(title, Text(status.message or "No operator has seen this run yet."), Text(), facts)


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
    base, tuned = scores.base.wire(), scores.tuned.wire()
    forms = dict.fromkeys(_SHARES, ".1%") | dict.fromkeys(("loss", "chatLoss"), ".3f")
    shown = [name for name in forms if name in base and name in tuned]
    return "\n".join(f"{name} {base[name]:{forms[name]}} -> {tuned[name]:{forms[name]}}" for name in shown)
