"""The part of a run's spec that acts after training: how the result is scored, gated and published."""

from typing import Annotated

from pydantic import Field

from slurmtune_api.base import Model, Rule, matching
from slurmtune_api.benchmarks import Benchmark
from slurmtune_api.graders import Grader
from slurmtune_api.recipe import Dataset
from slurmtune_api.results import BUILT_IN_METRICS, LOWER_IS_BETTER, DatasetScores, Scores
from slurmtune_api.units import MetricName

MOST_GRADERS, MOST_BENCHMARKS, MOST_NAMED_DATASETS, MOST_GATE_RULES = 8, 4, 4, 16
_UNBOUNDED = ["loss", "chatLoss"]  # as released. A floor above 1 on teacher.kl would be of no use
_RESERVED = [name for name in BUILT_IN_METRICS if "." not in name]
KNOWN_METRIC = f"a grader's or a reward's name, a benchmark's task, or one of {', '.join(BUILT_IN_METRICS)}"


def cel_has_rewards(spec: str) -> str:
    return f"has({spec}.rft) && has({spec}.rft.rewards)"


def cel_knows_metric(evaluation: str, metric: str) -> str:
    """`Evaluation.knows` in CEL, for the expressions of an evaluation and a metric."""
    return (
        f"{metric} in {list(BUILT_IN_METRICS)} || "
        f"(has({evaluation}.graders) && {evaluation}.graders.exists(g, g.name == {metric})) || "
        f"(has({evaluation}.benchmarks) && {evaluation}.benchmarks.exists(b, b.task == {metric}))"
    )


def cel_evaluation_knows(spec: str, metric: str) -> str:
    """The same for a run's spec, which may have no evaluation."""
    known = cel_knows_metric(f"{spec}.evaluation", metric)
    return f"(has({spec}.evaluation) ? {known} : {metric} in {list(BUILT_IN_METRICS)})"


def cel_scoring_knows(spec: str, metric: str) -> str:
    """`spec.scoring.knows(metric)` in CEL."""
    is_reward = f"{cel_has_rewards(spec)} && {spec}.rft.rewards.exists(w, w.name == {metric})"
    return f"{cel_evaluation_knows(spec, metric)} || ({is_reward})"


def are_too_many_failed(failed_marks: int, answers: int) -> bool:
    """A grader tends to fail on the worst answers, so the mean of the rest flatters."""
    return failed_marks > 0.1 * answers


class GateRule(Model):
    rules = (
        Rule(
            "set min, max or worseByAtMost, or better: true",
            "has(self.min) || has(self.max) || has(self.worseByAtMost) || (has(self.better) && self.better)",
            lambda self: (self.min, self.max, self.worse_by_at_most) != (None, None, None) or self.better,
        ),
        Rule(
            "min cannot exceed max",
            "!has(self.min) || !has(self.max) || self.min <= self.max",
            lambda self: self.min is None or self.max is None or self.min <= self.max,
        ),
        Rule(
            "min of a share must be from 0 to 1: write 0.8 for 80%",
            f"self.metric in {_UNBOUNDED} || !has(self.min) || double(self.min) <= 1.0",
            lambda self: self.metric in _UNBOUNDED or (self.min or 0) <= 1,
        ),
    )

    metric: Annotated[str, Field(max_length=64)]
    """The metric to judge: a field of status.scores.tuned such as exactMatch, a grader's or a reward's name, or a
    benchmark's task."""
    dataset: MetricName | None = None
    """The named data set to judge it on. Default: all the scored rows."""
    min: float | None = Field(None, ge=0)
    """The tuned model must reach this. Shares are from 0 to 1."""
    max: float | None = Field(None, ge=0)
    """The tuned model must not exceed this."""
    worse_by_at_most: float | None = None
    """How much worse than the base model it may be, in the metric's own unit. Below 0, it must be that much better."""
    better: bool = False
    """The paired verdict must be better: a gain that chance is unlikely to give."""

    @property
    def subject(self) -> str:
        return f"{self.metric} on {self.dataset}" if self.dataset else self.metric

    def breach(self, scores: Scores | None) -> str | None:
        """How the scores break this rule, if they do."""
        found = scores.of(self.dataset) if scores else None
        problem = (self._too_many_failed_marks(found) or self._missed_bound(found)) if found else _UNMEASURED
        return f"{self.subject} {problem}" if problem else None

    @property
    def _compares(self) -> bool:
        return self.better or self.worse_by_at_most is not None

    def _too_many_failed_marks(self, scores: DatasetScores) -> str | None:
        answers = scores.samples.get(self.metric, 0) + scores.tuned.failed_marks.get(self.metric, 0)
        sides = {"tuned": scores.tuned} | ({"base": scores.base} if self._compares else {})
        for side, metrics in sides.items():
            if are_too_many_failed(failed := metrics.failed_marks.get(self.metric, 0), answers):
                return f"is not known, as its grader failed on {failed} of the {side} model's {answers} answers"
        return None

    def _missed_bound(self, scores: DatasetScores) -> str | None:
        base, tuned, change = scores.base.value(self.metric), scores.tuned.value(self.metric), scores.changes
        if tuned is None:
            return _UNMEASURED
        if self.min is not None and tuned < self.min:
            return f"is {tuned:g}, under the minimum of {self.min:g}"
        if self.max is not None and tuned > self.max:
            return f"is {tuned:g}, over the maximum of {self.max:g}"
        if base is None:
            return _UNMEASURED if self._compares else None
        worse_by = round(tuned - base if self.metric in LOWER_IS_BETTER else base - tuned, 9)
        if self.worse_by_at_most is not None and worse_by > self.worse_by_at_most:
            return f"went from {base:g} to {tuned:g}, and may worsen by at most {self.worse_by_at_most:g}"
        verdict = change[self.metric].verdict if self.metric in change else "unclear"
        if self.better and verdict != "better":
            return f"went from {base:g} to {tuned:g}, with the verdict {verdict}, and must be better"
        return None


_UNMEASURED = "could not be measured"
_NAMED = "self.datasets.filter(d, has(d.name))"


def _are_distinct(names: list[str]) -> bool:
    return len(set(names)) == len(names)


class Evaluation(Model):
    rules = (
        Rule(
            f"at most {MOST_NAMED_DATASETS} datasets can have a name, and no two the same",
            f"!has(self.datasets) || ({_NAMED}.size() <= {MOST_NAMED_DATASETS} && self.datasets.all(a, !has(a.name) || "
            "self.datasets.exists_one(b, has(b.name) && b.name == a.name)))",
            lambda self: len(self.dataset_names) <= MOST_NAMED_DATASETS and _are_distinct(self.dataset_names),
        ),
        Rule(
            "each grader and benchmark needs a name of its own, which no built-in metric has",
            f"(!has(self.graders) || self.graders.all(a, !(a.name in {_RESERVED}) && "
            "self.graders.exists_one(b, b.name == a.name))) && "
            f"(!has(self.benchmarks) || self.benchmarks.all(a, !(a.task in {_RESERVED}) && "
            "self.benchmarks.exists_one(b, b.task == a.task) && "
            "!(has(self.graders) && self.graders.exists(g, g.name == a.task))))",
            lambda self: _are_distinct(self.metric_names),
        ),
        Rule(
            "a gate's dataset must be the name of one of evaluation.datasets",
            "!has(self.gate) || self.gate.all(r, !has(r.dataset) || "
            "(has(self.datasets) && self.datasets.exists(d, has(d.name) && d.name == r.dataset)))",
            lambda self: all(rule.dataset in (None, *self.dataset_names) for rule in self.gate),
        ),
    )

    datasets: list[Dataset] = Field([], max_length=32)
    """What to score on. Those with a name, up to 4, are also scored apart. Default: the held-out rows."""
    prompts: int = Field(200, ge=0, le=10**6)
    """How many rows get a generated answer from the base and from the tuned model, and as many of each named set."""
    max_new_tokens: int | None = Field(None, ge=1, le=2**20)
    """The longest generated answer. Default: the longest reference, and a quarter more, but no less than the answers
    that training samples."""
    graders: list[Grader] = Field([], max_length=MOST_GRADERS)
    """Ways to mark the generated answers. The first gives the headline, unless there are rft.rewards. An edit here
    needs no GPU."""
    benchmarks: list[Benchmark] = Field([], max_length=MOST_BENCHMARKS)
    """Tasks of lm-evaluation-harness, for the base and the tuned model."""
    gate: list[GateRule] = Field([], max_length=MOST_GATE_RULES)
    """Rules that the scores must meet. A run that breaks one fails, keeps its files, and pushes nothing."""
    objective: Annotated[str, Field(max_length=64)] | None = None
    """A metric that status must have, besides those of the gate. A sweep sets it where the gate is full."""

    @property
    def dataset_names(self) -> list[str]:
        return [dataset.name for dataset in self.datasets if dataset.name]

    @property
    def metric_names(self) -> list[str]:
        return [*(grader.name for grader in self.graders), *(one.task for one in self.benchmarks), *BUILT_IN_METRICS]

    def knows(self, metric: str) -> bool:
        return metric in self.metric_names

    @property
    def required_scores(self) -> list[tuple[str | None, str]]:
        """The data set and the metric of each score that the gate or a sweep reads."""
        objective = [(None, self.objective)] if self.objective else []
        return [*((rule.dataset, rule.metric) for rule in self.gate), *objective]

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
