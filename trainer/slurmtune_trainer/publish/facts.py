"""What the report and the model card both say, in the same words."""

from dataclasses import dataclass
from importlib.resources import files
from typing import Literal, get_args

from jinja2 import Environment, FunctionLoader, StrictUndefined

from slurmtune_api.recipe import Recipe
from slurmtune_api.results import LOSSES, LOWER_IS_BETTER, Metric, Metrics, Scores
from slurmtune_trainer.publish.story import Story
from slurmtune_trainer.redact import public_name

METHODS = {"lora": "LoRA", "qlora": "QLoRA", "full": "all weights"}
TASKS = {
    "sft": "Supervised fine-tuning",
    "dpo": "Preference tuning (DPO)",
    "pretrain": "Pre-training",
    "evaluate": "Evaluation",
}
_METRICS: dict[Metric, tuple[str, str]] = {
    "loss": ("Loss", "Per answer token, given the reference"),
    "accuracy": ("Token accuracy", "Answer tokens predicted right, given the reference"),
    "validCalls": ("Valid calls", "Answers that parse, name offered tools and fit their schemas"),
    "exactCalls": ("Exact calls", "Answers whose calls equal the reference"),
    "falseCalls": ("False calls", "Calls made where none was needed"),
    "chatLoss": ("Chat loss", "Loss on plain conversation, which shows forgetting"),
    "preferenceAccuracy": ("Preference accuracy", "Pairs whose chosen answer is the likelier"),
}


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None
    is_share: bool

    @property
    def text(self) -> str:
        return self._format(self.value)

    @property
    def range(self) -> str:
        return " to ".join(map(self._format, self.interval or ()))

    def _format(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else f"{value:.3f}"


@dataclass(frozen=True)
class Comparison:
    metric: Metric
    label: str
    meaning: str
    samples: int | None
    base: Estimate
    tuned: Estimate

    @property
    def lower_is_better(self) -> bool:
        return self.metric in LOWER_IS_BETTER

    @property
    def change(self) -> str:
        difference = self.tuned.value - self.base.value
        return f"{100 * difference:+z.1f} points" if self.base.is_share else f"{difference:+z.3f}"

    @property
    def trend(self) -> Literal["better", "worse", "unclear", "unchanged"]:
        if self.base.text == self.tuned.text:
            return "unchanged"
        base, tuned = self.base.interval, self.tuned.interval
        if base and tuned and base[0] <= tuned[1] and tuned[0] <= base[1]:
            return "unclear"
        return "better" if (self.tuned.value < self.base.value) == self.lower_is_better else "worse"


def comparisons(scores: Scores | None) -> list[Comparison]:
    return [
        Comparison(metric, *_METRICS[metric], scores.samples.get(metric), base, tuned)
        for metric in get_args(Metric)
        if scores and (base := _estimate(scores.base, metric)) and (tuned := _estimate(scores.tuned, metric))
    ]


def _estimate(metrics: Metrics, metric: Metric) -> Estimate | None:
    value, ends = metrics.value(metric), metrics.intervals.get(metric)
    if value is None:
        return None
    return Estimate(value, (ends[0], ends[1]) if ends else None, is_share=metric not in LOSSES)


def settings(story: Story) -> dict[str, str]:
    """The values that training used, with their defaults filled in."""
    recipe, training, lora = story.recipe, story.recipe.training, story.recipe.lora
    found = {"Task": TASKS[recipe.task]}
    if recipe.task != "evaluate":
        found["Method"] = METHODS[recipe.tuning]
        # An adapter that is continued keeps its own shape, which the recipe does not hold.
        if recipe.tuning != "full" and not (recipe.model.adapter or recipe.model.from_run):
            found["Adapter"] = f"rank {lora.rank}, alpha {lora.alpha:g}, dropout {lora.dropout:g}"
            found["Layers"] = ", ".join(lora.targets) or "all linear"
        if recipe.task == "dpo":
            found["Beta"] = f"{recipe.dpo.beta:g}"
        if story.trained:
            found["Steps"] = f"{len(story.trained.losses):,}"
        if not training.max_steps:
            found["Epochs"] = f"{training.epochs or 1:g}"
        found["Batch size"] = f"{training.batch_size:,}"
        found["Learning rate"] = f"{recipe.learning_rate:g}, {training.schedule}, {100 * training.warmup:g}% warm-up"
        found["Optimiser"] = f"{training.optimizer}, weight decay {training.weight_decay:g}"
        found["Seed"] = str(training.seed)
    return found | {"Length limit": f"{recipe.data.max_length:,} tokens"}


def public_recipe(recipe: Recipe) -> Recipe:
    datasets = [dataset.model_copy(update={"source": public_name(dataset.source)}) for dataset in recipe.datasets]
    return recipe.model_copy(update={"datasets": datasets})


def templates(*, autoescape: bool) -> Environment:
    # Not by path: jobs import this package from a zip.
    folder = files("slurmtune_trainer.publish") / "templates"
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
