"""What jobs measure. Each type appears both in a job's report and in a run's status."""

from typing import Annotated, Literal

from pydantic import Field

from slurmtune_api.base import Model

Stage = Literal["prepare", "train", "evaluate"]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Share = Annotated[float, Field(ge=0, le=1)]


class DataSummary(Model):
    rows: Count
    """Rows read."""
    train_rows: Count
    """Rows to train on."""
    holdout_rows: Count
    """Rows kept for scoring."""
    skipped_rows: Count
    """Rows that cannot be used. The log of prepare names them."""
    tokens: Count
    """Tokens in the training rows."""
    supervised_tokens: Count
    """How many of those belong to answers, and so are trained."""


class Progress(Model):
    step: Count = 0
    """Optimiser steps done."""
    total_steps: Count = 0
    """Optimiser steps in all."""
    loss: float | None = None
    """The last step's loss per answer token."""
    tokens_per_second: Count | None = None
    """Real tokens a second over all GPUs, in recent steps."""
    eta: str | None = None
    """How much longer training will take at this rate."""
    activity: str | None = None
    """What the job is doing when it is not taking steps."""

    def sentence(self) -> str:
        parts = [f"Step {self.step} of {self.total_steps}"]
        parts += [f"loss {self.loss:.4f}"] if self.loss is not None else []
        parts += [f"about {self.eta} left"] if self.eta else []
        return ", ".join(parts)


class Metrics(Model):
    loss: float
    """Loss per answer token, given the reference."""
    accuracy: Share
    """The share of answer tokens predicted right, given the reference."""
    valid_calls: Share | None = None
    """Of prompts that need a call: the answer parses as it stands, names offered tools and fits their schemas."""
    exact_calls: Share | None = None
    """Of the same prompts: the calls equal the reference, in any order."""
    false_calls: Share | None = None
    """Of prompts that offer tools and need no call: the model made one."""


class Scores(Model):
    base: Metrics
    """The model before training."""
    tuned: Metrics
    """The model with its adapter, loaded from disk."""
    rows: Count
    """Held-out rows behind loss and accuracy."""
    prompts: Count
    """Generated answers behind the call metrics."""


class Failure(Model):
    stage: Stage | None = None
    """The stage that failed."""
    node: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")] | None = None
    """The node of the first rank that failed."""
    rank: Count | None = None
    """The first rank that failed."""
    exit_code: int | None = None
    """The job's exit code."""
    exception: str | None = None
    """The exception or signal that ended that rank."""
    location: str | None = None
    """Where: a line of the data, or of the code."""
