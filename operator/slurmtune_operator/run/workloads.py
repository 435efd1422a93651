"""All that runs and endpoints do differently. The rest of the operator asks `behavior_of`, and treats both alike.

Only the `update_` methods change the status that they are given.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from slurmtune_api.base import Json, digest
from slurmtune_api.endpoint import SERVICE_PORT, EndpointStatus, FineTuneEndpoint
from slurmtune_api.job_spec import KEY_VARIABLE, selftest_seconds
from slurmtune_api.kinds import Workload
from slurmtune_api.meta import RERUN_ANNOTATION
from slurmtune_api.placement import EnvSource, EnvVar, Placement
from slurmtune_api.recipe import Recipe
from slurmtune_api.report import Report
from slurmtune_api.results import Stage
from slurmtune_api.run import CHECKUP_ANNOTATION, FineTuneRun
from slurmtune_api.status import Inputs, JobRecord, Note, Parent, RunStatus, State, Work, WorkloadStatus
from slurmtune_operator.endpoint import serving
from slurmtune_operator.run import history
from slurmtune_operator.run.lineage import result_of, waiting_for
from slurmtune_operator.slurm.protocol import RejectedError

Headline = tuple[State, str | None, str]
WorkloadT = TypeVar("WorkloadT", bound=Workload)
StatusT = TypeVar("StatusT", bound=WorkloadStatus)
_MAY_FOLLOW = {"prepare": ("train", "evaluate", "done"), "train": ("evaluate", "done"), "evaluate": ("done",)}
RUNNING_STATES: dict[str, State] = {
    "prepare": "Preparing",
    "train": "Training",
    "evaluate": "Evaluating",
    "serve": "Starting",
}
_NEED_NO_NEW_JOB = ("budget", "retries", "suspend")


@dataclass
class Behavior(ABC, Generic[WorkloadT, StatusT]):
    workload: WorkloadT

    folder_prefix: ClassVar[str] = ""
    stages_in_job_names: ClassVar[dict[Stage, str]] = {}
    stopped_by_evaluation_edit: ClassVar[tuple[Stage, ...]] = ("evaluate",)
    can_be_parent: ClassVar[bool] = True  # only then can its dependencies lead back to it

    @abstractmethod
    def dependencies(self) -> list[str]:
        """The runs that its spec names."""

    @abstractmethod
    def inputs(self, work: Work) -> Inputs:
        """Digests of its spec. An edit shows as a difference from `work.inputs`."""

    @abstractmethod
    def nodes(self, gpus_per_node: int) -> int: ...

    @abstractmethod
    def job_spec_fields(self, status: StatusT) -> Json: ...

    @abstractmethod
    def has_finished(self, job: JobRecord, report: Report) -> bool:
        """By the job's report, not its state: a job that is preempted in its last second has still done the work."""

    @abstractmethod
    def headline_when_done(self, status: StatusT) -> Headline: ...

    @abstractmethod
    def update_for_edit(self, status: StatusT, wanted: Inputs) -> None: ...

    @abstractmethod
    def update_progress(self, status: StatusT, report: Report) -> None: ...

    @abstractmethod
    def update_results(self, status: StatusT, stage: Stage, report: Report) -> None: ...

    @property
    def is_suspended(self) -> bool:
        return self.workload.spec.suspend

    def is_overtaken_by_finish(self, status: StatusT, stage: Stage, wanted: Inputs) -> bool:
        """Whether setting or unsetting spec.finish has made the work of this stage unwanted."""
        return False

    def state_while(self, stage: Stage) -> State:
        return RUNNING_STATES[stage]

    def update_headline(self, status: StatusT) -> None:
        return

    def update_address(self, status: StatusT, address: str) -> None:
        return

    def needs_service(self) -> FineTuneEndpoint | None:
        return None

    def extra_variables(self) -> list[EnvVar]:
        return []

    def served_results(self, runs: Mapping[str, FineTuneRun], work: Work) -> dict[str, Parent]:
        return work.served

    def why_not_servable(self, runs: Mapping[str, FineTuneRun], work: Work) -> Note | None:
        return None

    def resume_point(self, work: Work) -> str:
        """Where the work would resume, for the message of a suspended run."""
        return ""


class RunBehavior(Behavior[FineTuneRun, RunStatus]):
    def dependencies(self) -> list[str]:
        return self.workload.spec.earlier_runs

    def inputs(self, work: Work) -> Inputs:
        spec = self.workload.spec
        recipe = spec.choices(Recipe)
        return Inputs(
            # Predictions depend on the limit of an answer, as weights depend on the recipe.
            recipe=digest([recipe, spec.evaluation.max_new_tokens] if spec.predicts else recipe),
            evaluation=digest([spec.evaluation.choices(), spec.output.choices()]),
            placement=digest(spec.choices(Placement)),
            rerun=self.workload.rerun_or(work.inputs.rerun),
            finish=spec.finish or None,
        )

    @property
    def is_suspended(self) -> bool:
        return self.workload.spec.suspend and not self.workload.spec.finish

    def is_overtaken_by_finish(self, status: RunStatus, stage: Stage, wanted: Inputs) -> bool:
        if wanted.finish == status.work.inputs.finish:
            return False
        return stage == "train" if wanted.finish else bool(status.finished_step)

    def nodes(self, gpus_per_node: int) -> int:
        gpus = self.workload.spec.resources.gpus
        nodes = self.workload.spec.resources.nodes or max(1, math.ceil(gpus / gpus_per_node))
        if gpus > nodes * gpus_per_node:
            problem = f"{gpus} GPUs do not fit in {nodes} nodes of {gpus_per_node}."
            raise RejectedError("JobRejected", f"{problem} Raise resources.nodes, or leave it out.")
        return nodes

    def job_spec_fields(self, status: RunStatus) -> Json:
        spec, parent, teacher = self.workload.spec, status.work.parent, status.work.teacher
        return {
            "recipe": Recipe.model_validate(spec.choices(Recipe)),
            "evaluation": spec.scoring,
            **{field: getattr(spec, field) for field in ("output", "checkpoint", "tracking", "finish")},
            "fingerprint": status.fingerprint if status.work.pinned else None,
            "parent": parent.folder if parent else None,
            "teacher": teacher.folder if teacher else None,
            "is_checkup": CHECKUP_ANNOTATION in self.workload.metadata.annotations,
            "selftest_seconds": selftest_seconds(self.workload.metadata.annotations.get(CHECKUP_ANNOTATION, "")),
        }

    def has_finished(self, job: JobRecord, report: Report) -> bool:
        # Only a job with GPUs hands over to one without, so this cannot go on for ever.
        hands_over = (job.stage, report.next, report.scoring_gpus) == ("evaluate", "evaluate", 0) and job.gpus > 0
        return (hands_over or report.next in _MAY_FOLLOW.get(job.stage, ())) and report.fingerprint is not None

    def state_while(self, stage: Stage) -> State:
        return "Predicting" if stage == "train" and self.workload.spec.predicts else super().state_while(stage)

    def update_headline(self, status: RunStatus) -> None:
        status.set_scores(status.scores)  # a status from 0.1.0 has scores and no headline

    def headline_when_done(self, status: RunStatus) -> Headline:
        return status.verdict(self.workload.spec.evaluation)

    def update_for_edit(self, status: RunStatus, wanted: Inputs) -> None:
        done = status.work.inputs
        status.work.failed_gate = status.message if status.reason == "GateFailed" else None
        if wanted.recipe != done.recipe:
            history.archive_outcome(status)
            status.work = Work()
        elif wanted.rerun != done.rerun:
            status.work.next, status.work.pinned = "prepare", False
        elif wanted.evaluation != done.evaluation and status.work.next != "prepare":
            # Prepare first, with no GPU: it checks the new rows and rules, and these scores may be on disk already.
            status.work.next, status.work.pinned = "prepare", True
            status.set_scores(None)
        elif wanted.finish != done.finish and (status.work.next == "train" or status.finished_step):
            status.work.next = "prepare"  # it finds the newest checkpoint, or goes back to the whole run

    def update_progress(self, status: RunStatus, report: Report) -> None:
        status.absorb(Report(progress=report.progress, plan=report.plan, checks=report.checks), "")

    def update_results(self, status: RunStatus, stage: Stage, report: Report) -> None:
        assert report.fingerprint and status.work.directory
        if stage == "prepare":
            if status.work.pinned and (report.finished_step or status.finished_step):
                history.switch_result(status, report.fingerprint)
            else:
                history.adopt_fingerprint(status, report.fingerprint)
            if report.next == "train" and status.work.checkpoint_step:
                report = report.model_copy(update={"progress": None})  # prepare knows nothing of checkpoints
        status.work.pinned = True
        table = report.score_table
        scores = table.unpacked(self.workload.spec.scoring) if table else report.scores
        status.absorb(report.model_copy(update={"fingerprint": None, "scores": scores}), status.work.directory)
        if table and self.workload.unreadable:  # they have to be reported again, to a spec that can name them
            status.work.next = "prepare"

    def resume_point(self, work: Work) -> str:
        step = work.checkpoint_step
        return f" at step {step}" if work.next == "train" and step else f" before {work.next}"


class EndpointBehavior(Behavior[FineTuneEndpoint, EndpointStatus]):
    folder_prefix = ".endpoints/"  # no run's name starts with a dot
    stages_in_job_names = {"prepare": "setup", "serve": "serve"}  # a run may have the same name
    stopped_by_evaluation_edit = ("prepare", "serve")  # its `evaluation` is the results that it serves
    can_be_parent = False

    def dependencies(self) -> list[str]:
        return self.workload.spec.runs

    def inputs(self, work: Work) -> Inputs:
        chosen = self.workload.spec.choices()
        wanted = Inputs(
            recipe=digest({field: value for field, value in chosen.items() if field not in _NEED_NO_NEW_JOB}),
            evaluation=digest({name: result.wire() for name, result in work.served.items()}),
            placement=digest([chosen.get(field) for field in _NEED_NO_NEW_JOB]),
            rerun=self.workload.rerun_or(work.inputs.rerun),
        )
        if work.served.keys() != set(self.dependencies()):  # the current job serves on until all runs can be served
            wanted.recipe, wanted.evaluation = work.inputs.recipe, work.inputs.evaluation
        return wanted

    def nodes(self, gpus_per_node: int) -> int:
        if self.workload.spec.resources.gpus > gpus_per_node:
            message = f"An endpoint has one node, with {gpus_per_node} GPUs. Lower resources.gpus."
            raise RejectedError("JobRejected", message)
        return 1

    def job_spec_fields(self, status: EndpointStatus) -> Json:
        return dict(zip(("recipe", "serving"), serving.recipe_and_serving(self.workload, status.work), strict=True))

    def has_finished(self, job: JobRecord, report: Report) -> bool:
        return (job.stage, report.next) == ("prepare", "serve")

    def headline_when_done(self, status: EndpointStatus) -> Headline:
        cause = f"No request came for {self.workload.spec.idle_timeout}, so the job has ended."
        how = f"slurmtune rerun fte/{self.workload.metadata.name}, or set the annotation {RERUN_ANNOTATION}"
        return "Suspended", "Idle", f"{cause} To wake it: {how} to a new value."

    def update_for_edit(self, status: EndpointStatus, wanted: Inputs) -> None:
        """Only a person wakes an idle endpoint. A new result does not, since nobody may be there to use it."""
        work = status.work
        if work.next != "done" or wanted.model_copy(update={"evaluation": work.inputs.evaluation}) != work.inputs:
            work.next = "prepare"

    def update_progress(self, status: EndpointStatus, report: Report) -> None:
        status.progress = report.progress

    def update_results(self, status: EndpointStatus, stage: Stage, report: Report) -> None:
        status.work.base = report.base

    def update_address(self, status: EndpointStatus, address: str) -> None:
        metadata, model, work = self.workload.metadata, self.workload.spec.model, status.work
        status.url, status.address = f"http://{metadata.name}.{metadata.namespace}.svc:{SERVICE_PORT}/v1", address
        if status.state != "Serving":
            status.address, status.models = None, []
        elif work.served.keys() == set(self.dependencies()):
            tuned = [metadata.name] if model and model.adapter else list(work.served)
            status.models = tuned + ([work.base] if work.base else [])

    def needs_service(self) -> FineTuneEndpoint:
        return self.workload

    def extra_variables(self) -> list[EnvVar]:
        source = EnvSource(secret_key_ref=self.workload.spec.api_key_secret_ref)
        return [EnvVar.model_construct(name=KEY_VARIABLE, value_from=source)]  # validation refuses this reserved name

    def served_results(self, runs: Mapping[str, FineTuneRun], work: Work) -> dict[str, Parent]:
        """A run that is being retrained, or is deleted, keeps its last result meanwhile."""
        newest = {name: result_of(runs.get(name)) or work.served.get(name) for name in self.dependencies()}
        return {name: result for name, result in newest.items() if result}

    def why_not_servable(self, runs: Mapping[str, FineTuneRun], work: Work) -> Note | None:
        waits = (waiting_for(name, runs.get(name)) for name in self.dependencies() if name not in work.served)
        return serving.base_model_conflict(runs) or next(waits, None)


def behavior_of(workload: Workload) -> Behavior[Any, Any]:
    return RunBehavior(workload) if isinstance(workload, FineTuneRun) else EndpointBehavior(workload)


def inputs_of(run: Workload, work: Work) -> Inputs:
    return work.inputs if run.unreadable else behavior_of(run).inputs(work)  # a placeholder spec is no edit


def is_prepared(run: FineTuneRun) -> bool:
    """Whether prepare has pinned the inputs of the spec as it now stands."""
    done, wanted = run.status.work.inputs, inputs_of(run, run.status.work)
    return run.status.work.pinned and (done.recipe, done.rerun) == (wanted.recipe, wanted.rerun)
