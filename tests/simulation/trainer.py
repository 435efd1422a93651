"""What a job does to the disk, and says in its report, without doing the work."""

from collections import Counter
from dataclasses import dataclass, field

from slurmtune_api.base import digest
from slurmtune_api.exits import Exit
from slurmtune_api.report import PORTS, LedgerEntry, Report
from slurmtune_api.results import Metrics, Progress, Scores

STEPS = 12
_SECONDS = {"prepare": 10, "evaluate": 20}
_SECONDS_PER_STEP = 10
_SCORES = Scores(base=Metrics(loss=2, accuracy=0.5), tuned=Metrics(loss=1, accuracy=0.8), rows=20, prompts=20)


@dataclass
class Disk:
    checkpoints: Counter = field(default_factory=Counter)
    adapters: set = field(default_factory=set)
    answers: set = field(default_factory=set)
    scores: set = field(default_factory=set)
    merged: set = field(default_factory=set)
    ledger: dict = field(default_factory=dict)
    idle_seconds: int = 0


class ModelTrainer:
    def __init__(self, job_spec, disk, job_id):
        self._job_spec, self._disk, self._port = job_spec, disk, PORTS[job_id]
        # The last two digits are the step at which it was finished early.
        self.fingerprint = job_spec.fingerprint or f"{digest(job_spec.recipe.choices())[:-2]}00"
        self.whole = f"{self.fingerprint[:-2]}00"
        if job_spec.stage == "prepare":
            is_cut_short = job_spec.finish and self.whole not in disk.adapters
            self.fingerprint = f"{self.whole[:-2]}{disk.checkpoints[self.whole] if is_cut_short else 0:02}"
        self._finished_step = int(self.fingerprint[-2:]) or None
        self._scores_key = (self.fingerprint, digest(job_spec.evaluation.choices()))
        self._first_step = self._step = disk.checkpoints[self.whole]
        self._idle_before, self.report = disk.idle_seconds, Report()

    def run_until(self, seconds):
        """Returns the exit code, and the job's age then, if it has ended by that age."""
        job_spec, budget = self._job_spec, int(self._job_spec.budget_seconds or 10**9)
        if job_spec.recovers:
            entry, report = self._disk.ledger.get(job_spec.recovers, (LedgerEntry(), Report()))
            self.report = report.model_copy(update={"recovered": entry})
            return Exit.DONE, min(seconds, 1)
        if job_spec.stage == "serve":
            return self._serve(seconds, budget)
        if job_spec.finish and self.fingerprint == self.whole and self.whole not in self._disk.adapters:
            assert job_spec.stage == "prepare", "a run trains that was told to finish"
            self.report = Report(reason="NothingToFinish", message="No step has been saved yet.")
            return Exit.WRONG_INPUT, min(seconds, 1)
        needed = _SECONDS.get(job_spec.stage, (STEPS - self._first_step) * _SECONDS_PER_STEP)
        if job_spec.stage == "train" and (self._finished_step or self.fingerprint in self._disk.adapters):
            needed = 1
        seconds = min(seconds, needed, budget)
        if job_spec.stage == "train":
            self._step = self._first_step + seconds // _SECONDS_PER_STEP
            if self._step - self._disk.checkpoints[self.whole] >= 4:
                self._save()
            self.report.progress = Progress(step=self._step, total_steps=STEPS, holdout_loss=self._step)
            self.report.progress.holdout_curve = [
                [step + 1, job_spec.recipe.learning_rate] for step in range(self._step)
            ]
        if seconds == needed:
            self._finish()
            return Exit.DONE, seconds
        return (self.stop(Exit.BUDGET_SPENT), seconds) if seconds == budget else None

    def _serve(self, seconds, budget):
        self.report.port = self._port if seconds >= _SECONDS_PER_STEP else None
        idle_at = max(self._job_spec.serving.idle_seconds - self._idle_before, 0)
        self._disk.idle_seconds = self._idle_before + seconds
        end = min(budget, idle_at)
        return (Exit.IDLE if end == idle_at else Exit.BUDGET_SPENT, end) if seconds >= end else None

    def stop(self, code):
        if self._job_spec.stage == "train":
            self._save()
        return code

    def write_ledger(self, seconds, code):
        self.report.final = code is not None
        self._disk.ledger[self._job_spec.job] = (LedgerEntry(seconds=seconds, exit_code=code), self.report.model_copy())

    def _save(self):
        self._disk.checkpoints[self.whole] = self.report.checkpoint_step = min(self._step, STEPS - 1)

    def _finish(self):
        if self._job_spec.serving:
            self.report.next, self._disk.idle_seconds = "serve", 0
            return
        if self._job_spec.stage == "train":
            self._disk.adapters.add(self.fingerprint)
        if self._job_spec.stage == "evaluate":
            leaves_grading = self._job_spec.evaluation.graders and self._job_spec.gpus
            (self._disk.answers if leaves_grading else self._disk.scores).add(self._scores_key)
            if self._job_spec.output.merge and not self._job_spec.gpus:
                self._disk.merged.add(self.fingerprint)
        self.report.scoring_gpus = 0 if self._scores_key in self._disk.answers | self._disk.scores else 1
        must_merge = self._job_spec.output.merge and self.fingerprint not in self._disk.merged
        scored, trained = self._scores_key in self._disk.scores, self.fingerprint in self._disk.adapters
        self.report.fingerprint, self.report.scores = self.fingerprint, _SCORES if scored else None
        self.report.finished_step = self._finished_step
        self.report.files = ["adapter"] if trained else []
        self.report.next = "done" if scored and not must_merge else "evaluate" if trained else "train"
