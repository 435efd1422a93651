"""FineTuneRun: one recipe, trained and scored on a Slurm cluster."""

from typing import Literal

from slurmtune_api.base import GROUP, Rule
from slurmtune_api.evaluation import (
    KNOWN_METRIC,
    MOST_GRADERS,
    Evaluation,
    Output,
    cel_evaluation_knows,
    cel_has_rewards,
    cel_scoring_knows,
)
from slurmtune_api.graders import Grader
from slurmtune_api.meta import Resource
from slurmtune_api.placement import Placement
from slurmtune_api.recipe import Recipe
from slurmtune_api.status import RunStatus

CHECKUP_ANNOTATION = f"{GROUP}/checkup"
ABANDON_ANNOTATION = f"{GROUP}/abandon"
_SCORING = ("datasets", "graders", "benchmarks", "gate")
_SCORES = " || ".join(f"(has(self.evaluation.{name}) && self.evaluation.{name}.size() > 0)" for name in _SCORING)


class RunSpec(Placement, Recipe):
    rules = (
        *Recipe.rules,
        Rule(
            "each of rft.rewards needs a name of its own, which no grader, benchmark or built-in metric has",
            f"!({cel_has_rewards('self')}) || self.rft.rewards.all(a, "
            f"self.rft.rewards.exists_one(w, w.name == a.name) && !({cel_evaluation_knows('self', 'a.name')}))",
            lambda self: len(names := self.scoring.metric_names) == len(set(names)),
        ),
        Rule(
            f"rft.rewards and evaluation.graders can be at most {MOST_GRADERS} together",
            f"!({cel_has_rewards('self')} && has(self.evaluation) && has(self.evaluation.graders)) || "
            f"self.rft.rewards.size() + self.evaluation.graders.size() <= {MOST_GRADERS}",
            lambda self: len(self.scoring.graders) <= MOST_GRADERS,
        ),
        Rule(
            f"a gate's metric must be {KNOWN_METRIC}",
            "!has(self.evaluation) || !has(self.evaluation.gate) || "
            f"self.evaluation.gate.all(r, {cel_scoring_knows('self', 'r.metric')})",
            lambda self: all(self.scoring.knows(rule.metric) for rule in self.evaluation.gate),
        ),
        Rule(
            f"evaluation.objective must be {KNOWN_METRIC}",
            "!has(self.evaluation) || !has(self.evaluation.objective) || "
            + cel_scoring_knows("self", "self.evaluation.objective"),
            lambda self: self.evaluation.objective is None or self.scoring.knows(self.evaluation.objective),
        ),
        Rule(
            "resources.strategy fsdp works with neither qlora nor adamw8bit",
            "!(has(self.resources) && has(self.resources.strategy) && self.resources.strategy == 'fsdp') || !("
            "(has(self.method) && self.method == 'qlora') || "
            "(has(self.training) && has(self.training.optimizer) && self.training.optimizer == 'adamw8bit'))",
            lambda self: self.resources.strategy != "fsdp" or self.can_shard,
        ),
        Rule(
            "task evaluate scores on datasets and pushes nothing: leave out output.hub, and give each of "
            "evaluation.datasets a name",
            "!(has(self.task) && self.task == 'evaluate') || !((has(self.output) && has(self.output.hub)) || "
            "(has(self.evaluation) && has(self.evaluation.datasets) && "
            "self.evaluation.datasets.exists(d, !has(d.name))))",
            lambda self: (
                self.task != "evaluate" or not (self.output.hub or any(not d.name for d in self.evaluation.datasets))
            ),
        ),
        Rule(
            "task predict scores nothing: leave out evaluation's datasets, graders, benchmarks and gate, or use "
            "task evaluate",
            f"!(has(self.task) && self.task == 'predict') || !(has(self.evaluation) && ({_SCORES}))",
            lambda self: not self.predicts or not any(getattr(self.evaluation, name) for name in _SCORING),
        ),
        Rule(
            "task predict makes no weights and no curves: leave out output and tracking",
            "!(has(self.task) && self.task == 'predict') || !((has(self.tracking) && self.tracking.size() > 0) || "
            "(has(self.output) && (has(self.output.hub) || (has(self.output.merge) && self.output.merge))))",
            lambda self: not self.predicts or not (self.tracking or self.output.hub or self.output.merge),
        ),
        Rule(
            "task predict has no training to finish: set suspend to stop it",
            "!(has(self.task) && self.task == 'predict') || !has(self.finish) || !self.finish",
            lambda self: not (self.predicts and self.finish),
        ),
    )

    evaluation: Evaluation = Evaluation()
    """How the base and the tuned model are scored. An edit here scores again without training again."""
    output: Output = Output()
    """What else is made of the result. An edit here trains nothing again."""
    suspend: bool = False
    """Stops the run at a checkpoint and frees its GPUs. Set it back to false to go on."""
    finish: bool = False
    """Ends training now, even of a suspended run, and scores and publishes what has been learned. Set it back to
    false, and training goes on."""

    @property
    def scoring(self) -> Evaluation:
        """The evaluation as jobs get it, with the rewards first among its graders."""
        if not self.rft.rewards:
            return self.evaluation
        rewards = [Grader.model_validate(reward.choices(Grader)) for reward in self.rft.rewards]
        return self.evaluation.model_copy(update={"graders": [*rewards, *self.evaluation.graders]})


class FineTuneRun(Resource):
    """Fine-tunes a language model on a Slurm cluster, and scores it against the base model."""

    kind: Literal["FineTuneRun"] = "FineTuneRun"
    spec: RunSpec
    """The recipe, its evaluation and its placement. All of it can be edited."""
    status: RunStatus = RunStatus()
    """What has happened so far."""

    @property
    def is_seen(self) -> bool:
        return self.has_seen(self.status.observed_generation, self.status.work.inputs.rerun)

    @property
    def is_at_rest(self) -> bool:
        return self.is_seen and self.status.state in ("Succeeded", "Failed", "Suspended")
