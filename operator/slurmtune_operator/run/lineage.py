"""model.fromRun: waiting for the parent, pinning its result, and noticing when it has been trained anew."""

from slurmtune_api.run import RERUN_ANNOTATION, FineTuneRun
from slurmtune_api.status import Note, Parent, RunStatus


def result_of(run: FineTuneRun | None) -> Parent | None:
    """What a child may continue from. A status that is older than its spec vouches for nothing."""
    if not run or run.status.observed_generation != run.metadata.generation:
        return None
    status = run.status
    ready = any((condition.type, condition.status) == ("Ready", "True") for condition in status.conditions)
    if not (ready and status.fingerprint and status.work.directory):
        return None
    return Parent(fingerprint=status.fingerprint, directory=status.work.directory)


def pin_parent(run: FineTuneRun, parent: FineTuneRun | None, status: RunStatus) -> Note | None:
    """Returns why the run has to wait, if it does."""
    name = run.spec.model.from_run
    if not name or (status.work.parent and status.work.pinned):
        return None
    # Once its parent is deleted, a run that is read again still has the result that it began with.
    status.work.parent = result_of(parent) if parent else status.work.parent
    if status.work.parent:
        return None
    if name == run.metadata.name or (parent and parent.spec.model.from_run == run.metadata.name):
        return Note(reason="WaitingForRun", message="model.fromRun leads back to this run. Name an earlier one.")
    state = f"is {parent.status.state or 'Pending'}" if parent else "does not exist"
    return Note(reason="WaitingForRun", message=f"The run {name} {state}. This one starts once it has succeeded.")


def staleness(run: FineTuneRun, parent: FineTuneRun | None, status: RunStatus) -> Note | None:
    pinned, current = status.work.parent, parent and parent.status.fingerprint
    if not (pinned and current) or current == pinned.fingerprint:
        return None
    message = f"{run.spec.model.from_run} has changed since this run began from it. To follow, set {RERUN_ANNOTATION}."
    return Note(reason="ParentChanged", message=message)
