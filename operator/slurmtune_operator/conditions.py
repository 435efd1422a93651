"""The conditions and events that every kind derives from its state."""

from slurmtune_api.status import WorkloadStatus
from slurmtune_api.sweep import SweepStatus
from slurmtune_operator.ports import Event

_PATIENCE = ("WaitingForRun", "TenantLimit")


def standard_facts(status: WorkloadStatus | SweepStatus) -> list[tuple[str, bool, str, str]]:
    """All but Ready are absent unless true, as Flux and Helm expect."""
    state, words = status.state, (status.reason or str(status.state), status.message or "")
    raised = {
        "Reconciling": state not in ("Succeeded", "Serving", "Failed", "Suspended"),
        "Stalled": state == "Failed" or (state, status.reason) == ("Suspended", "BudgetSpent"),
        "Suspended": state == "Suspended",
    }
    facts = [(kind, True, *words) for kind, holds in raised.items() if holds]
    return [("Ready", state in ("Succeeded", "Serving"), *words), *facts]


def headline_events(before: WorkloadStatus | SweepStatus, after: WorkloadStatus | SweepStatus) -> list[Event]:
    if (before.state, before.reason) == (after.state, after.reason):
        return []
    kind = "Warning" if after.state in ("Failed", "Pending") and after.reason not in _PATIENCE else "Normal"
    return [Event(kind, after.reason or str(after.state), after.message or "")]
