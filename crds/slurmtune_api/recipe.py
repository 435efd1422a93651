"""The part of a run's spec that decides its weights, and the part that decides its scores.

Defaults here are permanent: digests and fingerprints leave out every value that equals its default.
"""

from typing import Annotated, Any, Literal

from pydantic import Field

from slurmtune_api.base import Model, Rule, matching
from slurmtune_api.units import Source, count_or_text

Revision = Annotated[str, Field(min_length=1, max_length=255)]
DataFormat = Literal["messages", "xlam", "alpaca"]
ToolFormat = Literal["native", "json"]

_REVISION_NEEDS_THE_HUB = Rule(
    "revision applies to a Hub id, not to a path",
    "!has(self.revision) || !self.source.startsWith('/')",
    lambda self: self.revision is None or not self.source.startswith("/"),
)


class BaseModelSpec(Model):
    rules = (_REVISION_NEEDS_THE_HUB,)

    source: Source
    """A Hugging Face Hub id, or the absolute path of a model's folder on the cluster."""
    revision: Revision | None = None
    """A branch, tag or commit on the Hub. It is pinned when the run is prepared. Default: main."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as enable_thinking. Training and scoring both use them."""


class Dataset(Model):
    rules = (_REVISION_NEEDS_THE_HUB,)

    source: Source
    """A Hugging Face Hub id, or the absolute path of a JSON, JSON Lines or Parquet file on the cluster."""
    config: Annotated[str, Field(min_length=1, max_length=255)] | None = None
    """Which configuration of a Hub data set to read."""
    split: Annotated[
        str,
        Field(max_length=128),
        matching(
            r"[\w.-]+(\[(-?[0-9]+%?)?:(-?[0-9]+%?)?\])?", "must be a split such as train, train[:200] or train[10%:]"
        ),
    ] = "train"
    """The split, with an optional slice of rows: train[:200], train[-10%:]. A file is the split train."""
    revision: Revision | None = None
    """A branch, tag or commit on the Hub. Default: main."""
    format: DataFormat | None = None
    """The shape of the rows. Default: detected from their columns."""


class Data(Model):
    max_length: int = Field(4096, ge=8, le=2**24)
    """The most tokens in a row. A longer row is skipped and counted, never cut."""
    max_skipped: float = Field(0.05, ge=0, le=1)
    """The share of rows that may be skipped before the run fails in prepare."""
    holdout_rows: (
        Annotated[
            int | Annotated[str, Field(max_length=8)],
            count_or_text(0, r"[0-9]{1,2}(\.[0-9]+)?%", "must be a number of rows, or a share such as 5%"),
        ]
        | None
    ) = None
    """Rows kept out of training to score on: a number, or a share such as 5%. Equal prompts stay on one side.
    Default: 2%, from 20 to 1,000 rows, and at most a fifth."""
    tool_format: ToolFormat = "native"
    """How calls are written. native: the model's own syntax, or Hermes tags if it has none. json: a bare list."""


class Lora(Model):
    rank: int = Field(16, ge=1, le=4096)
    """The rank of each update."""
    alpha: float = Field(32.0, gt=0)
    """Updates are scaled by alpha / rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    targets: list[Annotated[str, Field(min_length=1, max_length=128)]] = Field([], max_length=64)
    """Names of the layers to adapt, such as q_proj. Default: all linear layers but the output head."""
    overrides: dict[str, Any] = {}
    """Any other field of PEFT's LoraConfig, such as use_rslora."""


class Training(Model):
    rules = (
        Rule(
            "set epochs or maxSteps, not both",
            "!(has(self.epochs) && has(self.maxSteps))",
            lambda self: self.epochs is None or self.max_steps is None,
        ),
    )

    epochs: float | None = Field(None, gt=0, le=10_000)
    """Passes over the training rows. Default: 1."""
    max_steps: int | None = Field(None, ge=1, le=10**9)
    """The number of optimiser steps, in place of epochs."""
    batch_size: int = Field(32, ge=1, le=10**6)
    """Rows per optimiser step, over all GPUs. The result does not depend on how many GPUs share them."""
    learning_rate: float | None = Field(None, gt=0)
    """The peak learning rate. Default: 2e-4."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup: float = Field(0.03, ge=0, lt=1)
    """The share of the steps over which the learning rate rises."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Gradients are clipped to this norm; 0 turns clipping off."""
    seed: int = Field(42, ge=0, lt=2**31)
    """Decides the adapter's first weights, the order of the rows and dropout."""


class Recipe(Model):
    task: Literal["sft"] = "sft"
    """What to learn. sft: supervised fine-tuning, with the loss on answers only."""
    method: Literal["lora"] = "lora"
    """What to train. lora: a low-rank adapter on frozen weights."""
    model: BaseModelSpec
    """The model to start from."""
    datasets: list[Dataset] = Field(min_length=1, max_length=32)
    """The data to train on. Rows of all sources are shuffled together."""
    data: Data = Data()
    """How rows become tokens, and which are held out."""
    lora: Lora = Lora()
    """The adapter's shape."""
    training: Training = Training()
    """The length of training, and the optimiser's settings."""


class Evaluation(Model):
    prompts: int = Field(200, ge=0, le=10**6)
    """How many held-out rows get a generated answer from the base and from the tuned model."""
    max_new_tokens: int | None = Field(None, ge=1, le=2**20)
    """The longest generated answer. Default: the longest reference, and a quarter more."""
