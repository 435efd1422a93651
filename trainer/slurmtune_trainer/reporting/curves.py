"""The loss or the reward by step, and what was sampled, as points to draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean

from slurmtune_trainer.core.records import LossHistory
from slurmtune_trainer.reporting.axes import YAxis, round_unit

MAX_POINTS = 300
Point = tuple[float, float]


@dataclass(frozen=True)
class Curves:
    """Positions are in percent of the plot, so that its text keeps its size on any screen."""

    title: str
    training: list[Point]
    spread: list[Point]
    """The min-max band behind each point, so that downsampling hides no spike."""
    holdout: list[Point]
    best: Point | None
    """The best validation."""
    last: float
    steps_per_point: int
    step_ticks: dict[str, float]
    value_ticks: dict[str, float]


def training_curves(trained: LossHistory | None) -> Curves | None:
    """Of the loss or, where there are rewards, of those: the loss of a policy gradient says nothing."""
    if not trained or not trained.losses:
        return None
    title, values = ("Reward", trained.rewards) if trained.rewards else ("Loss", trained.losses)
    return _curves(title, values, trained.validations, trained.best_step())


def sampling_curves(trained: LossHistory | None) -> list[Curves]:
    if not trained or not (steps := trained.rollouts):
        return []
    values = {
        "Prompts whose rewards differ, in percent": [100 * one.mixed_groups / one.groups for one in steps],
        "Answer length, in tokens": [one.tokens / one.answers for one in steps],
        "Answers that were cut off, in percent": [100 * one.capped / one.answers for one in steps],
        "Answers that a reward failed on": [float(one.failed) for one in steps],
    }
    is_shown = [bool(trained.rewards), True, True, any(one.failed for one in steps)]
    return [_curves(title, own, {}, None) for title, own in compress(values.items(), is_shown)]


def _curves(title: str, by_step: Sequence[float | None], holdout: dict[int, float], best: int | None) -> Curves:
    values = [(step, value) for step, value in enumerate(by_step, 1) if value is not None]
    last_step = max([len(by_step), *holdout])
    height = YAxis.around([0, *(value for _, value in values), *holdout.values()])

    def place(step: float, value: float) -> Point:
        return round(100 * step / last_step, 2), height.of(value)

    size = math.ceil(len(by_step) / MAX_POINTS)
    groups = [values[start : start + size] for start in range(0, len(values), size)]
    middles = [(fmean(step for step, _ in group), [value for _, value in group]) for group in groups]
    outline = [place(step, max(group)) for step, group in middles]
    outline += [place(step, min(group)) for step, group in reversed(middles)]
    # Counted from the end, as the last measurement matters most.
    kept = sorted(holdout.items())[:: -max(1, math.ceil(len(holdout) / MAX_POINTS))][::-1]
    tick_steps = range(0, last_step + 1, math.ceil(round_unit(last_step)))
    return Curves(
        title=title,
        training=[place(step, fmean(group)) for step, group in middles],
        spread=outline if size > 1 else [],
        holdout=[place(step, value) for step, value in kept],
        best=place(best, holdout[best]) if best else None,
        last=values[-1][1],
        steps_per_point=size,
        step_ticks={f"{step:,}": place(step, 0)[0] for step in tick_steps},
        value_ticks=height.ticks,
    )
