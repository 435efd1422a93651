"""Dependencies on other runs: waiting for a parent or teacher, pinning its result, and noticing a retraining."""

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


def pin_earlier_runs(run: Workload, runs: Mapping[str, FineTuneRun], work: Work) -> None:
    """Once its parent or teacher is deleted, a rerun still has the result that the run began with."""
    work.parent, work.teacher = (
        result_of(runs[name]) if name in runs and not (pinned and work.pinned) else pinned
        for name, pinned in _earlier(run, work)
    )


def why_no_parent(run: Workload, runs: Mapping[str, FineTuneRun], work: Work) -> Note | None:
    if not (missing := [name for name, pinned in _earlier(run, work) if name and not pinned]):
        return None
    needs = {name: other.spec.earlier_runs for name, other in runs.items()} | {run.metadata.name: missing}
    if chain := _cycle(run.metadata.name, needs):
        message = f"fromRun leads back to {chain[-1]}: {' -> '.join(chain)}. Name an earlier run in one of them."
        return Note(reason="FromRunCycle", message=message)
    return waiting_for(missing[0], runs.get(missing[0]))


def _cycle(start: str, needs: Mapping[str, list[str]]) -> list[str] | None:
    paths, seen = [[start]], set[str]()
    while paths:
        if (path := paths.pop())[-1] in path[:-1]:
            return path
        if path[-1] not in seen:
            seen.add(path[-1])
            paths += [[*path, name] for name in needs.get(path[-1], [])]
    return None


def waiting_for(name: str, run: FineTuneRun | None) -> Note:
    state = f"is {run.status.state or 'Pending'}" if run else "does not exist"
    return Note(reason="WaitingForRun", message=f"The run {name} {state}. This one starts once it has succeeded.")


def staleness(run: Workload, runs: Mapping[str, FineTuneRun], status: WorkloadStatus) -> Note | None:
    for name, pinned in _earlier(run, status.work):
        current = name in runs and runs[name].status.fingerprint
        if pinned and current and current != pinned.fingerprint:
            message = f"{name} has changed since this run began from it. To follow, set {RERUN_ANNOTATION}."
            return Note(reason="ParentChanged", message=message)
    return None


def _earlier(run: Workload, work: Work) -> list[tuple[str, Parent | None]]:
    """The names of its parent and its teacher, each with the result that is pinned."""
    parent = run.spec.model and run.spec.model.from_run
    teacher = run.spec.teacher_run if isinstance(run, FineTuneRun) else None
    return [(parent or "", work.parent), (teacher or "", work.teacher)]
