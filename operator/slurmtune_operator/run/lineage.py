"""Runs that others need: waiting for one, pinning its result, and noticing when it has been trained anew."""

from collections.abc import Mapping

from slurmtune_api.kinds import Workload
from slurmtune_api.meta import RERUN_ANNOTATION
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import Note, Parent, WorkloadStatus


def runs_named_by(run: Workload) -> list[str]:
    if isinstance(run, FineTuneRun):
        return [run.spec.model.from_run] if run.spec.model.from_run else []
    return run.spec.runs


def result_of(run: FineTuneRun | None) -> Parent | None:
    """What a child may continue from. A status that is older than its spec vouches for nothing."""
    if not run or run.status.observed_generation != run.metadata.generation:
        return None
    status = run.status
    ready = any((condition.type, condition.status) == ("Ready", "True") for condition in status.conditions)
    if not (ready and status.fingerprint and status.work.directory):
        return None
    return Parent(fingerprint=status.fingerprint, directory=status.work.directory)


def pin_parent(run: Workload, runs: Mapping[str, FineTuneRun], status: WorkloadStatus) -> Note | None:
    """Returns why the run has to wait, if it does."""
    name = run.spec.model and run.spec.model.from_run
    if not name or (status.work.parent and status.work.pinned):
        return None
    parent = runs.get(name)
    # Once its parent is deleted, a run that is read again still has the result that it began with.
    status.work.parent = result_of(parent) if parent else status.work.parent
    if status.work.parent:
        return None
    chain = [run.metadata.name, name]
    while chain[-1] not in chain[:-1] and chain[-1] in runs and (earlier := runs[chain[-1]].spec.model.from_run):
        chain.append(earlier)
    if chain[-1] in chain[:-1]:
        message = f"model.fromRun leads back to {chain[-1]}: {' -> '.join(chain)}. Name an earlier run in one of them."
        return Note(reason="FromRunCycle", message=message)
    return waiting_for(name, parent)


def waiting_for(name: str, run: FineTuneRun | None) -> Note:
    state = f"is {run.status.state or 'Pending'}" if run else "does not exist"
    return Note(reason="WaitingForRun", message=f"The run {name} {state}. This one starts once it has succeeded.")


def staleness(run: Workload, runs: Mapping[str, FineTuneRun], status: WorkloadStatus) -> Note | None:
    name = (run.spec.model and run.spec.model.from_run) or ""
    pinned, current = status.work.parent, name in runs and runs[name].status.fingerprint
    if not (pinned and current) or current == pinned.fingerprint:
        return None
    message = f"{name} has changed since this run began from it. To follow, set {RERUN_ANNOTATION}."
    return Note(reason="ParentChanged", message=message)
