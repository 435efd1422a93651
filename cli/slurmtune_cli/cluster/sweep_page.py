"""A sweep's report: one page from its runs' statuses, which runs no script and loads nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from slurmtune_api.display import format_hours, format_score, format_value
from slurmtune_api.results import LOWER_IS_BETTER, Curve, Progress
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import FineTuneSweep, Parameter, Place
from slurmtune_operator.sweep.trials import leaderboard, trials_on_record
from slurmtune_trainer.reporting.axes import YAxis

_COLOURS, _MOST_LABELS = 8, 8


@dataclass(frozen=True)
class Plot:
    title: str
    labels: dict[str, float]
    ticks: dict[str, float]
    marks: dict[str, Curve]
    """By the run's name, in percent of the plot."""


def render(sweep: FineTuneSweep, runs: Sequence[FineTuneRun]) -> str:
    board = leaderboard(trials_on_record(sweep, runs))
    progress = {run.metadata.name: run.status.progress for run in runs}
    trained = {place.name: own for place in board if (own := progress[place.name]) and own.total_steps}
    measure = "reward" if any(own.has_rewards for own in trained.values()) else "loss"
    curves = [
        _over_time(f"Held-out {measure}", {name: own.holdout_by_share() for name, own in trained.items()}),
        _over_time(f"Training {measure}", {name: _training(own) for name, own in trained.items()}),
    ]
    loader = ChoiceLoader([PackageLoader("slurmtune_cli.cluster", "."), PackageLoader("slurmtune_trainer.reporting")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"hours": format_hours, "value": format_value}
    environment.filters["score"] = partial(format_score, sweep.spec.objective)
    return environment.get_template("sweep.html.jinja").render(
        sweep=sweep,
        board=board,
        colours={place.name: min(rank, _COLOURS) for rank, place in enumerate(board)},
        direction="lower" if sweep.spec.objective in LOWER_IS_BETTER else "higher",
        curves=list(filter(None, curves)),
        effects=list(filter(None, (_against(parameter, board) for parameter in sweep.spec.parameters))),
    )


def _training(progress: Progress) -> Curve:
    values, done = progress.curve or progress.reward_curve or [], progress.step / progress.total_steps
    return [(done * (index + 0.5) / len(values), value) for index, value in enumerate(values)]


def _over_time(title: str, curves: dict[str, Curve]) -> Plot | None:
    return _plot(title, {f"{share}%": share for share in range(0, 101, 25)}, curves)


def _against(parameter: Parameter, board: Sequence[Place]) -> Plot | None:
    scored = [place for place in board if place.objective is not None and parameter.path in place.values]
    values = [value for value in parameter.values if any(place.values[parameter.path] == value for place in scored)]
    values = sorted(values) if all(isinstance(value, int | float) for value in values) else values
    places = {format_value(value): (index + 0.5) / len(values) for index, value in enumerate(values)}
    dots = {
        place.name: [(places[shown], place.objective or 0)]
        for place in scored
        if (shown := format_value(place.values[parameter.path])) in places
    }
    labels = list(places.items())[:: 1 + (len(places) - 1) // _MOST_LABELS or 1]
    return _plot(parameter.path, {label: 100 * share for label, share in labels}, dots)


def _plot(title: str, labels: dict[str, float], curves: dict[str, Curve]) -> Plot | None:
    if not (values := [value for curve in curves.values() for _, value in curve]):
        return None
    height = YAxis.around(values)
    marks = {name: [(round(100 * x, 2), height.of(y)) for x, y in curve] for name, curve in curves.items()}
    return Plot(title, labels, height.ticks, marks)
