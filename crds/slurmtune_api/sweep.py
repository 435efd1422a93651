"""FineTuneSweep: one recipe with several values of some of its fields, and which of them is best."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from slurmtune_api.base import GROUP, Model, Rule, matching
from slurmtune_api.evaluation import KNOWN_METRIC, cel_scoring_knows
from slurmtune_api.meta import Condition, Resource
from slurmtune_api.placement import Budget
from slurmtune_api.run import RunSpec
from slurmtune_api.status import RunState

SWEEP_LABEL = f"{GROUP}/sweep"
VALUES_ANNOTATION = f"{GROUP}/values"
STOPPED_EARLY_ANNOTATION = f"{GROUP}/stopped-early"
MOST_RUNS, MOST_LEADERS = 1000, 50
ALL_REWARDS = "rft.rewards"  # as an objective. No metric can have this name
SweepState = Literal["Pending", "Running", "Suspended", "Succeeded", "Failed"]


class Parameter(Model):
    path: Annotated[
        str,
        Field(max_length=128),
        matching(r"\w+(\.\w+|\[[0-9]{1,2}\])*", "must be a path such as training.learningRate or datasets[0].share"),
    ]
    """A field of a run's spec, such as training.learningRate or datasets[0].share."""
    values: list[Any] = Field(min_length=1, max_length=MOST_RUNS)
    """The values to try."""


class SweepSpec(Model):
    rules = (
        Rule(
            "search random needs maxRuns",
            "!has(self.search) || self.search != 'random' || has(self.maxRuns)",
            lambda self: self.search != "random" or self.max_runs,
        ),
        Rule(
            "the shares in qos must add up to 1",
            "!has(self.qos) || self.qos.size() == 0 || "
            "[self.qos.map(name, double(self.qos[name])).sum()].all(total, total > 0.98 && total < 1.02)",
            lambda self: not self.qos or 0.98 < sum(self.qos.values()) < 1.02,
        ),
        Rule(
            f"objective must be {KNOWN_METRIC}",
            f"!has(self.objective) || {cel_scoring_knows('self.template', 'self.objective')} || "
            f"(self.objective == '{ALL_REWARDS}' && has(self.template.task) && self.template.task == 'rft')",
            lambda self: (
                self.template.scoring.knows(self.objective)
                or (self.objective == ALL_REWARDS and self.template.task == "rft")
            ),
        ),
        Rule(
            "finish applies to one run: set it on that run, or set the sweep's suspend",
            "!has(self.template.finish) || !self.template.finish",
            lambda self: not self.template.finish,
        ),
    )

    template: RunSpec
    """The spec that every run starts from."""
    parameters: list[Parameter] = Field(min_length=1, max_length=12)
    """What differs among the runs. Adding a value starts only the new runs, and removing one deletes its runs."""
    search: Literal["grid", "random"] = "grid"
    """grid: every combination, up to 1,000. random: maxRuns of them."""
    max_runs: int | None = Field(None, ge=1, le=MOST_RUNS)
    """How many combinations random draws. A grid that is larger is refused."""
    seed: int = Field(0, ge=0, lt=2**31)
    """The seed of the random search."""
    max_parallel: int = Field(4, ge=1, le=MOST_RUNS)
    """The most runs under way at once."""
    qos: dict[str, Annotated[float, Field(gt=0, le=1)]] = Field({}, max_length=16)
    """For each QoS, its share of all runs and of maxParallel, rounded up. Default: the template's QoS."""
    objective: Annotated[str, Field(max_length=64)] = "loss"
    """The tuned model's score that ranks the runs: a metric such as exactMatch, a grader or a benchmark.
    rft.rewards is the weighted mean of the rewards, which the task rft takes if none is given. distill takes
    teacher.kl."""
    early_stopping: bool = False
    """Suspends a run whose held-out loss, or reward, is clearly behind the others', by the median stopping rule."""
    budget: Budget = Budget()
    """A limit on all runs together, over the sweep's life. It holds even while the operator is down."""
    suspend: bool = False
    """Stops every run at a checkpoint. Set it back to false to go on."""

    @model_validator(mode="after")
    def _rank_by_what_is_learned(self) -> Self:
        if "objective" not in self.model_fields_set and self.template.task in ("rft", "distill"):
            self.objective = ALL_REWARDS if self.template.task == "rft" else "teacher.kl"
        return self


class Counts(Model):
    total: int = 0
    """Combinations in the sweep."""
    waiting: int = 0
    """Runs that have not started, or that wait for more of the budget."""
    active: int = 0
    """Runs under way."""
    succeeded: int = 0
    """Runs that have succeeded."""
    failed: int = 0
    """Runs that have failed, at their gate too."""
    stopped: int = 0
    """Runs that were stopped early, or by a budget of their own."""
    skipped: int = 0
    """Runs that were never created, since another with the same inputs failed in prepare."""


class Place(Model):
    name: str
    """The run."""
    values: dict[str, Any]
    """Its value for each parameter's path."""
    state: RunState | None = None
    """Its state."""
    reason: str | None = None
    """Its reason, or StoppedEarly."""
    objective: float | None = None
    """Its score."""
    headline: str | None = None
    """Its headline."""
    gpu_hours: float = 0
    """Its GPU hours."""


class Spending(Model):
    gpu_hours: float = 0
    """GPU hours."""
    cost: float | None = None
    """Those hours at the profile's price."""


class SweepDisplay(Model):
    runs: str | None = None
    """The RUNS column."""
    gpu_hours: str | None = None
    """The GPU-HOURS column."""
    objective: str | None = None
    """The OBJECTIVE column."""


class SweepWork(Model):
    rerun: str = ""
    """The last value of the rerun annotation."""
    spent: dict[str, Spending] = {}
    """What each run has spent, by its uid, and under the key gone what deleted runs had."""


class SweepStatus(Spending):
    state: SweepState | None = None
    """The sweep's phase."""
    reason: str | None = None
    """One word for why it waits or failed."""
    message: str | None = None
    """A sentence with the result, or the cause and what to do."""
    runs: Counts = Counts()
    """How many runs are in each state."""
    best: str | None = None
    """The run with the best objective, among those that have succeeded."""
    leaderboard: list[Place] = []
    """The 50 best runs, best first. Those with no score, or a failed gate, come last."""
    conditions: list[Condition] = []
    """Ready once succeeded; Reconciling while work goes on; Stalled when failed or out of budget; Suspended."""
    observed_generation: int = -1
    """The generation of the spec that this status is about."""
    display: SweepDisplay = SweepDisplay()
    """Values formatted for kubectl get."""
    work: SweepWork = SweepWork()
    """The operator's internal state. It is no part of the API."""


class FineTuneSweep(Resource):
    """Makes a FineTuneRun for each combination of some values, and ranks them."""

    rules = (
        Rule(
            "metadata.name also goes in a label, so it can have up to 63 characters",
            "self.metadata.name.size() <= 63",
            lambda self: len(self.metadata.name) <= 63,
        ),
    )

    kind: Literal["FineTuneSweep"] = "FineTuneSweep"
    spec: SweepSpec
    """What to try. All of it can be edited."""
    status: SweepStatus = SweepStatus()
    """What has happened so far."""

    @property
    def is_seen(self) -> bool:
        return self.has_seen(self.status.observed_generation, self.status.work.rerun)

    @property
    def is_at_rest(self) -> bool:
        return self.is_seen and self.status.state in ("Succeeded", "Failed", "Suspended")
