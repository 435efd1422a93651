"""What every kind does with its status: derive the standard conditions, store it if it has changed, emit events."""

import logging
from collections.abc import Callable
from typing import TypeVar

from slurmtune_api.base import Model
from slurmtune_api.kinds import Stored
from slurmtune_api.status import WorkloadStatus
from slurmtune_api.sweep import SweepStatus
from slurmtune_operator.ports import Event, Key, Kubernetes

_NORMAL_WAITS = ("WaitingForRun", "TenantLimit")
log = logging.getLogger(__name__)
Status = TypeVar("Status", bound=Model)


def standard_conditions(status: WorkloadStatus | SweepStatus) -> list[tuple[str, bool, str, str]]:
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
    kind = "Warning" if after.state in ("Failed", "Pending") and after.reason not in _NORMAL_WAITS else "Normal"
    return [Event(kind, after.reason or str(after.state), after.message or "")]


async def store_status(
    kubernetes: Kubernetes, subject: Stored, was: Status, status: Status, diff: Callable[[Status, Status], list[Event]]
) -> Stored:
    if status.wire() == was.wire():
        return subject
    stored = await kubernetes.write_status(subject, status)
    for event in diff(was, status):
        log.info("%s: %s", Key.of(subject), event.message)
        await kubernetes.emit_event(stored, event)
    return stored
