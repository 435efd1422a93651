"""The part of a run's spec that acts after training: how the result is scored, gated and published."""

from typing import Annotated

from pydantic import Field

from slurmtune_api.base import Model, Rule, matching
from slurmtune_api.benchmarks import Benchmark
from slurmtune_api.graders import Grader
from slurmtune_api.recipe import Dataset
from slurmtune_api.results import LOSSES, LOWER_IS_BETTER, Metric, Scores


class GateRule(Model):
    rules = (
        Rule(
            "set min, max or worseByAtMost",
            "has(self.min) || has(self.max) || has(self.worseByAtMost)",
            lambda self: (self.min, self.max, self.worse_by_at_most) != (None, None, None),
        ),
        Rule(
            "min cannot exceed max",
            "!has(self.min) || !has(self.max) || self.min <= self.max",
            lambda self: self.min is None or self.max is None or self.min <= self.max,
        ),
        Rule(
            "min of a share must be from 0 to 1: write 0.8 for 80%",
            f"self.metric in {list(LOSSES)} || !has(self.min) || double(self.min) <= 1.0",
            lambda self: self.metric in LOSSES or (self.min or 0) <= 1,
        ),
    )

    metric: Metric
    """The metric to judge."""
    min: float | None = Field(None, ge=0)
    """The tuned model must reach this. Shares are from 0 to 1."""
    max: float | None = Field(None, ge=0)
    """The tuned model must not exceed this."""
    worse_by_at_most: float | None = None
    """How much worse than the base model it may be, in the metric's own unit. Below 0, it must be that much better."""

    def breach(self, scores: Scores | None) -> str | None:
        """How the scores break this rule, if they do."""
        base, tuned = (scores.base.value(self.metric), scores.tuned.value(self.metric)) if scores else (None, None)
        if base is None or tuned is None:
            return f"{self.metric} could not be measured"
        if self.min is not None and tuned < self.min:
            return f"{self.metric} is {tuned:g}, under the minimum of {self.min:g}"
        if self.max is not None and tuned > self.max:
            return f"{self.metric} is {tuned:g}, over the maximum of {self.max:g}"
        worse_by = round(tuned - base if self.metric in LOWER_IS_BETTER else base - tuned, 9)
        if self.worse_by_at_most is not None and worse_by > self.worse_by_at_most:
            return f"{self.metric} went from {base:g} to {tuned:g}, and may worsen by at most {self.worse_by_at_most:g}"
        return None


class Evaluation(Model):
    datasets: list[Dataset] = Field([], max_length=32)
    """What to score on. Default: the held-out rows."""
    prompts: int = Field(200, ge=0, le=10**6)
    """How many rows get a generated answer from the base and from the tuned model."""
    max_new_tokens: int | None = Field(None, ge=1, le=2**20)
    """The longest generated answer. Default: the longest reference, and a quarter more."""
    graders: list[Grader] = Field([], max_length=8)
    """Ways to mark the generated answers. The first gives the headline. An edit here needs no GPU."""
    benchmarks: list[Benchmark] = Field([], max_length=4)
    """Tasks of lm-evaluation-harness, for the base and the tuned model."""
    gate: list[GateRule] = Field([], max_length=16)
    """Rules that the scores must meet. A run that breaks one fails, keeps its files, and pushes nothing."""

    def breaches(self, scores: Scores | None) -> list[str]:
        return [breach for rule in self.gate if (breach := rule.breach(scores))]


class HubTarget(Model):
    repo: Annotated[str, Field(max_length=193), matching(r"\w[\w.-]*/\w[\w.-]*", "must be a Hub id such as org/name")]
    """The model repository. It is created if it does not exist. HF_TOKEN in env must have write access."""
    private: bool = True
    """Whether a repository that is created is private."""


class Output(Model):
    merge: bool = False
    """Also write the adapter merged into 16-bit weights, at status.modelPath."""
    hub: HubTarget | None = None
    """Push the result to the Hugging Face Hub once the gate has passed: the whole model if there is one, or else
    the adapter."""
