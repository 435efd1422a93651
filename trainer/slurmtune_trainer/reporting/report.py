"""report.html: a run's results on one page, with no scripts and no external resources."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from statistics import fmean

import yaml

from slurmtune_api.evaluation import GateRule
from slurmtune_api.exits import Exit
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.records import Attempt, LossHistory
from slurmtune_trainer.metrics.records import Answer
from slurmtune_trainer.reporting import report_data
from slurmtune_trainer.reporting.axes import YAxis, round_unit
from slurmtune_trainer.reporting.report_data import Comparison, ReportData, Score
from slurmtune_trainer.tasks.base import task_for

MAX_CHANGED_ANSWERS = 25
MAX_OTHER_ANSWERS = 10
LONGEST_TEXT = 4000
_EXIT_LABELS: dict[int | None, str] = {code: code.name.replace("_", " ").lower().replace("gpu", "GPU") for code in Exit}
MAX_POINTS = 300
Point = tuple[float, float]


@dataclass(frozen=True)
class JobCost:
    attempt: Attempt
    ending: str

    @property
    def gpu_hours(self) -> float:
        return self.attempt.gpus * self.attempt.seconds / 3600

    @property
    def usage(self) -> str | None:
        """How a training job spent its time."""
        attempt, usage = self.attempt, self.attempt.report.usage
        if not (usage and attempt.seconds):
            return None
        before, after = usage.first_step_at - attempt.started, attempt.started + attempt.seconds - usage.last_step_at
        parts = [f"{min(usage.step_seconds / attempt.seconds, 1):.0%} of the time in steps"]
        parts += [f"{_duration(max(before, 0))} before the first", f"{_duration(max(after, 0))} after the last"]
        if usage.gpu_utilization is not None and usage.power_watts is not None:
            parts.append(f"GPUs {usage.gpu_utilization:.0%} busy at {usage.power_watts:,} W")
        return ", ".join(parts)

    @property
    def cost(self) -> float | None:
        return None if self.attempt.price_per_hour is None else self.gpu_hours * self.attempt.price_per_hour


@dataclass(frozen=True)
class Examples:
    title: str
    total: int
    shown: list[tuple[Answer, Answer]]


def render_report(run: ReportData) -> str:
    environment = report_data.templates(autoescape=True)
    environment.filters |= {"clip": _clip, "duration": _duration, "moment": _timestamp, "amount": _amount}
    charges = _charges(run.attempts)
    costs = [charge.cost for charge in charges if charge.cost is not None]
    gate = [(_describe_rule(rule), rule.breach(run.scores)) for rule in run.gate]
    page = environment.get_template("report.html.jinja").render(
        run=run,
        task=task_for(run.recipe).title,
        gate=gate,
        breaches=sum(breach is not None for _, breach in gate),
        comparisons=report_data.comparisons(run.scores),
        bar=_bar,
        curves=loss_curves(run.trained),
        charges=charges,
        cost=sum(costs) if costs else None,
        examples=_examples(run.answers),
        settings=report_data.settings(run),
        recipe=_recipe_text(run.recipe),
    )
    # JSON data can hold half of a surrogate pair, which UTF-8 cannot.
    return page.encode(errors="replace").decode()


def _describe_rule(rule: GateRule) -> str:
    limits = [f"at least {rule.min:g}"] if rule.min is not None else []
    limits += [f"at most {rule.max:g}"] if rule.max is not None else []
    if (margin := rule.worse_by_at_most) is not None:
        limits += [f"at least {-margin:g} better than base" if margin < 0 else f"at most {margin:g} worse than base"]
    return f"{rule.metric} {' and '.join(limits)}"


def _charges(attempts: list[Attempt]) -> list[JobCost]:
    def ending(attempt: Attempt) -> str:
        if attempt.exit_code is None:
            return "wrote this report" if attempt is attempts[-1] else "killed"
        return _EXIT_LABELS.get(attempt.exit_code, f"exit code {attempt.exit_code}")

    return [JobCost(attempt, ending(attempt)) for attempt in attempts]


def _examples(answers: list[tuple[Answer, Answer]]) -> list[Examples]:
    fixed = [(base, tuned) for base, tuned in answers if tuned.right and not base.right]
    broken = [(base, tuned) for base, tuned in answers if base.right and not tuned.right]
    # Those that still differ from the reference say the most.
    others = sorted((pair for pair in answers if pair[0].right == pair[1].right), key=lambda pair: pair[1].right)
    groups = [
        Examples("Fixed", len(fixed), fixed[:MAX_CHANGED_ANSWERS]),
        Examples("Broken", len(broken), broken[:MAX_CHANGED_ANSWERS]),
        Examples("Others" if fixed or broken else "Samples", len(others), others[:MAX_OTHER_ANSWERS]),
    ]
    return [group for group in groups if group.total]


def _recipe_text(recipe: Recipe) -> str:
    choices = report_data.public_recipe(recipe).choices(of=Recipe)
    return str(yaml.safe_dump(choices, sort_keys=False, allow_unicode=True, width=4096))


def _clip(text: str, longest: int = LONGEST_TEXT) -> str:
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


def _duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def _timestamp(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M}"


def _amount(value: float) -> str:
    return "<0.01" if 0 < value < 0.005 else f"{value:,.2f}"


@dataclass(frozen=True)
class Curves:
    """Positions are in percent of the plot, so that its text keeps its size on any screen."""

    training: list[Point]
    spread: list[Point]
    """The min-max band behind each point, so that downsampling hides no spike."""
    holdout: list[Point]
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
        steps_per_point=size,
        step_ticks={f"{step:,}": place(step, 0)[0] for step in tick_steps},
        loss_ticks=height.ticks,
    )


def _bar(estimate: Score, within: Comparison) -> tuple[float, float, float]:
    """The length of a score's bar, and the two ends of its interval."""
    largest = max(max(side.value, *(side.interval or (0,))) for side in (within.base, within.tuned))
    full = 1 if estimate.is_share else largest or 1
    low, high = estimate.interval or (estimate.value, estimate.value)
    length, start, end = (round(100 * min(max(value / full, 0), 1), 2) for value in (estimate.value, low, high))
    return length, start, end
