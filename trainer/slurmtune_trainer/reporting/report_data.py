"""The data and labels that the report and the model card share."""

from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined

from slurmtune_api.evaluation import GateRule
from slurmtune_api.graders import Grader
from slurmtune_api.recipe import Dataset, Recipe
from slurmtune_api.results import DataSummary, Metrics, Scores
from slurmtune_trainer.core.records import Attempt, LossHistory
from slurmtune_trainer.core.redact import public_name
from slurmtune_trainer.data.store import DataInfo
from slurmtune_trainer.metrics.benchmarks.result import BenchmarkResult
from slurmtune_trainer.metrics.graders.marks import Mark
from slurmtune_trainer.metrics.records import Answer, SourceRow
from slurmtune_trainer.tasks.base import task_for

METHODS = {"lora": "LoRA", "qlora": "QLoRA", "full": "all weights"}
_OF_A_LOSS = "lowest held-out loss", "loss no longer fell"


@dataclass(frozen=True)
class ReportData:
    name: str
    fingerprint: str
    recipe: Recipe
    base_model: str
    """A Hub id or a path. With model.fromRun, the recipe may name none."""
    data: DataSummary
    trained: LossHistory | None
    """None for the task evaluate."""
    scores: Scores | None
    """None if no rows were held out."""
    answers: list[tuple[Answer, Answer]]
    """The base and the tuned model's answers to each prompt."""
    gate: list[GateRule]
    attempts: list[Attempt]
    """Oldest first."""
    asked: list[SourceRow] = field(default_factory=list)
    """The row behind each of `answers`. Empty for a run that 0.1.0 scored."""
    graders: list[Grader] = field(default_factory=list)
    marks: dict[str, list[tuple[Mark, Mark]]] = field(default_factory=dict)
    """For each grader, its marks for each of `answers`."""
    smallest_gains: dict[str, dict[str, float]] = field(default_factory=dict)
    """As in `Assessment`."""
    benchmarks: dict[str, BenchmarkResult] = field(default_factory=dict)
    """The tuned model's."""
    warnings: list[str] = field(default_factory=list)
    contents: DataInfo | None = None
    """Of the training rows. None once the cache has been deleted."""
    eval_datasets: list[Dataset] = field(default_factory=list)
    """Empty if the held-out rows were scored."""
    has_skipped_file: bool = False
    planned_steps: int = 0
    was_finished: bool = False
    """Whether spec.finish cut it short."""
    teacher: dict[str, Metrics] = field(default_factory=dict)
    """As in `Assessment`."""
    teachers_answers: list[Answer] = field(default_factory=list)

    @property
    def selected_step(self) -> int | None:
        return self.trained.best_step() if self.trained and self.recipe.training.select == "best" else None

    @property
    def ending(self) -> str:
        """What sets the result apart from that of the last planned step, if anything."""
        steps = len(self.trained.losses) if self.trained else self.planned_steps
        where, sentences = f"at step {steps:,} of {self.planned_steps:,}", []
        has_rewards = self.trained and self.trained.rewards
        best, better = ("highest held-out reward", "reward no longer rose") if has_rewards else _OF_A_LOSS
        if self.was_finished:
            sentences.append(f"Training was finished on request {where}, so this is not the whole run's result.")
        elif steps < self.planned_steps:
            sentences.append(f"Training stopped early {where}, as the held-out {better}.")
        if self.selected_step:
            sentences.append(f"The result is from step {self.selected_step:,}, which had the {best}.")
        return " ".join(sentences)

    @property
    def has_two_models(self) -> bool:
        """The task evaluate, with no adapter, scores one model as both base and tuned."""
        return self.recipe.trains or bool(self.recipe.model.adapter)


def settings(run: ReportData) -> dict[str, str]:
    """The values that training used, with their defaults filled in."""
    recipe, training, lora = run.recipe, run.recipe.training, run.recipe.lora
    found = {"Task": task_for(recipe).title}
    if recipe.trains:
        found["Method"] = METHODS[recipe.tuning]
        # A continued adapter keeps its own LoRA config, which the recipe does not hold.
        if recipe.tuning != "full" and not (recipe.model.adapter or recipe.model.from_run):
            found["Adapter"] = f"rank {lora.rank}, alpha {lora.alpha:g}, dropout {lora.dropout:g}"
            found["Layers"] = ", ".join(lora.targets) or "all linear"
        if recipe.model.add_tokens:
            found["New tokens"] = f"{len(recipe.model.add_tokens):,}"
        found |= task_for(recipe).settings()
        if run.trained:
            found["Steps"] = f"{len(run.trained.losses):,}"
        if not training.max_steps:
            found["Epochs"] = f"{training.epochs or 1:g}"
        found["Batch size"] = f"{training.batch_size:,}"
        warmup = f"{100 * training.warmup:g}%" if training.warmup_steps is None else f"{training.warmup_steps} steps of"
        found["Learning rate"] = f"{recipe.learning_rate:g}, {training.schedule}, {warmup} warm-up"
        found["Optimiser"] = f"{training.optimizer}, weight decay {training.weight_decay:g}"
        found["Optimiser"] += "".join(f", {name} {value:g}" for name, value in training.adam.choices().items())
        found["Seed"] = str(training.seed)
    return found | {"Length limit": f"{recipe.data.max_length:,} tokens"}


def public_recipe(recipe: Recipe) -> Recipe:
    def public(datasets: list[Dataset]) -> list[Dataset]:
        return [dataset.model_copy(update={"source": public_name(dataset.source)}) for dataset in datasets]

    data = recipe.data.model_copy(update={"validation": public(recipe.data.validation)})
    return recipe.model_copy(update={"datasets": public(recipe.datasets), "data": data})


@cache
def templates(*, autoescape: bool) -> Environment:
    # Not by path: jobs import this package from a zip.
    folder = files("slurmtune_trainer.reporting") / "templates"
    environment = Environment(
        loader=FunctionLoader(lambda name: (folder / name).read_text(encoding="utf-8")),
        autoescape=autoescape,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"thousands": "{:,}".format, "public_name": public_name}
    return environment
