"""The part of a run's spec that decides its weights.

Defaults here are permanent: digests and fingerprints leave out every value that equals its default.
"""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from slurmtune_api.base import Model, Rule, matching
from slurmtune_api.graders import Grader
from slurmtune_api.units import DataSource, KubernetesName, MetricName, Source, count_or_text

Revision = Annotated[str, Field(min_length=1, max_length=255)]
Task = Literal["sft", "dpo", "pretrain", "evaluate", "predict", "rft", "distill"]
Method = Literal["lora", "qlora", "full"]
DataFormat = Literal["messages", "xlam", "sharegpt", "alpaca", "completion", "preference", "text"]
ToolFormat = Literal["native", "json"]

_REVISION_NEEDS_THE_HUB = Rule(
    "revision applies to a Hub id, not to a path or URL",
    "!has(self.revision) || (has(self.source) && !self.source.startsWith('/') && !self.source.contains('://'))",
    lambda self: self.revision is None or is_hub_id(self.source),
)
_ROWS_OR_SHARE = count_or_text(0, r"[0-9]{1,2}(\.[0-9]+)?%", "must be a number of rows, or a share such as 5%")
StepsOrEpoch = Annotated[
    int | Annotated[str, Field(max_length=8)], count_or_text(1, "epoch", "must be a number of steps, or epoch")
]
_WARMUP = 0.03
_SHARE_OF_STEPS = Rule(
    "must be a share of the steps, such as 0.1. For a number of steps, use warmupSteps",
    "double(self) < 1.0",
    lambda share: share < 1,
)
# As a minimum, the API server would round it down for a whole number, and take 0.
_NOT_GREEDY = Rule(
    "must be at least 0.1, since answers that are all the same teach nothing",
    "double(self) >= 0.1",
    lambda temperature: temperature >= 0.1,
)
_SUM_OF_SHARES = "self.map(d, has(d.share) ? double(d.share) : 0.0).sum()"


class TaskDefaults(NamedTuple):
    method: Method = "lora"
    adapter_learning_rate: float = 2e-4
    full_learning_rate: float = 2e-5
    trains: bool = True
    predicts: bool = False
    """Its result is an answer to each row, in place of weights and scores."""


TASK_DEFAULTS: dict[Task, TaskDefaults] = {
    "sft": TaskDefaults(),
    "dpo": TaskDefaults(adapter_learning_rate=1e-5, full_learning_rate=1e-6),
    "pretrain": TaskDefaults(method="full"),
    "evaluate": TaskDefaults(trains=False),
    "predict": TaskDefaults(trains=False, predicts=True),
    "rft": TaskDefaults(adapter_learning_rate=2e-5, full_learning_rate=2e-6),
    "distill": TaskDefaults(),
}
_UNTRAINED = [task for task, defaults in TASK_DEFAULTS.items() if not defaults.trains]


def is_hub_id(source: str | None) -> bool:
    return source is not None and not source.startswith("/") and "://" not in source


class BaseModelSpec(Model):
    rules = (
        _REVISION_NEEDS_THE_HUB,
        Rule(
            "set source or fromRun", "has(self.source) || has(self.fromRun)", lambda self: self.source or self.from_run
        ),
        Rule(
            "set at most one of adapter, fromRun and fromScratch",
            "[has(self.adapter), has(self.fromRun), has(self.fromScratch) && self.fromScratch].filter(x, x).size() < 2",
            lambda self: sum(map(bool, (self.adapter, self.from_run, self.from_scratch))) < 2,
        ),
    )

    source: Source | None = None
    """A Hugging Face Hub id, or the absolute path of a model's folder on the cluster."""
    revision: Revision | None = None
    """A branch, tag or commit on the Hub. It is pinned when the run is prepared. Default: main."""
    adapter: Source | None = None
    """A LoRA adapter of that model, as a Hub id or a path, to continue from or to score."""
    from_run: KubernetesName | None = None
    """A run in this namespace. This one waits for it to succeed, then continues from its result, with its template
    and LoRA shape. That result is the DPO reference and scores.base."""
    tokenizer: Source | None = None
    """A Hub id or a folder to take the tokenizer from. Default: the adapter's if it has one, or the model's."""
    chat_template: Source | None = None
    """A Hub id, a folder or a .jinja file to take the chat template from. Default: the tokenizer's, or a plain one."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as enable_thinking. Training and scoring both use them."""
    add_tokens: list[Annotated[str, Field(max_length=64)]] = Field([], max_length=1024)
    """New tokens for the tokenizer. Their embeddings are trained, with LoRA too, and later runs inherit them."""
    from_scratch: bool = False
    """Start from random weights in the source's architecture."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""


class RowTemplate(Model):
    system: Annotated[str, Field(max_length=16384)] | None = None
    """The system prompt."""
    prompt: Annotated[str, Field(min_length=1, max_length=16384)] | None = None
    """The user's message. Default: the row's own prompt."""
    completion: Annotated[str, Field(min_length=1, max_length=16384)] | None = None
    """The answer to learn. Default: the row's own answer."""


class Dataset(Model):
    rules = (_REVISION_NEEDS_THE_HUB,)

    name: MetricName | None = None
    """In evaluation.datasets: also score these rows apart, as scores.datasets.NAME."""
    source: DataSource
    """A Hugging Face Hub id, an https or s3 URL, or the absolute path of a file, folder or glob on the cluster.
    Files are JSON, JSON Lines, CSV, Parquet or text."""
    config: Annotated[str, Field(min_length=1, max_length=255)] | None = None
    """Which configuration of a Hub data set to read."""
    split: Annotated[
        str,
        Field(max_length=128),
        matching(  # the name has letters of any script, digits, _, . and -
            r"[^\x00-,/:-@\[-^`{-\xa0]+(\[(-?[0-9]+%?)?:(-?[0-9]+%?)?\])?",
            "must be a split such as train, train[:200] or train[10%:]",
        ),
    ] = "train"
    """The split, with an optional slice of rows: train[:200], train[-10%:]. A file is the split train."""
    revision: Revision | None = None
    """A branch, tag or commit on the Hub. Default: main."""
    format: DataFormat | None = None
    """The format of the rows. Default: detected from their columns."""
    columns: dict[str, Annotated[str, Field(min_length=1, max_length=255)]] = Field({}, max_length=32)
    """For each column that the format needs, its name in this source, such as {prompt: Q, completion: A}."""
    template: RowTemplate | None = None
    """Makes a conversation of each row of a table. {subject} stands for that column. Other braces stay as they are."""
    ignore: list[Annotated[str, Field(min_length=1, max_length=255)]] = Field([], max_length=64)
    """Fields of a row, a message or a content part that are knowingly left out, so that nothing is said of them."""
    share: float | None = Field(None, gt=0, le=1)
    """This source's share of the training rows, reached by repeating or leaving out some. Default: by its size."""


def _shares_fit(datasets: list[Dataset]) -> bool:
    total = sum(dataset.share or 0 for dataset in datasets)
    return total < (1.001 if all(dataset.share for dataset in datasets) else 0.999)


Datasets = Annotated[
    list[Dataset],
    Field(min_length=1, max_length=32),
    Rule(
        "shares must add up to at most 1, and leave room for the sources that have none",
        f"{_SUM_OF_SHARES} < (self.all(d, has(d.share)) ? 1.001 : 0.999)",
        _shares_fit,
    ),
    Rule(
        "name belongs in evaluation.datasets. A Hub data set's configuration is config",
        "self.all(d, !has(d.name))",
        lambda datasets: not any(dataset.name for dataset in datasets),
    ),
]


class Data(Model):
    rules = (
        Rule(
            "set validation or holdoutRows, not both: with a validation file, all rows of datasets are trained on",
            "!has(self.validation) || self.validation.size() == 0 || !has(self.holdoutRows)",
            lambda self: not self.validation or self.holdout_rows is None,
        ),
        Rule(
            "validation uses each row once, as one set: leave out share and name",
            "!has(self.validation) || self.validation.all(d, !has(d.share) && !has(d.name))",
            lambda self: not any(dataset.share or dataset.name for dataset in self.validation),
        ),
    )

    max_length: int = Field(4096, ge=8, le=2**24)
    """The most tokens in a row. A longer row is skipped and counted, never cut. For pretrain, the block length."""
    max_skipped: float = Field(0.05, ge=0, le=1)
    """The share of rows that may be skipped before the run fails in prepare."""
    holdout_rows: Annotated[int | Annotated[str, Field(max_length=8)], _ROWS_OR_SHARE] | None = None
    """Rows held out for validation: a number, or a share such as 5%. Equal prompts stay on one side.
    Default: 2%, from 20 to 1,000 rows, and at most a fifth."""
    validation: list[Dataset] = Field([], max_length=32)
    """Sources to validate on, in place of held-out rows. They are also scored, unless evaluation.datasets is set."""
    tool_format: ToolFormat = "native"
    """How calls are written. native: the model's own syntax, or Hermes tags if it has none. json: a bare list."""
    reasoning: Literal["template", "inline", "drop"] = "template"
    """How an answer's thinking is trained. template: as the model writes it, with a warning if it has no way to.
    inline: in <think> tags before the answer. drop: not at all."""


class Lora(Model):
    rank: int = Field(16, ge=1, le=4096)
    """LoRA's rank, r."""
    alpha: float = Field(32.0, gt=0)
    """Updates are scaled by alpha / rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    targets: list[Annotated[str, Field(min_length=1, max_length=128)]] = Field([], max_length=64)
    """LoRA's target modules, such as q_proj. Default: all linear layers of the language model but the LM head."""
    experts: bool = True
    """Whether a mixture's routed experts and their router get an adapter too."""
    overrides: dict[str, Any] = {}
    """Any other field of PEFT's LoraConfig, such as use_rslora."""


class Dpo(Model):
    beta: float = Field(0.1, gt=0)
    """The strength of the KL penalty. Higher keeps the model closer to its reference."""


class Reward(Grader):
    weight: float = Field(1.0, gt=0, le=1000)
    """An answer's reward is the mean of its marks, with these weights."""


class Rft(Model):
    rewards: list[Reward] = Field([], max_length=8)
    """Graders that mark each sampled answer. They are scored too, like evaluation.graders, and come before those."""
    samples: int = Field(8, ge=2, le=256)
    """Answers sampled for each prompt. The model learns from how their rewards differ."""
    temperature: Annotated[float, _NOT_GREEDY] = Field(1.0, le=4)
    """The sampling temperature, from 0.1. Higher gives answers that differ more."""
    max_new_tokens: int = Field(256, ge=1, le=2**16)
    """The longest sampled answer."""


class Teacher(Model):
    rules = (
        _REVISION_NEEDS_THE_HUB,
        Rule(
            "set either source or fromRun",
            "has(self.source) != has(self.fromRun)",
            lambda self: (self.source is None) != (self.from_run is None),
        ),
        Rule(
            "adapter goes with source: fromRun brings its own",
            "!has(self.adapter) || has(self.source)",
            lambda self: self.adapter is None or self.source is not None,
        ),
    )

    source: Source | None = None
    """A Hugging Face Hub id, or the absolute path of a model's folder on the cluster."""
    revision: Revision | None = None
    """A branch, tag or commit on the Hub. Default: main."""
    adapter: Source | None = None
    """A LoRA adapter of that model, as a Hub id or a path."""
    from_run: KubernetesName | None = None
    """A run in this namespace whose result is the teacher. This one waits for it to succeed."""


class Distill(Model):
    teacher: Teacher | None = None
    """The model to learn from, with the student's vocabulary. Default: model.source with no adapter."""
    on_policy: bool = True
    """true: the student answers each prompt, and the loss is the reverse KL on those answers.
    false: the loss is the forward KL on the rows' own answers."""
    max_new_tokens: int = Field(256, ge=1, le=2**16)
    """With onPolicy, the student's longest answer."""


class Adam(Model):
    beta1: float = Field(0.9, ge=0, lt=1)
    """The decay of the mean of the gradients."""
    beta2: float = Field(0.999, ge=0, lt=1)
    """The decay of the mean of their squares."""
    epsilon: float = Field(1e-8, gt=0)
    """What is added to the denominator."""


class Training(Model):
    rules = (
        Rule(
            "set epochs or maxSteps, not both",
            "!(has(self.epochs) && has(self.maxSteps))",
            lambda self: self.epochs is None or self.max_steps is None,
        ),
        Rule(
            "set warmup or warmupSteps, not both",
            f"!has(self.warmupSteps) || !has(self.warmup) || double(self.warmup) == {_WARMUP}",
            lambda self: self.warmup_steps is None or self.warmup == _WARMUP,
        ),
    )

    epochs: float | None = Field(None, gt=0, le=10_000)
    """Passes over the training rows. Default: 1."""
    max_steps: int | None = Field(None, ge=1, le=10**9)
    """The number of optimiser steps, in place of epochs."""
    batch_size: int = Field(32, ge=1, le=10**6)
    """The global batch size: rows per optimiser step, which for rft are prompts. The result does not depend on how
    many GPUs share them."""
    learning_rate: float | None = Field(None, gt=0)
    """The peak learning rate. Default: 2e-4 for an adapter and 2e-5 for full tuning, a twentieth of that for dpo,
    a tenth for rft, and 3e-4 from scratch."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup: Annotated[float, _SHARE_OF_STEPS] = Field(_WARMUP, ge=0, json_schema_extra={"exclusiveMaximum": 1})
    """The share of the steps over which the learning rate rises."""
    warmup_steps: int | None = Field(None, ge=0, le=10**9)
    """The number of those steps, in place of warmup."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay."""
    optimizer: Literal["adamw", "adamw8bit"] = "adamw"
    """adamw8bit keeps its moments in a quarter of the memory."""
    adam: Adam = Adam()
    """AdamW's other settings."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Gradients are clipped to this norm; 0 turns clipping off."""
    seed: int = Field(42, ge=0, lt=2**31)
    """Seeds the initial weights, the shuffling and dropout."""
    validate_every: StepsOrEpoch | None = None
    """How often the held-out loss is measured: a number of steps, or epoch. It is also measured at the end.
    Default: about ten times."""
    select: Literal["last", "best"] = "last"
    """Which step is the result. best: the one with the lowest held-out loss, or for rft the highest reward.
    status.selectedStep names it."""
    patience: int | None = Field(None, ge=1, le=10**6)
    """Early stopping: end after this many validations in a row with no new best step. Use it with select: best."""

    @property
    def depends_on_validation(self) -> bool:
        return self.select == "best" or self.patience is not None

    @property
    def why_not_extensible(self) -> str | None:
        """Why a longer run would not begin with the same steps and validations."""
        if self.schedule != "constant":
            return f"a {self.schedule} schedule depends on the length"
        if self.warmup_steps is None and self.warmup:
            return "training.warmup is a share of the length"
        if self.depends_on_validation and not self.validate_every:
            return "without training.validateEvery, the validations depend on the length"
        return None


class Recipe(Model):
    rules: ClassVar[tuple[Rule, ...]] = (
        Rule(
            "model.fromScratch needs method full: an adapter cannot train random weights",
            "!has(self.method) || self.method == 'full' || !has(self.model.fromScratch) || !self.model.fromScratch",
            lambda self: self.method in (None, "full") or not self.model.from_scratch,
        ),
        Rule(
            "task predict has a trained model answer each row once: leave out share and model.fromScratch",
            "!(has(self.task) && self.task == 'predict') || "
            "!(self.datasets.exists(d, has(d.share)) || (has(self.model.fromScratch) && self.model.fromScratch))",
            lambda self: not self.predicts or not (self.model.from_scratch or any(d.share for d in self.datasets)),
        ),
        Rule(
            "data.validation is for tasks that train: list the rows in datasets",
            f"!(has(self.task) && self.task in {_UNTRAINED}) || "
            "!has(self.data) || !has(self.data.validation) || self.data.validation.size() == 0",
            lambda self: self.trains or not self.data.validation,
        ),
        Rule(
            "model.addTokens is for tasks that train: a result brings its own tokens",
            f"!(has(self.task) && self.task in {_UNTRAINED}) || "
            "!has(self.model.addTokens) || self.model.addTokens.size() == 0",
            lambda self: self.trains or not self.model.add_tokens,
        ),
        Rule(
            "task rft needs rft.rewards, and no other task takes them",
            "(has(self.task) && self.task == 'rft') == "
            "(has(self.rft) && has(self.rft.rewards) && self.rft.rewards.size() > 0)",
            lambda self: (self.task == "rft") == bool(self.rft.rewards),
        ),
        Rule(
            "distill.teacher is for task distill",
            "!has(self.distill) || !has(self.distill.teacher) || (has(self.task) && self.task == 'distill')",
            lambda self: self.distill.teacher is None or self.task == "distill",
        ),
    )

    task: Task = "sft"
    """sft: learn the answers. dpo: prefer the chosen answer of each pair. pretrain: learn all text, in packed blocks.
    rft: sample answers, and learn from their rewards. distill: learn a teacher's distribution.
    evaluate: train nothing, and score on all rows. predict: train nothing, and write an answer to each row."""
    method: Method | None = None
    """lora: a low-rank adapter on frozen weights. qlora: the same on 4-bit weights. full: all weights.
    Default: lora, or full for pretrain and from scratch."""
    model: BaseModelSpec
    """The model to start from."""
    datasets: Datasets
    """The data to train on. Rows of all sources are shuffled together."""
    data: Data = Data()
    """How rows become tokens, and which are held out."""
    lora: Lora = Lora()
    """LoRA's settings for a new adapter."""
    dpo: Dpo = Dpo()
    """Settings of the task dpo."""
    rft: Rft = Rft()
    """Settings of the task rft."""
    distill: Distill = Distill()
    """Settings of the task distill."""
    training: Training = Training()
    """The length of training, and the optimiser's settings."""

    @property
    def tuning(self) -> Method:
        """The method, with its default filled in."""
        return self.method or ("full" if self.model.from_scratch else TASK_DEFAULTS[self.task].method)

    @property
    def trains(self) -> bool:
        return TASK_DEFAULTS[self.task].trains

    @property
    def predicts(self) -> bool:
        return TASK_DEFAULTS[self.task].predicts

    @property
    def trains_all_weights(self) -> bool:
        return self.tuning == "full" and self.trains

    @property
    def learning_rate(self) -> float:
        defaults = TASK_DEFAULTS[self.task]
        usual = defaults.full_learning_rate if self.tuning == "full" else defaults.adapter_learning_rate
        return self.training.learning_rate or (3e-4 if self.model.from_scratch else usual)

    @property
    def teacher_run(self) -> str | None:
        return self.distill.teacher.from_run if self.distill.teacher else None

    @property
    def earlier_runs(self) -> list[str]:
        """The runs whose results it needs: its parent and its teacher."""
        return list(dict.fromkeys(filter(None, [self.model.from_run, self.teacher_run])))

    @property
    def can_shard(self) -> bool:
        """bitsandbytes quantises in blocks that do not survive a change in the number of shards."""
        return self.tuning != "qlora" and self.training.optimizer != "adamw8bit"
