"""What jobs measure. Each type appears both in a job's report and in a run's status."""

from operator import not_
from typing import Annotated, Literal, get_args

from pydantic import Field
from pydantic.alias_generators import to_snake

from slurmtune_api.base import Model, matching

Stage = Literal["prepare", "train", "evaluate", "serve"]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Share = Annotated[float, Field(ge=0, le=1)]
# Reports name a metric by its place here, so a new one goes last. Its name needs a dot, which no grader's can have.
Metric = Literal[
    "loss",
    "accuracy",
    "validCalls",
    "exactCalls",
    "falseCalls",
    "chatLoss",
    "preferenceAccuracy",
    "exactMatch",
    "macroF1",
    "validJson",
    "jsonFields",
    "teacher.kl",
]
BUILT_IN_METRICS: tuple[Metric, ...] = get_args(Metric)
LOSSES: tuple[Metric, ...] = ("loss", "chatLoss", "teacher.kl")  # plain numbers. Every other metric is a share
LOWER_IS_BETTER: tuple[Metric, ...] = ("loss", "chatLoss", "falseCalls", "teacher.kl")
Optimization = Literal[
    "packing",
    "sharedPrefix",
    "lastLayer",
    "chunkedLoss",
    "fusedLora",
    "foldedLora",
    "oneDnn",
    "flashAttention",
    "compiledLayers",
    "groupedExperts",
    "linearAttention",
    "latestFlashAttention",
    "decodeGraph",
]
Saving = Optimization  # its released name
Verdict = Literal["better", "worse", "unclear"]
CURVE_POINTS = 24
Curve = list[tuple[float, float]]
Pair = Annotated[list[float], Field(min_length=2, max_length=2)]


class DataSummary(Model):
    rows: Count
    """Rows read. For pretrain, all rows here are blocks."""
    train_rows: Count
    """Rows in one epoch, after shares are applied."""
    holdout_rows: Count
    """Rows kept for scoring."""
    skipped_rows: Count
    """Rows that cannot be used. The log of prepare names them."""
    tokens: Count
    """Tokens in the training rows. For a task that samples its answers, in their prompts."""
    supervised_tokens: Count
    """How many of those belong to answers, and so are trained."""
    formats: list[str] = []
    """The format of each source's rows, in the order of datasets."""


class DeviceMesh(Model):
    replicate: Count
    """How many copies of the model there are."""
    shard: Count
    """How many GPUs share one copy."""
    experts: Count
    """Over how many of those a mixture's experts are spread. 1 without expert parallelism."""


class Plan(Model):
    strategy: Literal["ddp", "fsdp"]
    """ddp: each GPU holds the whole model. fsdp: each holds a part."""
    mesh: DeviceMesh | None = None
    """How the GPUs share the model."""
    why: str
    """The reason for that strategy."""
    trainable_parameters: Count
    """Parameters that training changes."""
    trained_layers: list[str]
    """The kinds of layer that they belong to."""
    memory_per_gpu_gib: float = Field(alias="memoryPerGpuGiB")
    """The estimated peak on each GPU."""
    checkpoint_gib: float = Field(alias="checkpointGiB")
    """The size of one checkpoint."""
    storage_gib: float = Field(alias="storageGiB")
    """The most that the run has on disk at once: downloads, tokens, checkpoints and results."""
    steps: Count
    """Optimiser steps."""
    estimated_gpu_hours: float
    """A rough estimate for training, from the arithmetic needed and the kind of GPU."""
    savings: list[Optimization] = []
    """The optimizations in use. They save work, and give the same loss and gradients."""
    skipped_savings: dict[str, str] = {}
    """Optimizations that this run does not support, each with the cause. The standard code runs in their place."""


class Progress(Model):
    step: Count = 0
    """Optimiser steps done."""
    total_steps: Count = 0
    """Optimiser steps in all."""
    loss: float | None = None
    """The last step's loss: per answer token, or for dpo per pair."""
    holdout_loss: float | None = None
    """The latest validation loss, on some of the held-out rows."""
    tokens_per_second: Count | None = None
    """Tokens a second, without padding, over all GPUs, in recent steps."""
    eta: str | None = None
    """How much longer training will take at this rate."""
    activity: str | None = None
    """What the job is doing when it is not taking steps."""
    gpu_utilization: Share | None = None
    """The share of recent time in which the GPUs ran kernels, from 0 to 1."""
    power_watts: Count | None = None
    """What all the run's GPUs draw together."""
    curve: Annotated[list[float], Field(max_length=CURVE_POINTS)] | None = None
    """The loss so far: the mean of each of up to 24 equal stretches of steps."""
    holdout_curve: Annotated[list[Pair], Field(max_length=CURVE_POINTS)] | None = None
    """Each measurement of holdoutLoss so far, as its step and its value."""
    reward: Share | None = None
    """For rft, which has no loss to show: the last step's mean reward."""
    holdout_reward: Share | None = None
    """The latest mean reward of greedy answers to held-out prompts."""
    reward_curve: Annotated[list[float], Field(max_length=CURVE_POINTS)] | None = None
    """Like curve, for reward."""
    holdout_reward_curve: Annotated[list[Pair], Field(max_length=CURVE_POINTS)] | None = None
    """Like holdoutCurve, for holdoutReward."""
    mixed_groups: Share | None = None
    """The share of the last step's prompts whose answers got different rewards. Only those teach anything."""
    answer_tokens: float | None = None
    """The mean length of the answers that the last step sampled."""
    capped_answers: Share | None = None
    """The share of those that reached maxNewTokens without ending."""
    warning: str | None = None
    """Set when GPUs sit idle, one rank is a straggler, or rewards give no signal."""

    @property
    def has_rewards(self) -> bool:
        return self.reward is not None or self.holdout_reward is not None

    def holdout_by_share(self) -> Curve:
        """The validation loss or reward by share of the steps, so that runs with other batch sizes can be compared."""
        curve = self.holdout_curve or self.holdout_reward_curve or []
        return [(step / self.total_steps, value) for step, value in curve if self.total_steps]

    def sentence(self) -> str:
        parts = [f"Step {self.step} of {self.total_steps}"]
        parts += [f"loss {self.loss:.4f}"] if self.loss is not None else []
        parts += [f"reward {self.reward:.3f}"] if self.reward is not None else []
        parts += [f"about {self.eta} left"] if self.eta else []
        return ", ".join(parts)


class Usage(Model):
    """How one training job has spent its time. Moments are in seconds since 1970."""

    first_step: Count = 0
    """The steps that were done before it."""
    first_step_at: float
    last_step_at: float
    step_seconds: float
    gpu_utilization: Share | None = None
    power_watts: Count | None = None


class Metrics(Model):
    loss: float | None = None
    """Loss per answer token, with teacher forcing. Absent where the rows have only prompts."""
    accuracy: Share | None = None
    """The share of answer tokens predicted right, with teacher forcing. Absent where loss is."""
    valid_calls: Share | None = None
    """Of prompts that need a call: the answer parses as it stands, names offered tools and fits their schemas."""
    exact_calls: Share | None = None
    """Of the same prompts: the calls equal the reference, in any order."""
    false_calls: Share | None = None
    """Of prompts that offer tools and need no call: the model made one."""
    chat_loss: float | None = None
    """Loss on the base model's own answers to bundled everyday prompts. A rise shows forgetting."""
    preference_accuracy: Share | None = None
    """Of pairs: the chosen answer is the likelier, per token."""
    exact_match: Share | None = None
    """Of answers that are no calls: equal to the reference, but for spaces at the ends."""
    macro_f1: Share | None = None
    """Where the references are labels: the mean of each label's F1, so that a rare one counts as much as the rest."""
    valid_json: Share | None = None
    """Where the references are JSON: the answer parses as it stands."""
    json_fields: Share | None = None
    """Where the references are JSON: the share of their fields that the answer has right."""
    teacher_kl: float | None = Field(None, alias="teacher.kl")
    """For distill: the KL divergence from the teacher, per answer token, in the direction of the loss."""
    graders: dict[str, Share] = Field({}, exclude_if=not_)
    """Each grader's mean mark."""
    failed_marks: dict[str, Count] = Field({}, exclude_if=not_)
    """For each grader, the answers that it failed on. They are left out of its mean."""
    benchmarks: dict[str, Share] = Field({}, exclude_if=not_)
    """Each benchmark's score."""
    capped_answers: Count = 0
    """Generated answers that reached the length limit without ending."""
    intervals: dict[str, Pair] = {}
    """For each metric, the two ends of its 95% confidence interval."""

    def value(self, metric: str) -> float | None:
        """Of a built-in metric, a grader or a benchmark."""
        if metric not in BUILT_IN_METRICS:
            return (self.graders | self.benchmarks).get(metric)
        found: float | None = getattr(self, to_snake(metric).replace(".", "_"))
        return found

    def measured(self) -> dict[str, float]:
        built_in = {str(metric): value for metric in BUILT_IN_METRICS if (value := self.value(metric)) is not None}
        return built_in | self.graders | self.benchmarks


class Change(Model):
    difference: float
    """Tuned minus base, on the same prompts."""
    interval: Pair | None = None
    """The two ends of its 95% confidence interval."""
    verdict: Verdict
    """better or worse only if chance is an unlikely cause."""


class DatasetScores(Model):
    base: Metrics
    """The model before training."""
    tuned: Metrics
    """The result, loaded from disk."""
    changes: dict[str, Change] = Field({}, exclude_if=not_)
    """For each metric, what tuning changed, from pairs of answers."""
    majority: Share | None = None
    """Where the references are labels: the exactMatch of always giving the commonest."""
    rows: Count
    """Rows that were scored. Those with an answer are behind loss and accuracy."""
    prompts: Count
    """Rows that got a generated answer."""
    samples: dict[str, Count] = {}
    """For each metric, the rows, prompts or pairs behind it."""
    headline_metric: str | None = None
    """The metric that says most about these rows."""


class Scores(DatasetScores):
    datasets: dict[str, DatasetScores] = Field({}, exclude_if=not_)
    """The same for each named data set alone."""

    def of(self, dataset: str | None) -> DatasetScores | None:
        return self.datasets.get(dataset) if dataset else self


class Check(Model):
    passed: bool
    """Whether all is well."""
    detail: str
    """What was found, or the cause and what to do."""


class Failure(Model):
    stage: Stage | None = None
    """The stage that failed."""
    node: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$"), matching(r"[\w.-]+", "must be ASCII")] | None = None
    """The node of the first rank that failed."""
    rank: Count | None = None
    """The first rank that failed."""
    exit_code: int | None = None
    """The job's exit code."""
    exception: str | None = None
    """The exception or signal that ended that rank."""
    location: str | None = None
    """Where: a line of the data, or of the code."""
