"""report.html: a run's results on one page, with no scripts and no external resources."""

import re
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import yaml

from slurmtune_api.evaluation import GateRule
from slurmtune_api.exits import Exit
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.records import Attempt
from slurmtune_trainer.metrics.graders.marker import column_text
from slurmtune_trainer.reporting import report_data
from slurmtune_trainer.reporting.comparisons import Comparison, ScoreSheet, score_sheets
from slurmtune_trainer.reporting.confusion import confusion_matrix
from slurmtune_trainer.reporting.curves import sampling_curves, training_curves
from slurmtune_trainer.reporting.report_data import ReportData
from slurmtune_trainer.reporting.sample_answers import sample_answers
from slurmtune_trainer.reporting.summary import summarize
from slurmtune_trainer.tasks.base import task_for

LONGEST_TEXT = 4000
_EXIT_LABELS: dict[int | None, str] = {code: code.name.replace("_", " ").lower().replace("gpu", "GPU") for code in Exit}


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


class GateLine(NamedTuple):
    demand: str
    breach: str | None
    score: Comparison | None


def render_report(run: ReportData) -> str:
    environment = report_data.templates(autoescape=True)
    environment.filters |= {"clip": _clip, "duration": _duration, "moment": _timestamp, "amount": _amount}
    charges, sheets = _charges(run.attempts), score_sheets(run)
    costs = [charge.cost for charge in charges if charge.cost is not None]
    gate = [GateLine(_describe_rule(rule), rule.breach(run.scores), _judged_by(rule, sheets)) for rule in run.gate]
    data_warnings = run.contents.warnings if run.contents else []
    page = environment.get_template("report.html.jinja").render(
        run=run,
        task=task_for(run.recipe).title,
        summary=summarize(run, sheets),
        gate=gate,
        breaches=sum(line.breach is not None for line in gate),
        warnings=[warning for warning in dict.fromkeys(run.warnings) if warning not in data_warnings],
        data_warnings=data_warnings,
        sheets=sheets,
        graders={grader.name: grader for grader in run.graders},
        failure_causes=_failure_causes(run),
        matrices={sheet.dataset: confusion_matrix(run, sheet.dataset) for sheet in sheets},
        curves=training_curves(run.trained),
        sampling_curves=sampling_curves(run.trained),
        charges=charges,
        cost=sum(costs) if costs else None,
        groups=sample_answers(run),
        column_text=column_text,
        first_row=re.split("(⟦.*?⟧)", run.contents.first_row, flags=re.DOTALL) if run.contents else [],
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
    limits += ["better than base, beyond chance"] if rule.better else []
    return f"{rule.subject} {' and '.join(limits)}"


def _judged_by(rule: GateRule, sheets: list[ScoreSheet]) -> Comparison | None:
    return next((sheet.rows.get(rule.metric) for sheet in sheets if sheet.dataset == rule.dataset), None)


def _failure_causes(run: ReportData) -> dict[str, list[tuple[str, int]]]:
    """For each grader, over both models' answers, the commonest first."""
    sides = (0, 1) if run.has_two_models else (1,)
    return {
        grader: Counter(error for both in marks for side in sides if (error := both[side].error)).most_common()
        for grader, marks in run.marks.items()
    }


def _charges(attempts: list[Attempt]) -> list[JobCost]:
    def ending(attempt: Attempt) -> str:
        if attempt.exit_code is None:
            return "wrote this report" if attempt is attempts[-1] else "killed"
        return _EXIT_LABELS.get(attempt.exit_code, f"exit code {attempt.exit_code}")

    return [JobCost(attempt, ending(attempt)) for attempt in attempts]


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
