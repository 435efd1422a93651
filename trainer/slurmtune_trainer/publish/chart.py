"""Where the marks of the report's charts go, in percent of the plot, so that its text keeps its size on any screen."""

import math
from dataclasses import dataclass
from statistics import fmean

from slurmtune_trainer.publish.axes import Height, round_unit
from slurmtune_trainer.publish.facts import Comparison, Estimate
from slurmtune_trainer.records import Trained

MOST_POINTS = 300
Point = tuple[float, float]


@dataclass(frozen=True)
class Curves:
    training: list[Point]
    spread: list[Point]
    """An outline from the lowest to the highest loss behind each point, so that thinning hides no spike."""
    holdout: list[Point]
    steps_per_point: int
    step_ticks: dict[str, float]
    loss_ticks: dict[str, float]


def loss_curves(trained: Trained | None) -> Curves | None:
    if not trained or not trained.losses:
        return None
    losses, holdout = trained.losses, sorted(trained.holdout_losses.items())
    last_step = max([len(losses), *trained.holdout_losses])
    height = Height.around([0, *losses, *trained.holdout_losses.values()])

    def place(step: float, loss: float) -> Point:
        return round(100 * step / last_step, 2), height.of(loss)

    size = math.ceil(len(losses) / MOST_POINTS)
    groups = [(start, losses[start : start + size]) for start in range(0, len(losses), size)]
    middles = [(start + (len(group) + 1) / 2, group) for start, group in groups]
    outline = [place(step, max(group)) for step, group in middles]
    outline += [place(step, min(group)) for step, group in reversed(middles)]
    # Counted from the end, as the last measurement matters most.
    kept = holdout[:: -max(1, math.ceil(len(holdout) / MOST_POINTS))][::-1]
    return Curves(
        training=[place(step, fmean(group)) for step, group in middles],
        spread=outline if size > 1 else [],
        holdout=[place(step, loss) for step, loss in kept],
        steps_per_point=size,
        step_ticks={
            f"{step:,}": place(step, 0)[0] for step in range(0, last_step + 1, math.ceil(round_unit(last_step)))
        },
        loss_ticks=height.ticks,
    )


def bar(estimate: Estimate, within: Comparison) -> tuple[float, float, float]:
    """The length of a score's bar, and the two ends of its interval."""
    largest = max(max(side.value, *(side.interval or (0,))) for side in (within.base, within.tuned))
    full = 1 if estimate.is_share else largest or 1
    low, high = estimate.interval or (estimate.value, estimate.value)
    length, start, end = (round(100 * min(max(value / full, 0), 1), 2) for value in (estimate.value, low, high))
    return length, start, end
