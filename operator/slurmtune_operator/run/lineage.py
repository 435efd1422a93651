"""Dependencies on other runs: waiting for a parent, pinning its result, and noticing when it has been retrained."""

from collections.abc import Mapping

from slurmtune_api.kinds import Workload
from slurmtune_api.meta import RERUN_ANNOTATION
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import Note, Parent, Work, WorkloadStatus


def result_of(run: FineTuneRun | None) -> Parent | None:
    """The result that a child may continue from. A status that is older than its spec does not count."""
    if not run or run.status.observed_generation != run.metadata.generation:
        return None
    status = run.status
    ready = any((condition.type, condition.status) == ("Ready", "True") for condition in status.conditions)
    if not (ready and status.fingerprint and status.work.directory):
        return None
    return Parent(fingerprint=status.fingerprint, directory=status.work.directory)


def parent_to_pin(run: Workload, runs: Mapping[str, FineTuneRun], work: Work) -> Parent | None:
    """Once its parent is deleted, a rerun still has the result that the run began with."""
    parent = runs.get(_parent_name(run))
    return result_of(parent) if parent and not (work.parent and work.pinned) else work.parent


def why_no_parent(run: Workload, runs: Mapping[str, FineTuneRun], work: Work) -> Note | None:
    if work.parent or not (name := _parent_name(run)):
        return None
    chain = [run.metadata.name, name]
    while chain[-1] not in chain[:-1] and chain[-1] in runs and (earlier := runs[chain[-1]].spec.model.from_run):
        chain.append(earlier)
    if chain[-1] in chain[:-1]:
        message = f"model.fromRun leads back to {chain[-1]}: {' -> '.join(chain)}. Name an earlier run in one of them."
        return Note(reason="FromRunCycle", message=message)
    return waiting_for(name, runs.get(name))


def waiting_for(name: str, run: FineTuneRun | None) -> Note:
    state = f"is {run.status.state or 'Pending'}" if run else "does not exist"
    return Note(reason="WaitingForRun", message=f"The run {name} {state}. This one starts once it has succeeded.")


def staleness(run: Workload, runs: Mapping[str, FineTuneRun], status: WorkloadStatus) -> Note | None:
    name = _parent_name(run)
    pinned, current = status.work.parent, name in runs and runs[name].status.fingerprint
    if not (pinned and current) or current == pinned.fingerprint:
        return None
    message = f"{name} has changed since this run began from it. To follow, set {RERUN_ANNOTATION}."
    return Note(reason="ParentChanged", message=message)


def _parent_name(run: Workload) -> str:
    return (run.spec.model and run.spec.model.from_run) or ""
