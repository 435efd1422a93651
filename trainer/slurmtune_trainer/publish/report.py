"""report.html: one page that tells how a run went, runs no script and loads nothing."""

from dataclasses import dataclass
from datetime import UTC, datetime

import yaml

from slurmtune_api.aftermath import GateRule
from slurmtune_api.exits import Exit
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.publish import chart, facts
from slurmtune_trainer.publish.story import Story
from slurmtune_trainer.records import Answer, Attempt

MOST_CHANGED_ANSWERS = 25
MOST_OTHER_ANSWERS = 10
LONGEST_TEXT = 4000
_ENDINGS: dict[int | None, str] = {code: code.name.replace("_", " ").lower().replace("gpu", "GPU") for code in Exit}


@dataclass(frozen=True)
class Charge:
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


def render_report(story: Story) -> str:
    environment = facts.templates(autoescape=True)
    environment.filters |= {"clip": _clip, "duration": _duration, "moment": _moment, "amount": _amount}
    charges = _charges(story.attempts)
    costs = [charge.cost for charge in charges if charge.cost is not None]
    gate = [(_demand(rule), rule.breach(story.scores)) for rule in story.gate]
    page = environment.get_template("report.html.jinja").render(
        story=story,
        task=facts.TASKS[story.recipe.task],
        gate=gate,
        breaches=sum(breach is not None for _, breach in gate),
        comparisons=facts.comparisons(story.scores),
        bar=chart.bar,
        curves=chart.loss_curves(story.trained),
        charges=charges,
        cost=sum(costs) if costs else None,
        examples=_examples(story.answers),
        settings=facts.settings(story),
        recipe=_recipe_text(story.recipe),
    )
    # JSON data can hold half of a surrogate pair, which UTF-8 cannot.
    return page.encode(errors="replace").decode()


def _demand(rule: GateRule) -> str:
    limits = [f"at least {rule.min:g}"] if rule.min is not None else []
    limits += [f"at most {rule.max:g}"] if rule.max is not None else []
    if (margin := rule.worse_by_at_most) is not None:
        limits += [f"at least {-margin:g} better than base" if margin < 0 else f"at most {margin:g} worse than base"]
    return f"{rule.metric} {' and '.join(limits)}"


def _charges(attempts: list[Attempt]) -> list[Charge]:
    def ending(attempt: Attempt) -> str:
        if attempt.exit_code is None:
            return "wrote this report" if attempt is attempts[-1] else "killed"
        return _ENDINGS.get(attempt.exit_code, f"exit code {attempt.exit_code}")

    return [Charge(attempt, ending(attempt)) for attempt in attempts]


def _examples(answers: list[tuple[Answer, Answer]]) -> list[Examples]:
    fixed = [(base, tuned) for base, tuned in answers if tuned.right and not base.right]
    broken = [(base, tuned) for base, tuned in answers if base.right and not tuned.right]
    # Those that still differ from the reference say the most.
    others = sorted((pair for pair in answers if pair[0].right == pair[1].right), key=lambda pair: pair[1].right)
    groups = [
        Examples("Fixed", len(fixed), fixed[:MOST_CHANGED_ANSWERS]),
        Examples("Broken", len(broken), broken[:MOST_CHANGED_ANSWERS]),
        Examples("Others" if fixed or broken else "Samples", len(others), others[:MOST_OTHER_ANSWERS]),
    ]
    return [group for group in groups if group.total]


def _recipe_text(recipe: Recipe) -> str:
    choices = facts.public_recipe(recipe).choices(of=Recipe)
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


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M}"


def _amount(value: float) -> str:
    return "<0.01" if 0 < value < 0.005 else f"{value:,.2f}"
