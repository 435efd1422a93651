"""What an edit to the spec means for the work done so far."""

from slurmtune_api.base import digest
from slurmtune_api.endpoint import EndpointStatus, FineTuneEndpoint
from slurmtune_api.kinds import Workload
from slurmtune_api.placement import Placement
from slurmtune_api.recipe import Recipe
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import Inputs, Outcome, RunStatus, Setbacks, Work, WorkloadStatus
from slurmtune_operator.endpoint import serving

_HISTORY = 5


def inputs_of(run: Workload, work: Work) -> Inputs:
    if run.unreadable:  # its placeholder is no edit
        return work.inputs
    if isinstance(run, FineTuneEndpoint):
        return serving.inputs_of(run, work)
    return Inputs(
        recipe=digest(run.spec.choices(Recipe)),
        evaluation=digest([run.spec.evaluation.choices(), run.spec.output.choices()]),
        placement=digest(run.spec.choices(Placement)),
        rerun=run.rerun_or(work.inputs.rerun),
    )


def is_prepared(run: FineTuneRun) -> bool:
    """Whether prepare has pinned the inputs of the spec as it now stands."""
    done, wanted = run.status.work.inputs, inputs_of(run, run.status.work)
    return run.status.work.pinned and (done.recipe, done.rerun) == (wanted.recipe, wanted.rerun)


def apply_edits(status: WorkloadStatus, wanted: Inputs) -> None:
    """Only between jobs, so that a job's hours and outcome always belong to the recipe that status shows."""
    if isinstance(status, EndpointStatus):
        serving.apply_edits(status, wanted)
    elif isinstance(status, RunStatus) and wanted != status.work.inputs:
        _edit_run(status, wanted)


def _edit_run(status: RunStatus, wanted: Inputs) -> None:
    done = status.work.inputs
    status.work.failed_gate = status.message if status.reason == "GateFailed" else None
    if wanted.recipe != done.recipe:
        _archive(status)
        status.work = Work()
    elif wanted.rerun != done.rerun:
        status.work.next, status.work.pinned = "prepare", False
    elif wanted.evaluation != done.evaluation and status.work.next != "prepare":
        # Prepare first, with no GPU: it checks the new rows and rules, and these scores may be on disk already.
        status.work.next, status.work.pinned = "prepare", True
        status.scores = status.accuracy = None
    status.work.inputs, status.work.setbacks, status.failure = wanted, Setbacks(), None


def adopt_fingerprint(status: RunStatus, fingerprint: str) -> None:
    """Prepare has said what the inputs really are. They may be new, or those of an earlier outcome."""
    if status.fingerprint not in (None, fingerprint):
        _archive(status)
        status.work.checkpoint_step, status.work.spent_budget = 0, None
    if earlier := next((outcome for outcome in status.history if outcome.fingerprint == fingerprint), None):
        status.history.remove(earlier)
        status.gpu_hours = round(status.gpu_hours + earlier.gpu_hours, 6)
        status.cost = earlier.cost if status.cost is None else round(status.cost + (earlier.cost or 0), 6)
    status.fingerprint = fingerprint


def _archive(status: RunStatus) -> None:
    outcome = Outcome.model_validate(status.model_dump(include=set(Outcome.model_fields)))
    if status.work.failed_gate and outcome.scores:
        outcome.state, outcome.reason, outcome.message = "Failed", "GateFailed", status.work.failed_gate
    elif outcome.state not in ("Succeeded", "Failed"):
        outcome.state = "Succeeded" if outcome.scores else "Suspended"
        outcome.reason, outcome.message = "Superseded", "The recipe or its inputs changed. Its files are kept."
    if outcome.fingerprint or outcome.state == "Failed":
        status.history = [*status.history, outcome][-_HISTORY:]
    for name, field in Outcome.model_fields.items():
        setattr(status, name, field.default)
    status.progress = status.data = status.plan = None
