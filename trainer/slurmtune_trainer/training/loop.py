"""The training loop: take an optimizer step (trainer.py), validate, log, save a checkpoint, and stop when told to.

A checkpoint is saved asynchronously: `_begin_save` copies the state, a thread writes it while training goes on, and
`_finish_save` commits it at a later step.
"""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass

from slurmtune_api.exits import Exit
from slurmtune_api.report import Report
from slurmtune_api.results import Progress
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.records import Prepared
from slurmtune_trainer.data.sampler import rows_of_step
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.planning.memory import state_bytes
from slurmtune_trainer.runtime.reporter import Reporter, StopSignal
from slurmtune_trainer.runtime.tracking.trackers import Trackers
from slurmtune_trainer.training.checkpoints import Checkpoints
from slurmtune_trainer.training.distributed import ProcessGroup
from slurmtune_trainer.training.gpu_monitor import GpuMonitor
from slurmtune_trainer.training.step_timer import StepTimer
from slurmtune_trainer.training.trainer import Trainer

log = logging.getLogger(__name__)
# Validation runs about ten times, on so few rows that this takes 5% of the time at most.
_VALIDATION_COUNT, _MAX_VALIDATION_ROWS, _TRAINED_PER_VALIDATION_ROW = 10, 128, 10


def validation_rows(data: TokenizedData) -> list[int]:
    return data.contents.holdout[:_MAX_VALIDATION_ROWS]


@dataclass
class TrainingLoop:
    reporter: Reporter
    stop: StopSignal
    prepared: Prepared
    data: TokenizedData
    trainer: Trainer
    group: ProcessGroup
    checkpoints: Checkpoints
    timer: StepTimer
    gpu_monitor: GpuMonitor
    trackers: Trackers

    def run(self) -> None:
        trainer, group, checkpoints, timer = self.trainer, self.group, self.checkpoints, self.timer
        self.reporter.report(Report(progress=self._progress(), checkpoint_step=trainer.step))
        while True:
            self._step_and_log()
            if trainer.step == self.prepared.total_steps:
                return self._end()
            # All ranks must act at the same step, though a signal may reach only one. Only rank 0's clock counts.
            out_of_time = group.is_main and timer.out_of_time(trainer.step, saving=checkpoints.is_writing)
            stop, save, writing, read_gpus = group.any_rank_each(
                self.stop.requested or out_of_time,
                group.is_main and timer.save_is_due(trainer.step),
                checkpoints.is_writing,
                group.is_main and self.gpu_monitor.is_due(),
            )
            if read_gpus:
                self.gpu_monitor.read(trainer.runner.tokens_computed)
            if checkpoints.has_pending_save and (stop or save or not writing):
                self._finish_save()
            if stop or save:
                self._begin_save()
            if stop:
                self._finish_save()
                group.barrier()  # a rank that left early might take the job down in mid-save
                raise StageError(Exit.BUDGET_SPENT if out_of_time else Exit.STOPPED, f"Stopped at step {trainer.step}.")

    def _step_and_log(self) -> None:
        trainer, data = self.trainer, self.data
        positions = rows_of_step(self.prepared.recipe.training, len(data.train_rows), trainer.step)
        samples = trainer.task.samples(data.train_rows[positions].tolist())
        trainer.train_step(samples)
        self.timer.stepped(sum(len(sequence.tokens) for sample in samples for sequence in sample.sequences))
        progress = self._progress()
        values = {
            "train/loss": trainer.history.losses[-1],
            "train/learning_rate": trainer.learning_rate,
            "train/gradient_norm": trainer.gradient_norm,
            "train/tokens_per_second": progress.tokens_per_second or 0,
        }
        if self._is_time_to_validate():
            trainer.validate(trainer.task.samples(validation_rows(data)))
            values["holdout/loss"] = trainer.history.holdout_losses[trainer.step]
            self.timer.lap()  # validation is no part of the next step's time
        elif trainer.step == self.prepared.total_steps:  # nothing else would see that the last update broke the model
            trainer.checked_loss(samples[:1], "loss")
        self.trackers.log(trainer.step, values)
        self.reporter.report(Report(progress=self._progress(), usage=self.gpu_monitor.add_to_usage(self.timer.usage)))
        log.info("Step %d/%d, loss %.4f", trainer.step, progress.total_steps, trainer.history.losses[-1])

    def _is_time_to_validate(self) -> bool:
        step, total, rows = self.trainer.step, self.prepared.total_steps, len(validation_rows(self.data))
        min_interval = rows * _TRAINED_PER_VALIDATION_ROW / self.prepared.recipe.training.batch_size
        return rows > 0 and (step == total or step % math.ceil(max(total / _VALIDATION_COUNT, min_interval)) == 0)

    def _begin_save(self) -> None:
        self.reporter.set_activity("saving a checkpoint", self._progress())
        with self.reporter.slow_io(state_bytes(self.prepared)):
            self.checkpoints.begin(self.trainer.state_dict(), self.trainer.history)
        self.timer.began_saving()
        self.reporter.report(Report(progress=self._progress()))

    def _finish_save(self) -> None:
        with self.reporter.slow_io(state_bytes(self.prepared)):
            step, seconds = self.checkpoints.finish()
        self.timer.saved(seconds)
        self.reporter.report(Report(progress=self._progress(), checkpoint_step=step))

    def _end(self) -> None:
        self.gpu_monitor.read(self.trainer.runner.tokens_computed)
        self.reporter.report(Report(usage=self.gpu_monitor.add_to_usage(self.timer.usage)))
        if self.checkpoints.has_pending_save:
            # The result is worth more than that checkpoint, and may have room where the checkpoint had none.
            with suppress(StageError):
                self._finish_save()

    def _progress(self) -> Progress:
        return self.gpu_monitor.add_to_progress(self.timer.progress(self.trainer.history, self.prepared.total_steps))
