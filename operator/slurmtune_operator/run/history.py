"""A run's status.history: the outcomes of its earlier recipes."""

from slurmtune_api.status import Outcome, RunStatus

_HISTORY = 5


def adopt_fingerprint(status: RunStatus, fingerprint: str) -> None:
    """Prepare has fingerprinted the inputs. They may be new, or those of an earlier outcome, whose hours return."""
    if status.fingerprint not in (None, fingerprint):
        archive_outcome(status)
        status.work.checkpoint_step, status.work.spent_budget = 0, None
    if earlier := next((outcome for outcome in status.history if outcome.fingerprint == fingerprint), None):
        status.history.remove(earlier)
        status.gpu_hours = round(status.gpu_hours + earlier.gpu_hours, 6)
        status.cost = earlier.cost if status.cost is None else round(status.cost + (earlier.cost or 0), 6)
    status.fingerprint = fingerprint


def switch_result(status: RunStatus, fingerprint: str) -> None:
    """spec.finish was set or unset. The result is another, but the work and its hours are the same."""
    if status.fingerprint != fingerprint and (status.adapter_path or status.model_path):
        kept = status.gpu_hours, status.cost, status.progress
        archive_outcome(status)
        status.gpu_hours, status.cost, status.progress = kept
    status.history = [outcome for outcome in status.history if outcome.fingerprint != fingerprint]
    status.fingerprint = fingerprint


def archive_outcome(status: RunStatus) -> None:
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
    status.progress = status.data = status.plan = status.warnings = None
