"""Takes a FineTuneSweep's runs one after another on this machine, and ranks them as the operator does."""

import math
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from slurmtune_api.exits import Exit
from slurmtune_api.results import Progress
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import STOPPED_EARLY_ANNOTATION, FineTuneSweep, SweepStatus
from slurmtune_cli.local import Listener, Outcome, directory_of, run_here
from slurmtune_cli.manifest import points_of
from slurmtune_operator.run.workloads import inputs_of
from slurmtune_operator.sweep.budgets import min_job_hours
from slurmtune_operator.sweep.early_stopping import why_behind
from slurmtune_operator.sweep.scheduler import skip_shared_failures
from slurmtune_operator.sweep.summary import update_summary
from slurmtune_operator.sweep.trials import Trial, edited
from slurmtune_trainer.launcher import ledger


class SweepOutcome(NamedTuple):
    status: SweepStatus
    code: Exit
    runs: dict[str, Outcome]


def run_sweep_here(sweep: FineTuneSweep, root: Path, listener: Listener | None = None) -> SweepOutcome:
    """Raises ManifestError for a wrong parameter. A failure or Ctrl-C is not raised: the status says it."""
    return _LocalSweep(sweep, root.resolve(), listener or Listener()).finish()


class _LocalSweep:
    def __init__(self, sweep: FineTuneSweep, root: Path, listener: Listener) -> None:
        self._points = points_of(sweep)
        self._sweep, self._root, self._listener = sweep.model_copy(deep=True), root, listener
        spec = self._sweep.spec
        spec.qos, spec.suspend, spec.template.suspend = {}, False, False  # they mean nothing here
        self._runs: dict[str, FineTuneRun] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._is_spent = False

    def finish(self) -> SweepOutcome:
        try:
            is_stopped = not all(self._take(number) for number in range(len(self._points)))
        except KeyboardInterrupt:
            is_stopped = True
        status = SweepStatus(gpu_hours=round(self._spent_hours(), 6))
        status = update_summary(self._sweep, status, self._trials(), taken=(), removed=0, now=datetime.now(UTC))
        if is_stopped:
            status.state, status.reason, status.message = (
                "Suspended",
                "Stopped",
                "Stopped. Run the same command to go on.",
            )
        codes = (outcome.code for outcome in self._outcomes.values() if outcome.status.state == status.state)
        code = Exit.DONE if status.state == "Succeeded" else next(codes, Exit.STOPPED)
        return SweepOutcome(status, code, self._outcomes)

    def _trials(self) -> list[Trial]:
        trials = [Trial(self._sweep, point, self._runs.get(point.name)) for point in self._points]
        skip_shared_failures(trials)
        return trials

    def _take(self, number: int) -> bool:
        """Returns whether to go on."""
        trial = self._trials()[number]
        run = trial.wanted(qos=None, gpu_hours=None)
        name, directory = run.metadata.name, directory_of(run, self._root)
        # With no hours left, a run that is done is still found to be so.
        if trial.phase == "skipped" or (self._is_spent and not directory.exists()):
            return True
        left = (self._sweep.spec.budget.gpu_hours or math.inf) - self._spent_hours()
        left = 0 if self._is_spent or left < min_job_hours(run.spec) else left
        self._listener.note(f"Run {number + 1} of {len(self._points)}: {name}")
        outcome = run_here(run, self._root, self._listener, gpu_hours=left, why_stop=self._why_behind)
        outcome.status.gpu_hours = round(ledger.gpu_hours(directory, outcome.status.fingerprint), 6)
        self._outcomes[name], self._runs[name] = outcome, _at_rest(run, outcome, left)
        if outcome.code == Exit.BUDGET_SPENT and Trial(self._sweep, trial.point, self._runs[name]).phase == "waiting":
            self._is_spent, outcome.status.message = True, "The sweep's budget is spent."
        self._listener.note(f"{name}: {outcome.status.message}")
        return outcome.code != Exit.STOPPED or outcome.status.reason == "StoppedEarly"

    def _why_behind(self, own: Progress) -> str | None:
        others = (run.status.progress.holdout_by_share() for run in self._runs.values() if run.status.progress)
        return why_behind(own, others) if self._sweep.spec.early_stopping else None

    def _spent_hours(self) -> float:
        """By the ledgers, so that the budget covers earlier commands too."""
        namespace = self._root / self._sweep.metadata.namespace
        return sum(ledger.all_gpu_hours(namespace / point.name) for point in self._points)


def _at_rest(run: FineTuneRun, outcome: Outcome, given_hours: float) -> FineTuneRun:
    """The run as an operator would have left it."""
    run = run.model_copy(deep=True, update={"status": outcome.status.model_copy(deep=True)})
    status, work = run.status, run.status.work
    if outcome.code == Exit.BUDGET_SPENT:
        run.spec.budget.gpu_hours = work.spent_budget = min(run.spec.budget.gpu_hours or math.inf, given_hours or 1e-9)
    if status.reason == "StoppedEarly":
        run = edited(run, {STOPPED_EARLY_ANNOTATION: status.message or ""}, suspend=True)
    status.observed_generation = run.metadata.generation
    work.inputs, work.pinned = inputs_of(run, work), status.fingerprint is not None
    work.next = "done" if outcome.code == Exit.DONE else "prepare"
    return run
