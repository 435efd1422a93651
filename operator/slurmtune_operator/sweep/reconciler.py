"""Reconciles one sweep. It writes only runs, whose own reconciler submits the jobs."""

from datetime import datetime

from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import SWEEP_LABEL, FineTuneSweep
from slurmtune_operator.ports import InvalidObjectError, Key, Kubernetes
from slurmtune_operator.status import headline_events, store_status
from slurmtune_operator.sweep.decide import decide
from slurmtune_operator.sweep.summary import invalid_status

_REFRESH_SECONDS, _RUNS_READ_PER_SECOND = 10, 20


async def reconcile_sweep(key: Key, kubernetes: Kubernetes, now: datetime) -> float | None:
    """Returns after how many seconds to requeue the key, if at all."""
    sweep = await kubernetes.get(FineTuneSweep, key.namespace, key.name)
    if not sweep or sweep.metadata.deletion_timestamp:  # Kubernetes deletes what it owns
        return None
    runs, taken = await kubernetes.all(FineTuneRun, key.namespace, key.name), set[str]()
    while found := await _taken_names(key, (decision := decide(sweep, runs, taken, now)).writes, kubernetes):
        taken |= found
    refusals = {run.metadata.name: why for run in decision.writes if (why := await _refusal(run, kubernetes))}
    status = invalid_status(sweep, runs, min(refusals.values()), now) if refusals else decision.status
    # Status first: it has to hold a run's hours before that run goes.
    await store_status(kubernetes, sweep, sweep.status, status, headline_events)
    for run in decision.deletions:
        await kubernetes.delete_run(run)
    for run in decision.writes:
        if run.metadata.name not in refusals:
            await kubernetes.write_run(run)
    is_spending = any(run.status.state in ("Training", "Evaluating") for run in runs)
    return max(_REFRESH_SECONDS, len(runs) / _RUNS_READ_PER_SECOND) if is_spending or taken or refusals else None


async def _refusal(run: FineTuneRun, kubernetes: Kubernetes) -> str | None:
    """An admission policy or a quota may refuse a run that is valid."""
    try:
        await kubernetes.write_run(run, dry_run=True)
    except (InvalidObjectError, PermissionError) as error:
        return f"The run {run.metadata.name} cannot be written. {error}"
    return None


async def _taken_names(key: Key, writes: list[FineTuneRun], kubernetes: Kubernetes) -> set[str]:
    new = [run.metadata.name for run in writes if not run.metadata.resource_version]
    found = [await kubernetes.get(FineTuneRun, key.namespace, name) for name in new]
    return {run.metadata.name for run in found if run and run.metadata.labels.get(SWEEP_LABEL) != key.name}
