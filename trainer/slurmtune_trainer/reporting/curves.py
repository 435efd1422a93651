"""The loss by step, as points to draw."""

import math
from dataclasses import dataclass
from statistics import fmean

from slurmtune_trainer.core.records import LossHistory
from slurmtune_trainer.reporting.axes import YAxis, round_unit

MAX_POINTS = 300
Point = tuple[float, float]


@dataclass(frozen=True)
class Curves:
    """Positions are in percent of the plot, so that its text keeps its size on any screen."""

    training: list[Point]
    spread: list[Point]
    """The min-max band behind each point, so that downsampling hides no spike."""
    holdout: list[Point]
    best: Point | None
    """The lowest held-out loss."""
    steps_per_point: int
    step_ticks: dict[str, float]
    loss_ticks: dict[str, float]


def loss_curves(trained: LossHistory | None) -> Curves | None:
    if not trained or not trained.losses:
        return None
    losses, holdout = trained.losses, sorted(trained.holdout_losses.items())
    last_step = max([len(losses), *trained.holdout_losses])
    height = YAxis.around([0, *losses, *trained.holdout_losses.values()])

    def place(step: float, loss: float) -> Point:
        return round(100 * step / last_step, 2), height.of(loss)

    size = math.ceil(len(losses) / MAX_POINTS)
    groups = [(start, losses[start : start + size]) for start in range(0, len(losses), size)]
    middles = [(start + (len(group) + 1) / 2, group) for start, group in groups]
    outline = [place(step, max(group)) for step, group in middles]
    outline += [place(step, min(group)) for step, group in reversed(middles)]
    # Counted from the end, as the last measurement matters most.
    kept = holdout[:: -max(1, math.ceil(len(holdout) / MAX_POINTS))][::-1]
    tick_steps = range(0, last_step + 1, math.ceil(round_unit(last_step)))
    return Curves(
        training=[place(step, fmean(group)) for step, group in middles],
        spread=outline if size > 1 else [],
        holdout=[place(step, loss) for step, loss in kept],
        best=place(best, trained.holdout_losses[best]) if (best := trained.best_step()) else None,
        steps_per_point=size,
        step_ticks={f"{step:,}": place(step, 0)[0] for step in tick_steps},
        loss_ticks=height.ticks,
    )
