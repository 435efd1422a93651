"""The JSON files in a run's folder. docs/architecture.md has the layout."""

import math
from itertools import pairwise
from operator import not_
from pathlib import Path
from statistics import fmean
from typing import Literal, TypeVar

from pydantic import Field, ValidationError

from slurmtune_api.base import Json, Model
from slurmtune_api.recipe import Recipe
from slurmtune_api.results import CURVE_POINTS, DataSummary, Optimization, Progress, Stage, Usage

Stored = TypeVar("Stored", bound=Model)
RowKind = Literal["conversations", "pairs", "blocks"]
"""What a task trains on: answers to prompts, a chosen and a rejected answer, or text packed to a fixed length."""


class BytesPerToken(Model):
    fixed: float
    per_key: float = 0
    """More for each token of its row, where attention keeps its scores."""

    def in_row_of(self, length: int) -> float:
        return self.fixed + self.per_key * length


class LayerMemory(Model):
    """The activations of one layer."""

    kept: BytesPerToken
    """For the backward pass, as a mean over the layers."""
    kept_selectively: BytesPerToken
    """The same, under selective checkpointing."""
    working: BytesPerToken
    """The most that any layer has at once, during its backward pass."""


class ModelShape(Model):
    """A model's sizes, as the recipe would train it."""

    parameters: int
    stored_bytes: int
    """Bytes per parameter in the model's files."""
    trainable: int
    trained_layers: list[str]
    quantisable: int
    """Parameters that QLoRA holds in 4 bits. Embeddings are not among them."""
    active: int
    """Parameters used per token. In a mixture of experts, only the routed experts count."""
    expert_parameters: int = 0
    """Parameters of a mixture's routed experts, in all layers."""
    active_expert_parameters: int = 0
    trainable_in_experts: int = 0
    experts_per_token: int = 0
    largest_layer: int
    layers: int
    hidden: int
    queries: int
    keys: int
    feed_forward: int
    """The MLP's intermediate size, as one token uses it."""
    vocabulary: int
    new_rows: list[int] = []
    """The tokens whose embeddings the base model lacks, or has only as spare rows. `vocabulary` includes them."""
    is_grown: bool = False
    """Whether those made the vocabulary larger."""
    tied_embeddings: bool = False
    positions: int | None = None
    """The context limit of a model with a table of position embeddings, which crashes on longer inputs."""
    context: int | None = None
    """The longest input that the model was made for."""
    model_class: str | None = None
    """The class of Transformers that loads the model as it is trained. 0.1.0 did not record it."""
    dequantized_from: str | None = None
    """The class of the checkpoint's quantization config, such as Mxfp4Config, if it has one."""
    lora_targets: Json = {}
    """Settings of PEFT's LoraConfig that say which layers get an adapter, where PEFT's own choice would be wrong."""
    unshardable: str | None = None
    """Why FSDP cannot shard the model."""
    spreadable_experts: int = 0
    """How many routed experts a layer has, if expert parallelism can spread them. Otherwise 0."""
    layer_memory: LayerMemory | None = None
    """As traced in bf16. Without it, the plan estimates it from the sizes above."""
    sharded_layer_memory: LayerMemory | None = None
    """Where it differs under FSDP."""
    unsupported: dict[Optimization, str] = Field({}, alias="misfits")
    """The optimizations that its architecture rules out, each with the reason."""
    warnings: list[str] = []
    fingerprint_parts: Json = {}
    """Empty wherever 0.1.0 would train the same weights, so that those runs keep their fingerprint."""

    @property
    def size_bytes(self) -> int:
        return self.parameters * self.stored_bytes


class DataSizes(Model):
    """What the plan needs to know of the data."""

    summary: DataSummary
    longest: int
    longest_answer: int
    longest_prompt: int = 0
    """Only for a task that needs no answers. Its summary counts the tokens of the prompts alone."""
    warnings: list[str] = []
    """Short sentences. They name fields and quote no row, since every user of the cluster can read them."""


class TeacherInfo(Model):
    """A task's second model."""

    recipe: Recipe
    """One that only loads it, with its fromRun resolved."""
    shape: ModelShape
    vocabulary: int
    """How many real tokens both models have. Either LM head may be padded beyond them."""
    is_base: bool
    """It is the student's own base model, with no adapter."""
    shares_weights: bool
    """It is the student with its adapter switched off, so no second model is held."""


class PlanInputs(Model):
    """Everything that planning knows about a run without loading its weights."""

    recipe: Recipe
    """With model.fromRun resolved to the parent's result."""
    shape: ModelShape
    sizes: DataSizes
    total_steps: int
    first_step: int = 0
    """The steps that it took over from a recipe of another length."""
    validation_path: str | None = None
    """The tokens of data.validation."""
    teacher: TeacherInfo | None = None

    @property
    def second_model(self) -> ModelShape | None:
        """A teacher that has weights of its own."""
        return self.teacher.shape if self.teacher and not self.teacher.shares_weights else None


class InitialWeights(Model):
    """The weights that a run starts from."""

    model: str
    adapter: str | None = None
    original: str | None = None
    """The folder that `model` was made from, if that only has rows for new tokens more."""
    commit: str | None = None
    digest: str
    """A hash of the files' content."""
    stamp: str


class Finished(Model):
    """Where spec.finish cut a run short."""

    whole: str
    """The fingerprint of the whole run."""
    step: int


class Prepared(PlanInputs):
    """recipe.json: the inputs that prepare pinned."""

    format: Literal[1] = 1
    fingerprint: str
    start: InitialWeights
    teacher_weights: InitialWeights | None = None
    tokens_path: str
    rewards_digest: str | None = None
    """Of the rewards' settings and code, which may be in files that can change."""
    finished: Finished | None = None
    starts_over: str | None = None
    """A warning that a shorter run's work could not be taken over."""

    @property
    def last_step(self) -> int:
        return self.finished.step if self.finished else self.total_steps

    @property
    def is_extensible(self) -> bool:
        """Whether it keeps a checkpoint for a longer run to go on from."""
        return not (self.finished or self.recipe.training.why_not_extensible)


class RolloutCounts(Model):
    """Of the answers that one step sampled."""

    groups: int
    mixed_groups: int
    """Those whose rewards differ, and so give a gradient."""
    answers: int
    tokens: int
    capped: int
    failed: int
    """Answers that a reward's grader failed on."""


class LossHistory(Model):
    """training.json"""

    format: Literal[1] = 1
    losses: list[float] = []
    """The training loss of each step, from step 1."""
    holdout_losses: dict[int, float] = {}
    """The validation losses, by the step after which each was measured."""
    rewards: list[float | None] = Field([], exclude_if=not_)
    """Each step's mean, in a task with rewards. None if no reward applied to its rows."""
    holdout_rewards: dict[int, float] = Field({}, exclude_if=not_)
    """In such a task, these take the place of `holdout_losses`."""
    rollouts: list[RolloutCounts] = Field([], exclude_if=not_)
    """For each step, in a task that samples."""

    @property
    def validations(self) -> dict[int, float]:
        return self.holdout_rewards or self.holdout_losses

    def best_step(self) -> int | None:
        """The first with the lowest validation loss, or the highest held-out reward."""
        best = max if self.holdout_rewards else min
        return best(self.validations, key=self.validations.__getitem__, default=None)

    def progress(self, total_steps: int) -> Progress:
        progress = Progress(step=len(self.losses), total_steps=total_steps)
        held_out = _last(list(self.validations.values()))
        if self.rewards:  # the loss of a policy gradient says nothing
            rewards = [reward for reward in self.rewards if reward is not None]
            progress.reward, progress.reward_curve = _last(rewards), _curve(rewards)
            progress.holdout_reward, progress.holdout_reward_curve = held_out, _points(self.validations)
        else:
            progress.loss, progress.curve = _last(self.losses), _curve(self.losses)
            progress.holdout_loss, progress.holdout_curve = held_out, _points(self.validations)
        for last in self.rollouts[-1:]:
            progress.mixed_groups = round(last.mixed_groups / last.groups, 3) if self.rewards else None
            progress.answer_tokens = round(last.tokens / last.answers, 1)
            progress.capped_answers = round(last.capped / last.answers, 3)
        return progress


def _last(values: list[float]) -> float | None:
    return round(values[-1], 4) if values else None


def _points(by_step: dict[int, float]) -> list[list[float]] | None:
    points = [[step, float(f"{value:.4g}")] for step, value in by_step.items()]
    return points[:: -math.ceil(len(points) / CURVE_POINTS)][::-1] if points else None


def _curve(values: list[float]) -> list[float] | None:
    points = min(len(values), CURVE_POINTS)
    ends = [len(values) * point // points for point in range(points + 1)] if points else []
    return [float(f"{fmean(values[start:end]):.3g}") for start, end in pairwise(ends)] or None


class LastReport(Model):
    usage: Usage | None = None


class Attempt(Model):
    """jobs/<job name>.json: what a report needs of the ledger."""

    stage: Stage
    fingerprint: str | None = None
    started: float
    """Unix time."""
    seconds: float
    gpus: int
    price_per_hour: float | None = None
    exit_code: int | None = None
    """One of slurmtune_api.exits.Exit, or None for a job that still runs or was killed."""
    report: LastReport = LastReport()


def load(kind: type[Stored], path: Path) -> Stored | None:
    """None for a file that is missing or truncated."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        if error.errors()[0]["type"] != "json_invalid":
            raise
        return None
