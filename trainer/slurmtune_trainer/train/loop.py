"""The training loop: step, save, and stop when told to."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass

from slurmtune_api.exits import Exit
from slurmtune_api.report import Report
from slurmtune_api.results import Progress
from slurmtune_trainer.data.store import Tokens
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.job import Job
from slurmtune_trainer.planning.memory import state_bytes
from slurmtune_trainer.records import Prepared
from slurmtune_trainer.tracking import Trackers
from slurmtune_trainer.train.batches import rows_of_step
from slurmtune_trainer.train.checkpoints import Checkpoints
from slurmtune_trainer.train.gauges import Gauges
from slurmtune_trainer.train.learner import Learner
from slurmtune_trainer.train.pace import Pace
from slurmtune_trainer.train.ranks import Ranks

log = logging.getLogger(__name__)
# The hold-out is measured about ten times, on so few rows that this takes 5% of the time at most.
_WATCHES, _MOST_WATCHED_ROWS, _TRAINED_PER_WATCHED_ROW = 10, 128, 10


def watched_rows(tokens: Tokens) -> list[int]:
    return tokens.contents.holdout[:_MOST_WATCHED_ROWS]


@dataclass
class Loop:
    job: Job
    prepared: Prepared
    tokens: Tokens
    learner: Learner
    ranks: Ranks
    checkpoints: Checkpoints
    pace: Pace
    gauges: Gauges
    trackers: Trackers

    def run(self) -> None:
        job, learner, ranks, checkpoints, pace = self.job, self.learner, self.ranks, self.checkpoints, self.pace
        job.report(Report(progress=self._progress(), checkpoint_step=learner.step))
        while True:
            self._take_step()
            if learner.step == self.prepared.total_steps:
                return self._end()
            # Any rank may get a signal alone, and all have to stop at the same step. Only the first one's clock counts.
            out_of_time = ranks.is_first and pace.out_of_time(learner.step, saving=checkpoints.is_writing)
            stop, save, writing, read = ranks.anyone(
                job.stop_requested or out_of_time,
                ranks.is_first and pace.save_is_due(learner.step),
                checkpoints.is_writing,
                ranks.is_first and self.gauges.is_due(),
            )
            if read:
                self.gauges.read(learner.passes.tokens_computed)
            if checkpoints.is_begun and (stop or save or not writing):
                self._finish_save()
            if stop or save:
                self._begin_save()
            if stop:
                self._finish_save()
                ranks.total(0)  # a rank that left early might take the job down in mid-save
                raise StageError(Exit.BUDGET_SPENT if out_of_time else Exit.STOPPED, f"Stopped at step {learner.step}.")

    def _take_step(self) -> None:
        learner, tokens = self.learner, self.tokens
        rows = rows_of_step(self.prepared.recipe.training, len(tokens.train_rows), learner.step)
        pieces = learner.objective.pieces(tokens.train_rows[rows].tolist())
        learner.learn(pieces)
        self.pace.stepped(sum(len(sequence.tokens) for piece in pieces for sequence in piece.sequences))
        progress = self._progress()
        values = {
            "train/loss": learner.history.losses[-1],
            "train/learning_rate": learner.learning_rate,
            "train/gradient_norm": learner.gradient_norm,
            "train/tokens_per_second": progress.tokens_per_second or 0,
        }
        if self._is_time_to_watch():
            learner.watch(learner.objective.pieces(watched_rows(tokens)))
            values["holdout/loss"] = learner.history.holdout_losses[learner.step]
            self.pace.paused()
        elif learner.step == self.prepared.total_steps:  # nothing else would see that the last update broke the model
            learner.loss_on(pieces[:1], "loss")
        self.trackers.log(learner.step, values)
        self.job.report(Report(progress=self._progress(), usage=self.gauges.sum_up(self.pace.usage)))
        log.info("Step %d/%d, loss %.4f", learner.step, progress.total_steps, learner.history.losses[-1])

    def _is_time_to_watch(self) -> bool:
        step, total, watched = self.learner.step, self.prepared.total_steps, len(watched_rows(self.tokens))
        affordable = watched * _TRAINED_PER_WATCHED_ROW / self.prepared.recipe.training.batch_size
        return watched > 0 and (step == total or step % math.ceil(max(total / _WATCHES, affordable)) == 0)

    def _begin_save(self) -> None:
        self.job.busy("saving a checkpoint", self._progress())
        with self.job.moving(state_bytes(self.prepared)):
            self.checkpoints.begin(self.learner.state(), self.learner.history)
        self.pace.began_saving()
        self.job.report(Report(progress=self._progress()))

    def _finish_save(self) -> None:
        with self.job.moving(state_bytes(self.prepared)):
            step, seconds = self.checkpoints.finish()
        self.pace.saved(seconds)
        self.job.report(Report(progress=self._progress(), checkpoint_step=step))

    def _end(self) -> None:
        self.gauges.read(self.learner.passes.tokens_computed)
        self.job.report(Report(usage=self.gauges.sum_up(self.pace.usage)))
        if self.checkpoints.is_begun:
            # The result is worth more than that checkpoint, and may have room where the checkpoint had none.
            with suppress(StageError):
                self._finish_save()

    def _progress(self) -> Progress:
        return self.gauges.show(self.pace.progress(self.learner.history, self.prepared.total_steps))
